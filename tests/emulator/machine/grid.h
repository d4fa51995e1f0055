// One launch in progress: its threads, and the scheduler that runs them one at a time, in a seeded
// random order, each until it has to wait.
#pragma once

#include "common.h"

namespace emulator {

struct Block;
struct Cluster;
class Grid;

// Asynchronous operations that complete in order and are waited for in groups. Each completes as
// late as it may, which exposes a missing wait.
class AsyncQueue {
 public:
  void push(std::function<void()> operation) { operations.push_back(std::move(operation)); }
  void commit() { group_ends.push_back(issued()); }
  size_t issued() const { return completed + operations.size(); }
  // Completes all but the newest `kept` groups.
  void wait(size_t kept);
  // Completes the first `count` operations ever pushed.
  void complete(size_t count);

 private:
  std::deque<std::function<void()>> operations;
  std::deque<size_t> group_ends;
  size_t completed = 0;
};

// An empty deque allocates, and most threads never use their queues.
inline AsyncQueue& queue_in(std::unique_ptr<AsyncQueue>& slot) {
  if (!slot) slot = std::make_unique<AsyncQueue>();
  return *slot;
}

struct Thread {
  Place place;
  Block* block;
  unsigned index;
  Byte* stack;
  void* stack_pointer;
  // What it waits for, as a format for two numbers; null while it can run.
  const char* awaited;
  unsigned awaited_details[2];
  // Its part in the meeting that it attends.
  void* contribution;
  unsigned cluster_arrivals;
  std::unique_ptr<AsyncQueue> copies, bulk_stores;
};

struct Barrier {
  // Zero stands for all live threads.
  unsigned expected;
  unsigned arrived, phase, votes, result;
  std::vector<Thread*> waiters;
};

// Threads of a block that execute one instruction together: `count` from `first` on, less any
// whose bit among the first 64 is missing from `mask`.
struct Group {
  unsigned first, count;
  Word mask = ~Word(0);
  bool operator==(const Group&) const = default;
};

// Does the instruction's work, given each member's contribution, or null for an absent one.
using Collective = std::function<void(void* const* contributions)>;

struct Meeting {
  Group group;
  const char* instruction;
  const Collective* work;
  std::vector<Thread*> waiters;
};

struct MemoryBarrier {
  int expected, pending, pending_bytes;
  unsigned phase;
  std::vector<Thread*> waiters;
};

struct SharedRegion {
  const void* site;
  unsigned offset, bytes;
};

struct Block {
  Cluster* cluster;
  unsigned rank, live_threads;
  std::vector<Thread> threads;
  // A bit for each thread that has not returned, 32 to a word.
  std::array<uint32_t, 32> live;
  std::unique_ptr<Byte, void (*)(void*)> shared{nullptr, free};
  // The dynamic region first, then the static ones in the order of their first use.
  std::vector<SharedRegion> regions;
  std::array<Barrier, 16> barriers;
  // By the group's first thread, over 32.
  std::array<std::vector<Meeting>, 32> meetings;
  std::map<unsigned, MemoryBarrier> memory_barriers;
  // For each warpgroup.
  std::array<std::unique_ptr<AsyncQueue>, 8> matrix_products;
  std::array<unsigned, 8> registers_per_thread;
  unsigned incoming_transfers;
};

struct Cluster {
  Word number;
  std::vector<Block> blocks;
  unsigned live_threads, arrived, phase;
  std::vector<Thread*> waiters;
};

struct alignas(64) ParameterLine {
  Byte bytes[64];
};

struct Launch {
  std::string name;
  const Kernel* kernel;
  Dim3 grid, block, cluster;
  unsigned shared_bytes;
  // Whether it may start before the previous kernel has ended.
  bool overlaps;
  std::vector<ParameterLine> parameter;
};

class Grid {
 public:
  explicit Grid(const Launch& launch);
  ~Grid();

  // Runs one cluster as far as it gets while the previous kernel has not run.
  void start_early() { advance(); }
  void finish();

  // The rest is for the running thread.
  void wait_in(std::vector<Thread*>& waiters, const char* awaited, unsigned first = 0,
               unsigned second = 0);
  void wake(std::vector<Thread*>& waiters);
  void poll();
  void wait_for_previous_kernel();
  // Runs `arrive` once no thread can go on without it.
  void transfer(Block& destination, std::function<void()> arrive);

  const Launch& launch;

 private:
  void advance();
  void admit_cluster();
  void resume(Thread& thread);
  void retire(Thread& thread);
  std::string describe_deadlock() const;

  Word clusters, admitted = 0, first_cluster, cluster_step;
  std::vector<std::unique_ptr<Cluster>> resident;
  std::vector<Thread*> ready, polling, early;
  std::vector<std::function<void()>> transfers;
  bool previous_kernel_ended = false;
  unsigned fruitless_polls = 0;
};

inline Grid* grid;
inline Thread* self;
// The emulated time in nanoseconds: it counts scheduling steps, so runs repeat exactly.
inline Word device_clock;

}  // namespace emulator
