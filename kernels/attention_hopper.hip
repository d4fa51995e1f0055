// Attention on Hopper's matrix cores.
//
// One thread has the copy engine fill rings in shared memory, of queries and of keys with their
// values, and runs ahead into the block's next items. `GROUPS` warpgroups take 64 queries each, and
// one's softmax hides under another's products. When items are too few to fill the device, a cluster
// of `RANKS` blocks takes only one, and the `TEAMS` warpgroups of all its blocks deal out the tiles.

constexpr int GROUP_ROWS = 64, STEP_BYTES = 32;

// A matrix in shared memory, as panels of 128 bytes' width, one after another.
template <class Element, int ROWS, int COLUMNS> struct Panels {
  // Small 16-bit heads take half of that, as the copy engine is slow to fill rows up with zeros.
  static constexpr int ROW = sizeof(Element) == 2 && COLUMNS <= 32 ? ROW_BYTES / 2 : ROW_BYTES;
  static constexpr int WIDTH = ROW / sizeof(Element), COUNT = (COLUMNS + WIDTH - 1) / WIDTH;
  static constexpr int PANEL_BYTES = ROWS * ROW, BYTES = COUNT * PANEL_BYTES;
  // The instructions that it takes to multiply along a row.
  static constexpr int STEPS = (COLUMNS * sizeof(Element) + STEP_BYTES - 1) / STEP_BYTES;

  u8 bytes[BYTES];

  DEVICE u32 address() const { return shared_address(bytes); }
  DEVICE u64 descriptor(int step, int first_row = 0) const {
    return matrix_descriptor<ROW>(address() + first_row * ROW) + (step / 4 * PANEL_BYTES + step % 4 * STEP_BYTES) / 16;
  }
  // The place of a full row's chunk of 16 bytes.
  static DEVICE u32 offset(int row, int chunk) { return chunk / 8 * PANEL_BYTES + swizzled(row, chunk % 8); }
};

// A tensor for the copy engine, which has no strides of zero: a broadcast axis has one entry.
struct Mapped {
  const TensorMap& map;
  bool has_batches, has_heads;
  uindex_t sharers;

  template <class Matrix> DEVICE void load(Matrix& to, const Item& item, index_t row, const u64& barrier) const {
    barrier_expect(shared_address(&barrier), Matrix::BYTES);
    UNROLL for (int panel = 0; panel < Matrix::COUNT; ++panel)
      load_tile(to.address() + panel * Matrix::PANEL_BYTES, map, shared_address(&barrier), panel * Matrix::WIDTH,
                int(row), has_heads ? int(item.head / sharers) : 0, has_batches ? int(item.batch) : 0);
  }
};

// A place in a ring whose barriers are arrays.
template <int STAGES> struct Turn : RingPlace<STAGES> {
  using RingPlace<STAGES>::slot, RingPlace<STAGES>::lap;

  DEVICE void await_full(const u64 (&barriers)[STAGES]) const { barrier_wait(shared_address(&barriers[slot]), lap); }
  DEVICE void await_free(const u64 (&barriers)[STAGES]) const { barrier_wait(shared_address(&barriers[slot]), lap ^ 1); }
  // For a warp whose products have read the slot.
  DEVICE void release(const u64 (&barriers)[STAGES]) const {
    if (threadIdx.x % WARP == 0) barrier_arrive(shared_address(&barriers[slot]));
  }
};

// Left alone, warpgroups fall into step, and the matrix cores idle while all take exponentials.
// So they take them in turns, passing a baton round through hardware barriers.
template <int GROUPS> struct GroupBaton {
  static constexpr u32 FIRST_BARRIER = 8, THREADS = 2 * WARPGROUP;
  u32 group;

  DEVICE void start() const {
    if (GROUPS > 1 && group == GROUPS - 1) named_arrive(FIRST_BARRIER, THREADS);
  }
  DEVICE void take() const {
    if (GROUPS > 1) named_sync(FIRST_BARRIER + group, THREADS);
  }
  // Weights never add up to -1, but asking keeps the assembler from passing before they are known.
  DEVICE void pass_after(const f32 (&sums)[4]) const {
    const bool never = reinterpret<u32>(sums[0] + sums[1] + (sums[2] + sums[3])) == reinterpret<u32>(-1.0f);
    if (GROUPS > 1) named_arrive(FIRST_BARRIER + (group + 1) % GROUPS + never, THREADS);
  }
  DEVICE void finish() const {
    if (group == 0) take();
  }
};

