// Sets up the barriers, and gives each warp its role.

template <class Knobs, class Sums, class Epilogue>
DEVICE void consume(const Params& p, Layout<Knobs> shared, const Schedule<Knobs, Epilogue>& schedule, int warp) {
  constexpr u32 TURNS = Knobs::ALTERNATE ? Knobs::CONSUMERS : 1;
  const u32 own_turn = warp / 4 % TURNS;
  const int warp_in_tile = Knobs::ALTERNATE ? warp % 4 : warp;
  const Stages<Knobs> stages = {shared, u32(warp_in_tile / 4 * Knobs::SLABS * 64)};
  u32 number = schedule.first + own_turn * schedule.stride;
  Tile tile = schedule[number];
  wait_for_inputs();
  for (u32 round = 0; Knobs::ONE_TILE || number < schedule.count; ++round) {
    Sums epilogue(p, tile, warp_in_tile, schedule.rank);
    // Moments are merged while the consumer waits anyway, unless they would crowd out its sums.
    constexpr bool MERGES_EARLY = Knobs::ALTERNATE || Knobs::SPARE_REGISTERS < 2 * Knobs::SLABS * Epilogue::MERGED_PARTS;
    const auto merge = [&] { UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) epilogue.moments[slab].merge(p); };
    if constexpr (MERGES_EARLY) merge();
    if constexpr (Knobs::ALTERNATE) barrier_wait(shared.turn(own_turn), (round + 1 + own_turn) % 2);
    const auto once_issued = [&] {
      if (Knobs::ALTERNATE && threadIdx.x % WARP == 0) barrier_arrive(shared.turn(own_turn ^ 1));
      if constexpr (!MERGES_EARLY) merge();
    };
    f32 sums[Knobs::SLABS][Knobs::COLUMNS / 2];
    const u32 step = (round * TURNS + own_turn) * schedule.slices;
    if constexpr (Layout<Knobs>::PLANES == 2) accumulate_floats<Knobs>(sums, stages, step, schedule.slices, once_issued);
    else accumulate_halves<Knobs>(sums, stages, step, schedule.slices, once_issued);
    epilogue.finish(p, shared, sums);
    if (Knobs::ONE_TILE) break;
    tile = schedule[number += TURNS * schedule.stride];
  }
}

template <class Knobs, class Loader, class Epilogue> DEVICE void hopper_contraction(const Params& p) {
  typedef Layout<Knobs> Shared;
  constexpr int CONSUMER_WARPS = 4 * Knobs::CONSUMERS;
  launch_dependents();
  const Shared shared = {shared_address(dynamic_shared())};
  const Schedule<Knobs, Epilogue> schedule(p);
  const int warp = uniform_warp();
  if (warp == 0 && elect()) {
    UNROLL for (int stage = 0; stage < Knobs::STAGES; ++stage) barrier_init(shared.filled(stage), 1 + Loader::ARRIVALS);
    barrier_publish();
  } else if (warp == 1 && elect()) {
    UNROLL for (int stage = 0; stage < Knobs::STAGES; ++stage) barrier_init(shared.emptied(stage), 4 * Shared::SHARING * Shared::PAIR);
    barrier_publish();
  } else if (warp == 2 && elect()) {
    if constexpr (Knobs::ALTERNATE) barrier_init(shared.turn(0), 4), barrier_init(shared.turn(1), 4);
    if constexpr (Knobs::SPLIT > 1) {
      barrier_init(shared.partials_arrived(), 1);
      barrier_expect(shared.partials_arrived(), SplitSums<Knobs, Epilogue>::incoming_bytes(schedule.rank));
    }
    barrier_publish();
  } else if (warp == CONSUMER_WARPS && elect()) {
    prefetch_map(Knobs::right_map(p));
    Loader::prepare(p);
  }
  __syncthreads();
  if constexpr (Shared::CLUSTER > 1) cluster_arrive();
  if constexpr (Shared::PAIR > 1) cluster_wait();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (Knobs::PRODUCER_REGISTERS > 0) shrink_registers<Knobs::PRODUCER_REGISTERS>();
    const bool leads = warp == CONSUMER_WARPS;
    if (Knobs::GATHER || (leads && elect())) produce<Knobs, Loader>(p, shared, schedule, leads);
    if constexpr (Knobs::SPLIT > 1) cluster_wait();
  } else {
    if constexpr (Knobs::PRODUCER_REGISTERS > 0) grow_registers<Knobs::CONSUMER_REGISTERS>();
    if constexpr (Knobs::SPLIT > 1) {
      cluster_wait();
      consume<Knobs, SplitSums<Knobs, Epilogue>>(p, shared, schedule, warp);
    } else if constexpr (Knobs::UNALIGNED) {
      consume<Knobs, UnalignedSums<Knobs, Epilogue>>(p, shared, schedule, warp);
    } else {
      consume<Knobs, WholeSums<Knobs, Epilogue>>(p, shared, schedule, warp);
    }
  }
  // A block stays until its partner has received what it multicast.
  if constexpr (Shared::PAIR > 1 && !Shared::REUSED) cluster_arrive(), cluster_wait();
}
