// What all attention kernels share: the bias, the running softmax and the store.
//
// A warp owns 16 queries and walks over the keys a tile at a time. Scores and sums lie as the matrix
// cores leave them: lane l holds in x[4 j + 2 h + e] row 8 h + l / 4, column 8 j + 2 (l % 4) + e.
// `Config` is generated.

#define FOR_HELD(count) UNROLL for (int i = 0; i < (count); ++i)

// How many lanes share a row, and how far apart they are. AMD's matrix cores differ.
#ifndef HAS_ROW_LANES
constexpr int ROW_LANES = 4, LANE_STEP = 1;
#endif
constexpr int HALF_ROWS = LANE_STEP == 1 ? 8 : LANE_STEP, WARP_ROWS = 2 * HALF_ROWS, LANE_SPAN = 2 * ROW_LANES;

DEVICE f32 minus_infinity() { return reinterpret<f32>(0xff800000u); }
// What to subtract from a row's scores, given the largest.
DEVICE f32 base_of(f32 top) { return top == minus_infinity() ? 0.0f : top; }
// A NaN weight shows only in its row's total. The sums keep just the NaNs that come from values.
DEVICE f32 without_nan(f32 weight) { return fmaxf(weight, 0.0f); }
// The factor that moves sums from one top to a higher one.
DEVICE f32 rescaling(f32 from, f32 to) { return without_nan(fast_exp(from - base_of(to))); }
// Adding zero keeps a negative sum from giving minus zero.
DEVICE f32 scaled(f32 sum, f32 factor) { return fmaf(sum, factor, 0.0f); }
DEVICE int lane_row() { return LANE_STEP == 1 ? threadIdx.x % WARP / ROW_LANES : threadIdx.x % LANE_STEP; }
DEVICE int lane_column() { return threadIdx.x / LANE_STEP % ROW_LANES * 2; }
DEVICE constexpr int half_of(int held) { return held / 2 % 2; }
DEVICE constexpr int column_of(int held) { return held / 4 * LANE_SPAN + held % 2; }

// Combines the values of the lanes that share a row.
template <class Combine> DEVICE f32 across_row(f32 x, Combine combine) {
  UNROLL for (int apart = 1; apart < ROW_LANES; apart *= 2) x = combine(x, shuffle(x, apart * LANE_STEP));
  return x;
}

// A tensor's first element and its strides.
template <class Element> struct View {
  Element* start;
  index_t batch, head, row, column;
  // The heads of queries that share each of its heads.
  uindex_t sharers = 1;
};

template <class Element> DEVICE View<Element> shared_by(uindex_t sharers, View<Element> view) {
  view.sharers = sharers;
  return view;
}

// Bit s speaks of the keys in span s, for a block of queries. `summarise_bias` writes it.
struct alignas(8) Summary {
  u32 masked, biased;
};

// The keys form at most 32 spans of `1 << span_shift(keys)`.
DEVICE int span_shift(index_t keys) {
  int shift = 4;
  while ((keys - 1) >> shift >= 32) ++shift;
  return shift;
}

// A block of queries of one head.
struct Item {
  index_t batch, head, first_query;
  Summary summary;
};

template <class Stored, class Knobs> struct Attention {
  typedef Stored Element;
  typedef Knobs Config;

  index_t batches, heads, queries, keys;
  f32 scale;
  View<Element> output;
  View<const Element> bias;
  // A row stands for a block of queries.
  View<const u64> summaries;
  // Whether to start at the last item, which the kernel before has left in the cache.
  bool backwards;

  DEVICE uindex_t query_blocks() const { return ceil_div<index_t>(queries, Config::ROWS); }
  DEVICE uindex_t items() const { return batches * heads * query_blocks(); }

  DEVICE Item item(uindex_t matrix, uindex_t block) const {
    Item item = {index_t(matrix / heads), index_t(matrix % heads), index_t(block * Config::ROWS), {}};
    if (Config::HAS_SUMMARY && item.batch < batches)
      item.summary = reinterpret<Summary>(summaries.start[item.batch * summaries.batch + block * summaries.row]);
    return item;
  }
  // Neighbouring items share their keys, and so find them in the cache.
  DEVICE Item item(uindex_t number) const { return item(number / query_blocks(), number % query_blocks()); }

  // The factor for the sums of a row whose weights add up to `total`. If the model has zeros in their
  // place, it is zero, through which a value that is not finite still shows.
  DEVICE f32 normaliser(f32 total) const {
    return (Config::ZERO_EMPTY_ROWS && !(total > 0.0f)) || keys == 0 ? 0.0f : approximate_reciprocal(total);
  }

  // The spans that the tile from `first_key` touches.
  DEVICE u32 spans(index_t first_key) const {
    const int shift = span_shift(keys);
    return (2u << ((least<index_t>(first_key + Config::KEYS, keys) - 1) >> shift)) - (1u << (first_key >> shift));
  }
  DEVICE bool is_needed(const Item& item, index_t first_key) const {
    return !Config::HAS_SUMMARY || (~item.summary.masked & spans(first_key)) != 0;
  }
  DEVICE bool is_biased(const Item& item, index_t first_key) const {
    return Config::HAS_BIAS && (!Config::HAS_SUMMARY || (item.summary.biased & spans(first_key)) != 0);
  }
};