// The two products for 16-bit floats, straight from the rings.
template <class Element, class Config> struct HalfProducts {
  typedef Panels<Element, Config::ROWS, Config::KEY_WIDTH> Queries;
  typedef Panels<Element, Config::KEYS, Config::KEY_WIDTH> Keys;
  typedef Panels<Element, Config::KEYS, Config::VALUE_WIDTH> Values;
  typedef GroupBaton<Config::GROUPS> Baton;
  static constexpr int SCRATCH_BYTES = 0;

  const Queries& queries;
  const int first_row;

  DEVICE HalfProducts(const Queries& queries, int warp, u8*, int) : queries(queries), first_row(warp / 4 * GROUP_ROWS) {}

  DEVICE void take_queries() {}

  DEVICE void start_scores(f32 (&scores)[Config::KEYS / 2], const Keys& keys) {
    multiply_begin();
    UNROLL for (int step = 0; step < Keys::STEPS; ++step)
      multiply<Element, Config::KEYS>(scores, queries.descriptor(step, first_row), keys.descriptor(step), step > 0);
    multiply_commit();
  }

  template <class Await> DEVICE void prepare_values(const Values&, Await) {}

  template <int SUMS, class Await>
  DEVICE void add_values(f32 (&sums)[SUMS], const f32 (&weights)[Config::KEYS / 2], const Values& values, Await await_values) {
    constexpr int STEPS = Config::KEYS / 16;
    u32 words[STEPS][4];
    FOR_HELD(4 * STEPS) {
      const f32 pair[2] = {weights[2 * i], weights[2 * i + 1]};
      words[i / 4][i % 4] = pack<Element>(pair).word[0];
    }
    await_values();
    FOR_HELD(STEPS) pin(words[i]);
    pin(sums);
    multiply_begin();
    const u64 first = matrix_descriptor<Values::ROW>(values.address(), Values::PANEL_BYTES);
    FOR_HELD(STEPS) multiply<Element, 2 * SUMS, true>(sums, words[i], first + i * Values::ROW, true);
    multiply_commit();
    multiply_wait<0>();
    pin(sums);
  }
};

// How teams hand their softmaxes over. The 16 rows of warp w go to the first team of block w % `RANKS`.
template <class Problem> struct alignas(16) Handover {
  static constexpr int RANKS = Problem::Config::RANKS, OTHERS = RANKS * Problem::Config::TEAMS - 1;
  static constexpr int OWNED = 4 / RANKS, FOURS = sizeof(Softmax<Problem>) / 16;

  f32 handed[OWNED][greatest(OTHERS, 1)][OTHERS > 0 ? FOURS : 1][OTHERS > 0 ? WARP : 1][4];
  u64 full[OWNED];

  DEVICE void init_barriers() {
    if constexpr (OTHERS > 0) FOR_HELD(OWNED) {
      barrier_init(shared_address(&full[i]), RANKS > 1 ? 1 : OTHERS * WARP);
      if constexpr (RANKS > 1) barrier_expect(shared_address(&full[i]), sizeof(handed[i]));
    }
  }

  // Gives whether this warp now holds the softmax over all keys.
  DEVICE bool gather(Softmax<Problem>& softmax, int rank, int team, int warp) {
    const int owner = warp % RANKS, source = team * RANKS + (rank ^ owner), own_lane = threadIdx.x % WARP;
    const u32 barrier = shared_address(&full[warp / RANKS]);
    auto& places = handed[warp / RANKS];
    if (source > 0) {
      FOR_HELD(FOURS) {
        const f32* four = reinterpret_cast<const f32*>(&softmax) + 4 * i;
        f32* const to = places[source - 1][i][own_lane];
        const auto packed = pack<f32, 4>({four[0], four[1], four[2], four[3]});
        if constexpr (RANKS > 1) send_to(owner, shared_address(to), barrier, packed.word);
        else store<4>(to, packed);
      }
      if constexpr (RANKS == 1) barrier_arrive(barrier);
      return false;
    }
    barrier_wait(barrier, 0);
    Softmax<Problem> others[OTHERS];
    UNROLL for (int other = 0; other < OTHERS; ++other) FOR_HELD(FOURS) {
      const auto four = load<4, 4>(places[other][i][own_lane]);
      FOR_LANES(4) reinterpret_cast<f32*>(&others[other])[4 * i + lane] = four[lane];
    }
    softmax.merge(others);
    return true;
  }
};

