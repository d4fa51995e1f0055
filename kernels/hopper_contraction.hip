// A contraction on Hopper's matrix cores.
//
// A producer fills a ring of stages in shared memory, each one slice of depth of both operands.
// Consumer warpgroups multiply the stages and run the epilogue straight from their registers.
// Blocks are persistent, so the producer loads the next tile during an epilogue.
//
// `Knobs` is generated:
//   Element             f16, bf16, or f32 (see `split_float`)
//   SLABS, COLUMNS      a consumer's part of a tile: 64 * SLABS rows by COLUMNS
//   CONSUMERS           warpgroups; they share each tile, or with ALTERNATE take tiles in turn,
//                       which hides one's epilogue behind the other's products
//   SPLIT               blocks of a cluster that share a tile's depth
//   PAIR                blocks of a cluster, above one another, that share their right operand
//   SPARE_REGISTERS     for epilogue inputs that are loaded early, PATCH_REGISTERS to a patch
//   GATHER, REREADS     threads gather the left operand; windows overlap, so L1 should keep it
//   ONE_TILE            the grid has a block, or a cluster, for each tile

template <class Knobs> struct Layout {
  static constexpr int DEPTH = ROW_BYTES / sizeof(typename Knobs::Element);
  static constexpr int PLANES = is_same<typename Knobs::Element, f32> ? 2 : 1;
  static constexpr int SHARING = Knobs::ALTERNATE ? 1 : Knobs::CONSUMERS, ROWS = 64 * Knobs::SLABS * SHARING;
  static constexpr int CLUSTER = Knobs::SPLIT * Knobs::PAIR;
  static constexpr int LEFT_BYTES = ROWS * ROW_BYTES, PLANE_BYTES = Knobs::COLUMNS * ROW_BYTES;
  static constexpr int STAGE_BYTES = LEFT_BYTES + PLANES * PLANE_BYTES;
  static constexpr int BARRIERS = Knobs::STAGES * STAGE_BYTES, PARTIALS = BARRIERS + 512;

  u32 base;

  // Steps count the slices of depth that a block has gone through, over all of its tiles.
  static DEVICE u32 parity(u32 step) { return step / Knobs::STAGES % 2; }
  DEVICE u32 left(u32 step) const { return base + step % Knobs::STAGES * STAGE_BYTES; }
  DEVICE u32 right(u32 step) const { return left(step) + LEFT_BYTES; }
  DEVICE u32 filled(u32 step) const { return base + BARRIERS + step % Knobs::STAGES * 8; }
  DEVICE u32 emptied(u32 step) const { return filled(step) + Knobs::STAGES * 8; }
  DEVICE u32 turn(u32 consumer) const { return base + BARRIERS + Knobs::STAGES * 16 + consumer * 8; }
  DEVICE u32 partials_arrived() const { return turn(2); }
};

struct Tile {
  index_t batch, row, column;
};

// Which tiles, and which slices of their depth, are this block's.
template <class Knobs, class Epilogue> struct Schedule {
  typedef Layout<Knobs> Shared;
  // Tiles go down a band of this many before they go across, so that neighbours share the L2 cache.
  static constexpr u32 BAND = 8 / Knobs::PAIR;
  u32 rank, first, stride, count, down, across, first_slice, slices;

  DEVICE Schedule(const Params& p) {
    rank = blockIdx.x % Shared::CLUSTER, first = blockIdx.x / Shared::CLUSTER, stride = gridDim.x / Shared::CLUSTER;
    down = u32(ceil_div<index_t>(Epilogue::rows(p), Shared::ROWS * Knobs::PAIR));
    across = u32(ceil_div<index_t>(Epilogue::columns(p), Knobs::COLUMNS));
    count = u32(Epilogue::batches(p)) * down * across;
    constexpr u32 ALL = (Knobs::DEPTH + Shared::DEPTH - 1) / Shared::DEPTH;
    const u32 part = rank % Knobs::SPLIT;
    first_slice = ALL * part / Knobs::SPLIT;
    slices = ALL % Knobs::SPLIT == 0 ? ALL / Knobs::SPLIT : ALL * (part + 1) / Knobs::SPLIT - first_slice;
  }

  DEVICE Tile operator[](u32 number) const {
    const u32 batch = number / (down * across), place = number % (down * across);
    const u32 top = place / (BAND * across) * BAND, within_band = place % (BAND * across);
    const bool is_full = down % BAND == 0 || top + BAND <= down;
    const u32 height = is_full ? BAND : down % BAND;
    const u32 column = is_full ? within_band / BAND : within_band / greatest(down % BAND, 1u);
    const u32 row = (top + within_band - column * height) * Knobs::PAIR + rank % Knobs::PAIR;
    return {index_t(batch), index_t(row) * Shared::ROWS, index_t(column) * Knobs::COLUMNS};
  }
};