template <class Element> DEVICE Element* row_at(const View<Element>& view, const Item& item, index_t row) {
  return view.start + (item.batch * view.batch + index_t(item.head / view.sharers) * view.head + row * view.row);
}

// A thread's share of a tile's bias. It is fetched early, so that the product hides the wait.
template <class Problem> struct Bias {
  typedef typename Problem::Config Config;
  typedef typename Problem::Element Element;
  static constexpr int ROWS = Config::BIAS_HAS_ROWS ? 2 : 1;

  bool is_present;
  Pack<Element, 2> pairs[ROWS][Config::KEYS / LANE_SPAN];

  DEVICE Bias(const Problem& a, const Item& item, index_t first_row, index_t first_key)
      : is_present(a.is_biased(item, first_key)) {
    if (!is_present) return;
    const index_t first = first_key + lane_column(), step = a.bias.column;
    const index_t left = a.keys % Config::KEYS == 0 ? Config::KEYS : a.keys - first;
    UNROLL for (int h = 0; h < ROWS; ++h) {
      const Element* from = row_at(a.bias, item, least(first_row + HALF_ROWS * h + lane_row(), a.queries - 1)) + first * step;
      UNROLL for (int key = 0; key < Config::KEYS; key += LANE_SPAN) {
        auto& pair = pairs[h][key / LANE_SPAN] = {};
        if constexpr (Config::BIAS_RUN == 2) {
          if (key < left) pair = load<2, 2>(from + key);
        } else {
          FOR_LANES(2) if (key + lane < left) pair.insert(lane, load<1, 1>(from + (key + lane) * step).bits());
        }
      }
    }
  }

  DEVICE f32 operator[](int held) const { return pairs[half_of(held) % ROWS][held / 4][held % 2]; }
};

struct NoBaton {
  DEVICE void take() const {}
  DEVICE void pass_after(const f32 (&)[4]) const {}
};