template <class Problem, class Products> struct Rings {
  typedef typename Problem::Config Config;
  static constexpr int TEAM_WARPS = 4 * Config::GROUPS, RANKS = Config::RANKS;

  typename Products::Queries queries[Config::QUERY_STAGES];
  typename Products::Keys keys[Config::TEAMS][Config::STAGES];
  typename Products::Values values[Config::TEAMS][Config::STAGES];
  u8 scratch[Config::TEAMS][greatest(Products::SCRATCH_BYTES, 16)];
  Handover<Problem> handover;
  u64 queries_full[Config::QUERY_STAGES], queries_free[Config::QUERY_STAGES];
  struct { u64 keys_full[Config::STAGES], values_full[Config::STAGES], free[Config::STAGES]; } tiles[Config::TEAMS];

  DEVICE void init_barriers() {
    FOR_HELD(Config::QUERY_STAGES) {
      barrier_init(shared_address(&queries_full[i]), 1);
      barrier_init(shared_address(&queries_free[i]), TEAM_WARPS);
    }
    UNROLL for (auto& ring : tiles) FOR_HELD(Config::STAGES) {
      barrier_init(shared_address(&ring.keys_full[i]), 1);
      barrier_init(shared_address(&ring.values_full[i]), 1);
      barrier_init(shared_address(&ring.free[i]), TEAM_WARPS);
    }
    handover.init_barriers();
    barrier_publish();
  }

  // In a round each team takes one tile. The first loads all, so as not to wait for the summary.
  static constexpr int ROUND_KEYS = RANKS * Config::TEAMS * Config::KEYS;
  static DEVICE int rank() { return blockIdx.x % RANKS; }
  static DEVICE int place_in_round(int team) { return (team * RANKS + rank()) * Config::KEYS; }

  template <class Visit> static DEVICE void for_each_item(const Problem& a, Visit visit) {
    if constexpr (!Config::IS_PERSISTENT) {
      // Later queries go first: under a causal mask they take longest.
      const uindex_t number = blockIdx.x / RANKS, matrices = a.batches * a.heads;
      return visit(a.item(number % matrices, a.query_blocks() - 1 - number / matrices));
    }
    const auto numbered = [&](uindex_t number) {
      number = least<uindex_t>(number, a.items() - 1);
      return a.item(a.backwards ? a.items() - 1 - number : number);
    };
    Item item = numbered(blockIdx.x);
    for (uindex_t number = blockIdx.x; number < a.items();) {
      const Item next = numbered(number += gridDim.x);
      visit(item);
      item = next;
    }
  }

  DEVICE void produce(const Problem& a, const Mapped& q, const Mapped& k, const Mapped& v) {
    Turn<Config::QUERY_STAGES> query_turn;
    Turn<Config::STAGES> turns[Config::TEAMS];
    for_each_item(a, [&](const Item& item) {
      if constexpr (Config::IS_PERSISTENT) query_turn.await_free(queries_free);
      q.load(queries[query_turn.slot], item, item.first_query, queries_full[query_turn.slot]);
      query_turn.advance();
      const auto load_round = [&](index_t start, bool is_first) {
        UNROLL for (int team = 0; team < Config::TEAMS; ++team) {
          const index_t first_key = start + place_in_round(team);
          if (first_key >= a.keys || !(is_first || a.is_needed(item, first_key))) continue;
          const u32 slot = turns[team].slot;
          if (Config::IS_PERSISTENT || !is_first) turns[team].await_free(tiles[team].free);
          k.load(keys[team][slot], item, first_key, tiles[team].keys_full[slot]);
          v.load(values[team][slot], item, first_key, tiles[team].values_full[slot]);
          turns[team].advance();
        }
      };
      load_round(0, true);
      KEEP_LOOP for (index_t start = ROUND_KEYS; start < a.keys; start += ROUND_KEYS) load_round(start, false);
    });
  }

  // `warp` counts within the team.
  DEVICE void consume(const Problem& a, int team, int warp) {
    Turn<Config::QUERY_STAGES> query_turn;
    Turn<Config::STAGES> turn;
    const typename Products::Baton baton = {u32(warp / 4)};
    baton.start();
    for_each_item(a, [&](const Item& item) {
      const index_t first_row = item.first_query + warp * WARP_ROWS;
      Softmax<Problem> softmax;
      Products products(queries[query_turn.slot], warp, scratch[team], team);
      KEEP_LOOP for (index_t start = 0; start < a.keys; start += ROUND_KEYS) {
        const index_t first_key = start + place_in_round(team);
        if (first_key >= a.keys) break;
        const bool is_needed = (start == 0 && ROUND_KEYS == Config::KEYS) || a.is_needed(item, first_key);
        if (start > 0 && !is_needed) continue;
        const Bias<Problem> bias(a, item, first_row, first_key);
        if (start == 0) query_turn.await_full(queries_full), products.take_queries();
        const auto await_values = [&] { turn.await_full(tiles[team].values_full); };
        turn.await_full(tiles[team].keys_full);
        if (is_needed) {
          f32 scores[Config::KEYS / 2];
          products.start_scores(scores, keys[team][turn.slot]);
          products.prepare_values(values[team][turn.slot], await_values);
          multiply_wait<0>();
          pin(scores);
          softmax.weigh(a, scores, bias, first_key, start == 0, baton);
          products.add_values(softmax.sums, scores, values[team][turn.slot], await_values);
        } else await_values();
        turn.release(tiles[team].free);
        turn.advance();
      }
      // A block must not end, nor a slot be freed, while a copy is on its way.
      if (place_in_round(team) >= a.keys) query_turn.await_full(queries_full);
      if constexpr (Config::IS_PERSISTENT) query_turn.release(queries_free);
      query_turn.advance();
      if constexpr (ROUND_KEYS > Config::KEYS) {
        if (!handover.gather(softmax, rank(), team, warp)) return;
      }
      softmax.store_rows(a, item, first_row);
    });
    baton.finish();
  }
};

