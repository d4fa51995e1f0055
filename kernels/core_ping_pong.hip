// CDNA's main loop for core_contraction.hip, with eight waves: two on each SIMD.
//
// A wave loads a slab's operands, waits at a barrier, multiplies them, and waits again. The last four
// run one barrier late, so that one wave of each SIMD multiplies while the other loads:
//
//   early waves   load 0 | multiply 0 | load 1     | multiply 1 |
//   late waves           | load 0     | multiply 0 | load 1     |
//
// A slab is thus read in two intervals, and its stage is free from the next load of either half on.

// `__syncthreads` would also wait for loads that are meant to stay in flight.
DEVICE void bare_barrier() {
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  __builtin_amdgcn_sched_barrier(0);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_sched_barrier(0);
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

// The operand of `s_waitcnt` has a field for each counter: 0 waits for all, and all ones for nothing.
template <int COUNTERS> DEVICE void wait_for() {
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  __builtin_amdgcn_s_waitcnt(COUNTERS);
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
}
constexpr int GLOBAL_LOADS = 0x0f70, SHARED_ACCESSES = 0xc07f;

// What a lane moves from global to shared memory without a register.
#ifdef __gfx950__
#define DIRECT_BYTES 16
#else
#define DIRECT_BYTES 4
#endif

// Padding is loaded from here, as a direct load cannot fill.
__device__ const Chunk ZEROS = {};

// A wave's lanes land one after another, so each asks for the chunk that belongs where it will land.
// `Operand` gives the `address` of a chunk, and says whether it is `present`.
template <class Operand, class Element, int LINES, int CHUNKS, int THREADS> struct DirectLoader {
  static constexpr int PER_CHUNK = sizeof(Chunk) / sizeof(Element), LANES_IN_LINE = CHUNKS * sizeof(Chunk) / DIRECT_BYTES;
  static constexpr int ITEMS = LINES * LANES_IN_LINE / THREADS;
  static_assert(THREADS % LANES_IN_LINE == 0 && LINES * LANES_IN_LINE % THREADS == 0, "every load takes a whole wave");

  typename Operand::Row lines[ITEMS];

  static DEVICE int line(int item) { return threadIdx.x / LANES_IN_LINE + item * (THREADS / LANES_IN_LINE); }

  DEVICE DirectLoader(const Params& p, index_t batch, index_t first, index_t count) {
    UNROLL for (int item = 0; item < ITEMS; ++item) lines[item] = Operand::locate(p, batch, least(first + line(item), count - 1));
  }

  DEVICE void fetch(const Params& p, index_t start, Panel<LINES, CHUNKS>& panel) const {
    const bool is_whole = Operand::depth(p) % (CHUNKS * PER_CHUNK) == 0;
    const u32 byte = threadIdx.x % LANES_IN_LINE * DIRECT_BYTES, first_lane = __builtin_amdgcn_readfirstlane(threadIdx.x);
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const index_t depth = start + index_t(panel.partner(line(item), byte / sizeof(Chunk))) * PER_CHUNK;
      const bool is_present = (is_whole || depth < Operand::depth(p)) & Operand::present(p, lines[item], depth);
      const void* const chunk = is_present ? Operand::address(p, lines[item], depth) : &ZEROS;
      u8* const from = static_cast<u8*>(const_cast<void*>(chunk)) + byte % sizeof(Chunk);
      u8* const to = reinterpret_cast<u8*>(&panel) + (first_lane + item * THREADS) * DIRECT_BYTES;
      // ROCm's compilers before 6.2 lack the builtin.
#if __has_builtin(__builtin_amdgcn_global_load_lds) || !defined(__clang__)
      __builtin_amdgcn_global_load_lds(from, to, DIRECT_BYTES, 0, 0);
#else
      __builtin_memcpy(to + (threadIdx.x - first_lane) * DIRECT_BYTES, from, DIRECT_BYTES);
#endif
    }
  }
};

template <class Block, bool DIRECT = Block::DIRECT> struct Loaders {
  template <class Operand, int LINES> using Loader = ChunkLoader<Operand, typename Block::Element, LINES, Block::CHUNKS, Block::THREADS>;
};
template <class Block> struct Loaders<Block, true> {
  template <class Operand, int LINES> using Loader = DirectLoader<Operand, typename Block::Element, LINES, Block::CHUNKS, Block::THREADS>;
};

// Loads run two slabs ahead. The further one waits in registers, or with `DIRECT` in a third stage.
template <class Block> struct PingPong : Loaders<Block> {
  typedef Core<typename Block::Element> Cores;
  static constexpr int STEPS = Block::CHUNKS / Cores::CHUNKS;

  static DEVICE u32 after(u32 stage) { return stage + 1 == Block::STAGES ? 0 : stage + 1; }

  template <class Left, class Right>
  static DEVICE void accumulate(const Params& p, typename Block::Sums& sums, Left& left, Right& right, index_t depth) {
    const auto fetch = [&](index_t start, u32 stage) __attribute__((always_inline)) {
      if (start >= depth) return;
      if constexpr (Block::DIRECT) left.fetch(p, start, Block::stage(stage).left), right.fetch(p, start, Block::stage(stage).right);
      else left.fetch(p, start), right.fetch(p, start);
    };
    // Completes this wave's part of the slab that was fetched last.
    const auto land = [&](index_t start, u32 stage) __attribute__((always_inline)) {
      if constexpr (Block::DIRECT) wait_for<GLOBAL_LOADS>();
      else if (start < depth) Block::stage(stage).take(left, right);
    };
    const bool is_late = __builtin_amdgcn_readfirstlane(threadIdx.x) >= Block::THREADS / 2;
    fetch(0, 0);
    land(0, 0);
    fetch(Block::DEPTH, 1);
    wait_for<SHARED_ACCESSES>();
    bare_barrier();
    if (is_late) bare_barrier();

    u32 stage = 0;
    KEEP_LOOP for (index_t start = 0; start < depth; start += Block::DEPTH, stage = after(stage)) {
      land(start + Block::DEPTH, after(stage));
      typename Cores::Rows a[STEPS][Block::M];
      typename Cores::Columns b[STEPS][Block::N];
      UNROLL for (int step = 0; step < STEPS; ++step) {
        UNROLL for (int i = 0; i < Block::M; ++i) a[step][i] = Block::stage(stage).rows(i, step * Cores::CHUNKS);
        UNROLL for (int j = 0; j < Block::N; ++j) b[step][j] = Block::stage(stage).columns(j, step * Cores::CHUNKS);
      }
      // The compiler waits for all direct loads before it reads shared memory, so these come after.
      fetch(start + 2 * Block::DEPTH, after(after(stage)));
      wait_for<SHARED_ACCESSES>();
      bare_barrier();

      __builtin_amdgcn_s_setprio(1);
      UNROLL for (int step = 0; step < STEPS; ++step)
        UNROLL for (int j = 0; j < Block::N; ++j)
          UNROLL for (int i = 0; i < Block::M; ++i) Cores::multiply(sums[i][j], a[step][i], b[step][j]);
      __builtin_amdgcn_s_setprio(0);
      bare_barrier();
    }
    if (!is_late) bare_barrier();
  }
};
