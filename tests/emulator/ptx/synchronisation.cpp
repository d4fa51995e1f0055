// Barriers of all kinds, fences, and what orders one kernel after another. Memory is sequentially
// consistent here, so fences do nothing.

#include <numeric>

#include "machine/shared.h"
#include "machine/sync.h"
#include "ptx/instruction.h"
#include "ptx/memory_barrier.h"

namespace emulator::ptx {
namespace {

// What an initialised barrier holds in shared memory, to show when something overwrites it.
constexpr Word BARRIER_MARK = 0x7265697272616240;
constexpr int MOST_PENDING = (1 << 20) - 1;

Word& barrier_word(const BarrierAddress& at) {
  return *reinterpret_cast<Word*>(shared_bytes(*at.block, at.offset, 8, 8));
}

void end_phase_if_complete(MemoryBarrier& barrier) {
  if (barrier.pending > 0 || barrier.pending_bytes != 0) return;
  barrier.pending = barrier.expected;
  ++barrier.phase;
  grid->wake(barrier.waiters);
}

Step memory_barrier_step(const Instruction& in) {
  const auto at = [&in, is_generic = !in.in_shared(), may_be_remote = in.has("shared::cluster")](
                      Frame& f, size_t index) {
    const Word address = in[index].address(f);
    const BarrierAddress barrier(is_generic ? shared_address(reinterpret_cast<void*>(address))
                                            : address);
    FAULT_UNLESS(may_be_remote || barrier.block == self->block, "`%s` on another block's barrier",
                 in.opcode.c_str());
    return barrier;
  };
  if (in.is("mbarrier.init")) {
    return [=, &in](Frame& f) {
      const BarrierAddress barrier = at(f, 0);
      const int count = in[1].get(f);
      FAULT_UNLESS(count >= 1 && count <= MOST_PENDING, "an mbarrier for %d arrivals", count);
      barrier_word(barrier) = BARRIER_MARK;
      barrier.block->memory_barriers[barrier.offset] = {count, count, 0, 0, {}};
    };
  }
  if (in.is("mbarrier.inval")) return [=](Frame& f) { barrier_word(at(f, 0)) = 0; };
  if (in.is("mbarrier.expect_tx"))
    return [=, &in](Frame& f) { at(f, 0).expect_bytes(in[1].get(f)); };
  if (in.is("mbarrier.arrive")) {
    return [=, &in, expects = in.has("expect_tx")](Frame& f) {
      const BarrierAddress barrier = at(f, 1);
      in[0].set(f, barrier.state().phase);
      if (expects) barrier.expect_bytes(in[2].get(f));
      barrier.arrive(!expects && in.arguments.size() > 2 ? in[2].get(f) : 1);
    };
  }
  if (in.is("mbarrier.try_wait") || in.is("mbarrier.test_wait")) {
    // A state from `arrive` is the phase's number, so it serves as a parity.
    return [=, &in, blocks = in.is("mbarrier.try_wait")](Frame& f) {
      const BarrierAddress address = at(f, 1);
      MemoryBarrier& barrier = address.state();
      const unsigned parity = in[2].get(f) & 1;
      while (blocks && barrier.phase % 2 == parity)
        grid->wait_in(barrier.waiters, "mbarrier %#x, parity %u", address.offset, parity);
      if (barrier.phase % 2 == parity) poll();
      in[0].set(f, barrier.phase % 2 != parity);
    };
  }
  return nullptr;
}

// The warpgroups share the registers that the block was launched with, at most the whole file.
void set_registers(unsigned count) {
  FAULT_UNLESS(count % 8 == 0 && count >= 24 && count <= 256, "setmaxnreg to %u registers", count);
  Block& block = *self->block;
  block.registers_per_thread[self->index / 128] = count;
  const unsigned pool = 65536 / block.threads.size() / 8 * 8 * (block.threads.size() / 128);
  const unsigned wanted =
      std::accumulate(block.registers_per_thread.begin(), block.registers_per_thread.end(), 0u);
  FAULT_UNLESS(wanted <= pool,
               "setmaxnreg would wait for ever: the warpgroups want %u registers a lane, of %u",
               wanted, pool);
}

}  // namespace

BarrierAddress::BarrierAddress(unsigned address)
    : block(&block_of_rank(address >> RANK_SHIFT)), offset(offset_of(address)) {}

MemoryBarrier& BarrierAddress::state() const {
  FAULT_UNLESS(barrier_word(*this) == BARRIER_MARK,
               "mbarrier %#x of block %u is not initialised yet, or was overwritten", offset,
               block->rank);
  return block->memory_barriers[offset];
}

void BarrierAddress::arrive(int count) const {
  MemoryBarrier& barrier = state();
  FAULT_UNLESS(count <= barrier.pending, "mbarrier %#x has more than %d arrivals in phase %u",
               offset, barrier.expected, barrier.phase);
  barrier.pending -= count;
  end_phase_if_complete(barrier);
}

void BarrierAddress::expect_bytes(int bytes) const {
  MemoryBarrier& barrier = state();
  barrier.pending_bytes += bytes;
  FAULT_UNLESS(std::abs(barrier.pending_bytes) <= MOST_PENDING,
               "mbarrier %#x counts too many bytes", offset);
  end_phase_if_complete(barrier);
}

Step synchronisation_step(const Instruction& in) {
  if (in.is("mbarrier")) return memory_barrier_step(in);
  if (in.is("barrier.cluster.arrive")) return [](Frame&) { arrive_at_cluster(); };
  if (in.is("barrier.cluster.wait")) return [](Frame&) { wait_for_cluster(); };
  if (in.is("bar.warp.sync")) return [&in](Frame& f) { ballot(uint32_t(in[0].get(f)), false); };
  if ((in.is("bar") || in.is("barrier")) && !in.has("red")) {
    return [&in, waits = in.has("sync")](Frame& f) {
      arrive_at_barrier(in[0].get(f), in.arguments.size() > 1 ? in[1].get(f) : 0, waits);
    };
  }
  if (in.is("elect.sync")) {
    return [&in](Frame& f) {
      const unsigned leader = std::countr_zero(ballot(uint32_t(in[1].get(f)), true));
      in[0].parts[0].set(f, leader);
      in[0].parts[1].set(f, leader == place->lane);
    };
  }
  if (in.is("setmaxnreg")) return [&in](Frame& f) { set_registers(in[0].get(f)); };
  if (in.is("griddepcontrol.wait")) return [](Frame&) { grid->wait_for_previous_kernel(); };
  if (in.is("nanosleep")) return [](Frame&) { poll(); };
  if (in.is("trap")) return [](Frame&) { trap(); };
  if (in.is("fence") || in.is("membar") || in.is("griddepcontrol.launch_dependents"))
    return [](Frame&) {};
  return nullptr;
}

}  // namespace emulator::ptx