// Loads the left operand with the copy engine. One thread does it all.
template <class Knobs> struct TileLoader {
  typedef Layout<Knobs> Shared;
  static constexpr int ENGINE_BYTES = Shared::LEFT_BYTES, ARRIVALS = 0;
  Tile tile;

  static DEVICE void prepare(const Params& p) { prefetch_map(Knobs::left_map(p)); }
  DEVICE TileLoader(const Params&, Tile tile) : tile(tile) {}
  DEVICE void load(const Params& p, u32 to, u32 barrier, u32 slice) const {
    load_tile(to, Knobs::left_map(p), barrier, slice * Shared::DEPTH, int(tile.row), int(tile.batch));
  }
};

// Gathers the left operand 16 bytes at a time, as a convolution needs. A thread keeps to a few rows.
template <class Knobs, class Left, class Epilogue> struct GatherLoader {
  typedef Layout<Knobs> Shared;
  static constexpr int ENGINE_BYTES = 0, ARRIVALS = WARPGROUP;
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
  const auto load_right = [&](u32 step, Tile tile, u32 slice) {
    constexpr int SHARE = Knobs::COLUMNS / Knobs::PAIR;
    barrier_expect(shared.filled(step), Loader::ENGINE_BYTES + Shared::PLANES * Shared::PLANE_BYTES);
    const int skipped = schedule.rank % Knobs::PAIR * SHARE;
    UNROLL for (int plane = 0; plane < Shared::PLANES; ++plane) {
      const u32 to = shared.right(step) + plane * Shared::PLANE_BYTES + skipped * ROW_BYTES;
      const int x = slice * Shared::DEPTH, y = int(tile.column) + skipped, z = int(tile.batch) * Shared::PLANES + plane;
      if constexpr (Knobs::PAIR == 1) load_tile(to, Knobs::right_map(p), shared.filled(step), x, y, z);
      else multicast_tile((1 << Knobs::PAIR) - 1, to, Knobs::right_map(p), shared.filled(step), x, y, z);
    }
  };

  // Weights do not depend on the kernel before, so they are on their way while it still runs.
  const u32 early = Knobs::RIGHT_IS_CONSTANT ? least<u32>(Knobs::STAGES, schedule.slices) : 0;
  Tile tile = schedule[schedule.first];
  if (drives_engine()) {
    for (u32 step = 0; step < early; ++step) load_right(step, tile, schedule.first_slice + step);
    for (u32 step = early; Knobs::RIGHT_IS_CONSTANT && step < least(schedule.slices, 4 * early); ++step) {
      UNROLL for (int plane = 0; plane < Shared::PLANES; ++plane) {
        const int z = int(tile.batch) * Shared::PLANES + plane;
        prefetch_tile(Knobs::right_map(p), (schedule.first_slice + step) * Shared::DEPTH, int(tile.column), z);
      }
    }
  }
  Loader left(p, tile);
  wait_for_inputs();

  u32 step = 0;
  for (u32 number = schedule.first;;) {
    _Pragma("unroll 1") for (u32 slice = schedule.first_slice; slice < schedule.first_slice + schedule.slices; ++slice, ++step) {
      if (step >= early) {
        barrier_wait(shared.emptied(step), Shared::parity(step) ^ 1);
        if (drives_engine()) load_right(step, tile, slice);
      }
      left.load(p, shared.left(step), shared.filled(step), slice);
    }
    if (Knobs::ONE_TILE || (number += schedule.stride) >= schedule.count) break;
    tile = schedule[number];
    left = Loader(p, tile);
  }
  if constexpr (Knobs::GATHER) wait_for_copies();
}

