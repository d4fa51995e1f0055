// The epilogue of a contraction whose weights have gaps. A main loop multiplies the zeros there too,
// so a sum that is NaN is made again without them. Finite data pays only for the test.

template <class Plain, class Terms, class Weights, class Gaps> struct WithoutGaps : Plain {
  typedef typename Plain::acc_t acc_t;
  static constexpr int LANES = Plain::LANES;
  struct Row : Plain::Row {
    index_t batch, number;
  };

  static DEVICE Row locate(const Params& p, index_t batch, index_t number) {
    return {Plain::locate(p, batch, number), batch, number};
  }

  static DEVICE acc_t sum_between_gaps(const Params& p, const Row& row, index_t column) {
    acc_t sum = 0;
    KEEP_LOOP for (index_t at = 0; at < Terms::depth(p) && sum == sum; ++at) {
      if (Gaps::fetch(p, Gaps::locate(p, row.batch, column), at)[0]) continue;
      const acc_t term = Terms::fetch(p, Terms::locate(p, row.batch, row.number), at)[0];
      sum += term * Weights::fetch(p, Weights::locate(p, row.batch, column), at)[0];
    }
    return sum;
  }

  template <class... Inputs>
  static DEVICE auto finish(const Params& p, const Row& row, index_t column, const acc_t (&product)[LANES], const Inputs&... inputs) {
    acc_t sums[LANES];
    bool has_nan = false;
    FOR_LANES(LANES) sums[lane] = product[lane], has_nan |= product[lane] != product[lane];
    if (has_nan) KEEP_LOOP for (int own = 0; own < LANES; ++own) {
      const acc_t sum = sum_between_gaps(p, row, column + own);
      FOR_LANES(LANES) if (lane == own && sums[lane] != sums[lane]) sums[lane] = sum;
    }
    return Plain::finish(p, row, column, sums, inputs...);
  }
};
