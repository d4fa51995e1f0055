// Notes which spans of keys a bias leaves alone and which it masks, so that attention neither reads
// the first nor multiplies the second. A block takes `ROWS` queries, a warp one at a time, and a lane one span.

// A key whose bias lies this far below the row's highest has no weight, short of scores that would
// overflow f16. A row that is masked throughout keeps all its keys.
constexpr f32 MASKED_GAP = 60000.0f;

// `RUN` neighbouring keys can be loaded at once.
template <int ROWS, int RUN, int THREADS, class Element>
DEVICE void summarise_bias(const View<const Element>& bias, index_t queries, index_t keys, u64* summaries) {
  launch_dependents();
  constexpr int WARPS = THREADS / WARP, PIECE = 16;
  __shared__ u64 of_warps[WARPS];
  const int warp = threadIdx.x / WARP, span = threadIdx.x % WARP, shift = span_shift(keys);
  const u32 blocks = u32(ceil_div<index_t>(queries, ROWS));
  const Item item = {index_t(blockIdx.x / blocks), 0, index_t(blockIdx.x % blocks) * ROWS};
  const index_t start = index_t(span) << shift, end = least(start + (index_t(1) << shift), keys);
  wait_for_inputs();

  // Gathered by `or`, so `masked` is inverted until the end.
  Summary summary = {};
  UNROLL for (int round = 0; round < ceil_div(ROWS, WARPS); ++round) {
    const index_t row = least(item.first_query + least(round * WARPS + warp, ROWS - 1), queries - 1);
    const Element* from = row_at(bias, item, row);
    f32 highest = minus_infinity();
    for (index_t piece = start; piece < end; piece += PIECE) {
      UNROLL for (int key = 0; key < PIECE; key += RUN) {
        const auto run = load<RUN, RUN>(from + least(piece + key, keys - RUN) * bias.column);
        FOR_LANES(RUN) {
          highest = maximum(highest, run[lane]);
          summary.biased |= u32(run[lane] != 0.0f) << span;
        }
      }
    }
    f32 of_row = highest;
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) of_row = maximum(of_row, shuffle(of_row, mask));
    summary.masked |= u32(!(highest < of_row - MASKED_GAP)) << span;
  }

  const auto across_lanes = [](u64 bits) {
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) bits |= shuffle(bits, mask);
    return bits;
  };
  const u64 of_warp = across_lanes(reinterpret<u64>(summary));
  if (span == 0) of_warps[warp] = of_warp;
  __syncthreads();
  const u64 of_block = across_lanes(of_warps[span % WARPS]);
  if (threadIdx.x == 0) summaries[blockIdx.x] = of_block ^ reinterpret<u64>(Summary{~0u, 0});
}
