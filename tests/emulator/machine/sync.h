// The ways in which threads wait for each other. Threads that have ended are not waited for.
#pragma once

#include "machine/grid.h"

namespace emulator {

// Arrives at a block's numbered barrier, which `expected` threads (0 for all) complete.
void arrive_at_barrier(unsigned number, unsigned expected, bool waits);

void arrive_at_cluster();
void wait_for_cluster();

// Waits until the whole group is at `instruction`, then runs `work` once for all.
void meet(Group group, const char* instruction, void* contribution, const Collective& work);

// The `count` threads, from a multiple of `count` on, among which the running one is.
inline Group group_of(unsigned count) { return {self->index / count * count, count}; }

// Releases whoever waited only for a thread that has just ended.
void stop_expecting(const Thread& ended);

}  // namespace emulator