// A consumer's end of the ring.
template <class Knobs> struct Stages {
  typedef Layout<Knobs> Shared;
  static constexpr bool REUSED = !Knobs::ONE_TILE || Knobs::STAGES * Knobs::SPLIT * Shared::DEPTH < Knobs::DEPTH;
  Shared shared;
  u32 first_row;

  DEVICE void await(u32 step) const {
    barrier_wait(shared.filled(step), Shared::parity(step));
    if constexpr (Knobs::GATHER && Shared::PLANES == 1) fence_shared_writes();
  }
  DEVICE void release(u32 step) const {
    if constexpr (!REUSED) return;
    if constexpr (Knobs::PAIR > 1) {
      if (threadIdx.x % WARP < Knobs::PAIR) barrier_arrive_at(shared.emptied(step), threadIdx.x % WARP);
    } else if (threadIdx.x % WARP == 0) barrier_arrive(shared.emptied(step));
  }
  DEVICE u32 left(u32 step) const { return shared.left(step) + first_row * ROW_BYTES; }
};

// Sums the products of 16-bit floats over `slices` stages. `issued` runs once the last has started.
template <class Knobs, class Issued>
DEVICE void accumulate_halves(f32 (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2], Stages<Knobs> stages, u32 first, u32 slices, Issued issued) {
  _Pragma("unroll 1") for (u32 step = first; step < first + slices; ++step) {
    stages.await(step);
    const u64 left = matrix_descriptor(stages.left(step)), right = matrix_descriptor(stages.shared.right(step));
    UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) pin(sums[slab]);
    multiply_begin();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) {
        const u64 rows = left + slab * 64 * ROW_BYTES / 16;
        multiply<typename Knobs::Element, Knobs::COLUMNS>(sums[slab], rows + 2 * k, right + 2 * k, k > 0 || step > first);
      }
    }
    multiply_commit();
    if constexpr (Stages<Knobs>::REUSED) multiply_wait<1>();
    if (step > first) stages.release(step - 1);
  }
  issued();
  multiply_wait<0>();
  UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) pin(sums[slab]);
  stages.release(first + slices - 1);
}

// One stage of a warp's 16 rows of f32, split for the matrix cores.
struct SplitRows {
  u32 heads[4][4], corrections[4][4];

  DEVICE void load(u32 stage) {
    const u32 lane = threadIdx.x % WARP, row = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
    UNROLL for (int k = 0; k < 4; ++k) {
      load_fragments(heads[k], stage + swizzled(row, 2 * k + lane / 16));
      UNROLL for (int i = 0; i < 4; ++i) {
        const SplitFloat parts = split_float<true>(reinterpret<f32>(heads[k][i]));
        heads[k][i] = parts.head, corrections[k][i] = parts.corrections;
      }
    }
  }
  DEVICE void hold() {
    UNROLL for (int k = 0; k < 4; ++k) pin(heads[k]), pin(corrections[k]);
  }
};

// The same for f32. The matrix cores round sums toward zero, which would bias a long sum, so each
// stage's products start from nothing and are added up outside.
template <class Knobs, class Issued>
DEVICE void accumulate_floats(f32 (&sums)[1][Knobs::COLUMNS / 2], Stages<Knobs> stages, u32 first, u32 slices, Issued issued) {
  constexpr int N = Knobs::COLUMNS;
  f32 products[N / 2];
  FOR_LANES(N / 2) sums[0][lane] = 0;
  const auto multiply_stage = [&](u32 step, SplitRows& rows, SplitRows& next) {
    const u64 heads = matrix_descriptor(stages.shared.right(step)), corrections = heads + Layout<Knobs>::PLANE_BYTES / 16;
    rows.hold();
    pin(products);
    multiply_begin();
    UNROLL for (int k = 0; k < 4; ++k) multiply<bf16, N>(products, rows.corrections[k], corrections + 2 * k, k > 0);
    UNROLL for (int k = 0; k < 4; ++k) multiply<tf32, N>(products, rows.heads[k], heads + 2 * k, true);
    multiply_commit();
    if (step + 1 < first + slices) {
      stages.await(step + 1);
      next.load(stages.left(step + 1));
    }
    multiply_wait<0>();
    pin(products);
    rows.hold();
    stages.release(step);
    FOR_LANES(N / 2) sums[0][lane] += products[lane];
  };
  SplitRows even, odd;
  stages.await(first);
  even.load(stages.left(first));
  _Pragma("unroll 1") for (u32 step = first; step < first + slices; step += 2) {
    multiply_stage(step, even, odd);
    if (step + 1 < first + slices) multiply_stage(step + 1, odd, even);
  }
  issued();
}