template <template <class, class> class Products, class Problem>
DEVICE void hopper_attention(const Problem& a, const Mapped& q, const Mapped& k, const Mapped& v) {
  typedef typename Problem::Config Config;
  typedef Rings<Problem, Products<typename Problem::Element, Config>> Shared;
  constexpr int TEAM_WARPS = Shared::TEAM_WARPS, CONSUMERS = Config::TEAMS * TEAM_WARPS;
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES, "the rings do not fit");
  static_assert(Config::RANKS * Config::TEAMS == 1 || (Config::GROUPS == 1 && !Config::IS_PERSISTENT),
                "a team is one warpgroup with one item");
  launch_dependents();
  Shared& rings = *reinterpret_cast<Shared*>(dynamic_shared());
  const int warp = uniform_warp();
  const bool is_producer = threadIdx.x == CONSUMERS * WARP;
  if (is_producer) {
    prefetch_map(q.map), prefetch_map(k.map), prefetch_map(v.map);
    rings.init_barriers();
  }
  __syncthreads();
  if constexpr (Config::RANKS > 1) cluster_arrive(), cluster_wait();
  if (warp >= CONSUMERS) {
    if constexpr (Config::REGISTERS > 0) shrink_registers<32>();
    wait_for_inputs();
    if (is_producer) rings.produce(a, q, k, v);
  } else {
    if constexpr (Config::REGISTERS > 0) grow_registers<Config::REGISTERS>();
    wait_for_inputs();
    if constexpr (Config::TEAMS == 1) rings.consume(a, 0, warp);
    else rings.consume(a, warp / TEAM_WARPS, warp % TEAM_WARPS);
  }
}
