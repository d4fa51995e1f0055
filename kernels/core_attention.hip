// Attention on a `Core` with matrix instructions. A block takes one item; a wave takes `WARP_ROWS` of
// its queries. The weights go from the first product to the second without leaving their lanes.

template <class Element> struct CoreLayout {
  typedef hipwright::Core<Element> Core;
  static constexpr int PER_CHUNK = sizeof(Chunk) / sizeof(Element), STEP = Core::CHUNKS * PER_CHUNK;
  // Tiles of 16 rows in a wave's queries.
  static constexpr int DOWN = WARP_ROWS / 16;

  // Which of the lanes of a row holds a column, and as which of its values.
  static DEVICE int holder(int column) { return column / 2 % ROW_LANES; }
  static DEVICE int slot(int column) { return column / LANE_SPAN * 2 + column % 2; }

  // The line of a panel in which a key, or a column of the values, has to lie.
  static DEVICE int line(int column) {
    return (column & ~15) + Core::line_of_column(holder(column) * Core::LANE_COLUMNS + slot(column & 15));
  }

  // The depth at which a key's values meet its weights. `ldmatrix` deals words out as the scores lie.
  static DEVICE int depth(int key) {
    return Core::LANE_ROWS == 2 ? key : key / STEP * STEP + holder(key) * PER_CHUNK + slot(key % STEP);
  }

  // Adds a product to the tile of `held` at row tile `down` and column tile `across`.
  template <int COUNT>
  static DEVICE void multiply(f32 (&held)[COUNT], int down, int across, const typename Core::Rows& rows, const typename Core::Columns& columns) {
    constexpr int WIDE = Core::LANE_COLUMNS;
    const auto at = [=](int i) { return 2 * WIDE * across + i % WIDE / 2 * 4 + 2 * (down + i / WIDE) + i % 2; };
    typename Core::Sums sums;
    FOR_HELD(Core::LANE_ROWS * WIDE) sums[i] = held[at(i)];
    Core::multiply(sums, rows, columns);
    FOR_HELD(Core::LANE_ROWS * WIDE) held[at(i)] = sums[i];
  }

  // The weights of row tile `down` for the `step`th run of `STEP` keys.
  template <int COUNT> static DEVICE typename Core::Rows weights(const f32 (&scores)[COUNT], int down, int step) {
    f32 own[PER_CHUNK];
    FOR_HELD(PER_CHUNK) own[i] = scores[Core::LANE_ROWS == 2 ? step * PER_CHUNK + i : 2 * step * PER_CHUNK + i / 2 * 4 + 2 * down + i % 2];
    return Core::rows_from_lanes(reinterpret<Chunk>(pack<Element>(own)));
  }
};

// A chunk of a row of a tensor, or zeros beyond its `WIDTH` columns and `end` rows.
template <int WIDTH, class Element>
DEVICE Chunk chunk_of(const View<const Element>& from, const Item& item, index_t row, index_t end, int chunk) {
  const int column = chunk * sizeof(Chunk) / sizeof(Element);
  Chunk loaded = {};
  if (column < WIDTH && row < end) loaded = *reinterpret_cast<const Chunk*>(row_at(from, item, row) + column);
  return loaded;
}

// Calls `publish(number, fetch(number))` for this thread's share of `COUNT` numbers, all fetches first.
template <int COUNT, int THREADS, class Fetch, class Publish> DEVICE void stage(Fetch fetch, Publish publish) {
  constexpr int ITEMS = (COUNT + THREADS - 1) / THREADS;
  const auto has = [](u32 number) { return COUNT % THREADS == 0 || number < COUNT; };
  decltype(fetch(0u)) held[ITEMS] = {};
  FOR_HELD(ITEMS) if (has(threadIdx.x + i * THREADS)) held[i] = fetch(threadIdx.x + i * THREADS);
  FOR_HELD(ITEMS) if (has(threadIdx.x + i * THREADS)) publish(threadIdx.x + i * THREADS, held[i]);
}