// A norm's statistics pass between kernels as the sum and the squared deviations of so many columns.
constexpr int PART_COLUMNS = 32;

DEVICE f32 quad_sum(f32 x) {
  x += shuffle(x, 1);
  return x + shuffle(x, 2);
}

// Those of the values that four neighbouring threads hold.
DEVICE Pack<f32, 2> part_moments(const Pack<f16, PART_COLUMNS / 4>& values) {
  f32 sum = 0, deviations = 0;
  FOR_LANES(PART_COLUMNS / 4) sum += values[lane];
  sum = quad_sum(sum);
  FOR_LANES(PART_COLUMNS / 4) {
    const f32 distance = values[lane] - sum * (1.0f / PART_COLUMNS);
    deviations += distance * distance;
  }
  const f32 both[2] = {sum, quad_sum(deviations)};
  return pack<f32>(both);
}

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

  // The moments of a thread's two rows, merged from the parts that an earlier kernel wrote.
  struct Moments {
    f32 sums[2] = {}, deviations[2] = {};

    DEVICE void load(const Params& p, Tile corner) {
      constexpr int PARTS = Epilogue::MERGED_PARTS, OWN = (PARTS + 3) / 4;
      if constexpr (PARTS > 0) {
        const auto has = [](int own) { return PARTS % 4 == 0 || 4 * own + threadIdx.x % 4 < PARTS; };
        Pack<f32, 2> parts[2][OWN] = {};
        UNROLL for (int half = 0; half < 2; ++half) {
          const f32* const first = Epilogue::merged(p, locate(p, corner, half)) + threadIdx.x % 4 * 2;
          UNROLL for (int own = 0; own < OWN; ++own) if (has(own)) parts[half][own] = hipwright::load<2, 2>(first + 8 * own);
        }
        UNROLL for (int half = 0; half < 2; ++half) {
          UNROLL for (int own = 0; own < OWN; ++own) sums[half] += parts[half][own][0];
          sums[half] = quad_sum(sums[half]);
          const f32 mean_sum = divide_by_plain(sums[half], f32(PARTS));
          UNROLL for (int own = 0; own < OWN; ++own) {
            const f32 distance = has(own) ? parts[half][own][0] - mean_sum : 0.0f;
            deviations[half] += parts[half][own][1] + distance * distance * (1.0f / PART_COLUMNS);
          }
          deviations[half] = quad_sum(deviations[half]);
        }
      }
    }
  };

  DEVICE void finish(const Params& p, Tile corner, const f32* sums, const Moments& moments) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int part = 0; part < RUN / W; ++part) {
        f32 product[W];
        FOR_LANES(W) product[lane] = sums[(part + lane) / 2 * 4 + 2 * half + (part + lane) % 2];
        Epilogue::set_moments(p, point_inputs[half][part], moments.sums[half], moments.deviations[half]);
        const bool is_inside = (!Knobs::RAGGED_ROWS || row(corner, half) < Epilogue::rows(p)) &&
                               (!Knobs::RAGGED_COLUMNS || column(corner, part) < Epilogue::columns(p));
        const auto place = locate(p, corner, half);
        const auto store = [&] { return Epilogue::finish(p, place, column(corner, part), product, column_inputs[part], point_inputs[half][part]); };
        if constexpr (Epilogue::WRITTEN_PARTS > 0) {
          const Pack<f32, 2> measured = part_moments(is_inside ? store() : Pack<f16, W>{});
          if (is_inside && threadIdx.x % 4 == 0) hipwright::store<2>(Epilogue::written(p, place) + corner.column / PART_COLUMNS * 2, measured);
        } else if (is_inside) store();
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
  }

  DEVICE void finish(const Params& p, Layout<Knobs>, const f32 (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2]) {
    UNROLL for (int patch = 0; patch < COUNT; ++patch) {
      patches[patch].finish(p, corner(patch), &sums[patch / ACROSS][patch % ACROSS * Part::SUMS], moments[patch / ACROSS]);
      UNROLL for (int next = 0; next < COUNT; ++next) {
        if (loaded_after(patch) <= next && next < loaded_after(patch + 1)) patches[next].load(p, corner(next));
      }
    }
  }
};

