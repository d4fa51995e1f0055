#include "machine/grid.h"

#include <signal.h>

#include <numeric>
#include <utility>

#include "machine/fiber.h"
#include "machine/memory.h"
#include "machine/shared.h"
#include "machine/sync.h"

namespace emulator {

const Place* place;

namespace {

constexpr unsigned MOST_FRUITLESS_POLLS = 100000;

void* scheduler_stack_pointer;
std::string thread_fault;
// Only the host thread that runs a kernel may take a signal for that kernel's fault.
[[gnu::tls_model("initial-exec")]] thread_local bool in_kernel;

void leave_thread() { emulator_switch(&self->stack_pointer, scheduler_stack_pointer); }

void enter_thread() {
  try {
    grid->launch.kernel->enter(grid->launch.parameter.data());
  } catch (const Failure& failure) {
    thread_fault = failure.reason;
  }
  leave_thread();
}

void on_signal(int signal, void* address) {
  if (!in_kernel) return;
  thread_fault = signal == SIGILL   ? "a misaligned access"
                 : signal == SIGFPE ? "an integer division by zero or overflow"
                                    : "an access at " + locate(address);
  leave_thread();
}

Dim3 unravel(Word index, Dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

std::string name_of(const Thread& thread) {
  const Dim3 block = thread.place.block;
  return format("block (%u, %u, %u), thread %u", block.x, block.y, block.z, thread.index);
}

}  // namespace

void AsyncQueue::wait(size_t kept) {
  for (; group_ends.size() > kept; group_ends.pop_front()) complete(group_ends.front());
}

void AsyncQueue::complete(size_t count) {
  for (; completed < count; ++completed, operations.pop_front()) operations.front()();
}

Grid::Grid(const Launch& launch)
    : launch(launch), clusters(volume(launch.grid) / volume(launch.cluster)) {
  intercept_signals(on_signal);
  // Any step that shares no factor with the count visits every cluster once.
  first_cluster = choose(clusters);
  for (cluster_step = 1 + choose(clusters); std::gcd(cluster_step, clusters) != 1;) ++cluster_step;
}

Grid::~Grid() {
  for (auto& cluster : resident)
    for (Block& block : cluster->blocks)
      for (Thread& thread : block.threads)
        if (thread.stack) return_stack(thread.stack);
}

void Grid::finish() {
  previous_kernel_ended = true;
  wake(early);
  advance();
}

void Grid::advance() try {
  grid = this;
  const Word resident_blocks =
      gpu.multiprocessors * gpu.resident_blocks(volume(launch.block), launch.shared_bytes);
  const Word room = std::max<Word>(1, resident_blocks / volume(launch.cluster));
  for (;;) {
    while (!ready.empty()) {
      // Favouring the newly woken lets one warp run far ahead of the others, as on hardware.
      const size_t among = choose(64) ? std::min<size_t>(ready.size(), 32) : ready.size();
      resume(*take(ready, ready.size() - 1 - choose(among)));
    }
    if (!transfers.empty()) {
      take(transfers, choose(transfers.size()))();
      continue;
    }
    std::erase_if(resident, [](const auto& cluster) { return cluster->live_threads == 0; });
    if (!previous_kernel_ended && admitted > 0) return;
    // Clusters run one after another, unless one keeps polling for another's work.
    const bool needs_company = fruitless_polls > 1 && resident.size() < room;
    if (admitted < clusters && (resident.empty() || needs_company)) {
      admit_cluster();
    } else if (resident.empty()) {
      return check_margins();
    } else if (polling.empty() || ++fruitless_polls > MOST_FRUITLESS_POLLS) {
      fail(LAUNCH_FAILED, describe_deadlock());
    } else {
      std::swap(ready, polling);
    }
  }
} catch (const Failure& failure) {
  fail(LAUNCH_FAILED, "kernel `" + launch.name + "`: " + failure.reason);
}

void Grid::admit_cluster() {
  const Dim3 shape = launch.cluster, size = launch.block;
  const unsigned threads = volume(size);
  Cluster& cluster = *resident.emplace_back(std::make_unique<Cluster>());
  cluster.number = (first_cluster + admitted++ * cluster_step) % clusters;
  cluster.blocks = std::vector<Block>(volume(shape));
  cluster.live_threads = threads * volume(shape);
  const Dim3 at = unravel(
      cluster.number, {launch.grid.x / shape.x, launch.grid.y / shape.y, launch.grid.z / shape.z});
  for (unsigned rank = 0; rank < cluster.blocks.size(); ++rank) {
    Block& block = cluster.blocks[rank];
    block.cluster = &cluster;
    block.rank = rank;
    block.live_threads = threads;
    block.threads.resize(threads);
    const Dim3 within = unravel(rank, shape);
    const Dim3 block_index = {at.x * shape.x + within.x, at.y * shape.y + within.y,
                              at.z * shape.z + within.z};
    for (unsigned index = 0; index < threads; ++index) {
      Thread& thread = block.threads[index];
      const Dim3 thread_index = size.x == threads ? Dim3{index, 0, 0} : unravel(index, size);
      thread.place = {thread_index, block_index, size, launch.grid, index & (gpu.wave_size - 1)};
      thread.block = &block;
      thread.index = index;
      block.live[index / 32] |= 1u << index % 32;
      ready.push_back(&thread);
    }
    add_shared_region(block, nullptr, launch.shared_bytes, 1024);
  }
  // Start from any warp, not always the last.
  std::rotate(ready.begin(), ready.begin() + choose(ready.size()), ready.end());
  fruitless_polls = 0;
}

void Grid::resume(Thread& thread) {
  if (!thread.stack)
    thread.stack_pointer = prepare_stack(thread.stack = take_stack(), enter_thread);
  self = &thread;
  place = &thread.place;
  thread.awaited = nullptr;
  ++device_clock;
  in_kernel = true;
  emulator_switch(&scheduler_stack_pointer, thread.stack_pointer);
  in_kernel = false;
  if (!thread_fault.empty())
    fail(LAUNCH_FAILED, name_of(thread) + ": " + std::exchange(thread_fault, {}));
  if (!thread.awaited) retire(thread);
}

void Grid::retire(Thread& thread) {
  return_stack(std::exchange(thread.stack, nullptr));
  if (thread.bulk_stores) thread.bulk_stores->complete(thread.bulk_stores->issued());
  Block& block = *thread.block;
  block.live[thread.index / 32] &= ~(1u << thread.index % 32);
  --block.live_threads;
  --block.cluster->live_threads;
  fruitless_polls = 0;
  stop_expecting(thread);
  if (block.live_threads > 0) return;
  FAULT_UNLESS(block.incoming_transfers == 0,
               "%s: its block ends with copies still on their way to it", name_of(thread).c_str());
  check_shared_margins(block);
}

void Grid::wait_in(std::vector<Thread*>& waiters, const char* awaited, unsigned first,
                   unsigned second) {
  waiters.push_back(self);
  self->awaited = awaited;
  self->awaited_details[0] = first;
  self->awaited_details[1] = second;
  leave_thread();
}

void Grid::wake(std::vector<Thread*>& waiters) {
  if (waiters.empty()) return;
  const auto middle = waiters.begin() + choose(waiters.size());
  ready.insert(ready.end(), middle, waiters.end());
  ready.insert(ready.end(), waiters.begin(), middle);
  waiters.clear();
}

void Grid::poll() { wait_in(polling, "a change in memory"); }

void Grid::wait_for_previous_kernel() {
  if (!previous_kernel_ended) wait_in(early, "the previous kernel");
}

void Grid::transfer(Block& destination, std::function<void()> arrive) {
  ++destination.incoming_transfers;
  transfers.push_back([&destination, arrive = std::move(arrive)] {
    --destination.incoming_transfers;
    arrive();
  });
}

std::string Grid::describe_deadlock() const {
  std::string report = "deadlock";
  for (const Block& block : resident.front()->blocks) {
    std::string previous;
    for (const Thread& thread : block.threads) {
      const auto [first, second] = thread.awaited_details;
      const std::string state =
          thread.awaited ? "waiting for " + format(thread.awaited, first, second) : "ended";
      if (state != previous) report += "\n  from " + name_of(thread) + ": " + state;
      previous = state;
    }
    for (const auto& [offset, barrier] : block.memory_barriers) {
      report += format("\n  mbarrier %#x: phase %u lacks %d of %d arrivals and %d bytes", offset,
                       barrier.phase, barrier.pending, barrier.expected, barrier.pending_bytes);
    }
  }
  return report;
}

void poll() { grid->poll(); }
void trap() { fail(LAUNCH_FAILED, "a trap"); }
Word nanoseconds() { return device_clock; }

}  // namespace emulator