template <class Problem, class Input>
DEVICE void core_attention(const Problem& a, const Input& q, const Input& k, const Input& v) {
  typedef typename Problem::Config Config;
  typedef typename Problem::Element Element;
  typedef CoreLayout<Element> Layout;
  typedef Core<Element> Core;
  constexpr int ROWS = Config::ROWS, KEYS = Config::KEYS, THREADS = ROWS / WARP_ROWS * Core::WAVE, DOWN = Layout::DOWN;
  constexpr int PER_CHUNK = Layout::PER_CHUNK, COLUMNS = Softmax<Problem>::COLUMNS;
  constexpr int CHUNKS = (Config::KEY_WIDTH + Layout::STEP - 1) / Layout::STEP * Core::CHUNKS;
  struct Shared {
    Panel<ROWS, CHUNKS> queries;
    Panel<KEYS, CHUNKS> keys;
    Panel<COLUMNS, KEYS / PER_CHUNK> values;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES, "the tiles do not fit");
  launch_dependents();
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int wave_row = threadIdx.x / Core::WAVE * WARP_ROWS;
  wait_for_inputs();

  const Item item = a.item(blockIdx.x);
  stage<ROWS * CHUNKS, THREADS>(
      [&](u32 n) { return chunk_of<Config::KEY_WIDTH>(q, item, item.first_query + n / CHUNKS, a.queries, n % CHUNKS); },
      [&](u32 n, const Chunk& chunk) { *shared.queries.at(n / CHUNKS, n % CHUNKS) = chunk; });
  Softmax<Problem> softmax;
  KEEP_LOOP for (index_t first_key = 0; first_key < a.keys; first_key += KEYS) {
    if (!a.is_needed(item, first_key)) continue;
    const Bias<Problem> bias(a, item, item.first_query + wave_row, first_key);
    stage<KEYS * CHUNKS, THREADS>(
        [&](u32 n) { return chunk_of<Config::KEY_WIDTH>(k, item, first_key + n / CHUNKS, a.keys, n % CHUNKS); },
        [&](u32 n, const Chunk& chunk) { *shared.keys.at(Layout::line(n / CHUNKS), n % CHUNKS) = chunk; });
    // The values are transposed on the way: a thread takes a chunk of two keys, and writes pairs.
    struct TwoKeys { Chunk of[2]; };
    stage<KEYS / 2 * COLUMNS / PER_CHUNK, THREADS>(
        [&](u32 n) {
          TwoKeys two;
          FOR_LANES(2) two.of[lane] = chunk_of<Config::VALUE_WIDTH>(v, item, first_key + 2 * n % KEYS + lane, a.keys, 2 * n / KEYS);
          return two;
        },
        [&](u32 n, const TwoKeys& two) {
          const u32 depth = Layout::depth(2 * n % KEYS);
          FOR_HELD(PER_CHUNK) {
            Chunk* const chunk = shared.values.at(Layout::line(2 * n / KEYS * PER_CHUNK + i), depth / PER_CHUNK);
            u32* const to = chunk->word + depth % PER_CHUNK * 4 / PER_CHUNK;
            if constexpr (PER_CHUNK == 4) FOR_LANES(2) to[lane] = two.of[lane].word[i];
            else *to = pick_bytes(two.of[0].word[i / 2], two.of[1].word[i / 2], i % 2 ? 0x7632 : 0x5410);
          }
        });
    __syncthreads();

    f32 scores[Softmax<Problem>::SCORES] = {};
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += Core::CHUNKS) {
      typename Core::Rows queries[DOWN];
      FOR_HELD(DOWN) queries[i] = Core::load_rows(shared.queries.from(wave_row + 16 * i, chunk));
      UNROLL for (int j = 0; j < KEYS / 16; ++j) {
        const auto keys = Core::load_columns(shared.keys.from(16 * j, chunk));
        FOR_HELD(DOWN) Layout::multiply(scores, i, j, queries[i], keys);
      }
    }
    softmax.weigh(a, scores, bias, first_key, false);
    UNROLL for (int step = 0; step < KEYS / Layout::STEP; ++step) {
      typename Core::Rows weights[DOWN];
      FOR_HELD(DOWN) weights[i] = Layout::weights(scores, i, step);
      UNROLL for (int j = 0; j < COLUMNS / 16; ++j) {
        const auto values = Core::load_columns(shared.values.from(16 * j, step * Core::CHUNKS));
        FOR_HELD(DOWN) Layout::multiply(softmax.sums, i, j, weights[i], values);
      }
    }
    __syncthreads();
  }
  softmax.store_rows(a, item, item.first_query + wave_row);
}
