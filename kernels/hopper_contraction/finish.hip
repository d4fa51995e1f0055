// The ways from a consumer's sums to the generated `Epilogue`.
//
// Each starts its loads in `LOADS` pieces, for a warp whose first row and column are `top`. `finish`
// calls `has_room` once `ROOM` more registers are free.

// The epilogue of a warp that holds whole sums.
template <class Knobs, class Epilogue> struct WholeSums {
  typedef Patch<Knobs, Epilogue> Part;
  typedef typename Epilogue::acc_t Sum;
  static constexpr int ACROSS = Knobs::COLUMNS / Part::COLUMNS, COUNT = Knobs::SLABS * ACROSS;
  static constexpr int LOADS = sizeof(typename Epilogue::PointInputs) < 4 ? 1 : COUNT;
  Tile top;
  Part patches[COUNT];
  TileColumns<Knobs, Epilogue> columns;
  typename Epilogue::Statistics statistics[Knobs::SLABS][2];

  DEVICE WholeSums(Tile top, int, u32) : top(top) {}

  DEVICE Tile corner(int patch) const { return top.moved(patch % Knobs::SLABS * 64, patch / Knobs::SLABS * Part::COLUMNS); }

  // Each finished patch frees the registers of its sums, so loads run further and further ahead.
  static DEVICE constexpr int loaded_after(int finished) {
    return least(finished + greatest((Knobs::SPARE_REGISTERS + finished * Part::SUMS / 2) / Knobs::PATCH_REGISTERS, 1), COUNT);
  }

  DEVICE void load(const Params& p, int patch) {
    if (patch == 0) columns.load(p, top);
    if (patch < loaded_after(0)) patches[patch].load(p, corner(patch));
    else Part::prefetch(p, corner(patch));
  }

  template <int ROOM, class HasRoom>
  DEVICE void finish(const Params& p, Layout<Knobs>, const Sum (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2], HasRoom has_room) {
    Measure measures[Knobs::SLABS][2] = {};
    typename Part::ColumnInputs column_inputs[Part::PARTS];
    UNROLL for (int patch = 0; patch < COUNT; ++patch) {
      const int slab = patch % Knobs::SLABS, place = patch / Knobs::SLABS;
      if (!Knobs::ONE_TILE && slab == 0 && place > 0 && place * Part::COLUMNS % 32 == 0) end_stretch(place + 1);
      if (slab == 0) columns.deal(column_inputs, place);
      const auto measure = [&](int half, const auto& values) { measures[slab][half].add(values, place == 0); };
      patches[patch].finish(p, corner(patch), &sums[slab][place * Part::SUMS], column_inputs, statistics[slab], measure);
      UNROLL for (int next = 0; next < COUNT; ++next) {
        if (loaded_after(patch) <= next && next < loaded_after(patch + 1)) patches[next].load(p, corner(next));
      }
      if (place == ACROSS - 1) write_moments<Knobs, Epilogue, ACROSS>(p, corner(slab), measures[slab]);
      if (patch == least((LOADS > 1 ? 2 : 1) * ROOM / Part::SUMS, COUNT - 1)) has_room();
    }
  }
};

