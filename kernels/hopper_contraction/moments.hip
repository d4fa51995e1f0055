// The moments of rows, which spare a norm between two products its kernel.

// A norm's statistics pass between kernels as the sum and the squared deviations of so many columns.
constexpr int PART_COLUMNS = 32;

DEVICE f32 quad_sum(f32 x) {
  x += shuffle(x, 1);
  return x + shuffle(x, 2);
}

// Takes the moments of a stretch of one row, of which four neighbouring threads each see a quarter.
// Differences from a thread's first value do not cancel as plain squares would.
struct Measure {
  static constexpr int RUN = PART_COLUMNS / 4;
  f32 first, sum, squares;

  DEVICE void add(const Pack<f16, RUN>& values, bool starts) {
    if (starts) first = values[0], sum = 0, squares = 0;
    FOR_LANES(RUN) {
      const f32 distance = values[lane] - first;
      sum += distance, squares += distance * distance;
    }
  }

  // Gives each of the stretch's parts an equal share, which merges to the same moments.
  template <int MOST_PARTS> DEVICE void write(f32* to, int parts, bool is_inside) const {
    const f32 count = f32(parts * RUN), own_sum = sum + count * first, total = quad_sum(own_sum);
    const f32 distance = own_sum - 0.25f * total;
    const f32 deviations = quad_sum(squares + divide_by_plain(distance * distance - sum * sum, count));
    const f32 shares[2] = {divide_by_plain(total, f32(parts)), divide_by_plain(maximum(deviations, 0.0f), f32(parts))};
    UNROLL for (int part = 0; part < MOST_PARTS; part += 4) {
      if (is_inside && part + threadIdx.x % 4 < parts) store<2>(to + 2 * (part + threadIdx.x % 4), pack<f32>(shares));
    }
  }
};

// Writes the moments of `COUNT` finished patches, from this corner on.
template <class Knobs, class Epilogue, int COUNT> DEVICE void write_moments(const Params& p, Tile corner, const Measure (&measures)[2]) {
  if constexpr (Epilogue::WRITTEN_PARTS > 0) {
    const int first = corner.column / PART_COLUMNS, parts = Knobs::RAGGED_COLUMNS ? least(COUNT, Epilogue::WRITTEN_PARTS - first) : COUNT;
    FOR_HALVES {
      f32* const to = Epilogue::written(p, locate_row<Knobs, Epilogue>(p, corner, h)) + 2 * first;
      measures[h].write<COUNT>(to, parts, parts > 0 && has_row<Knobs, Epilogue>(p, corner, h));
    }
  }
}

// A quarter of the parts that an earlier kernel wrote, for each of a thread's rows.
template <class Knobs, class Epilogue> struct Moments {
  static constexpr int PARTS = Epilogue::MERGED_PARTS, AT_ONCE = PARTS % 8 == 0 ? 2 : 1;
  static constexpr int LOADS = greatest((PARTS / AT_ONCE + 3) / 4, 1), OWN = LOADS * AT_ONCE, REGISTERS = Knobs::SLABS * PARTS;
  Pack<f32, 2 * AT_ONCE> loaded[Knobs::SLABS][2][LOADS];

  static DEVICE bool has(int own) { return PARTS % 4 == 0 || 4 * own + threadIdx.x % 4 < PARTS; }

  DEVICE void load(const Params& p, Tile top) {
    if constexpr (PARTS > 0) UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) FOR_HALVES {
      const f32* const row = Epilogue::merged(p, locate_row<Knobs, Epilogue>(p, top.moved(slab * 64, 0), h));
      UNROLL for (int i = 0; i < LOADS; ++i) {
        loaded[slab][h][i] = {};
        if (has(i)) loaded[slab][h][i] = hipwright::load<2 * AT_ONCE, 2 * AT_ONCE>(row + (4 * i + threadIdx.x % 4) * 2 * AT_ONCE);
      }
    }
  }

  DEVICE void merge(const Params& p, typename Epilogue::Statistics (&statistics)[Knobs::SLABS][2]) const {
    if constexpr (PARTS > 0) UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) FOR_HALVES {
      const auto moment = [&](int own, int which) { return loaded[slab][h][own / AT_ONCE][own % AT_ONCE * 2 + which]; };
      f32 sum = 0, deviations = 0;
      UNROLL for (int own = 0; own < OWN; ++own) sum += moment(own, 0);
      sum = quad_sum(sum);
      const f32 mean_sum = divide_by_plain(sum, f32(PARTS));
      UNROLL for (int own = 0; own < OWN; ++own) {
        const f32 distance = has(own) ? moment(own, 0) - mean_sum : 0.0f;
        deviations += moment(own, 1) + distance * distance * (1.0f / PART_COLUMNS);
      }
      statistics[slab][h] = Epilogue::statistics(p, sum, quad_sum(deviations));
    }
  }
};