// The epilogue of a block that holds a part of each sum. Patches are dealt out among the cluster's
// blocks; each sends the others theirs, and adds up its own in the order of the ranks.
template <class Knobs, class Epilogue> struct SplitSums {
  typedef Patch<Knobs, Epilogue> Part;
  static constexpr int SPLIT = Knobs::SPLIT, WARPS = 4 * Knobs::CONSUMERS, ACROSS = Knobs::COLUMNS / Part::COLUMNS;
  static constexpr int COUNT = WARPS * ACROSS, OWN = (COUNT + SPLIT * WARPS - 1) / (SPLIT * WARPS);
  static constexpr int QUADS = Part::SUMS / 4, QUAD_BYTES = 16 * WARP, PATCH_BYTES = QUADS * QUAD_BYTES;
  Part patches[OWN];
  typename Part::Moments moments[OWN];
  Tile tile;
  int warp, rank;

  static DEVICE u32 incoming_bytes(u32 rank) { return (COUNT - rank + SPLIT - 1) / SPLIT * SPLIT * PATCH_BYTES; }
  static DEVICE u32 slot(int patch, int sender, int quad) {
    return Layout<Knobs>::PARTIALS + (patch / SPLIT * SPLIT + sender) * PATCH_BYTES + quad * QUAD_BYTES + threadIdx.x % WARP * 16;
  }
  DEVICE int number(int own) const { return (own * WARPS + warp) * SPLIT + rank; }
  DEVICE Tile corner(int patch) const { return {tile.batch, tile.row + patch / ACROSS * 16, tile.column + patch % ACROSS * Part::COLUMNS}; }

  DEVICE SplitSums(const Params& p, Tile tile, int warp, u32 rank) : tile(tile), warp(warp), rank(rank) {
    UNROLL for (int own = 0; own < OWN; ++own) patches[own].load(p, corner(least(number(own), COUNT - 1)));
    UNROLL for (int own = 0; own < OWN; ++own) moments[own].load(p, corner(least(number(own), COUNT - 1)));
  }

  DEVICE void finish(const Params& p, Layout<Knobs> shared, const f32 (&sums)[1][Knobs::COLUMNS / 2]) {
    UNROLL for (int quad = 0; quad < ACROSS * QUADS; ++quad) {
      const int patch = warp * ACROSS + quad / QUADS;
      const f32* const four = &sums[0][4 * quad];
      send_to(patch % SPLIT, shared.base + slot(patch, rank, quad % QUADS), shared.partials_arrived(), four[0], four[1], four[2], four[3]);
    }
    barrier_wait(shared.partials_arrived(), 0);
    UNROLL for (int own = 0; own < OWN; ++own) {
      if (number(own) >= COUNT) break;
      f32 totals[Part::SUMS];
      UNROLL for (int sender = 0; sender < SPLIT; ++sender) {
        UNROLL for (int quad = 0; quad < QUADS; ++quad) {
          const auto four = load<4, 4>(reinterpret_cast<const f32*>(dynamic_shared() + slot(number(own), sender, quad)));
          FOR_LANES(4) totals[4 * quad + lane] = sender == 0 ? four[lane] : totals[4 * quad + lane] + four[lane];
        }
      }
      patches[own].finish(p, corner(number(own)), totals, moments[own]);
    }
  }
};

