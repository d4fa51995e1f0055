// Shared memory. It starts out poisoned, and a poisoned margin follows each region.
//
// As on Hopper, a 32-bit shared address holds the block's rank in its cluster above an offset.
#pragma once

#include "machine/grid.h"

namespace emulator {

constexpr unsigned RANK_SHIFT = 24;

// Makes room for the dynamic region (`site` is null) or for one static declaration.
void add_shared_region(Block& block, const void* site, unsigned bytes, unsigned alignment);
void check_shared_margins(const Block& block);

inline unsigned offset_of(unsigned address) { return address & ((1u << RANK_SHIFT) - 1); }
// The block of the running cluster with this rank, which must not have ended.
Block& block_of_rank(unsigned rank);
// The bytes at `offset`, which must be aligned and lie within one region.
Byte* shared_bytes(Block& block, unsigned offset, unsigned bytes, unsigned alignment);

inline Byte* shared_bytes(unsigned address, unsigned bytes, unsigned alignment) {
  return shared_bytes(block_of_rank(address >> RANK_SHIFT), offset_of(address), bytes, alignment);
}

}  // namespace emulator
