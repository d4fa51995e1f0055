// Attention for few queries, where the time to the first result is all that counts.
//
// A block takes only 16 queries, so that many multiprocessors work, and its `WARPS` deal out the keys.
// No operand is used twice, so each goes from global memory straight into the registers of `mma.sync`,
// in chunks: the order of the depth does not matter, nor that of the columns until they are stored.

// A lane's words of one step, of the left operand if there are four.
template <class Element, int WORDS> struct Fragment {
  u32 words[WORDS];

  template <bool IS_ORDINARY = false> DEVICE void set(int at, u32 word) { words[at] = word; }
};
template <int WORDS> struct Fragment<f32, WORDS> {
  u32 heads[WORDS], corrections[WORDS];

  template <bool IS_ORDINARY = false> DEVICE void set(int at, u32 word) {
    const f32 x = reinterpret<f32>(word);
    const SplitFloat split = IS_ORDINARY ? split_ordinary<WORDS == 4>(x) : split_float<WORDS == 4>(x);
    heads[at] = split.head, corrections[at] = split.corrections;
  }
};

// Adds to 8 columns of sums the product of `left` and the words `right(step, c)`.
template <class Element, int STEPS, class Right>
DEVICE void add_product(f32* sums, const Fragment<Element, 4> (&left)[STEPS], Right right) {
  // The matrix cores round towards zero, so the terms of f32 products are added up outside them.
  f32 large[4] = {}, small[4] = {};
  FOR_HELD(STEPS) {
    Fragment<Element, 2> columns;
    FOR_LANES(2) columns.set(lane, right(i, lane));
    if constexpr (is_same<Element, f32>) {
      multiply_warp<tf32>(large, left[i].heads, columns.heads);
      multiply_warp<bf16>(small, left[i].corrections, columns.corrections);
    } else multiply_warp<Element>(sums, left[i].words, columns.words);
  }
  if constexpr (is_same<Element, f32>) FOR_LANES(4) sums[lane] += large[lane] + small[lane];
}

// A lane's share of a row that `LANES` lanes read together: every `LANES`th run of it.
template <class Element, int WIDTH, int LANES> struct RowShare {
  static constexpr int COUNT = WIDTH / LANES, RUN = least<int>(COUNT & -COUNT, 16 / sizeof(Element));
  static constexpr int RUN_WORDS = Pack<Element, RUN>::WORDS;

  Pack<Element, RUN> runs[COUNT / RUN];

  static DEVICE constexpr int column(int lane, int held) { return (held / RUN * LANES + lane) * RUN + held % RUN; }
  DEVICE u32 word(int at) const { return runs[at / RUN_WORDS].word[at % RUN_WORDS]; }
  DEVICE void fetch(const Element* row, int lane, bool is_inside) {
    FOR_HELD(COUNT / RUN) runs[i] = is_inside ? load<RUN, RUN>(row + column(lane, i * RUN)) : Pack<Element, RUN>{};
  }
};

