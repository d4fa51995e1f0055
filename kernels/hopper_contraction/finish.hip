// The ways from a consumer's sums to the generated `Epilogue`.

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

// A thread's share of 16 rows by 4 * RUN columns: RUN neighbouring columns in two rows. The matrix
// cores give a thread only pairs of columns; packing permutes the weights to make longer runs.
template <class Knobs, class Epilogue> struct Patch {
  static constexpr int W = Epilogue::LANES, RUN = W < 2 ? 2 : W, COLUMNS = 4 * RUN, SUMS = 2 * RUN;
  typename Epilogue::ColumnInputs column_inputs[RUN / W];
  typename Epilogue::PointInputs point_inputs[2][RUN / W];

  static DEVICE index_t row(Tile corner, int half) { return corner.row + int(threadIdx.x % WARP / 4) + 8 * half; }
  static DEVICE index_t column(Tile corner, int part) { return corner.column + int(threadIdx.x % 4) * RUN + part * W; }
  static DEVICE auto locate(const Params& p, Tile corner, int half) {
    return Epilogue::locate(p, corner.batch, Knobs::RAGGED_ROWS ? least<index_t>(row(corner, half), Epilogue::rows(p) - 1) : row(corner, half));
  }

  DEVICE void load(const Params& p, Tile corner) {
    UNROLL for (int part = 0; part < RUN / W; ++part) {
      const index_t at = Knobs::RAGGED_COLUMNS ? least<index_t>(column(corner, part), Epilogue::columns(p) - W) : column(corner, part);
      column_inputs[part] = Epilogue::load_columns(p, corner.batch, at);
      UNROLL for (int half = 0; half < 2; ++half) point_inputs[half][part] = Epilogue::load_points(p, locate(p, corner, half), at);
    }
  }

  static DEVICE void prefetch(const Params& p, Tile corner) {
    if (Knobs::RAGGED_COLUMNS && column(corner, 0) >= Epilogue::columns(p)) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      Epilogue::visit_points(p, locate(p, corner, half), column(corner, 0), [](const void* address) { prefetch_line(address); });
    }
  }

  // The statistics of a thread's two rows, from the moments of parts that an earlier kernel wrote.
  struct Moments {
    static constexpr int PARTS = Epilogue::MERGED_PARTS, OWN = greatest((PARTS + 3) / 4, 1);
    Pack<f32, 2> parts[2][OWN] = {};
    typename Epilogue::Statistics rows[2];

    static DEVICE bool has(int own) { return PARTS % 4 == 0 || 4 * own + threadIdx.x % 4 < PARTS; }

    DEVICE void load(const Params& p, Tile corner) {
      if constexpr (PARTS > 0) {
        UNROLL for (int half = 0; half < 2; ++half) {
          const f32* const first = Epilogue::merged(p, locate(p, corner, half)) + threadIdx.x % 4 * 2;
          UNROLL for (int own = 0; own < OWN; ++own) if (has(own)) parts[half][own] = hipwright::load<2, 2>(first + 8 * own);
        }
      }
    }

    DEVICE void merge(const Params& p) {
      UNROLL for (int half = 0; PARTS > 0 && half < 2; ++half) {
        f32 sum = 0, deviations = 0;
        UNROLL for (int own = 0; own < OWN; ++own) sum += parts[half][own][0];
        sum = quad_sum(sum);
        const f32 mean_sum = divide_by_plain(sum, f32(PARTS));
        UNROLL for (int own = 0; own < OWN; ++own) {
          const f32 distance = has(own) ? parts[half][own][0] - mean_sum : 0.0f;
          deviations += parts[half][own][1] + distance * distance * (1.0f / PART_COLUMNS);
        }
        rows[half] = Epilogue::statistics(p, sum, quad_sum(deviations));
      }
    }
  };

  DEVICE void finish(const Params& p, Tile corner, const f32* sums, const Moments& moments, Measure (&measures)[2], bool starts) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int part = 0; part < RUN / W; ++part) {
        f32 product[W];
        FOR_LANES(W) product[lane] = sums[(part + lane) / 2 * 4 + 2 * half + (part + lane) % 2];
        const bool is_inside = (!Knobs::RAGGED_ROWS || row(corner, half) < Epilogue::rows(p)) &&
                               (!Knobs::RAGGED_COLUMNS || column(corner, part) < Epilogue::columns(p));
        const auto place = locate(p, corner, half);
        const auto store = [&] {
          return Epilogue::finish(p, place, column(corner, part), product, column_inputs[part], point_inputs[half][part], moments.rows[half]);
        };
        if (!is_inside) continue;
        if constexpr (Epilogue::WRITTEN_PARTS > 0) measures[half].add(store(), starts);
        else store();
      }
    }
  }

  // Writes the moments of `COUNT` finished patches, from this corner on.
  template <int COUNT> static DEVICE void write_moments(const Params& p, Tile corner, const Measure (&measures)[2]) {
    if constexpr (Epilogue::WRITTEN_PARTS > 0) {
      const int first = corner.column / PART_COLUMNS, parts = Knobs::RAGGED_COLUMNS ? least(COUNT, Epilogue::WRITTEN_PARTS - first) : COUNT;
      UNROLL for (int half = 0; half < 2; ++half) {
        const bool is_inside = parts > 0 && (!Knobs::RAGGED_ROWS || row(corner, half) < Epilogue::rows(p));
        measures[half].write<COUNT>(Epilogue::written(p, locate(p, corner, half)) + 2 * first, parts, is_inside);
      }
    }
  }
};

