// A contraction on a `Core`: MFMA, WMMA, `mma.sync` or packed dot products.
//
// `Left` and `Right` are generated as for contraction.hip, but always read along the depth.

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

// A block's tile, of which a wave owns `Tile::WAVE_ROWS` by `Tile::WAVE_COLUMNS` sums.
template <class Factor, class Tile> struct Block : Tile {
  typedef Factor Element;
  static constexpr int M = Tile::WAVE_ROWS / 16, N = Tile::WAVE_COLUMNS / 16, ACROSS = Tile::COLUMNS / Tile::WAVE_COLUMNS;
  static constexpr int THREADS = Tile::ROWS / Tile::WAVE_ROWS * ACROSS * Core<Element>::WAVE;
  static constexpr int DEPTH = Tile::CHUNKS * sizeof(Chunk) / sizeof(Element);
  typedef typename Core<Element>::Sums Sums[M][N];

  // One slab of depth in shared memory.
  struct Stage {
    Panel<Tile::ROWS, Tile::CHUNKS> left;
    Panel<Tile::COLUMNS, Tile::CHUNKS> right;

    template <class Left, class Right> DEVICE void take(const Left& rows, const Right& columns) {
      rows.publish(left, [](int line) { return line; });
      columns.publish(right, [](int line) { return (line & ~15) + Core<Element>::line_of_column(line & 15); });
    }
    DEVICE auto rows(int i, int chunk) { return Core<Element>::load_rows(left.from(wave_top() + 16 * i, chunk)); }
    DEVICE auto columns(int j, int chunk) { return Core<Element>::load_columns(right.from(wave_left() + 16 * j, chunk)); }
  };

  static DEVICE Stage& stage(u32 number) { return reinterpret_cast<Stage*>(dynamic_shared())[number]; }
  static DEVICE int wave_top() { return threadIdx.x / Core<Element>::WAVE / ACROSS * Tile::WAVE_ROWS; }
  static DEVICE int wave_left() { return threadIdx.x / Core<Element>::WAVE % ACROSS * Tile::WAVE_COLUMNS; }
};

// The main loop in which all waves keep step. The next slab waits in registers while the current one
// is multiplied, and shared memory holds two.
template <class Block> struct InStep {
  typedef Core<typename Block::Element> Cores;
  template <class Operand, int LINES> using Loader = ChunkLoader<Operand, typename Block::Element, LINES, Block::CHUNKS, Block::THREADS>;

  template <class Left, class Right>
  static DEVICE void accumulate(const Params& p, typename Block::Sums& sums, Left& left, Right& right, index_t depth) {
    const auto fetch = [&](index_t start) __attribute__((always_inline)) {
      if (start >= depth) return;
      left.fetch(p, start);
      right.fetch(p, start);
    };
    fetch(0);
    KEEP_LOOP for (index_t start = 0; start < depth; start += Block::DEPTH) {
      auto& stage = Block::stage(uindex_t(start) / Block::DEPTH % 2);
      stage.take(left, right);
      __syncthreads();
      fetch(start + Block::DEPTH);
      // Unrolled, packed dot products would load all their operands at once, and spill.
      _Pragma("unroll(Cores::CHUNKS == 1 ? 1 : Block::CHUNKS)") for (int chunk = 0; chunk < Block::CHUNKS; chunk += Cores::CHUNKS) {
        typename Cores::Rows a[Block::M];
        UNROLL for (int i = 0; i < Block::M; ++i) a[i] = stage.rows(i, chunk);
        UNROLL for (int j = 0; j < Block::N; ++j) {
          const auto b = stage.columns(j, chunk);
          UNROLL for (int i = 0; i < Block::M; ++i) Cores::multiply(sums[i][j], a[i], b);
        }
      }
    }
  }
};

template <class Block, template <class> class Loop, class Left, class Right, class Epilogue> DEVICE void core_contraction(const Params& p) {
  launch_dependents();
  typedef typename Block::Element Element;
  typedef Core<Element> Core;
  constexpr int M = Block::M, N = Block::N, W = Epilogue::LANES;
  const index_t rows = Epilogue::rows(p), columns = Epilogue::columns(p);
  const TilePlace place = place_of_block<Block::DIES>(u32(ceil_div<index_t>(rows, Block::ROWS)), u32(ceil_div<index_t>(columns, Block::COLUMNS)));
  const index_t batch = place.batch, top = index_t(place.down) * Block::ROWS, first_column = index_t(place.across) * Block::COLUMNS;
  const int wave_top = Block::wave_top(), wave_left = Block::wave_left();

  typename Loop<Block>::template Loader<Left, Block::ROWS> left(p, batch, top, rows);
  typename Loop<Block>::template Loader<Right, Block::COLUMNS> right(p, batch, first_column, columns);
  wait_for_inputs();
  typename Block::Sums sums = {};
  Loop<Block>::accumulate(p, sums, left, right, Left::depth(p));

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
