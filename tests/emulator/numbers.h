// The number formats that instructions read and write.
#pragma once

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

enum class Element { F16, BF16, TF32, F32, S8, U8 };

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
  }
}

}  // namespace emulator
