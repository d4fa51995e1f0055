// The consumers' main loops.

// A consumer's end of the ring.
template <class Knobs> struct Stages {
  typedef Layout<Knobs> Shared;
  Shared shared;
  u32 first_row;

  DEVICE void await(u32 step) const {
    barrier_wait(shared.filled(step), Shared::parity(step));
    if constexpr (Knobs::GATHER && Shared::PLANES == 1) fence_shared_writes();
  }
  DEVICE void release(u32 step) const {
    if constexpr (!Shared::REUSED) return;
    if constexpr (Shared::PAIR > 1) {
      if (threadIdx.x % WARP < Shared::PAIR) barrier_arrive_at(shared.emptied(step), threadIdx.x % WARP);
    } else if (threadIdx.x % WARP == 0) barrier_arrive(shared.emptied(step));
  }
  DEVICE u32 left(u32 step) const { return shared.left(step) + first_row * ROW_BYTES; }
};

// Sums the products of 16-bit floats over `slices` stages. `issued` runs once the last has started.
template <class Knobs, class Issued>
DEVICE void accumulate_halves(f32 (&sums)[Knobs::SLABS][Knobs::COLUMNS / 2], Stages<Knobs> stages, u32 first, u32 slices, Issued issued) {
  _Pragma("unroll 1") for (u32 step = first; step < first + slices; ++step) {
    stages.await(step);
    const u64 left = matrix_descriptor(stages.left(step)), right = matrix_descriptor(stages.shared.right(step), Knobs::PANELS ? Layout<Knobs>::PANEL_BYTES : 16);
    UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) pin(sums[slab]);
    multiply_begin();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) {
        const u64 rows = left + slab * 64 * ROW_BYTES / 16;
        const u64 columns = right + k * (Knobs::PANELS ? ROW_BYTES : 2);
        multiply<typename Knobs::Element, Knobs::COLUMNS, Knobs::PANELS>(sums[slab], rows + 2 * k, columns, k > 0 || step > first);
      }
    }
    multiply_commit();
    if constexpr (Layout<Knobs>::REUSED) multiply_wait<1>();
    if (step > first) stages.release(step - 1);
  }
  issued();
  multiply_wait<0>();
  UNROLL for (int slab = 0; slab < Knobs::SLABS; ++slab) pin(sums[slab]);
  stages.release(first + slices - 1);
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
DEVICE void accumulate_floats(f32 (&sums)[1][Knobs::COLUMNS / 2], Stages<Knobs> stages, u32 first, u32 slices, Issued issued) {
  constexpr int N = Knobs::COLUMNS;
  typedef SplitRows<Knobs::FINELY> Rows;
  f32 products[N / 2];
  FOR_LANES(N / 2) sums[0][lane] = 0;
  const auto multiply_stage = [&](u32 step, Rows& rows, Rows& next) {
    const u64 heads = matrix_descriptor(stages.shared.right(step)), corrections = heads + Layout<Knobs>::PLANE_BYTES / 16;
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
  Rows even, odd;
  stages.await(first);
  even.load(stages.left(first));
  _Pragma("unroll 1") for (u32 step = first; step < first + slices; step += 2) {
    multiply_stage(step, even, odd);
    if (step + 1 < first + slices) multiply_stage(step + 1, odd, even);
  }
  issued();
}
