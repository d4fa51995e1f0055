#include "machine/sync.h"

namespace emulator {
namespace {

void release_if_complete(Barrier& barrier, const Block& block) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ?: block.live_threads)) return;
  barrier.result = barrier.votes;
  ++barrier.phase;
  barrier.arrived = barrier.votes = 0;
  grid->wake(barrier.waiters);
}

void release_if_complete(Cluster& cluster) {
  if (cluster.arrived == 0 || cluster.arrived < cluster.live_threads) return;
  cluster.arrived = 0;
  ++cluster.phase;
  grid->wake(cluster.waiters);
}

unsigned live_members(const Block& block, Group group) {
  unsigned members = 0;
  for (unsigned lane = 0; lane < group.count; lane += 32) {
    members +=
        std::popcount(block.live[(group.first + lane) / 32] & uint32_t(group.mask >> lane % 64));
  }
  return members;
}

// Runs a meeting's work and dismisses it. `last` is a member that has not had to wait.
void hold(std::vector<Meeting>& meetings, size_t index, const Thread* last) {
  Meeting meeting = take(meetings, index);
  void* contributions[128];
  std::fill_n(contributions, meeting.group.count, nullptr);
  for (const Thread* member : meeting.waiters)
    contributions[member->index - meeting.group.first] = member->contribution;
  if (last) contributions[last->index - meeting.group.first] = last->contribution;
  (*meeting.work)(contributions);
  grid->wake(meeting.waiters);
}

}  // namespace

void arrive_at_barrier(unsigned number, unsigned expected, bool waits) {
  Block& block = *self->block;
  FAULT_UNLESS(number < block.barriers.size(), "barrier %u does not exist", number);
  FAULT_UNLESS(expected % 32 == 0, "barrier %u counts %u threads, which are not whole warps",
               number, expected);
  Barrier& barrier = block.barriers[number];
  // Hardware counts whole warps, so a warp arrives as one.
  unsigned awaited_phase;
  meet(group_of(32), "its warp, at a numbered barrier", &awaited_phase, [&](void* const* lanes) {
    const auto total = [&](unsigned count) { return count ?: block.threads.size(); };
    FAULT_UNLESS(barrier.arrived == 0 || total(barrier.expected) == total(expected),
                 "barrier %u is in use for %zu threads, not %zu", number, total(barrier.expected),
                 total(expected));
    barrier.expected = expected;
    for (unsigned lane = 0; lane < 32; ++lane) {
      if (lanes[lane]) *static_cast<unsigned*>(lanes[lane]) = barrier.phase;
      barrier.arrived += lanes[lane] || expected;
    }
    release_if_complete(barrier, block);
  });
  if (waits && barrier.phase == awaited_phase) grid->wait_in(barrier.waiters, "barrier %u", number);
}

unsigned sync_block(bool vote) {
  Barrier& barrier = self->block->barriers[0];
  FAULT_UNLESS(barrier.arrived == 0 || barrier.expected % self->block->threads.size() == 0,
               "barrier 0 is in use for %u threads, not the whole block", barrier.expected);
  barrier.expected = 0;
  ++barrier.arrived;
  barrier.votes += vote;
  release_if_complete(barrier, *self->block);
  if (barrier.arrived > 0) grid->wait_in(barrier.waiters, "the block's barrier");
  return barrier.result;
}

void arrive_at_cluster() {
  Cluster& cluster = *self->block->cluster;
  FAULT_UNLESS(self->cluster_arrivals++ == cluster.phase,
               "a second arrival at the cluster's barrier without a wait");
  ++cluster.arrived;
  release_if_complete(cluster);
}

void wait_for_cluster() {
  Cluster& cluster = *self->block->cluster;
  if (self->cluster_arrivals > cluster.phase)
    grid->wait_in(cluster.waiters, "the cluster's barrier");
}

void meet(Group group, const char* instruction, void* contribution, const Collective& work) {
  std::vector<Meeting>& meetings = self->block->meetings[group.first / 32];
  size_t index = 0;
  while (index < meetings.size() &&
         (meetings[index].group != group || meetings[index].instruction != instruction))
    ++index;
  if (index == meetings.size())
    meetings.emplace_back(group, instruction, &work).waiters.reserve(group.count);
  self->contribution = contribution;
  if (meetings[index].waiters.size() + 1 < live_members(*self->block, group)) {
    grid->wait_in(meetings[index].waiters, instruction);
  } else {
    hold(meetings, index, self);
  }
}

void stop_expecting(const Thread& ended) {
  Block& block = *ended.block;
  release_if_complete(block.barriers[0], block);
  if (ended.cluster_arrivals > block.cluster->phase) --block.cluster->arrived;
  release_if_complete(*block.cluster);
  // A group of up to 128 threads starts no earlier than its warpgroup.
  for (unsigned warp = ended.index / 128 * 4; warp <= ended.index / 32; ++warp) {
    std::vector<Meeting>& meetings = block.meetings[warp];
    for (size_t index = meetings.size(); index-- > 0;) {
      if (meetings[index].waiters.size() >= live_members(block, meetings[index].group))
        hold(meetings, index, nullptr);
    }
  }
}

namespace {

Group lanes_of_wave(Word lanes) {
  FAULT_UNLESS(lanes >> place->lane & 1, "lane %u is missing from its own mask %#llx", place->lane,
               lanes);
  return {self->index - place->lane, gpu.wave_size, lanes};
}

}  // namespace

unsigned shuffle(Word lanes, unsigned word, unsigned source_lane) {
  struct Request {
    unsigned word, source_lane, result;
  } request = {word, source_lane, 0};
  meet(lanes_of_wave(lanes), "its wave, at a shuffle", &request, [](void* const* contributions) {
    const auto requests = reinterpret_cast<Request* const*>(contributions);
    for (unsigned lane = 0; lane < gpu.wave_size; ++lane) {
      if (!requests[lane]) continue;
      const Request* source = requests[requests[lane]->source_lane];
      requests[lane]->result = source ? source->word : ~0u;
    }
  });
  return request.result;
}

Word ballot(Word lanes, bool vote) {
  Word votes = vote;
  meet(lanes_of_wave(lanes), "its wave, at a vote or a wave barrier", &votes,
       [](void* const* contributions) {
         const auto voters = reinterpret_cast<Word* const*>(contributions);
         Word all = 0;
         for (unsigned lane = 0; lane < gpu.wave_size; ++lane)
           all |= voters[lane] ? *voters[lane] << lane : 0;
         for (unsigned lane = 0; lane < gpu.wave_size; ++lane)
           if (voters[lane]) *voters[lane] = all;
       });
  return votes;
}

}  // namespace emulator