// The epilogue of a warp that holds whole sums.
template <class Knobs, class Epilogue> struct WholeSums {
  typedef Patch<Knobs, Epilogue> Part;
  static constexpr int ACROSS = Knobs::COLUMNS / Part::COLUMNS, COUNT = Knobs::SLABS * ACROSS;
  Part patches[COUNT];
  typename Part::Moments moments[Knobs::SLABS];
  Tile top;

  DEVICE Tile corner(int patch) const { return {top.batch, top.row + patch / ACROSS * 64, top.column + patch % ACROSS * Part::COLUMNS}; }

  // Each finished patch frees the registers of its sums, so loads run further and further ahead.
  static DEVICE constexpr int loaded_after(int finished) {
    return least(finished + greatest((Knobs::SPARE_REGISTERS + finished * Part::SUMS / 2) / Knobs::PATCH_REGISTERS, 1), COUNT);
  }

  DEVICE WholeSums(const Params& p, Tile tile, int warp, u32) : top(tile) {
    top.row += warp / 4 * Knobs::SLABS * 64 + warp % 4 * 16;
    UNROLL for (int patch = 0; patch < loaded_after(0); ++patch) patches[patch].load(p, corner(patch));
    UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) moments[slab].load(p, corner(slab * ACROSS));
    UNROLL for (int patch = loaded_after(0); patch < COUNT; ++patch) Part::prefetch(p, corner(patch));
  }

  DEVICE void finish(const Params& p, Layout<Knobs>, const f32 (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2]) {
    Measure measures[2] = {};
    UNROLL for (int patch = 0; patch < COUNT; ++patch) {
      const int slab = patch / ACROSS, place = patch % ACROSS;
      patches[patch].finish(p, corner(patch), &sums[slab][place * Part::SUMS], moments[slab], measures, place == 0);
      UNROLL for (int next = 0; next < COUNT; ++next) {
        if (loaded_after(patch) <= next && next < loaded_after(patch + 1)) patches[next].load(p, corner(next));
      }
      if (place == ACROSS - 1) Part::template write_moments<ACROSS>(p, corner(slab * ACROSS), measures);
    }
  }
};

// The same where a thread cannot store neighbours at once. Patches turn round in shared memory, so
// that each store of a warp covers one stretch of a row and not eight.
template <class Knobs, class Epilogue> struct UnalignedSums {
  typedef Patch<Knobs, Epilogue> Part;
  struct alignas(16) Line {
    f32 sums[WARP];
    union { typename Epilogue::Statistics statistics; u8 against_bank_conflicts[32]; };
  };
  typename Part::Moments moments[Knobs::SLABS];
  Tile top;

  DEVICE UnalignedSums(const Params& p, Tile tile, int warp, u32) : top(tile) {
    top.row += warp / 4 * Knobs::SLABS * 64 + warp % 4 * 16;
    UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) moments[slab].load(p, {top.batch, top.row + slab * 64, 0});
  }

  DEVICE void finish(const Params& p, Layout<Knobs>, const f32 (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2]) {
    Line* const lines = reinterpret_cast<Line*>(dynamic_shared() + Layout<Knobs>::EXCHANGE) + threadIdx.x / WARP * 16;
    const int lane = threadIdx.x % WARP;
    UNROLL for (int patch = 0; patch < Knobs::SLABS * Knobs::COLUMNS / WARP; ++patch) {
      const int slab = patch / (Knobs::COLUMNS / WARP), first = patch % (Knobs::COLUMNS / WARP) * WARP;
      sync_warp();
      UNROLL for (int pair = 0; pair < 8; ++pair) {
        Line& line = lines[lane / 4 + pair % 2 * 8];
        const f32 both[2] = {sums[slab][first / 2 + 2 * pair], sums[slab][first / 2 + 2 * pair + 1]};
        store<2>(&line.sums[pair / 2 * 8 + lane % 4 * 2], pack<f32>(both));
        if (first == 0 && pair < 2 && lane % 4 == 0) line.statistics = moments[slab].rows[pair];
      }
      sync_warp();
      const index_t column = top.column + first + lane;
      if (column >= Epilogue::columns(p)) continue;
      const auto column_inputs = Epilogue::load_columns(p, top.batch, column);
      _Pragma("unroll 8") for (int line = 0; line < 16; ++line) {
        if (Knobs::RAGGED_ROWS && top.row + slab * 64 + line >= Epilogue::rows(p)) break;
        const auto row = Epilogue::locate(p, top.batch, top.row + slab * 64 + line);
        const f32 product[1] = {lines[line].sums[lane]};
        Epilogue::finish(p, row, column, product, column_inputs, Epilogue::load_points(p, row, column), lines[line].statistics);
      }
    }
  }
};

