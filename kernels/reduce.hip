// Regions with reductions, whose reduced loops are the columns.
//
// `Body` is generated. It makes `PASSES` passes over a row, each of which may use the `Totals` of
// those before and what is `Derived` from them, and then stores. Its lanes lie along the columns (a
// softmax), or, with `LANES_ARE_ROWS`, along the rows (pooling), where each has its own totals.
//
// `Shape::PARTS` threads share a row. Each holds `Shape::ITEMS` packs at a time; with `Shape::HOLDS`
// those cover the row, which is then read only once.

// `Peers` merges the totals of blocks that share rows within one launch.
struct NoPeers {
  template <int PASS, class Reduction> DEVICE void merge(Reduction&) {}
};

template <class Body, class Shape, class Peers = NoPeers> struct Reduction {
  typedef typename Body::Totals Totals;
  static constexpr bool ACROSS = Body::LANES_ARE_ROWS;
  static constexpr int PARTS = Shape::PARTS, ITEMS = Shape::ITEMS, SLOTS = Shape::THREADS / PARTS;
  static constexpr int ROW_LANES = ACROSS ? Body::LANES : 1, COLUMN_LANES = ACROSS ? 1 : Body::LANES;
  static constexpr int STEP = PARTS * COLUMN_LANES;
  // Neighbouring threads take neighbouring lanes, so parts are this many threads apart.
  static constexpr int PART_STRIDE = ACROSS ? SLOTS : 1;
  static constexpr int PARTS_IN_WARP = PART_STRIDE >= WARP ? 1 : PARTS < WARP / PART_STRIDE ? PARTS : WARP / PART_STRIDE;
  static constexpr int WARPS = PARTS / PARTS_IN_WARP;

  const Params& p;
  int slot, part;
  index_t row_number, begin, end;
  bool is_real;
  typename Body::Row row;
  typename Body::RowInputs row_inputs;
  typename Body::Inputs inputs[ITEMS];
  Totals totals;
  typename Body::Derived derived;
  Peers peers;

  // A block takes the columns of one of `slices` slices.
  template <class Wait> DEVICE Reduction(const Params& p, index_t block, int slice, int slices, Wait wait) : p(p) {
    slot = ACROSS ? threadIdx.x % SLOTS : threadIdx.x / PARTS;
    part = ACROSS ? threadIdx.x / SLOTS : threadIdx.x % PARTS;
    // Threads past the last row repeat it, as they must reach the barriers, and store nothing.
    const index_t wanted = (block * SLOTS + slot) * ROW_LANES;
    is_real = wanted < Body::rows(p);
    row_number = least(wanted, Body::rows(p) - ROW_LANES);
    row = Body::locate(p, row_number);
    const index_t length = slices == 1 ? Body::columns(p) : ceil_div<index_t>(Body::columns(p), slices * STEP) * STEP;
    begin = slice * length + part * COLUMN_LANES;
    end = least(slice * length + length, Body::columns(p));
    totals = Body::start();

    Body::prefetch_row(p, row, 0, row_inputs);
    if constexpr (Shape::HOLDS) prefetch(begin);
    wait();
    Body::fetch_row(p, row, 0, row_inputs);
    if constexpr (Shape::HOLDS) fetch(begin);
    Body::derive(p, Tag<0>{}, row, 0, row_inputs, totals, derived);
  }

  DEVICE bool has(index_t first, int item) const {
    return Shape::IS_EXACT || (item == 0 && !Shape::HOLDS) || first + item * STEP < end;
  }

  // Items past the end repeat the last one. Without branches all loads are in flight together, and
  // later passes reuse the arithmetic of earlier ones.
  DEVICE index_t column_of(index_t first, int item) const {
    return has(first, item) ? first + item * STEP : end - COLUMN_LANES;
  }

  DEVICE void prefetch(index_t first) {
    UNROLL for (int item = 0; item < ITEMS; ++item) Body::prefetch(p, row, column_of(first, item), inputs[item]);
  }

  DEVICE void fetch(index_t first) {
    UNROLL for (int item = 0; item < ITEMS; ++item) Body::fetch(p, row, column_of(first, item), inputs[item]);
  }

  template <class Visit> DEVICE void visit_items(index_t first, Visit visit) {
    UNROLL for (int item = 0; item < ITEMS; ++item) visit(has(first, item), column_of(first, item), inputs[item]);
  }

  template <class Visit> DEVICE void for_columns(Visit visit) {
    if constexpr (Shape::HOLDS) visit_items(begin, visit);
    else _Pragma("unroll 1") for (index_t first = begin; first < end; first += ITEMS * STEP) {
      prefetch(first);
      fetch(first);
      visit_items(first, visit);
    }
  }

  template <int PASS> static DEVICE void merge(Totals& into, const Totals& from) {
    Body::each_total(Tag<PASS>{}, into, from, [](auto& total, const auto& other, auto combine) {
      FOR_LANES(ROW_LANES) total[lane] = combine(total[lane], other[lane]);
    });
  }

  // Gives every part the row's totals. The order is fixed, so all get the same bits.
  template <int PASS> DEVICE void combine_parts() {
    UNROLL for (int distance = 1; distance < PARTS_IN_WARP; distance *= 2)
      Body::each_total(Tag<PASS>{}, totals, totals, [=](auto& total, const auto&, auto combine) {
        FOR_LANES(ROW_LANES) total[lane] = combine(total[lane], shuffle(total[lane], distance * PART_STRIDE));
      });
    if constexpr (WARPS > 1) {
      Totals(&partial)[WARPS][SLOTS] = exchange();
      if (PASS > 0) __syncthreads();
      if (part % PARTS_IN_WARP == 0) copy<PASS>(partial[part / PARTS_IN_WARP][slot], totals);
      __syncthreads();
      copy<PASS>(totals, partial[0][slot]);
      UNROLL for (int warp = 1; warp < WARPS; ++warp) merge<PASS>(totals, partial[warp][slot]);
    }
    peers.template merge<PASS>(*this);
    Body::derive(p, Tag<PASS + 1>{}, row, 0, row_inputs, totals, derived);
  }

  static DEVICE auto& exchange() {
    __shared__ Totals partial[WARPS][SLOTS];
    return partial;
  }

  template <int PASS> static DEVICE void copy(Totals& to, const Totals& from) {
    Body::each_total(Tag<PASS>{}, to, from, [](auto& total, const auto& other, auto) {
      FOR_LANES(ROW_LANES) total[lane] = other[lane];
    });
  }

  template <int PASS> DEVICE void accumulate() {
    for_columns([&](bool counts, index_t column, const typename Body::Inputs& held) {
      Totals next = totals;
      Body::accumulate(p, Tag<PASS>{}, row, column, row_inputs, derived, held, next);
      Body::each_total(Tag<PASS>{}, totals, next, [=](auto& total, const auto& updated, auto) {
        FOR_LANES(ROW_LANES) total[lane] = counts ? updated[lane] : total[lane];
      });
    });
    combine_parts<PASS>();
  }

  template <int PASS> DEVICE void accumulate_through() {
    if constexpr (PASS > 0) accumulate_through<PASS - 1>();
    if constexpr (PASS >= 0) accumulate<PASS>();
  }

  // Takes the totals of the passes up to PASS from what each slice found.
  template <int PASS> DEVICE void gather_through(const Totals* found, int slices) {
    if constexpr (PASS > 0) gather_through<PASS - 1>(found, slices);
    if constexpr (PASS >= 0) {
      UNROLL for (int first = 0; first < slices; first += PARTS)
        if (first + part < slices) merge<PASS>(totals, found[place(PASS, first + part, slices)]);
      combine_parts<PASS>();
    }
  }

  DEVICE index_t place(int pass, int slice, int slices) const {
    return (row_number / ROW_LANES * Body::PASSES + pass) * slices + slice;
  }

  DEVICE void finish(bool stores_row) {
    if (!is_real) return;
    if (stores_row && part == 0) Body::finish_row(p, row, 0, row_inputs, derived, totals);
    if constexpr (Body::STORES_POINTS) store_points(p);
  }

  DEVICE void store_points(const Params& to) {
    for_columns([&](bool counts, index_t column, const typename Body::Inputs& held) {
      if (counts) Body::finish(to, row, column, row_inputs, derived, held, totals);
    });
  }
};

template <class Body, class Shape> DEVICE void reduce(const Params& p) {
  launch_dependents();
  Reduction<Body, Shape> reduction(p, blockIdx.x, 0, 1, [] { wait_for_inputs(); });
  reduction.template accumulate_through<Body::PASSES - 1>();
  reduction.finish(true);
}

// For a few long rows: a launch for each pass, in which a block takes one slice of its rows, and one
// more to store. No float atomics are used, so every run gives the same bits.
template <class Body, class Shape, int PASS, int SLICES> DEVICE void reduce_slices(const Params& p, u8* scratch) {
  launch_dependents();
  auto* found = reinterpret_cast<typename Body::Totals*>(scratch);
  Reduction<Body, Shape> reduction(p, blockIdx.x, blockIdx.y, SLICES, [] { wait_for_inputs(); });
  reduction.template gather_through<PASS - 1>(found, SLICES);
  if constexpr (PASS == Body::PASSES) reduction.finish(blockIdx.y == 0);
  else {
    reduction.template accumulate<PASS>();
    if (reduction.is_real && reduction.part == 0)
      reduction.template copy<PASS>(found[reduction.place(PASS, blockIdx.y, SLICES)], reduction.totals);
  }
}
