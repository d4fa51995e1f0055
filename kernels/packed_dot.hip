// Products with weights of 4 bits. A column's codes lie together, two to a byte and the lower first,
// and each block of them has a scale and perhaps a zero point.

// A thread takes a run of 32 codes in one load.
constexpr int RUN = 32;
// Put in the second byte of this float, a code is added to it: far quicker than a conversion.
constexpr f32 CODE_BASE = 32768.0f;

struct CodeRun {
  ChunkOf<16>::type codes;
  f32 scale;
  u8 zero;

  // The eight codes of a word, less the zero point.
  DEVICE void centre(int word, f32 (&centred)[8]) const {
    const u32 base = reinterpret<u32>(CODE_BASE);
    const u32 nibbles[2] = {codes.word[word] & 0x0f0f0f0f, codes.word[word] >> 4 & 0x0f0f0f0f};
    const f32 offset = reinterpret<f32>(base | u32(zero) << 8);
    FOR_LANES(8) centred[lane] = reinterpret<f32>(pick_bytes(nibbles[lane % 2], base, 0x7604 | lane / 2 << 4)) - offset;
  }
};

template <class Element, class Shape> struct PackedWeights {
  static constexpr int RUNS = Shape::DEPTH / RUN;
  const u8* codes;
  const Element* scales;
  const u8* zeros;

  // Runs are numbered through all columns.
  DEVICE CodeRun fetch(u32 run) const {
    const u32 block = run / (Shape::BLOCK / RUN);
    return {reinterpret_cast<const ChunkOf<16>::type*>(codes)[run], load_one(scales + block), Shape::HAS_ZEROS ? zeros[block] : u8(8)};
  }
};

// For a few rows, where reading the weights is all the work. A block takes `Tile::ROWS` by
// `Tile::COLUMNS` results, and its threads share the depth.
template <class Tile, class Element, class Shape>
DEVICE void packed_dot(const PackedWeights<Element, Shape>& weights, const Element* x, Element* y, index_t rows) {
  launch_dependents();
  constexpr int M = Tile::ROWS, N = Tile::COLUMNS, RUNS = Shape::DEPTH / RUN, WARPS = Tile::THREADS / WARP;
  constexpr u32 ACROSS = ceil_div(Shape::COLUMNS, N);
  const index_t top = index_t(blockIdx.x / ACROSS) * M;
  const int first_column = blockIdx.x % ACROSS * N;

  // The next runs are on their way while these are multiplied.
  CodeRun next[N];
  const auto fetch = [&](int run) __attribute__((always_inline)) {
    if (run < RUNS) FOR_LANES(N) next[lane] = weights.fetch(least(first_column + lane, Shape::COLUMNS - 1) * RUNS + run);
  };
  if (!Shape::IS_CONSTANT) wait_for_inputs();
  fetch(threadIdx.x);
  if (Shape::IS_CONSTANT) wait_for_inputs();

  f32 sums[M][N] = {};
  _Pragma("unroll 1") for (int run = threadIdx.x; run < RUNS; run += Tile::THREADS) {
    CodeRun held[N];
    FOR_LANES(N) held[lane] = next[lane];
    fetch(run + Tile::THREADS);
    f32 unscaled[M][N] = {};
    UNROLL for (int word = 0; word < 4; ++word) {
      Pack<Element, 8> inputs[M];
      UNROLL for (int i = 0; i < M; ++i)
        inputs[i] = load<8, 16 / sizeof(Element)>(x + least(top + i, rows - 1) * Shape::DEPTH + run * RUN + 8 * word);
      UNROLL for (int j = 0; j < N; ++j) {
        f32 centred[8];
        held[j].centre(word, centred);
        UNROLL for (int i = 0; i < M; ++i) FOR_LANES(8) unscaled[i][j] += inputs[i][lane] * centred[lane];
      }
    }
    UNROLL for (int i = 0; i < M; ++i) FOR_LANES(N) sums[i][lane] += unscaled[i][lane] * held[lane].scale;
  }

  __shared__ f32 parts[WARPS][M * N];
  FOR_LANES(M * N) {
    f32 sum = sums[lane / N][lane % N];
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) sum += shuffle(sum, distance);
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP][lane] = sum;
  }
  __syncthreads();
  const index_t row = top + threadIdx.x / N;
  const int column = first_column + threadIdx.x % N;
  if (threadIdx.x >= M * N || row >= rows || column >= Shape::COLUMNS) return;
  f32 sum = 0;
  FOR_LANES(WARPS) sum += parts[lane][threadIdx.x];
  store_one(y + row * Shape::COLUMNS + column, sum);
}

// For many rows, which an ordinary product then takes. A thread writes the weights of one word.
template <class Element, class Shape> DEVICE void unpack_weights(const PackedWeights<Element, Shape>& weights, Element* to) {
  launch_dependents();
  wait_for_inputs();
  const u32 word = blockIdx.x * blockDim.x + threadIdx.x;
  if (word >= Shape::COLUMNS * (Shape::DEPTH / 8)) return;
  CodeRun run = weights.fetch(word / 4);
  FOR_LANES(4) if (word % 4 == lane) run.codes.word[0] = run.codes.word[lane];
  f32 values[8];
  run.centre(0, values);
  FOR_LANES(8) values[lane] *= run.scale;
  store<16 / sizeof(Element)>(to + 8 * word, pack<Element>(values));
}
