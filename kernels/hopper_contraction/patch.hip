// A thread's place in a tile, and its inputs to the generated `Epilogue`.

// One of the two rows that a thread has in its warp's 16, from `corner` down.
DEVICE index_t own_row(Tile corner, int half) { return corner.row + int(threadIdx.x % WARP / 4) + 8 * half; }

template <class Knobs, class Epilogue> DEVICE bool has_row(const Params& p, Tile corner, int half) {
  return !Knobs::RAGGED_ROWS || own_row(corner, half) < Epilogue::rows(p);
}

// A row past the end stands for the last, so that loads need no test.
template <class Knobs, class Epilogue> DEVICE auto locate_row(const Params& p, Tile corner, int half) {
  const index_t row = own_row(corner, half);
  return Epilogue::locate(p, corner.batch, Knobs::RAGGED_ROWS ? least<index_t>(row, Epilogue::rows(p) - 1) : row);
}

// A thread's share of 16 rows by 4 * RUN columns: RUN neighbouring columns in two rows. The matrix
// cores give a thread only pairs of columns. Packing permutes the weights to make longer runs; with
// `TRADES`, neighbours swap pairs.
template <class Knobs, class Epilogue> struct Patch {
  static constexpr int W = Epilogue::LANES, RUN = W < 2 ? 2 : W, COLUMNS = 4 * RUN, SUMS = 2 * RUN, PARTS = RUN / W;
  typedef typename Epilogue::acc_t Sum;
  typedef typename Epilogue::ColumnInputs ColumnInputs;
  typename Epilogue::PointInputs point_inputs[2][PARTS];

  static DEVICE int own_run() { return Knobs::TRADES ? threadIdx.x % 2 * 2 + threadIdx.x / 2 % 2 : threadIdx.x % 4; }
  static DEVICE index_t column(Tile corner, int part) { return corner.column + own_run() * RUN + part * W; }
  static DEVICE index_t clamped(const Params& p, index_t column) {
    return Knobs::RAGGED_COLUMNS ? least<index_t>(column, Epilogue::columns(p) - W) : column;
  }
  static DEVICE auto locate(const Params& p, Tile corner, int half) { return locate_row<Knobs, Epilogue>(p, corner, half); }

  DEVICE void load(const Params& p, Tile corner) {
    UNROLL for (int part = 0; part < PARTS; ++part) {
      FOR_HALVES point_inputs[h][part] = Epilogue::load_points(p, locate(p, corner, h), clamped(p, column(corner, part)));
    }
  }

  static DEVICE void prefetch(const Params& p, Tile corner) {
    if (Knobs::RAGGED_COLUMNS && column(corner, 0) >= Epilogue::columns(p)) return;
    FOR_HALVES Epilogue::visit_points(p, locate(p, corner, h), column(corner, 0), [](const void* address) { prefetch_line(address); });
  }

  static DEVICE void take_run(Sum (&run)[RUN], const Sum* sums, int half) {
    FOR_LANES(RUN) run[lane] = sums[lane / 2 * 4 + 2 * half + lane % 2];
    if constexpr (Knobs::TRADES) FOR_LANES(2) {
      const bool is_odd = threadIdx.x % 2;
      const Sum traded = shuffle(is_odd ? run[lane] : run[lane + 2], 1);
      run[lane] = is_odd ? traded : run[lane], run[lane + 2] = is_odd ? run[lane + 2] : traded;
    }
  }

  // Hands what it stores in each row to `stored`, if moments are wanted.
  template <class Stored>
  DEVICE void finish(const Params& p, Tile corner, const Sum* sums, const ColumnInputs (&column_inputs)[PARTS],
                     const typename Epilogue::Statistics (&statistics)[2], Stored stored) const {
    FOR_HALVES {
      Sum run[RUN];
      take_run(run, sums, h);
      UNROLL for (int part = 0; part < PARTS; ++part) {
        Sum product[W];
        FOR_LANES(W) product[lane] = run[part * W + lane];
        const auto row = locate(p, corner, h);
        const auto store = [&] {
          return Epilogue::finish(p, row, column(corner, part), product, column_inputs[part], point_inputs[h][part], statistics[h]);
        };
        if (!has_row<Knobs, Epilogue>(p, corner, h) || (Knobs::RAGGED_COLUMNS && column(corner, part) >= Epilogue::columns(p))) continue;
        if constexpr (Epilogue::WRITTEN_PARTS > 0) stored(h, store());
        else store();
      }
    }
  }
};

// A tile's inputs that depend on the column alone, such as a bias. Each lane of a warp holds those
// of other columns, so that they take few registers and no patch has to wait for memory.
template <class Knobs, class Epilogue> struct TileColumns {
  typedef Patch<Knobs, Epilogue> Part;
  static constexpr int COUNT = Knobs::COLUMNS / Part::W, HELD = (COUNT + WARP - 1) / WARP;
  typename Part::ColumnInputs held[HELD];

  DEVICE void load(const Params& p, Tile tile) {
    UNROLL for (int i = 0; i < HELD; ++i) {
      const int number = least<int>(i * WARP + threadIdx.x % WARP, COUNT - 1);
      held[i] = Epilogue::load_columns(p, tile.batch, Part::clamped(p, tile.column + number * Part::W));
    }
  }

  DEVICE void deal(typename Part::ColumnInputs (&inputs)[Part::PARTS], int patch) const {
    const int first = patch * 4 * Part::PARTS;
    UNROLL for (int part = 0; part < Part::PARTS; ++part) {
      inputs[part] = from_lane(held[first / WARP], first % WARP + Part::own_run() * Part::PARTS + part);
    }
  }
};