// The softmax of a thread's two rows over the tiles so far, and the values summed under it.
template <class Problem> struct Softmax {
  typedef typename Problem::Config Config;
  typedef typename Problem::Element Element;
  static constexpr int COLUMNS = (Config::VALUE_WIDTH + 15) / 16 * 16;
  static constexpr int SCORES = 2 * Config::KEYS / ROW_LANES, SUMS = 2 * COLUMNS / ROW_LANES;

  // The largest score, or one that is at most `SLACK` below it: few tiles then rescale the sums.
  static constexpr f32 SLACK = 4.0f;
  f32 top[2] = {minus_infinity(), minus_infinity()};
  // Over this lane's columns only.
  f32 total[2] = {};
  f32 sums[SUMS] = {};

  // Turns a tile's products into weights, and scales what came before to match them. Most
  // exponentials are taken while `baton` is held.
  template <class Baton = NoBaton>
  DEVICE void weigh(const Problem& a, f32 (&scores)[SCORES], const Bias<Problem>& bias, index_t first_key, bool is_first,
                    Baton baton = {}) {
    // What the scores have yet to be multiplied by. It is positive, so that it keeps their order.
    f32 unit = 1.0f;
    if (bias.is_present) FOR_HELD(SCORES) scores[i] = fmaf(scores[i], a.scale, bias[i]);
    else if (a.scale > 0.0f) unit = a.scale;
    else FOR_HELD(SCORES) scores[i] *= a.scale;
    if (const int rest = a.keys % Config::KEYS; rest != 0 && first_key + Config::KEYS > a.keys)
      FOR_HELD(SCORES) if (column_of(i) + lane_column() >= rest) scores[i] = minus_infinity();

    f32 largest[4], bases[2], partial[4];
    FOR_HELD(SCORES) largest[i % 4] = i < 4 ? scores[i] : fmaxf(largest[i % 4], scores[i]);
    const auto larger = [](f32 x, f32 y) { return fmaxf(x, y); };
    FOR_HALVES bases[h] = rounded_product(across_row(larger(largest[2 * h], largest[2 * h + 1]), larger), unit);
    raise_tops(bases, is_first);
    baton.take();
    // Scaling a huge base would round or overflow, as in a row masked by the lowest finite number.
    if (fmaxf(fabsf(bases[0]), fabsf(bases[1])) > 4096.0f) {
      FOR_HELD(SCORES) scores[i] = rounded_product(scores[i], unit) - bases[half_of(i)];
      unit = 1.0f, bases[0] = bases[1] = 0.0f;
    }
    FOR_HELD(SCORES) {
      scores[i] = approximate_exp2(fmaf(scores[i], unit * LOG2_E, bases[half_of(i)] * -LOG2_E));
      partial[i % 4] = i < 4 ? scores[i] : partial[i % 4] + scores[i];
      if (i == SCORES * 5 / 8) baton.pass_after(partial);
    }
    FOR_HALVES total[h] += partial[2 * h] + partial[2 * h + 1];
    if (Config::ZERO_EMPTY_ROWS && !(total[0] + total[1] >= 0.0f)) FOR_HELD(SCORES) scores[i] = without_nan(scores[i]);
  }

  // Adds softmaxes of the same rows over other keys.
  template <int COUNT> DEVICE void merge(const Softmax (&others)[COUNT]) {
    f32 bases[2] = {top[0], top[1]};
    FOR_HALVES FOR_HELD(COUNT) bases[h] = fmaxf(bases[h], others[i].top[h]);
    raise_tops(bases, false);
    UNROLL for (const Softmax& other : others) {
      f32 factors[2];
      FOR_HALVES {
        factors[h] = rescaling(other.top[h], bases[h]);
        total[h] = fmaf(other.total[h], factors[h], total[h]);
      }
      FOR_HELD(SUMS) sums[i] = fmaf(other.sums[i], factors[half_of(i)], sums[i]);
    }
  }

  DEVICE void store_rows(const Problem& a, const Item& item, index_t first_row) const {
    constexpr int WIDTH = Config::VALUE_WIDTH, PAIRS = COLUMNS / LANE_SPAN;
    Pack<Element, 2> pairs[2][PAIRS];
    FOR_HALVES {
      const f32 factor = a.normaliser(across_row(total[h], Sum()));
      FOR_HELD(PAIRS) pairs[h][i] = pack<Element, 2>({scaled(sums[4 * i + 2 * h], factor), scaled(sums[4 * i + 2 * h + 1], factor)});
    }
    // Neighbours trade 16-bit pairs, so that the four lanes of a row fill a sector of 32 bytes.
    constexpr bool TRADES = LANE_STEP == 1 && sizeof(Element) == 2 && WIDTH % 4 == 0;
    const bool is_odd = threadIdx.x % 2;
    if constexpr (TRADES) FOR_HALVES FOR_HELD(PAIRS / 2) {
      u32 &left = pairs[h][2 * i].word[0], &right = pairs[h][2 * i + 1].word[0];
      const u32 traded = shuffle_word(is_odd ? left : right, 1);
      left = is_odd ? traded : left, right = is_odd ? right : traded;
    }
    const int first = TRADES ? 8 * is_odd + (lane_column() & 4) : lane_column();
    FOR_HALVES {
      const index_t row = first_row + HALF_ROWS * h + lane_row();
      if (a.queries % Config::ROWS != 0 && row >= a.queries) break;
      Element* const to = row_at(a.output, item, row) + first;
      UNROLL for (int j = 0; j < PAIRS; j += 1 + TRADES) {
        if (WIDTH < COLUMNS && first + LANE_SPAN * j >= WIDTH) break;
        if constexpr (TRADES) store<4>(to + LANE_SPAN * j, Pack<Element, 4>{{pairs[h][j].word[0], pairs[h][j + 1].word[0]}});
        else if (WIDTH % 2 == 0 || first + LANE_SPAN * j + 1 < WIDTH) store<2 - WIDTH % 2>(to + LANE_SPAN * j, pairs[h][j]);
        else store_one(to + LANE_SPAN * j, pairs[h][j][0]);
      }
    }
  }

 private:
  // Takes each row's new maximum, and leaves its base there.
  DEVICE void raise_tops(f32 (&bases)[2], bool is_first) {
    if (is_first) {
      FOR_HALVES top[h] = fmaxf(top[h], bases[h]);
    } else if (bases[0] > top[0] + SLACK || bases[1] > top[1] + SLACK) {
      f32 factors[2];
      FOR_HALVES {
        const f32 old = top[h];
        top[h] = fmaxf(old, bases[h]);
        factors[h] = rescaling(old, top[h]);
        total[h] *= factors[h];
      }
      FOR_HELD(SUMS) sums[i] *= factors[half_of(i)];
    }
    FOR_HALVES bases[h] = base_of(top[h]);
  }
};
