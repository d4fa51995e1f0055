// `mbarrier` objects: a phase ends when no arrivals and no bytes are pending.
#pragma once

#include "machine/grid.h"

namespace emulator::ptx {

// Names one in some block of the running cluster.
struct BarrierAddress {
  Block* block;
  unsigned offset;

  explicit BarrierAddress(unsigned address);
  MemoryBarrier& state() const;
  void arrive(int count) const;
  // Negative when the bytes have landed.
  void expect_bytes(int bytes) const;
};

}  // namespace emulator::ptx
