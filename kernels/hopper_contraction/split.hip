// With `SPLITS_RIGHT`, a warpgroup between the producer and the consumers splits each stage of the
// f32 right operand into its two planes. The operand then takes half the memory, and no kernel to pack.

template <class Knobs> struct StageSplitter {
  typedef Layout<Knobs> Shared;
  // A round takes two chunks for each thread, which is one panel.
  static constexpr int CHUNKS = Shared::PLANE_BYTES / 16 / WARPGROUP, ROUND = 2, BARRIER = 1;
  u8* heads;
  u32 thread;

  // Panels arrive in the second plane. Each lane turns four steps of its own column into a chunk.
  DEVICE u32 place(int chunk) const {
    if constexpr (!Knobs::PANELS) return (chunk * WARPGROUP + thread) * 16;
    return swizzled(chunk / ROUND * WARP + thread % WARP, chunk % ROUND * 4 + thread / WARP);
  }

  DEVICE void fetch(f32 (&values)[4], int chunk) const {
    if constexpr (Knobs::PANELS) {
      const u8* const panel = heads + Shared::PLANE_BYTES + chunk / ROUND * WARP * ROW_BYTES;
      const u32 column = thread % WARP, step = (chunk % ROUND * 4 + thread / WARP) * 4;
      FOR_LANES(4) values[lane] = *reinterpret_cast<const f32*>(panel + swizzled(step + lane, column / 4) + column % 4 * 4);
    } else {
      const auto four = load<4, 4>(reinterpret_cast<const f32*>(heads + place(chunk)));
      FOR_LANES(4) values[lane] = four[lane];
    }
  }

  DEVICE void run() const {
    UNROLL for (int first = 0; first < CHUNKS; first += ROUND) {
      f32 values[ROUND][4];
      UNROLL for (int i = 0; i < least(ROUND, CHUNKS - first); ++i) fetch(values[i], first + i);
      if constexpr (Knobs::PANELS) named_sync(BARRIER, WARPGROUP);
      UNROLL for (int i = 0; i < least(ROUND, CHUNKS - first); ++i) {
        f32* const to = reinterpret_cast<f32*>(heads + place(first + i));
        store_planes<Knobs::FINELY>(to, to + Shared::PLANE_BYTES / 4, values[i]);
      }
    }
  }
};

template <class Knobs, class Epilogue> DEVICE void split_stages(Layout<Knobs> shared, const Schedule<Knobs, Epilogue>& schedule) {
  const u32 tiles = Knobs::ONE_TILE ? 1 : ceil_div(schedule.count - schedule.first, schedule.stride);
  typename Layout<Knobs>::Place at;
  KEEP_LOOP for (u32 left = tiles * schedule.slices; left > 0; --left, at.advance()) {
    barrier_wait(shared.filled(at), at.lap);
    StageSplitter<Knobs>{dynamic_shared() + (shared.right(at) - shared.base), threadIdx.x % WARPGROUP}.run();
    fence_shared_writes();
    sync_warp();
    if (threadIdx.x % WARP == 0) barrier_arrive(shared.split(at));
  }
}
