// Sets up the barriers, and gives each warp its role.

template <class Knobs, class Sums, class Epilogue>
DEVICE void consume(const Params& p, Layout<Knobs> shared, const Schedule<Knobs, Epilogue>& schedule, int warp) {
  typedef Layout<Knobs> Shared;
  typedef Moments<Knobs, Epilogue> Parts;
  constexpr u32 TURNS = Knobs::ALTERNATE ? Knobs::CONSUMERS : 1;
  // From tile to tile, the epilogue's loads hide among the products, unless those are too few.
  constexpr bool HAS_CHORES = !Knobs::ONE_TILE && Shared::PLANES == 1 && !Knobs::PROMOTES && Shared::SLICES >= (Sums::LOADS > 1 ? 6 : 2);
  constexpr int CHORES = HAS_CHORES ? least(6, 1 + greatest(Sums::LOADS, 1)) : 0;
  // Moments are merged under the products, unless they would crowd out the sums.
  constexpr bool MERGES_FIRST = Knobs::SPARE_REGISTERS < Parts::REGISTERS || (!Knobs::ONE_TILE && CHORES == 0);
  const u32 own_turn = warp / 4 % TURNS;
  const int warp_in_tile = Knobs::ALTERNATE ? warp % 4 : warp, first_row = warp_in_tile / 4 * Knobs::SLABS * 64;
  const auto top_of = [&](u32 number) { return schedule[least(number, schedule.count - 1)].moved(first_row + warp % 4 * 16, 0); };
  Stages<Knobs> stages = {shared, u32(first_row)};
  stages.at.advance(own_turn * schedule.slices);
  u32 number = schedule.first + own_turn * schedule.stride;
  Tile top = top_of(number);
  wait_for_inputs();
  Parts moments;
  moments.load(p, top);
  for (u32 round = 0; Knobs::ONE_TILE || number < schedule.count; ++round) {
    Sums epilogue(top, warp_in_tile, schedule.rank);
    const auto merge = [&] { moments.merge(p, epilogue.statistics); };
    const auto chore = [&](int slice) {
      if (!MERGES_FIRST && slice == 0) merge();
      UNROLL for (int piece = 0; piece < Sums::LOADS; ++piece) if (1 + piece * (CHORES - 1) / Sums::LOADS == slice) epilogue.load(p, piece);
    };
    const auto once_issued = [&] {
      if (Knobs::ALTERNATE && threadIdx.x % WARP == 0) barrier_arrive(shared.turn(own_turn ^ 1));
      if constexpr (!MERGES_FIRST && CHORES == 0) merge();
    };
    if constexpr (CHORES == 0) UNROLL for (int piece = 0; piece < Sums::LOADS; ++piece) epilogue.load(p, piece);
    if constexpr (MERGES_FIRST) merge();
    if constexpr (Knobs::ALTERNATE) barrier_wait(shared.turn(own_turn), (round + 1 + own_turn) % 2);
    typename Epilogue::acc_t sums[Knobs::SLABS][Knobs::COLUMNS / 2];
    if constexpr (Shared::PLANES == 2) accumulate_floats<Knobs>(sums, stages, schedule.slices, once_issued);
    else if constexpr (Knobs::PROMOTES) accumulate_promoting<Knobs>(sums, stages, schedule.slices, once_issued);
    else accumulate_narrow<Knobs, CHORES>(sums, stages, schedule.slices, chore, once_issued);
    epilogue.template finish<Parts::REGISTERS>(p, shared, sums, [&] {
      if constexpr (!Knobs::ONE_TILE) moments.load(p, top = top_of(number += TURNS * schedule.stride));
    });
    if (Knobs::ONE_TILE) break;
    stages.at.advance((TURNS - 1) * schedule.slices);
  }
}

template <class Knobs, class Loader, class Epilogue> DEVICE void hopper_contraction(const Params& p) {
  typedef Layout<Knobs> Shared;
  constexpr int CONSUMER_WARPS = 4 * Knobs::CONSUMERS, FIRST_PRODUCER = CONSUMER_WARPS + 4 * Knobs::SPLITS_RIGHT;
  launch_dependents();
  const Shared shared = {shared_address(dynamic_shared())};
  const Schedule<Knobs, Epilogue> schedule(p);
  const int warp = uniform_warp();
  if (warp == 0 && elect()) {
    UNROLL for (u32 slot = 0; slot < Knobs::STAGES; ++slot) barrier_init(shared.filled({slot}), 1 + Loader::ARRIVALS);
    barrier_publish();
  } else if (warp == 1 && elect()) {
    UNROLL for (u32 slot = 0; slot < Knobs::STAGES; ++slot) barrier_init(shared.emptied({slot}), 4 * Shared::SHARING * Shared::PAIR);
    barrier_publish();
  } else if (warp == 2 && elect()) {
    if constexpr (Knobs::ALTERNATE) barrier_init(shared.turn(0), 4), barrier_init(shared.turn(1), 4);
    if constexpr (Knobs::SPLIT > 1) {
      barrier_init(shared.partials_arrived(), 1);
      barrier_expect(shared.partials_arrived(), SplitSums<Knobs, Epilogue>::incoming_bytes(schedule.rank));
    }
    barrier_publish();
  } else if (Knobs::SPLITS_RIGHT && warp == 3 && elect()) {
    UNROLL for (u32 slot = 0; slot < Knobs::STAGES; ++slot) barrier_init(shared.split({slot}), 4);
    barrier_publish();
  } else if (warp == FIRST_PRODUCER && elect()) {
    prefetch_map(Knobs::right_map(p));
    Loader::prepare(p);
  }
  __syncthreads();
  if constexpr (Shared::CLUSTER > 1) cluster_arrive();
  if constexpr (Shared::PAIR > 1) cluster_wait();

  if (warp >= FIRST_PRODUCER) {
    if constexpr (Knobs::PRODUCER_REGISTERS > 0) shrink_registers<Knobs::PRODUCER_REGISTERS>();
    const bool leads = warp == FIRST_PRODUCER;
    if (Knobs::GATHER || (leads && elect())) produce<Knobs, Loader>(p, shared, schedule, leads);
    if constexpr (Knobs::SPLIT > 1) cluster_wait();
  } else if (Knobs::SPLITS_RIGHT && warp >= CONSUMER_WARPS) {
    if constexpr (Knobs::SPLITS_RIGHT) {
      if constexpr (Knobs::PRODUCER_REGISTERS > 0) shrink_registers<Knobs::SPLITTER_REGISTERS>();
      split_stages(shared, schedule);
    }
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