template <class Knobs, class Sums, class Epilogue>
DEVICE void consume(const Params& p, Layout<Knobs> shared, const Schedule<Knobs, Epilogue>& schedule, int warp) {
  constexpr u32 TURNS = Knobs::ALTERNATE ? Knobs::CONSUMERS : 1;
  const u32 own_turn = warp / 4 % TURNS;
  const int warp_in_tile = Knobs::ALTERNATE ? warp % 4 : warp;
  const Stages<Knobs> stages = {shared, u32(warp_in_tile / 4 * Knobs::SLABS * 64)};
  u32 number = schedule.first + own_turn * schedule.stride;
  Tile tile = schedule[number];
  wait_for_inputs();
  for (u32 round = 0; Knobs::ONE_TILE || number < schedule.count; ++round) {
    Sums epilogue(p, tile, warp_in_tile, schedule.rank);
    if constexpr (Knobs::ALTERNATE) barrier_wait(shared.turn(own_turn), (round + 1 + own_turn) % 2);
    const auto pass_turn = [&] {
      if (Knobs::ALTERNATE && threadIdx.x % WARP == 0) barrier_arrive(shared.turn(own_turn ^ 1));
    };
    f32 sums[Knobs::SLABS][Knobs::COLUMNS / 2];
    const u32 step = (round * TURNS + own_turn) * schedule.slices;
    if constexpr (Layout<Knobs>::PLANES == 2) accumulate_floats<Knobs>(sums, stages, step, schedule.slices, pass_turn);
    else accumulate_halves<Knobs>(sums, stages, step, schedule.slices, pass_turn);
    epilogue.finish(p, shared, sums);
    if (Knobs::ONE_TILE) break;
    tile = schedule[number += TURNS * schedule.stride];
  }
}

template <class Knobs, class Loader, class Epilogue> DEVICE void hopper_contraction(const Params& p) {
  typedef Layout<Knobs> Shared;
  constexpr int CONSUMER_WARPS = 4 * Knobs::CONSUMERS;
  launch_dependents();
  const Shared shared = {shared_address(dynamic_shared())};
  const Schedule<Knobs, Epilogue> schedule(p);
  const int warp = uniform_warp();
  if (warp == 0 && elect()) {
    UNROLL for (int stage = 0; stage < Knobs::STAGES; ++stage) barrier_init(shared.filled(stage), 1 + Loader::ARRIVALS);
    barrier_publish();
  } else if (warp == 1 && elect()) {
    UNROLL for (int stage = 0; stage < Knobs::STAGES; ++stage) barrier_init(shared.emptied(stage), 4 * Shared::SHARING * Knobs::PAIR);
    barrier_publish();
  } else if (warp == 2 && elect()) {
    if constexpr (Knobs::ALTERNATE) barrier_init(shared.turn(0), 4), barrier_init(shared.turn(1), 4);
    if constexpr (Knobs::SPLIT > 1) {
      barrier_init(shared.partials_arrived(), 1);
      barrier_expect(shared.partials_arrived(), SplitSums<Knobs, Epilogue>::incoming_bytes(schedule.rank));
    }
    barrier_publish();
  } else if (warp == CONSUMER_WARPS && elect()) {
    prefetch_map(Knobs::right_map(p));
    Loader::prepare(p);
  }
  __syncthreads();
  if constexpr (Shared::CLUSTER > 1) cluster_arrive();
  if constexpr (Knobs::PAIR > 1) cluster_wait();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (Knobs::PRODUCER_REGISTERS > 0) shrink_registers<Knobs::PRODUCER_REGISTERS>();
    const bool leads = warp == CONSUMER_WARPS;
    if (Knobs::GATHER || (leads && elect())) produce<Knobs, Loader>(p, shared, schedule, leads);
    if constexpr (Knobs::SPLIT > 1) cluster_wait();
  } else {
    if constexpr (Knobs::PRODUCER_REGISTERS > 0) grow_registers<Knobs::CONSUMER_REGISTERS>();
    if constexpr (Knobs::SPLIT > 1) {
      cluster_wait();
      consume<Knobs, SplitSums<Knobs, Epilogue>>(p, shared, schedule, warp);
    } else {
      consume<Knobs, WholeSums<Knobs, Epilogue>>(p, shared, schedule, warp);
    }
  }
  // A block stays until its partner has stopped arriving at its barriers.
  if constexpr (Knobs::PAIR > 1) cluster_arrive(), cluster_wait();
}
