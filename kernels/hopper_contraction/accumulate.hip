// The consumers' main loops.

// A consumer's end of the ring.
template <class Knobs> struct Stages {
  typedef Layout<Knobs> Shared;
  typedef typename Shared::Place Place;
  Shared shared;
  u32 first_row;
  // The next stage to be multiplied.
  Place at;

  DEVICE void await() const {
    barrier_wait(shared.filled(at), at.lap);
    if constexpr (Knobs::GATHER && Shared::PLANES == 1) fence_shared_writes();
  }
  DEVICE void release(Place read) const {
    if constexpr (!Shared::REUSED) return;
    if constexpr (Shared::PAIR > 1) {
      if (threadIdx.x % WARP < Shared::PAIR) barrier_arrive_at(shared.emptied(read), threadIdx.x % WARP);
    } else if (threadIdx.x % WARP == 0) barrier_arrive(shared.emptied(read));
  }
  DEVICE u32 left() const { return shared.left(at) + first_row * ROW_BYTES; }
  DEVICE u32 right() const { return shared.right(at); }
};

// Sums the products of 8-bit or 16-bit numbers over `slices` stages. While the matrix cores work on each of
// the first `CHORES`, it does `chore(slice)`. `issued` runs once the last has started.
template <class Knobs, int CHORES, class Sum, class Chore, class Issued>
DEVICE void accumulate_narrow(Sum (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2], Stages<Knobs>& stages, u32 slices, Chore chore, Issued issued) {
  auto previous = stages.at;
  const auto multiply_stage = [&](bool is_first, auto meanwhile) {
    stages.await();
    constexpr int RIGHT_ROW = Knobs::STREAMED_COLUMNS > 0 ? ROW_BYTES / 2 : ROW_BYTES, ROW_STEPS = RIGHT_ROW / 32;
    const u64 left = matrix_descriptor(stages.left());
    const u64 right = matrix_descriptor<RIGHT_ROW>(stages.right(), Knobs::PANELS ? Layout<Knobs>::PANEL_BYTES : 16);
    UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) pin(sums[slab]);
    multiply_begin();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) {
        const u64 rows = left + slab * 64 * ROW_BYTES / 16 + k * (Knobs::LEFT_PANELS ? ROW_BYTES : 2);
        const u64 columns = right + (Knobs::PANELS ? k * ROW_BYTES : k / ROW_STEPS * Knobs::COLUMNS * RIGHT_ROW / 16 + k % ROW_STEPS * 2);
        multiply<typename Knobs::Element, Knobs::COLUMNS, Knobs::PANELS, Knobs::LEFT_PANELS>(sums[slab], rows, columns, k > 0 || !is_first);
      }
    }
    multiply_commit();
    if constexpr (Layout<Knobs>::REUSED) multiply_wait<1>();
    if (!is_first) stages.release(previous);
    previous = stages.at;
    stages.at.advance();
    meanwhile();
  };
  UNROLL for (int slice = 0; slice < CHORES; ++slice) multiply_stage(slice == 0, [&] { chore(slice); });
  KEEP_LOOP for (u32 slice = CHORES; slice < slices; ++slice) multiply_stage(CHORES == 0 && slice == 0, [] {});
  issued();
  multiply_wait<0>();
  UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) pin(sums[slab]);
  stages.release(previous);
}

// The same for fp8 sums that must not drift, as the matrix cores cut them to 14 bits.
template <class Knobs, class Issued>
DEVICE void accumulate_promoting(f32 (&sums)[1][Knobs::COLUMNS / 2], Stages<Knobs>& stages, u32 slices, Issued issued) {
  constexpr int N = Knobs::COLUMNS;
  f32 products[N / 2];
  FOR_LANES(N / 2) sums[0][lane] = 0;
  KEEP_LOOP for (u32 slice = 0; slice < slices; ++slice) {
    stages.await();
    const u64 left = matrix_descriptor(stages.left()), right = matrix_descriptor(stages.right());
    pin(products);
    multiply_begin();
    UNROLL for (int k = 0; k < 4; ++k) multiply<f8, N>(products, left + 2 * k, right + 2 * k, k > 0);
    multiply_commit();
    multiply_wait<0>();
    pin(products);
    stages.release(stages.at);
    stages.at.advance();
    FOR_LANES(N / 2) sums[0][lane] += products[lane];
  }
  issued();
}

// One stage of a warp's 16 rows of f32, split for the matrix cores.
template <bool FINELY> struct SplitRows {
  u32 heads[4][4], corrections[4][4];

  DEVICE void load(u32 stage) {
    const u32 lane = threadIdx.x % WARP, row = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
    UNROLL for (int k = 0; k < 4; ++k) {
      load_fragments(heads[k], stage + swizzled(row, 2 * k + lane / 16));
      UNROLL for (int i = 0; i < 4; ++i) {
        const SplitFloat parts = split_operand<true, FINELY>(reinterpret<f32>(heads[k][i]));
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
DEVICE void accumulate_floats(f32 (&sums)[1][Knobs::COLUMNS / 2], Stages<Knobs>& stages, u32 slices, Issued issued) {
  constexpr int N = Knobs::COLUMNS;
  typedef SplitRows<Knobs::FINELY> Rows;
  f32 products[N / 2];
  FOR_LANES(N / 2) sums[0][lane] = 0;
  const auto multiply_stage = [&](u32 slice, Rows& rows, Rows& next) {
    const u64 heads = matrix_descriptor(stages.right()), corrections = heads + Layout<Knobs>::PLANE_BYTES / 16;
    if constexpr (Knobs::SPLITS_RIGHT) barrier_wait(stages.shared.split(stages.at), stages.at.lap);
    rows.hold();
    pin(products);
    multiply_begin();
    UNROLL for (int k = 0; k < 4; ++k) {
      if constexpr (Knobs::FINELY) {
        multiply<tf32, N>(products, rows.corrections[k], heads + 2 * k, k > 0);
        multiply<tf32, N>(products, rows.heads[k], corrections + 2 * k, true);
      } else multiply<bf16, N>(products, rows.corrections[k], corrections + 2 * k, k > 0);
    }
    UNROLL for (int k = 0; k < 4; ++k) multiply<tf32, N>(products, rows.heads[k], heads + 2 * k, true);
    multiply_commit();
    const auto read = stages.at;
    stages.at.advance();
    if (slice + 1 < slices) {
      stages.await();
      next.load(stages.left());
    }
    multiply_wait<0>();
    pin(products);
    rows.hold();
    stages.release(read);
    FOR_LANES(N / 2) sums[0][lane] += products[lane];
  };
  Rows even, odd;
  stages.await();
  even.load(stages.left());
  KEEP_LOOP for (u32 slice = 0; slice < slices; slice += 2) {
    multiply_stage(slice, even, odd);
    if (slice + 1 < slices) multiply_stage(slice + 1, odd, even);
  }
  issued();
}
