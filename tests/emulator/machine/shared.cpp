#include "machine/shared.h"

namespace emulator {
namespace {

constexpr unsigned SHARED_START = 1024, SHARED_WINDOW = 256 << 10, SHARED_MARGIN = 256;

}  // namespace

void add_shared_region(Block& block, const void* site, unsigned bytes, unsigned alignment) {
  unsigned total = bytes, end = SHARED_START;
  for (const SharedRegion& region : block.regions) {
    total += region.bytes;
    end = region.offset + region.bytes + SHARED_MARGIN;
  }
  const unsigned offset = round_up(end, alignment);
  FAULT_UNLESS(total <= gpu.shared_per_block && offset + bytes + SHARED_MARGIN <= SHARED_WINDOW,
               "%u bytes of shared memory, of %u at most", total, gpu.shared_per_block);
  if (!block.shared) block.shared.reset(static_cast<Byte*>(aligned_alloc(1024, SHARED_WINDOW)));
  memset(block.shared.get() + end, POISON, offset + bytes + SHARED_MARGIN - end);
  block.regions.push_back({site, offset, bytes});
}

void check_shared_margins(const Block& block) {
  for (const SharedRegion& region : block.regions) {
    const Byte* end = block.shared.get() + region.offset + region.bytes;
    FAULT_UNLESS(is_poison(end, end + SHARED_MARGIN), "a write past %u bytes of shared memory",
                 region.bytes);
  }
}

Block& block_of_rank(unsigned rank) {
  std::vector<Block>& blocks = self->block->cluster->blocks;
  FAULT_UNLESS(rank < blocks.size(), "an access to block %u of a cluster of %zu", rank,
               blocks.size());
  FAULT_UNLESS(blocks[rank].live_threads > 0,
               "an access to block %u of the cluster, which has ended", rank);
  return blocks[rank];
}

Byte* shared_bytes(Block& block, unsigned offset, unsigned bytes, unsigned alignment) {
  FAULT_UNLESS((offset & (alignment - 1)) == 0, "shared address %#x is not a multiple of %u",
               offset, alignment);
  for (const SharedRegion& region : block.regions) {
    if (offset >= region.offset && offset + bytes <= region.offset + region.bytes)
      return block.shared.get() + offset;
  }
  fail(LAUNCH_FAILED, format("%u bytes at shared address %#x lie outside shared memory, whose %u "
                             "dynamic bytes start at %#x",
                             bytes, offset, block.regions[0].bytes, SHARED_START));
}

void* dynamic_shared() { return self->block->shared.get() + SHARED_START; }

void* static_shared(const void* site, unsigned bytes, unsigned alignment) {
  Block& block = *self->block;
  for (const SharedRegion& region : block.regions)
    if (region.site == site) return block.shared.get() + region.offset;
  // A declaration has the same address in all blocks of a cluster.
  for (Block& member : block.cluster->blocks) add_shared_region(member, site, bytes, alignment);
  return block.shared.get() + block.regions.back().offset;
}

unsigned shared_address(const void* pointer) {
  for (const Block& block : self->block->cluster->blocks) {
    const uintptr_t offset = uintptr_t(pointer) - uintptr_t(block.shared.get());
    if (offset < SHARED_WINDOW) return block.rank << RANK_SHIFT | offset;
  }
  fail(LAUNCH_FAILED, format("%p is not an address in shared memory", pointer));
}

void* generic_address(unsigned address) {
  return block_of_rank(address >> RANK_SHIFT).shared.get() + offset_of(address);
}

}  // namespace emulator
