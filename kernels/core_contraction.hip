// A contraction on a `Core`: MFMA, WMMA, `mma.sync` or packed dot products.
//
// `Left` and `Right` are generated as for contraction.hip, but always read along the depth. The next
// slab waits in registers while the current one is multiplied, and shared memory holds two.

// Moves slabs of an operand to shared memory. Neighbouring threads read neighbouring addresses.
template <class Operand, class Element, int LINES, int CHUNKS, int THREADS> struct ChunkLoader {
  static constexpr int LANES = Operand::LANES, PER_CHUNK = sizeof(Chunk) / sizeof(Element);
  static constexpr int ITEMS = (LINES * CHUNKS + THREADS - 1) / THREADS;
  static_assert(Operand::DEPTH_IS_CLOSER || THREADS % LINES == 0, "a thread keeps to one line");
  static constexpr int OWN_LINES = Operand::DEPTH_IS_CLOSER ? ITEMS : 1;

  typename Operand::Row lines[OWN_LINES];
  typename Operand::Inputs held[ITEMS][PER_CHUNK / LANES];

  static DEVICE bool has(int item) { return LINES * CHUNKS % THREADS == 0 || threadIdx.x + item * THREADS < LINES * CHUNKS; }
  static DEVICE int line(int item) {
    return Operand::DEPTH_IS_CLOSER ? threadIdx.x / CHUNKS + item * (THREADS / CHUNKS) : threadIdx.x % LINES;
  }
  static DEVICE int chunk(int item) {
    return Operand::DEPTH_IS_CLOSER ? threadIdx.x % CHUNKS : threadIdx.x / LINES + item * (THREADS / LINES);
  }

  DEVICE ChunkLoader(const Params& p, index_t batch, index_t first, index_t count) {
    UNROLL for (int item = 0; item < OWN_LINES; ++item) lines[item] = Operand::locate(p, batch, least(first + line(item), count - 1));
  }

  DEVICE void fetch(const Params& p, index_t start) {
    const bool is_whole = Operand::depth(p) % (CHUNKS * PER_CHUNK) == 0;
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      UNROLL for (int run = 0; run < PER_CHUNK / LANES; ++run) {
        const index_t depth = start + chunk(item) * PER_CHUNK + run * LANES;
        held[item][run] = {};
        if (has(item) && (is_whole || depth < Operand::depth(p))) held[item][run] = Operand::fetch(p, lines[item % OWN_LINES], depth);
      }
    }
  }

  // `place` says in which line of the panel each of the operand's goes.
  template <class Place> DEVICE void publish(Panel<LINES, CHUNKS>& panel, Place place) const {
    constexpr int BYTES = LANES * sizeof(Element);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      Chunk whole = {};
      UNROLL for (int run = 0; run < PER_CHUNK / LANES; ++run) {
        FOR_LANES((BYTES + 3) / 4) whole.word[run * BYTES / 4 + lane] |= held[item][run].word[lane] << run * BYTES % 4 * 8;
      }
      if (has(item)) *panel.at(place(line(item)), chunk(item)) = for_core<Element>(whole);
    }
  }
};

// A wave owns `Tile::WAVE_ROWS` by `Tile::WAVE_COLUMNS` sums.
template <class Element, class Left, class Right, class Epilogue, class Tile> DEVICE void core_contraction(const Params& p) {
  launch_dependents();
  typedef Core<Element> Core;
  constexpr int M = Tile::WAVE_ROWS / 16, N = Tile::WAVE_COLUMNS / 16, ACROSS = Tile::COLUMNS / Tile::WAVE_COLUMNS;
  constexpr int THREADS = Tile::ROWS / Tile::WAVE_ROWS * ACROSS * Core::WAVE, CHUNKS = Tile::CHUNKS;
  constexpr int DEPTH = CHUNKS * sizeof(Chunk) / sizeof(Element), W = Epilogue::LANES;
  struct Stage {
    Panel<Tile::ROWS, CHUNKS> left;
    Panel<Tile::COLUMNS, CHUNKS> right;
  };
  Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());

  const index_t rows = Epilogue::rows(p), columns = Epilogue::columns(p);
  const TilePlace place = place_of_block<Tile::DIES>(u32(ceil_div<index_t>(rows, Tile::ROWS)), u32(ceil_div<index_t>(columns, Tile::COLUMNS)));
  const index_t batch = place.batch, top = index_t(place.down) * Tile::ROWS, first_column = index_t(place.across) * Tile::COLUMNS;
  const int wave = threadIdx.x / Core::WAVE, wave_top = wave / ACROSS * Tile::WAVE_ROWS, wave_left = wave % ACROSS * Tile::WAVE_COLUMNS;

  ChunkLoader<Left, Element, Tile::ROWS, CHUNKS, THREADS> left(p, batch, top, rows);
  ChunkLoader<Right, Element, Tile::COLUMNS, CHUNKS, THREADS> right(p, batch, first_column, columns);
  const auto fetch = [&](index_t start) __attribute__((always_inline)) {
    if (start >= Left::depth(p)) return;
    left.fetch(p, start);
    right.fetch(p, start);
  };
  wait_for_inputs();
  fetch(0);

  typename Core::Sums sums[M][N] = {};
  _Pragma("unroll 1") for (index_t start = 0; start < Left::depth(p); start += DEPTH) {
    Stage& stage = stages[uindex_t(start) / DEPTH % 2];
    left.publish(stage.left, [](int line) { return line; });
    right.publish(stage.right, [](int line) { return (line & ~15) + Core::line_of_column(line & 15); });
    __syncthreads();
    fetch(start + DEPTH);
    // Unrolled, packed dot products would load all their operands at once, and spill.
    _Pragma("unroll(Core::CHUNKS == 1 ? 1 : CHUNKS)") for (int chunk = 0; chunk < CHUNKS; chunk += Core::CHUNKS) {
      typename Core::Rows a[M];
      UNROLL for (int i = 0; i < M; ++i) a[i] = Core::load_rows(stage.left.from(wave_top + 16 * i, chunk));
      UNROLL for (int j = 0; j < N; ++j) {
        const auto b = Core::load_columns(stage.right.from(wave_left + 16 * j, chunk));
        UNROLL for (int i = 0; i < M; ++i) Core::multiply(sums[i][j], a[i], b);
      }
    }
  }

  UNROLL for (int j = 0; j < N * Core::LANE_COLUMNS; j += W) {
    const int across = j / Core::LANE_COLUMNS, in_lane = j % Core::LANE_COLUMNS;
    const index_t column = first_column + wave_left + 16 * across + Core::column() + in_lane;
    if (column >= columns) continue;
    const auto column_inputs = Epilogue::load_columns(p, batch, column);
    UNROLL for (int i = 0; i < M * Core::LANE_ROWS; ++i) {
      const int down = i / Core::LANE_ROWS, lane_row = i % Core::LANE_ROWS;
      const index_t row_number = top + wave_top + 16 * down + Core::row(lane_row);
      if (row_number >= rows) continue;
      const auto row = Epilogue::locate(p, batch, row_number);
      typename Epilogue::acc_t product[W];
      FOR_LANES(W) product[lane] = CORE_FACTOR<Element> * sums[down][across][lane_row * Core::LANE_COLUMNS + in_lane + lane];
      Epilogue::finish(p, row, column, product, column_inputs, Epilogue::load_points(p, row, column));
    }
  }
}
