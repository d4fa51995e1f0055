// The number formats that instructions read and write.
#pragma once

#include <cmath>

#include "common.h"

namespace emulator {

inline float float_of(Word bits) { return std::bit_cast<float>(uint32_t(bits)); }
inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }

inline float from_f16(Word bits) { return std::bit_cast<_Float16>(uint16_t(bits)); }
inline float from_bf16(Word bits) { return float_of(bits << 16); }
// Matrix cores ignore the low 13 bits.
inline float from_tf32(Word bits) { return float_of(bits & ~Word(0x1fff)); }

inline uint32_t to_f16(float value) { return std::bit_cast<uint16_t>(_Float16(value)); }
inline uint32_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_e4m3(Word bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const float magnitude = std::ldexp(fraction + (exponent ? 8 : 0), std::max(exponent, 1) - 10);
  return bits & 0x80 ? -magnitude : magnitude;
}

// CDNA 3's kind, with one more in its bias. Its only NaN takes the place of negative zero.
inline float from_e4m3_fnuz(Word bits) {
  if ((bits & 0x7f) == 0x7f) return bits & 0x80 ? -240 : 240;
  return (bits & 0xff) == 0x80 ? NAN : from_e4m3(bits) / 2;
}

// Saturates, and rounds halves to even.
inline uint32_t to_e4m3(float value) {
  if (value != value) return 0x7f;
  const auto moves_past = [&](uint32_t code) {
    const float middle = (from_e4m3(code) + from_e4m3(code + 1)) / 2;
    return std::abs(value) > middle || (std::abs(value) == middle && code % 2 == 1);
  };
  uint32_t code = 0;
  for (uint32_t step = 64; step > 0; step /= 2)
    if (code + step <= 0x7e && moves_past(code + step - 1)) code += step;
  return code | std::signbit(value) << 7;
}

enum class Element { F16, BF16, TF32, F32, S8, U8, E4M3, E4M3_FNUZ };

inline unsigned size_of(Element type) {
  return type <= Element::BF16 ? 2 : type <= Element::F32 ? 4 : 1;
}

// Reads `count` packed elements.
inline void decode(Element type, const void* packed, size_t count, float* values) {
  const auto each = [&]<class Bits>(Bits, auto convert) {
    for (size_t i = 0; i < count; ++i) values[i] = convert(static_cast<const Bits*>(packed)[i]);
  };
  switch (type) {
    case Element::F16: return each(uint16_t(), [](Word bits) { return from_f16(bits); });
    case Element::BF16: return each(uint16_t(), [](Word bits) { return from_bf16(bits); });
    case Element::TF32: return each(uint32_t(), [](Word bits) { return from_tf32(bits); });
    case Element::F32: return each(float(), std::identity());
    case Element::S8: return each(int8_t(), std::identity());
    case Element::U8: return each(uint8_t(), std::identity());
    case Element::E4M3: return each(uint8_t(), from_e4m3);
    case Element::E4M3_FNUZ: return each(uint8_t(), from_e4m3_fnuz);
  }
}

}  // namespace emulator
