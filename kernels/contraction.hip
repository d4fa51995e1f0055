// A contraction on plain multiply-adds, for any device, element type, strides and padding.
//
// `Left` and `Right` are generated: `locate` decodes one of an operand's lines (a row or a column),
// and `fetch` reads `LANES` elements there, along the depth if `DEPTH_IS_CLOSER`, else across lines.

// Moves slabs of an operand from global memory, through registers, to shared memory.
template <class Operand, class Number, int LINES, int DEPTH, int THREADS> struct Slab {
  static constexpr int LANES = Operand::LANES, PACKS = LINES * DEPTH / LANES;
  static constexpr int ITEMS = (PACKS + THREADS - 1) / THREADS;
  // The padding spreads a line's elements over the banks, and keeps groups of four aligned.
  struct alignas(16) Shared { Number at[DEPTH][LINES + 4]; };

  typename Operand::Row lines[ITEMS];
  typename Operand::Inputs held[ITEMS];

  static DEVICE int number(int item) { return int(threadIdx.x) + item * THREADS; }
  static DEVICE bool has(int item) { return PACKS % THREADS == 0 || number(item) < PACKS; }
  static DEVICE int line(int item) {
    return Operand::DEPTH_IS_CLOSER ? number(item) * LANES / DEPTH : number(item) * LANES % LINES;
  }
  static DEVICE int depth(int item) {
    return Operand::DEPTH_IS_CLOSER ? number(item) * LANES % DEPTH : number(item) * LANES / LINES;
  }

  DEVICE Slab(const Params& p, index_t batch, index_t first, index_t count) {
    const index_t last = count - (Operand::DEPTH_IS_CLOSER ? 1 : LANES);
    UNROLL for (int item = 0; item < ITEMS; ++item) lines[item] = Operand::locate(p, batch, least(first + line(item), last));
  }

  DEVICE void fetch(const Params& p, index_t start) {
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      held[item] = {};
      if (has(item) && start + depth(item) < Operand::depth(p)) held[item] = Operand::fetch(p, lines[item], start + depth(item));
    }
  }

  DEVICE void publish(Shared& shared) const {
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      if (!has(item)) continue;
      FOR_LANES(LANES) {
        const int along = Operand::DEPTH_IS_CLOSER ? lane : 0;
        shared.at[depth(item) + along][line(item) + lane - along] = Number(held[item][lane]);
      }
    }
  }
};

// A thread owns `Tile::THREAD_ROWS` by `Tile::THREAD_COLUMNS` sums, in groups of four neighbours.
template <class Left, class Right, class Epilogue, class Tile> DEVICE void contraction(const Params& p) {
  launch_dependents();
  typedef typename Epilogue::acc_t acc_t;
  constexpr int M = Tile::THREAD_ROWS, N = Tile::THREAD_COLUMNS, DEPTH = Tile::DEPTH, W = Epilogue::LANES;
  constexpr int DOWN = Tile::ROWS / M, ACROSS = Tile::COLUMNS / N, THREADS = DOWN * ACROSS;
  typedef Slab<Left, acc_t, Tile::ROWS, DEPTH, THREADS> LeftSlab;
  typedef Slab<Right, acc_t, Tile::COLUMNS, DEPTH, THREADS> RightSlab;
  __shared__ typename LeftSlab::Shared left_shared[2];
  __shared__ typename RightSlab::Shared right_shared[2];

  const index_t rows = Epilogue::rows(p), columns = Epilogue::columns(p);
  const u32 row_tiles = u32(ceil_div<index_t>(rows, Tile::ROWS)), column_tiles = u32(ceil_div<index_t>(columns, Tile::COLUMNS));
  const index_t batch = blockIdx.x / column_tiles / row_tiles;
  const index_t top = index_t(blockIdx.x / column_tiles % row_tiles) * Tile::ROWS;
  const index_t first_column = index_t(blockIdx.x % column_tiles) * Tile::COLUMNS;
  const auto row_of = [](int i) { return (i / 4 * DOWN + int(threadIdx.x / ACROSS)) * 4 + i % 4; };
  const auto column_of = [](int j) { return (j / 4 * ACROSS + int(threadIdx.x % ACROSS)) * 4 + j % 4; };

  LeftSlab left(p, batch, top, rows);
  RightSlab right(p, batch, first_column, columns);
  wait_for_inputs();
  left.fetch(p, 0);
  right.fetch(p, 0);

  acc_t sums[M][N] = {};
  int stage = 0;
  for (index_t start = 0; start < Left::depth(p); start += DEPTH, stage ^= 1) {
    left.publish(left_shared[stage]);
    right.publish(right_shared[stage]);
    __syncthreads();
    left.fetch(p, start + DEPTH);
    right.fetch(p, start + DEPTH);
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      acc_t a[M], b[N];
      UNROLL for (int i = 0; i < M; ++i) a[i] = left_shared[stage].at[k][row_of(i)];
      UNROLL for (int j = 0; j < N; ++j) b[j] = right_shared[stage].at[k][column_of(j)];
      UNROLL for (int i = 0; i < M; ++i)
        UNROLL for (int j = 0; j < N; ++j) sums[i][j] = add(sums[i][j], multiply(a[i], b[j]));
    }
  }

  UNROLL for (int j = 0; j < N; j += W) {
    const index_t column = first_column + column_of(j);
    if (column >= columns) continue;
    const auto column_inputs = Epilogue::load_columns(p, batch, column);
    UNROLL for (int i = 0; i < M; ++i) {
      if (top + row_of(i) >= rows) continue;
      const auto row = Epilogue::locate(p, batch, top + row_of(i));
      acc_t product[W];
      FOR_LANES(W) product[lane] = sums[i][j + lane];
      Epilogue::finish(p, row, column, product, column_inputs, Epilogue::load_points(p, row, column));
    }
  }
}
