// The producer: loads both operands into the ring.

// Loads `LINES` lines from line `y` on. Each of `SHARERS` blocks loads a part, for them all.
template <int LINES, int SHARERS> DEVICE void load_lines(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  const int skipped = blockIdx.x % SHARERS * (LINES / SHARERS);
  if constexpr (SHARERS == 1) load_tile(to, map, barrier, x, y, z);
  else multicast_tile((1 << SHARERS) - 1, to + skipped * ROW_BYTES, map, barrier, x, y + skipped, z);
}

// The same for `LINES` contiguous lines from `x` on, as panels of `SIDE` steps of depth.
template <int LINES, int SHARERS, int SIDE = 64> DEVICE void load_panels(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  UNROLL for (int first = 0; first < LINES; first += SIDE) load_lines<SIDE, SHARERS>(to + first * ROW_BYTES, map, barrier, x + first, y, z);
}

// The same for a slice of weights that are streamed in tiles of `TILE` lines.
template <int LINES, int SHARERS, int TILE> DEVICE void load_steps(u32 to, const TensorMap& map, u32 barrier, int slice, int line) {
  const int skipped = blockIdx.x % SHARERS * (LINES / SHARERS), tile = u32(line + skipped) / TILE;
  FOR_HALVES {
    const u32 place = to + (h * LINES + skipped) * (ROW_BYTES / 2);
    if constexpr (SHARERS == 1) load_tile(place, map, barrier, 0, (2 * slice + h) * TILE, tile);
    else multicast_tile((1 << SHARERS) - 1, place, map, barrier, 0, (2 * slice + h) * TILE, tile);
  }
}

// Loads the left operand with the copy engine. One thread does it all.
template <class Knobs> struct TileLoader {
  typedef Layout<Knobs> Shared;
  static constexpr int ARRIVALS = 0;
  Tile tile;

  static DEVICE void prepare(const Params& p) { prefetch_map(Knobs::left_map(p)); }
  DEVICE TileLoader(const Params&, Tile tile) : tile(tile) {}
  DEVICE void load(const Params& p, u32 to, u32 barrier, u32 slice) const {
    const int depth = slice * Shared::DEPTH, row = int(tile.row), batch = int(tile.batch);
    if constexpr (Knobs::LEFT_PANELS) load_panels<Shared::ROWS, Knobs::ACROSS>(to, Knobs::left_map(p), barrier, row, depth, batch);
    else load_lines<Shared::ROWS, Knobs::ACROSS>(to, Knobs::left_map(p), barrier, depth, row, batch);
  }
};

// Gathers the left operand 16 bytes at a time, as a convolution needs. A thread keeps to a few rows.
template <class Knobs, class Left, class Epilogue> struct GatherLoader {
  typedef Layout<Knobs> Shared;
  static constexpr int ARRIVALS = WARPGROUP;
  static constexpr int ROWS_AT_ONCE = WARPGROUP / 8, OWN_ROWS = Shared::ROWS / ROWS_AT_ONCE;
  typename Left::Row rows[OWN_ROWS];
  int thread;

  static DEVICE void prepare(const Params&) {}
  DEVICE GatherLoader(const Params& p, Tile tile) : thread(threadIdx.x % WARPGROUP) {
    UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
      rows[i] = Left::locate(p, tile.batch, least<index_t>(tile.row + thread / 8 + i * ROWS_AT_ONCE, Epilogue::rows(p) - 1));
    }
  }
  DEVICE void load(const Params& p, u32 to, u32 barrier, u32 slice) const {
    const index_t depth = slice * Shared::DEPTH + thread % 8 * (Shared::DEPTH / 8);
    const bool has_depth = Knobs::DEPTH % Shared::DEPTH == 0 || depth < Knobs::DEPTH;
    to += swizzled(thread / 8, thread % 8);
    UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
      const bool present = has_depth & Left::present(p, rows[i], depth);
      copy_chunk<Knobs::REREADS>(to + i * ROWS_AT_ONCE * ROW_BYTES, Left::address(p, rows[i], depth), present);
    }
    barrier_arrive_after_copies(barrier);
  }
};