// The same where a thread cannot store neighbours at once. Patches turn round in shared memory, so
// that each store of a warp covers one stretch of a row and not eight.
template <class Knobs, class Epilogue> struct UnalignedSums {
  typedef typename Epilogue::acc_t Sum;
  struct alignas(16) Line {
    Sum sums[WARP];
    union { typename Epilogue::Statistics statistics; u8 against_bank_conflicts[32]; };
  };
  static constexpr int LOADS = 0;
  Tile top;
  typename Epilogue::Statistics statistics[Knobs::SLABS][2];

  DEVICE UnalignedSums(Tile top, int, u32) : top(top) {}

  DEVICE void load(const Params&, int) {}

  template <int ROOM, class HasRoom>
  DEVICE void finish(const Params& p, Layout<Knobs>, const Sum (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2], HasRoom has_room) {
    Line* const lines = reinterpret_cast<Line*>(dynamic_shared() + Layout<Knobs>::EXCHANGE) + threadIdx.x / WARP * 16;
    const int lane = threadIdx.x % WARP;
    UNROLL for (int patch = 0; patch < Knobs::SLABS * Knobs::COLUMNS / WARP; ++patch) {
      const int slab = patch / (Knobs::COLUMNS / WARP), first = patch % (Knobs::COLUMNS / WARP) * WARP;
      sync_warp();
      UNROLL for (int pair = 0; pair < 8; ++pair) {
        Line& line = lines[lane / 4 + pair % 2 * 8];
        const Sum both[2] = {sums[slab][first / 2 + 2 * pair], sums[slab][first / 2 + 2 * pair + 1]};
        store<2>(&line.sums[pair / 2 * 8 + lane % 4 * 2], pack<Sum>(both));
        if (first == 0 && pair < 2 && lane % 4 == 0) line.statistics = statistics[slab][pair];
      }
      sync_warp();
      if (patch == least(ROOM / 16, Knobs::SLABS * Knobs::COLUMNS / WARP - 1)) has_room();
      const index_t column = top.column + first + lane;
      if (column >= Epilogue::columns(p)) continue;
      const auto column_inputs = Epilogue::load_columns(p, top.batch, column);
      _Pragma("unroll 8") for (int line = 0; line < 16; ++line) {
        if (Knobs::RAGGED_ROWS && top.row + slab * 64 + line >= Epilogue::rows(p)) break;
        const auto row = Epilogue::locate(p, top.batch, top.row + slab * 64 + line);
        const Sum product[1] = {lines[line].sums[lane]};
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
  typedef typename Epilogue::acc_t Sum;
  static constexpr int SPLIT = Knobs::SPLIT, ACROSS = Knobs::COLUMNS / Part::COLUMNS, COUNT = 4 * Knobs::CONSUMERS * ACROSS;
  static constexpr int OWN = (ACROSS + SPLIT - 1) / SPLIT, LOADS = OWN;
  static constexpr int QUADS = Part::SUMS / 4, QUAD_BYTES = 16 * WARP, PATCH_BYTES = QUADS * QUAD_BYTES;
  Part patches[OWN];
  typename Part::ColumnInputs column_inputs[OWN][Part::PARTS];
  typename Epilogue::Statistics statistics[1][2];
  Tile top;
  u32 first, rank;

  static DEVICE u32 incoming_bytes(u32 rank) { return (COUNT - rank + SPLIT - 1) / SPLIT * (SPLIT - 1) * PATCH_BYTES; }
  // Patches are counted across a warp; those of the warps before it come `first`.
  DEVICE u32 owner(u32 patch) const { return (first + patch) % SPLIT; }
  DEVICE u32 owned(int own) const { return (rank + SPLIT - first % SPLIT) % SPLIT + own * SPLIT; }
  DEVICE u32 slot(u32 patch, u32 sender, int quad) const {
    return Layout<Knobs>::EXCHANGE + ((first + patch) / SPLIT * SPLIT + sender) * PATCH_BYTES + quad * QUAD_BYTES + threadIdx.x % WARP * 16;
  }
  DEVICE Tile corner(u32 patch) const { return top.moved(0, patch * Part::COLUMNS); }

  DEVICE SplitSums(Tile top, int warp, u32 rank) : top(top), first(warp * ACROSS), rank(rank) {}

  DEVICE void load(const Params& p, int own) {
    const Tile at = corner(least<u32>(owned(own), ACROSS - 1));
    UNROLL for (int part = 0; part < Part::PARTS; ++part) {
      column_inputs[own][part] = Epilogue::load_columns(p, top.batch, Part::clamped(p, Part::column(at, part)));
    }
    patches[own].load(p, at);
  }

  // A split block has no next tile to make room for.
  template <int, class HasRoom> DEVICE void finish(const Params& p, Layout<Knobs> shared, const Sum (&sums)[1][Knobs::COLUMNS / 2], HasRoom) {
    UNROLL for (int quad = 0; quad < ACROSS * QUADS; ++quad) {
      const u32 to = owner(quad / QUADS), place = slot(quad / QUADS, rank, quad % QUADS);
      const Sum four[4] = {sums[0][4 * quad], sums[0][4 * quad + 1], sums[0][4 * quad + 2], sums[0][4 * quad + 3]};
      if (to == rank) store<4>(reinterpret_cast<Sum*>(dynamic_shared() + place), pack<Sum>(four));
      else send_to(to, shared.base + place, shared.partials_arrived(), pack<Sum>(four).word);
    }
    barrier_wait(shared.partials_arrived(), 0);
    UNROLL for (int own = 0; own < OWN; ++own) {
      if (owned(own) >= ACROSS) break;
      Sum totals[Part::SUMS];
      UNROLL for (int sender = 0; sender < SPLIT; ++sender) {
        UNROLL for (int quad = 0; quad < QUADS; ++quad) {
          const auto four = hipwright::load<4, 4>(reinterpret_cast<const Sum*>(dynamic_shared() + slot(owned(own), sender, quad)));
          FOR_LANES(4) totals[4 * quad + lane] = sender == 0 ? four[lane] : add(totals[4 * quad + lane], four[lane]);
        }
      }
      Measure measures[2] = {};
      const auto measure = [&](int half, const auto& values) { measures[half].add(values, true); };
      patches[own].finish(p, corner(owned(own)), totals, column_inputs[own], statistics[0], measure);
      write_moments<Knobs, Epilogue, 1>(p, corner(owned(own)), measures);
    }
  }
};
