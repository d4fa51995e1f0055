// Attention on plain multiply-adds, for any device, width and strides. A block takes one item.

// Rows of a matrix in shared memory, as f32 and filled up with zeros to `COLUMNS`.
template <int ROWS, int COLUMNS> struct alignas(16) Staged {
  // An odd number of 16-byte chunks spreads the rows over the banks.
  f32 at[ROWS][COLUMNS | 4];

  DEVICE Pack<f32, 4> four(int row, int column) const { return load<4, 4>(&at[row][column]); }

  // Copies `WIDTH` columns of the rows from `first` that come before `end`. `place` reorders columns.
  template <int WIDTH, int THREADS, class Element, class Place>
  DEVICE void fill(const View<const Element>& from, const Item& item, index_t first, index_t end, Place place) {
    constexpr int RUN = least(WIDTH & -WIDTH, 4), ACROSS = COLUMNS / RUN, RUNS = ROWS * ACROSS;
    _Pragma("unroll 8") for (int run = threadIdx.x; run < RUNS; run += THREADS) {
      const int row = run / ACROSS, column = run % ACROSS * RUN;
      Pack<Element, RUN> loaded = {};
      if (column < WIDTH && first + row < end) loaded = load<RUN, RUN>(row_at(from, item, first + row) + column);
      FOR_LANES(RUN) at[row][place(column + lane)] = loaded[lane];
    }
  }
};

template <class Problem, class Input>
DEVICE void fma_attention(const Problem& a, const Input& q, const Input& k, const Input& v) {
  typedef typename Problem::Config Config;
  constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, THREADS = ROWS / WARP_ROWS * WARP;
  constexpr int DEPTH = (Config::KEY_WIDTH + 3) / 4 * 4, COLUMNS = Softmax<Problem>::COLUMNS;
  struct Shared {
    Staged<ROWS, DEPTH> queries;
    Staged<KEYS, DEPTH> keys;
    Staged<KEYS, COLUMNS> values;
    Staged<ROWS, KEYS> weights;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES, "the tiles do not fit");
  launch_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int warp_row = threadIdx.x / WARP * WARP_ROWS, row = warp_row + lane_row();
  const auto in_order = [](int column) { return column; };
  // A lane's four of each sixteen columns become neighbours.
  const auto by_lane = [](int column) { return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2; };
  wait_for_inputs();

  const Item item = a.item(blockIdx.x);
  shared.queries.template fill<Config::KEY_WIDTH, THREADS>(q, item, item.first_query, a.queries, in_order);
  Softmax<Problem> softmax;
  KEEP_LOOP for (index_t first_key = 0; first_key < a.keys; first_key += KEYS) {
    if (!a.is_needed(item, first_key)) continue;
    const Bias<Problem> bias(a, item, item.first_query + warp_row, first_key);
    shared.keys.template fill<Config::KEY_WIDTH, THREADS>(k, item, first_key, a.keys, in_order);
    shared.values.template fill<Config::VALUE_WIDTH, THREADS>(v, item, first_key, a.keys, by_lane);
    __syncthreads();

    f32 scores[KEYS / 2] = {};
    _Pragma("unroll 2") for (int depth = 0; depth < DEPTH; depth += 4) {
      const Pack<f32, 4> queries[2] = {shared.queries.four(row, depth), shared.queries.four(row + 8, depth)};
      FOR_HELD(KEYS / 2) {
        const auto key = shared.keys.four(column_of(i) + lane_column(), depth);
        FOR_LANES(4) scores[i] = fmaf(queries[half_of(i)][lane], key[lane], scores[i]);
      }
    }
    softmax.weigh(a, scores, bias, first_key, false);
    FOR_HELD(KEYS / 2) shared.weights.at[row + 8 * half_of(i)][column_of(i) + lane_column()] = scores[i];
    __syncthreads();

    _Pragma("unroll 2") for (int key = 0; key < KEYS; key += 4) {
      const Pack<f32, 4> weights[2] = {shared.weights.four(row, key), shared.weights.four(row + 8, key)};
      FOR_LANES(4) FOR_HELD(COLUMNS / 2) {
        const auto values = shared.values.four(key + lane, i / 8 * 16 + 2 * lane_column());
        softmax.sums[i] = fmaf(weights[half_of(i)][lane], values[i / 4 % 2 * 2 + i % 2], softmax.sums[i]);
      }
    }
    __syncthreads();
  }
  softmax.store_rows(a, item, item.first_query + warp_row);
}