template <class Knobs, class Loader, class Epilogue>
DEVICE void produce(const Params& p, Layout<Knobs> shared, const Schedule<Knobs, Epilogue>& schedule, bool leads) {
  typedef Layout<Knobs> Shared;
  const auto drives_engine = [&] { return !Knobs::GATHER || (leads && elect()); };
  const auto load_right = [&](typename Shared::Place at, Tile tile, u32 slice) {
    barrier_expect(shared.filled(at), (Knobs::GATHER ? 0 : Knobs::left_bytes(p)) + Shared::LOADED_PLANES * Shared::PLANE_BYTES);
    if constexpr (Knobs::PANELS) {
      load_panels<Knobs::COLUMNS, Knobs::DOWN, Shared::DEPTH>(shared.right(at) + (Shared::PLANES - 1) * Shared::PLANE_BYTES, Knobs::right_map(p),
                                                              shared.filled(at), int(tile.column), slice * Shared::DEPTH, int(tile.batch));
    } else if constexpr (Knobs::STREAMED_COLUMNS > 0) {
      load_steps<Knobs::COLUMNS, Knobs::DOWN, Knobs::STREAMED_COLUMNS>(shared.right(at), Knobs::right_map(p), shared.filled(at), slice, int(tile.column));
    } else {
      UNROLL for (int plane = 0; plane < Shared::LOADED_PLANES; ++plane) {
        load_lines<Knobs::COLUMNS, Knobs::DOWN>(shared.right(at) + plane * Shared::PLANE_BYTES, Knobs::right_map(p), shared.filled(at),
                                                slice * Shared::DEPTH, int(tile.column), int(tile.batch) * Shared::LOADED_PLANES + plane);
      }
    }
  };

  // Weights do not depend on the kernel before, so they are on their way while it still runs.
  const u32 early = Knobs::RIGHT_IS_CONSTANT ? least<u32>(Knobs::STAGES, schedule.slices) : 0;
  Tile tile = schedule[schedule.first];
  if (drives_engine()) {
    for (u32 step = 0; step < early; ++step) load_right({step}, tile, schedule.first_slice + step);
    for (u32 step = early; Knobs::RIGHT_IS_CONSTANT && step < least(schedule.slices, 4 * early); ++step) {
      const int slice = schedule.first_slice + step, column = int(tile.column);
      if constexpr (constexpr int TILE = Knobs::STREAMED_COLUMNS; TILE > 0) {
        FOR_HALVES prefetch_tile(Knobs::right_map(p), 0, (2 * slice + h) * TILE, column / TILE);
      } else {
        FOR_LANES(Shared::LOADED_PLANES) prefetch_tile(Knobs::right_map(p), slice * Shared::DEPTH, column, int(tile.batch) * Shared::LOADED_PLANES + lane);
      }
    }
  }
  Loader left(p, tile);
  wait_for_inputs();

  typename Shared::Place at;
  u32 step = 0;
  for (u32 number = schedule.first;;) {
    KEEP_LOOP for (u32 slice = schedule.first_slice; slice < schedule.first_slice + schedule.slices; ++slice, ++step, at.advance()) {
      if (step >= early) {
        barrier_wait(shared.emptied(at), at.lap ^ 1);
        if (drives_engine()) load_right(at, tile, slice);
      }
      left.load(p, shared.left(at), shared.filled(at), slice);
    }
    if (Knobs::ONE_TILE || (number += schedule.stride) >= schedule.count) break;
    tile = schedule[number];
    left = Loader(p, tile);
  }
  if constexpr (Knobs::GATHER) wait_for_copies();
  // The partner's consumers still arrive at these barriers, and must find the block alive.
  if constexpr (Shared::PAIR > 1 && Shared::REUSED) {
    for (int stage = 0; stage < Knobs::STAGES; ++stage, at.advance()) barrier_wait(shared.emptied(at), at.lap ^ 1);
  }
}
