// A few rows times a matrix of weights, where all that counts is how fast the weights arrive.
//
// They are packed in the order in which they are read: [tile][chunk][warp][step][unit][lane], each a
// lane's 16 bytes of `mma.sync`'s right operand. A tile is `UNITS` times 8 columns, and a step 32 terms of
// the sum. The warps of a block deal out the depth, and each feeds its own ring of chunks.
//
// A block takes under half of the shared memory. The next such kernel then fills its rings, and asks the
// L2 cache for more, while this one and the small kernels between them run.

template <class Knobs, class Left, class Epilogue> struct Stream {
  typedef typename Knobs::Element Element;
  typedef Pack<Element, 8> Piece;
  static constexpr int WARPS = 8, ROWS = 8, UNITS = Knobs::UNITS, STEPS = Knobs::STEPS, STAGES = Knobs::STAGES;
  static constexpr int COLUMNS = 8 * UNITS, CHUNK_DEPTH = WARPS * STEPS * 32, CHUNKS = ceil_div(Knobs::DEPTH, CHUNK_DEPTH);
  static constexpr int CHUNK_BYTES = STEPS * UNITS * WARP * sizeof(Piece);

  struct Shared {
    Piece rings[WARPS][STAGES][STEPS][UNITS][WARP];
    f32 sums[WARPS][ROWS][COLUMNS];
    u64 filled[WARPS][STAGES];
  };
  static_assert(sizeof(Shared) <= Knobs::SHARED_BYTES, "the rings do not fit");

  const Params& p;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int warp = uniform_warp(), lane = threadIdx.x % WARP;
  const index_t first_row = blockIdx.y * ROWS;
  // The block's chunks are counted through all of its tiles.
  const int chunks = ceil_div<int>(Knobs::TILES - blockIdx.x, gridDim.x) * CHUNKS;
  const u64 policy = evict_first();
  f32 sums[UNITS][4] = {};
  typename Epilogue::ColumnInputs column_inputs;
  typename Epilogue::PointInputs point_inputs;

  DEVICE int tile_of(int chunk) const { return blockIdx.x + chunk / CHUNKS * gridDim.x; }
  DEVICE u32 barrier(int stage) const { return shared_address(&shared.filled[warp][stage]); }

  DEVICE const u8* address(int chunk) const {
    const u64 place = (u64(tile_of(chunk)) * CHUNKS + chunk % CHUNKS) * WARPS + warp;
    return reinterpret_cast<const u8*>(Knobs::weights(p)) + place * CHUNK_BYTES;
  }

  DEVICE void request(int chunk, int stage) const {
    if (lane != 0 || chunk >= chunks) return;
    barrier_expect(barrier(stage), CHUNK_BYTES);
    load_bytes(shared_address(shared.rings[warp][stage]), address(chunk), CHUNK_BYTES, barrier(stage), policy);
  }

  DEVICE void start() const {
    if (lane == 0) {
      UNROLL for (int stage = 0; stage < STAGES; ++stage) barrier_init(barrier(stage), 1);
      barrier_publish();
    }
    sync_warp();
    UNROLL for (int stage = 0; stage < STAGES; ++stage) request(stage, stage);
    UNROLL for (int chunk = STAGES; chunk < STAGES + Knobs::AHEAD; ++chunk)
      if (lane == 0 && chunk < chunks) prefetch_bytes(address(chunk), CHUNK_BYTES);
  }

  // The lane's share of the left operand for a chunk.
  DEVICE void fetch(int chunk, Piece (&pieces)[STEPS]) const {
    const index_t row = first_row + lane / 4;
    const bool is_wanted = row < Epilogue::rows(p) && chunk < chunks;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const index_t term = chunk % CHUNKS * CHUNK_DEPTH + (warp * STEPS + step) * 32 + lane % 4 * 8;
      const bool is_inside = is_wanted && (Knobs::DEPTH % CHUNK_DEPTH == 0 || term < Knobs::DEPTH);
      pieces[step] = is_inside ? Left::fetch(p, Left::locate(p, 0, row), term) : Piece{};
    }
  }

  DEVICE void multiply(int stage, const Piece (&pieces)[STEPS]) {
    UNROLL for (int step = 0; step < STEPS; ++step) UNROLL for (int unit = 0; unit < UNITS; ++unit) {
      const auto* from = reinterpret_cast<const Element*>(&shared.rings[warp][stage][step][unit][lane]);
      const Piece left = pieces[step], right = load<8, 8>(from);
      FOR_HALVES multiply_warp<Element>(sums[unit], {left.word[2 * h], 0, left.word[2 * h + 1], 0},
                                        {right.word[2 * h], right.word[2 * h + 1]});
    }
  }

  // Each thread finishes at most one result of a tile.
  template <class Visit> DEVICE void with_result(int chunk, Visit visit) const {
    const index_t row = first_row + threadIdx.x / COLUMNS, column = tile_of(chunk) * COLUMNS + threadIdx.x % COLUMNS;
    if (threadIdx.x < ROWS * COLUMNS && row < Epilogue::rows(p) && column < Epilogue::columns(p))
      visit(Epilogue::locate(p, 0, row), column);
  }

  DEVICE void begin_tile(int chunk) {
    with_result(chunk, [&](const auto& row, index_t column) {
      column_inputs = Epilogue::load_columns(p, 0, column);
      point_inputs = Epilogue::load_points(p, row, column);
    });
  }

  DEVICE void end_tile(int chunk) {
    if (chunk >= CHUNKS) __syncthreads();
    UNROLL for (int unit = 0; unit < UNITS; ++unit) {
      store<2>(&shared.sums[warp][lane / 4][8 * unit + lane % 4 * 2], pack<f32, 2>({sums[unit][0], sums[unit][1]}));
      sums[unit][0] = sums[unit][1] = 0.0f;
    }
    __syncthreads();
    with_result(chunk, [&](const auto& row, index_t column) {
      f32 product[1] = {};
      UNROLL for (int part = 0; part < WARPS; ++part) product[0] += shared.sums[part][threadIdx.x / COLUMNS][threadIdx.x % COLUMNS];
      Epilogue::finish(p, row, column, product, column_inputs, point_inputs);
    });
  }

  DEVICE void run() {
    Piece left[STAGES][STEPS];
    UNROLL for (int stage = 0; stage < STAGES; ++stage) fetch(stage, left[stage]);
    KEEP_LOOP for (int first = 0, lap = 0; first < chunks; first += STAGES, lap ^= 1) {
      UNROLL for (int stage = 0; stage < STAGES; ++stage) {
        const int chunk = first + stage;
        if (chunk >= chunks) break;
        if (chunk % CHUNKS == 0) begin_tile(chunk);
        barrier_wait(barrier(stage), lap);
        multiply(stage, left[stage]);
        sync_warp();
        request(chunk + STAGES, stage);
        fetch(chunk + STAGES, left[stage]);
        if (chunk % CHUNKS == CHUNKS - 1) end_tile(chunk);
      }
    }
  }
};

template <class Knobs, class Left, class Epilogue> DEVICE void stream(const Params& p) {
  launch_dependents();
  Stream<Knobs, Left, Epilogue> block{p};
  block.start();
  wait_for_inputs();
  block.run();
}
