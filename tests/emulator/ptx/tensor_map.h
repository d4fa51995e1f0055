// The emulator's encoding of a tensor map.
#pragma once

#include "common.h"

namespace emulator {

struct alignas(64) TensorMap {
  static constexpr uint32_t MAGIC = 0x70616d74;
  uint32_t magic;
  // `swizzle_bytes` is 0 without a swizzle.
  uint8_t rank, element_bytes, swizzle_bytes;
  Byte* address;
  Word sizes[5], byte_strides[5];
  uint16_t box[5];
};
static_assert(sizeof(TensorMap) == 128);

// Where a swizzle of `span` bytes (0 for none) puts a 16-byte chunk of shared memory: the chunk's
// number within its span is exclusive-ored with the address's bits from 7 up.
inline Byte* swizzled(Byte* chunk, unsigned span) {
  const uintptr_t address = uintptr_t(chunk);
  return reinterpret_cast<Byte*>(span ? address ^ (address >> 7 & (span / 16 - 1)) << 4 : address);
}

}  // namespace emulator