// The epilogue of a block that holds a part of each sum. A warp's patches are dealt out among the
// same warp of the cluster's blocks; each sends the others theirs, and adds up its own in the order
// of the ranks.
template <class Knobs, class Epilogue> struct SplitSums {
  typedef Patch<Knobs, Epilogue> Part;
  static constexpr int SPLIT = Knobs::SPLIT, ACROSS = Knobs::COLUMNS / Part::COLUMNS, COUNT = 4 * Knobs::CONSUMERS * ACROSS;
  static constexpr int OWN = (ACROSS + SPLIT - 1) / SPLIT;
  static constexpr int QUADS = Part::SUMS / 4, QUAD_BYTES = 16 * WARP, PATCH_BYTES = QUADS * QUAD_BYTES;
  Part patches[OWN];
  typename Part::Moments moments[1];
  Tile top;
  u32 first, rank;

  static DEVICE u32 incoming_bytes(u32 rank) { return (COUNT - rank + SPLIT - 1) / SPLIT * (SPLIT - 1) * PATCH_BYTES; }
  // Patches are counted across a warp; those of the warps before it come `first`.
  DEVICE u32 owner(u32 patch) const { return (first + patch) % SPLIT; }
  DEVICE u32 owned(int own) const { return (rank + SPLIT - first % SPLIT) % SPLIT + own * SPLIT; }
  DEVICE u32 slot(u32 patch, u32 sender, int quad) const {
    return Layout<Knobs>::EXCHANGE + ((first + patch) / SPLIT * SPLIT + sender) * PATCH_BYTES + quad * QUAD_BYTES + threadIdx.x % WARP * 16;
  }
  DEVICE Tile corner(u32 patch) const { return {top.batch, top.row, top.column + index_t(patch) * Part::COLUMNS}; }

  DEVICE SplitSums(const Params& p, Tile tile, int warp, u32 rank) : top(tile), first(warp * ACROSS), rank(rank) {
    top.row += warp * 16;
    UNROLL for (int own = 0; own < OWN; ++own) patches[own].load(p, corner(least<u32>(owned(own), ACROSS - 1)));
    moments[0].load(p, top);
  }

  DEVICE void finish(const Params& p, Layout<Knobs> shared, const f32 (&sums)[1][Knobs::COLUMNS / 2]) {
    UNROLL for (int quad = 0; quad < ACROSS * QUADS; ++quad) {
      const u32 to = owner(quad / QUADS), place = slot(quad / QUADS, rank, quad % QUADS);
      const f32 four[4] = {sums[0][4 * quad], sums[0][4 * quad + 1], sums[0][4 * quad + 2], sums[0][4 * quad + 3]};
      if (to == rank) store<4>(reinterpret_cast<f32*>(dynamic_shared() + place), pack<f32>(four));
      else send_to(to, shared.base + place, shared.partials_arrived(), four[0], four[1], four[2], four[3]);
    }
    barrier_wait(shared.partials_arrived(), 0);
    UNROLL for (int own = 0; own < OWN; ++own) {
      if (owned(own) >= ACROSS) break;
      f32 totals[Part::SUMS];
      UNROLL for (int sender = 0; sender < SPLIT; ++sender) {
        UNROLL for (int quad = 0; quad < QUADS; ++quad) {
          const auto four = load<4, 4>(reinterpret_cast<const f32*>(dynamic_shared() + slot(owned(own), sender, quad)));
          FOR_LANES(4) totals[4 * quad + lane] = sender == 0 ? four[lane] : totals[4 * quad + lane] + four[lane];
        }
      }
      Measure measures[2] = {};
      patches[own].finish(p, corner(owned(own)), totals, moments[0], measures, true);
      Part::template write_moments<1>(p, corner(owned(own)), measures);
    }
  }
};
