// A few rows times a matrix of weights, where all that counts is how fast the weights arrive.
//
// They are packed in the order in which they are read: [tile][chunk][warp][step][unit][lane], each a
// lane's 16 bytes of `mma.sync`'s right operand. A tile is `UNITS` times 8 columns, and a step 32 terms of
// the sum. The warps of a block deal out the depth, and each feeds its own ring of chunks.
//
// A block takes under half of the shared memory. The next such kernel then fills its rings while this
// one and the small kernels between them run.

// Each of `More` is the epilogue of a further product of the same rows and shape, as in a gated layer.
template <class Knobs, class Left, class Epilogue, class... More> struct Stream {
  typedef typename Knobs::Element Element;
  typedef Pack<Element, 8> Piece;
  static constexpr int WARPS = 8, ROWS = Knobs::ROWS, UNITS = Knobs::UNITS, STEPS = Knobs::STEPS, STAGES = Knobs::STAGES;
  static constexpr int COLUMNS = 8 * UNITS, CHUNK_DEPTH = WARPS * STEPS * 32, CHUNKS = ceil_div(Knobs::DEPTH, CHUNK_DEPTH);
  static constexpr int CHUNK_BYTES = STEPS * UNITS * WARP * sizeof(Piece);
  // A warp holds the left operand for `LEAD` chunks. With few rows, its spare lanes hold later steps.
  static constexpr int LEAD = least(Knobs::LEAD, CHUNKS), ROW_LANES = 4 * ROWS, PIECE_STEPS = WARP / ROW_LANES;
  static constexpr int PIECES = ceil_div(STEPS, PIECE_STEPS), PRODUCTS = 1 + sizeof...(More);

  struct alignas(16) Shared {
    Piece rings[WARPS][STAGES][STEPS][UNITS][WARP];
    f32 sums[WARPS][ROWS][COLUMNS];
    u64 filled[WARPS][STAGES];
    volatile bool is_released;
  };
  static_assert(sizeof(Shared) <= Knobs::SHARED_BYTES, "the rings do not fit");

  const Params& p;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int warp = uniform_warp(), lane = threadIdx.x % WARP;
  const index_t first_row = blockIdx.y * ROWS;
  // The block's chunks are counted through all of its tiles, and each tile's products.
  const int chunks = blockIdx.x < Knobs::BLOCKS ? ceil_div<int>(Knobs::TILES - blockIdx.x, Knobs::BLOCKS) * PRODUCTS * CHUNKS : 0;
  const u64 policy = evict_first();
  int requested = STAGES;
  RingPlace<STAGES> place;

  DEVICE u32 barrier(int reader, int stage) const { return shared_address(&shared.filled[reader][stage]); }

  DEVICE const u8* address(int reader, int chunk) const {
    const u32 tile = blockIdx.x + u32(chunk) / (PRODUCTS * CHUNKS) * Knobs::BLOCKS;
    const u32 number = (tile * CHUNKS + u32(chunk) % CHUNKS) * WARPS + reader;
    return reinterpret_cast<const u8*>(Knobs::weights(p, u32(chunk) / CHUNKS % PRODUCTS)) + u64(number) * CHUNK_BYTES;
  }

  DEVICE void request(int reader, int chunk, int stage) const {
    barrier_expect(barrier(reader, stage), CHUNK_BYTES);
    load_bytes(shared_address(shared.rings[reader][stage]), address(reader, chunk), CHUNK_BYTES, barrier(reader, stage), policy);
  }

  // Until the inputs are there, one thread fills the rings and then the L2 cache. It keeps below the
  // memory's pace, since a queue of requests would hold up the kernels that are running.
  DEVICE void fill() const {
    u64 due = device_clock();
    KEEP_LOOP for (int number = 0; number < least(chunks, STAGES + Knobs::AHEAD) * WARPS; ++number) {
      KEEP_LOOP for (int naps = 0; naps < 16 && device_clock() < due && !shared.is_released; ++naps) __nanosleep(20);
      due += CHUNK_BYTES / Knobs::BYTES_PER_NANOSECOND;
      const int chunk = number / WARPS, reader = number % WARPS;
      if (chunk < STAGES) request(reader, chunk, chunk);
      else if (shared.is_released) return;
      else prefetch_bytes(address(reader, chunk), CHUNK_BYTES);
    }
  }

  // Whether the block has tiles. One without only keeps its multiprocessor from being given two blocks
  // of the next kernel.
  DEVICE bool start() const {
    if (threadIdx.x < WARPS * STAGES) barrier_init(barrier(threadIdx.x / STAGES, threadIdx.x % STAGES), 1);
    if (threadIdx.x == 0) shared.is_released = false;
    barrier_publish();
    __syncthreads();
    if (chunks == 0) wait_for_inputs();
    return chunks > 0;
  }

  // The first warp learns from the second that the wait is over.
  DEVICE void wait() const {
    if (threadIdx.x == 0) fill();
    sync_warp();
    wait_for_inputs();
    if (threadIdx.x == WARP) shared.is_released = true;
  }

  // The lane's share of the left operand for a chunk of any tile.
  DEVICE void fetch(int chunk, Piece (&pieces)[PIECES]) const {
    const index_t row = first_row + lane % ROW_LANES / 4;
    UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      const int step = piece * PIECE_STEPS + lane / ROW_LANES;
      const index_t term = chunk * CHUNK_DEPTH + (warp * STEPS + step) * 32 + lane % 4 * 8;
      const bool is_inside = row < Epilogue::rows(p) && step < STEPS && (Knobs::DEPTH % CHUNK_DEPTH == 0 || term < Knobs::DEPTH);
      pieces[piece] = is_inside ? Left::fetch(p, Left::locate(p, 0, row), term) : Piece{};
    }
  }

  // Multiplies by the next chunk, and gives its stage to a later one.
  DEVICE void multiply(const Piece (&pieces)[PIECES], f32 (&sums)[UNITS][4]) {
    barrier_wait(barrier(warp, place.slot), place.lap);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      Piece left = pieces[step / PIECE_STEPS];
      if (step % PIECE_STEPS != 0) left = from_lane(left, step % PIECE_STEPS * ROW_LANES + lane % ROW_LANES);
      UNROLL for (int unit = 0; unit < UNITS; ++unit) {
        const Piece right = load<8, 8>(reinterpret_cast<const Element*>(&shared.rings[warp][place.slot][step][unit][lane]));
        FOR_HALVES multiply_warp<Element>(sums[unit], {left.word[2 * h], 0, left.word[2 * h + 1], 0},
                                          {right.word[2 * h], right.word[2 * h + 1]});
      }
    }
    sync_warp();
    if (lane == 0 && requested < chunks) request(warp, requested, place.slot);
    ++requested;
    place.advance();
  }

  // Leaves each warp's sums for a tile in shared memory.
  DEVICE void accumulate(Piece (&left)[LEAD][PIECES], bool is_first) {
    f32 sums[UNITS][4] = {};
    KEEP_LOOP for (int first = 0; first < CHUNKS; first += LEAD) UNROLL for (int held = 0; held < LEAD; ++held) {
      if (CHUNKS % LEAD != 0 && first + held >= CHUNKS) break;
      multiply(left[held], sums);
      if (LEAD < CHUNKS) fetch(first + held + LEAD < CHUNKS ? first + held + LEAD : held, left[held]);
    }
    if (!is_first) __syncthreads();
    if (lane / 4 < ROWS) UNROLL for (int unit = 0; unit < UNITS; ++unit)
      store<2>(&shared.sums[warp][lane / 4][8 * unit + lane % 4 * 2], pack<f32, 2>({sums[unit][0], sums[unit][1]}));
    __syncthreads();
  }

  // Each thread finishes at most one result of a tile, the same in every product.
  template <class Own> DEVICE void finish_tile(int tile, Piece (&left)[LEAD][PIECES], bool is_first) {
    const int own_row = threadIdx.x / COLUMNS, own_column = threadIdx.x % COLUMNS;
    const index_t column = index_t(tile) * COLUMNS + own_column;
    const bool has_result = own_row < ROWS && first_row + own_row < Own::rows(p) && column < Own::columns(p);
    const auto row = Own::locate(p, 0, has_result ? first_row + own_row : 0);
    typename Own::ColumnInputs column_inputs;
    typename Own::PointInputs point_inputs;
    if (has_result) column_inputs = Own::load_columns(p, 0, column), point_inputs = Own::load_points(p, row, column);
    accumulate(left, is_first);
    if (!has_result) return;
    f32 product[1] = {};
    UNROLL for (int part = 0; part < WARPS; ++part) product[0] += shared.sums[part][own_row][own_column];
    Own::finish(p, row, column, product, column_inputs, point_inputs);
  }

  DEVICE void run() {
    Piece left[LEAD][PIECES];
    UNROLL for (int chunk = 0; chunk < LEAD; ++chunk) fetch(chunk, left[chunk]);
    KEEP_LOOP for (int tile = blockIdx.x; tile < Knobs::TILES; tile += Knobs::BLOCKS) {
      finish_tile<Epilogue>(tile, left, tile == blockIdx.x);
      (finish_tile<More>(tile, left, false), ...);
    }
  }
};

template <class Knobs, class Left, class Epilogue> DEVICE void stream(const Params& p) {
  launch_dependents();
  Stream<Knobs, Left, Epilogue> block{p};
  if (!block.start()) return;
  block.wait();
  block.run();
}