template <class Problem, int WARPS> struct ThinAttention {
  typedef typename Problem::Config Config;
  typedef typename Problem::Element Element;
  typedef RowShare<Element, Config::KEY_WIDTH, 4> KeyRow;
  typedef RowShare<Element, Config::VALUE_WIDTH, 8> ValueRow;
  static constexpr int WIDTH = Config::VALUE_WIDTH, EIGHTS = Config::KEYS / 8;
  static constexpr int STEP = 32 / sizeof(Element), DEPTH_STEPS = Config::KEY_WIDTH / STEP, KEY_STEPS = Config::KEYS / STEP;

  // Each warp's softmax.
  struct Shared {
    f32 sums[WARPS][WARP_ROWS][WIDTH + 4];
    struct alignas(8) { f32 top, total; } rows[WARPS][WARP_ROWS];
  };

  // A lane's keys, and the values of the keys whose weights it holds.
  struct Tile {
    KeyRow keys[EIGHTS];
    ValueRow values[2 * EIGHTS];

    DEVICE Tile(const Problem& a, const Item& item, const View<const Element>& k, const View<const Element>& v, index_t first) {
      const auto is_inside = [&](index_t key) { return a.keys % Config::KEYS == 0 || key < a.keys; };
      FOR_HELD(EIGHTS) {
        const index_t key = first + 8 * i + lane_row();
        keys[i].fetch(row_at(k, item, key), threadIdx.x % 4, is_inside(key));
      }
      FOR_HELD(2 * EIGHTS) {
        const index_t key = first + i / 2 * 8 + lane_column() + i % 2;
        values[i].fetch(row_at(v, item, key), lane_row(), is_inside(key));
      }
    }

    // Word `c` of a step of the lane's `held`th column of values.
    DEVICE u32 value_word(int held, int step, int c) const {
      if constexpr (is_same<Element, f32>) return values[2 * step + c].word(held);
      const u32 even = values[4 * step + 2 * c].word(held / 2), odd = values[4 * step + 2 * c + 1].word(held / 2);
      return __byte_perm(even, odd, held % 2 == 0 ? 0x5410 : 0x7632);
    }
  };

  static DEVICE void absorb(const Problem& a, Softmax<Problem>& softmax, const KeyRow (&query_rows)[2], const Tile& tile,
                            const Bias<Problem>& bias, index_t first_key, bool is_first) {
    Fragment<Element, 4> queries[DEPTH_STEPS], weights[KEY_STEPS];
    FOR_HELD(DEPTH_STEPS) FOR_LANES(4) queries[i].set(lane, query_rows[lane % 2].word(2 * i + lane / 2));
    f32 scores[4 * EIGHTS] = {};
    FOR_HELD(EIGHTS) add_product(scores + 4 * i, queries, [&](int step, int c) { return tile.keys[i].word(2 * step + c); });
    softmax.weigh(a, scores, bias, first_key, is_first);
    FOR_HELD(KEY_STEPS) FOR_LANES(4) {
      if constexpr (is_same<Element, f32>)
        weights[i].template set<true>(lane, reinterpret<u32>(scores[4 * i + lane % 2 * 2 + lane / 2]));
      else weights[i].set(lane, pack<Element, 2>({scores[8 * i + 2 * lane], scores[8 * i + 2 * lane + 1]}).word[0]);
    }
    FOR_HELD(WIDTH / 8) add_product(softmax.sums + 4 * i, weights, [&](int step, int c) { return tile.value_word(i, step, c); });
  }

  static DEVICE void publish(Shared& shared, const Softmax<Problem>& softmax, int warp) {
    FOR_HALVES {
      const int row = 8 * h + lane_row();
      shared.rows[warp][row] = {softmax.top[h], across_row(softmax.total[h], Sum())};
      FOR_LANES(2) UNROLL for (int held = 0; held < WIDTH / 8; held += 4) {
        const f32* sums = softmax.sums + 4 * held + 2 * h + lane;
        f32* const to = &shared.sums[warp][row][ValueRow::column(lane_column() + lane, held)];
        store<4>(to, pack<f32, 4>({sums[0], sums[4], sums[8], sums[12]}));
      }
    }
  }

  // Merges the warps' softmaxes for four columns of a row.
  static DEVICE Pack<Element, 4> merge(const Problem& a, const Shared& shared, int row, int column) {
    f32 top = minus_infinity(), total = 0.0f, sums[4] = {};
    FOR_HELD(WARPS) top = fmaxf(top, shared.rows[i][row].top);
    FOR_HELD(WARPS) {
      const f32 factor = rescaling(shared.rows[i][row].top, top);
      const auto four = load<4, 4>(&shared.sums[i][row][column]);
      total = fmaf(shared.rows[i][row].total, factor, total);
      FOR_LANES(4) sums[lane] = fmaf(four[lane], factor, sums[lane]);
    }
    FOR_LANES(4) sums[lane] = scaled(sums[lane], a.normaliser(total));
    return pack<Element>(sums);
  }
};

template <int WARPS, class Problem, class Input>
DEVICE void thin_attention(const Problem& a, const Input& q, const Input& k, const Input& v) {
  typedef ThinAttention<Problem, WARPS> Thin;
  constexpr int KEYS = Problem::Config::KEYS, THREADS = WARPS * WARP, FOURS = Thin::WIDTH / 4;
  static_assert(sizeof(typename Thin::Shared) <= Problem::Config::SHARED_BYTES, "the softmaxes do not fit");
  launch_dependents();
  auto& shared = *reinterpret_cast<typename Thin::Shared*>(dynamic_shared());
  const int warp = uniform_warp();
  const Item item = a.item(blockIdx.x);
  const auto query = [&](int h) { return row_at(q, item, least(item.first_query + 8 * h + lane_row(), a.queries - 1)); };
  // This has the addresses computed and translated during the wait.
  FOR_HALVES prefetch_line(query(h) + Thin::KeyRow::column(threadIdx.x % 4, 0));
  prefetch_line(row_at(k, item, warp * KEYS + lane_row()) + Thin::KeyRow::column(threadIdx.x % 4, 0));
  prefetch_line(row_at(v, item, warp * KEYS + lane_column()) + Thin::ValueRow::column(lane_row(), 0));
  wait_for_inputs();

  typename Thin::KeyRow queries[2];
  FOR_HALVES queries[h].fetch(query(h), threadIdx.x % 4, true);
  Softmax<Problem> softmax;
  KEEP_LOOP for (index_t start = 0; start < a.keys; start += WARPS * KEYS) {
    const index_t first_key = start + warp * KEYS;
    if (a.keys % (WARPS * KEYS) != 0 && first_key >= a.keys) break;
    const typename Thin::Tile tile(a, item, k, v, first_key);
    Thin::absorb(a, softmax, queries, tile, Bias<Problem>(a, item, item.first_query, first_key), first_key, start == 0);
  }
  Thin::publish(shared, softmax, warp);
  __syncthreads();
  UNROLL for (int first = 0; first < WARP_ROWS * FOURS; first += THREADS) {
    const int place = first + threadIdx.x, row = place / FOURS, column = place % FOURS * 4;
    const bool is_inside = row < WARP_ROWS && item.first_query + row < a.queries;
    if (is_inside || (WARP_ROWS * FOURS % THREADS == 0 && a.queries % WARP_ROWS == 0))
      store<4>(row_at(a.output, item, item.first_query + row) + column, Thin::merge(a, shared, row, column));
  }
}
