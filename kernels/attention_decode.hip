// Attention for a query or two over many keys, as in decoding, on any device.
//
// A block takes one query of `HEADS` heads that share their keys, and one of `SLICES` slices of those.
// A few lanes share each key, and a thread loads its next `KEYS` keys and values while it uses the last.
// With several slices, `merge_slices` joins what the blocks have found.

// A softmax over some keys, for one column of values.
struct Partial {
  f32 top, total, sum;
};

template <int COUNT, class Part> DEVICE Partial merged(Part part) {
  Partial parts[COUNT], all = {minus_infinity(), 0.0f, 0.0f};
  FOR_HELD(COUNT) parts[i] = part(i), all.top = fmaxf(all.top, parts[i].top);
  FOR_HELD(COUNT) {
    const f32 factor = rescaling(parts[i].top, all.top);
    all.total = fmaf(parts[i].total, factor, all.total);
    all.sum = fmaf(parts[i].sum, factor, all.sum);
  }
  return all;
}

template <class Problem> DEVICE void store_mean(const Problem& a, const Item& item, int column, const Partial& all) {
  store_one(row_at(a.output, item, item.first_query) + column, scaled(all.sum, a.normaliser(all.total)));
}

// What a slice has found for a query of a head: the sums, then the top and the total.
template <class Problem, class Float> DEVICE Float* found_at(const Problem& a, Float* found, const Item& item, int slice) {
  const index_t query = (item.batch * a.heads + item.head) * a.queries + item.first_query;
  return found + (query * Problem::Config::SLICES + slice) * (Problem::Config::VALUE_WIDTH + 2);
}

template <class Problem> struct DecodeAttention {
  typedef typename Problem::Config Config;
  typedef typename Problem::Element Element;
  typedef View<const Element> Input;
  static constexpr int HEADS = Config::HEADS, KEYS = Config::KEYS, LANES = Config::KEY_LANES, WIDTH = Config::VALUE_WIDTH;
  static constexpr int THREADS = Config::THREADS, WARPS = THREADS / WARP, AT_ONCE = THREADS / LANES, RUN = 16 / sizeof(Element);
  typedef Pack<Element, RUN> Piece;

  const Problem& a;
  Item item;
  const int column = threadIdx.x % LANES * RUN;
  // All lanes of a warp have the same tops.
  f32 tops[HEADS], totals[HEADS] = {}, sums[HEADS][RUN] = {};

  DEVICE Item head(int number) const { return {item.batch, item.head + number, item.first_query, {}}; }

  template <int COLUMNS> DEVICE Piece fetch(const Element* row, bool is_inside) const {
    return is_inside && (COLUMNS == LANES * RUN || column < COLUMNS) ? load<RUN, RUN>(row + column) : Piece{};
  }

  // A thread's keys from `first` on, with their values and biases.
  struct Round {
    Piece keys[KEYS], values[KEYS];
    Pack<Element, 1> biases[HEADS][KEYS];
  };

  DEVICE Round fetch_round(const Input& k, const Input& v, index_t first, index_t end) const {
    Round round = {};
    FOR_HELD(KEYS) {
      const index_t key = first + i * AT_ONCE;
      round.keys[i] = fetch<Config::KEY_WIDTH>(row_at(k, item, key), key < end);
      round.values[i] = fetch<WIDTH>(row_at(v, item, key), key < end);
      if (Config::HAS_BIAS && key < end) UNROLL for (int h = 0; h < HEADS; ++h)
        round.biases[h][i] = load<1, 1>(row_at(a.bias, head(h), item.first_query) + key * a.bias.column);
    }
    return round;
  }

  DEVICE void absorb(const Piece (&queries)[HEADS], const Round& round, index_t first, index_t end) {
    UNROLL for (int h = 0; h < HEADS; ++h) {
      f32 top = tops[h], scores[KEYS];
      FOR_HELD(KEYS) {
        f32 product = 0.0f;
        FOR_LANES(RUN) product = fmaf(queries[h][lane], round.keys[i][lane], product);
        UNROLL for (int apart = 1; apart < LANES; apart *= 2) product += shuffle(product, apart);
        scores[i] = first + i * AT_ONCE < end ? fmaf(product, a.scale, round.biases[h][i][0]) : minus_infinity();
        top = fmaxf(top, scores[i]);
      }
      UNROLL for (int apart = LANES; apart < WARP; apart *= 2) top = fmaxf(top, shuffle(top, apart));
      const f32 factor = rescaling(tops[h], top);
      tops[h] = top, totals[h] *= factor;
      FOR_LANES(RUN) sums[h][lane] *= factor;
      FOR_HELD(KEYS) {
        const f32 weight = fast_exp(scores[i] - base_of(top));
        totals[h] += weight;
        FOR_LANES(RUN) sums[h][lane] = fmaf(without_nan(weight), round.values[i][lane], sums[h][lane]);
      }
    }
  }

  // Joins the threads' softmaxes, and visits each column of each head.
  template <class Visit> DEVICE void join(Visit visit) {
    __shared__ f32 rows[WARPS][HEADS][WIDTH + 2];
    UNROLL for (int h = 0; h < HEADS; ++h) {
      UNROLL for (int apart = LANES; apart < WARP; apart *= 2) {
        totals[h] += shuffle(totals[h], apart);
        FOR_LANES(RUN) sums[h][lane] += shuffle(sums[h][lane], apart);
      }
      f32* const row = rows[threadIdx.x / WARP][h];
      if (threadIdx.x % WARP < WIDTH / RUN) FOR_LANES(RUN) row[column + lane] = sums[h][lane];
      if (threadIdx.x % WARP == 0) row[WIDTH] = tops[h], row[WIDTH + 1] = totals[h];
    }
    __syncthreads();
    for (int place = threadIdx.x; place < HEADS * WIDTH; place += THREADS) {
      const int h = place / WIDTH, at = place % WIDTH;
      visit(head(h), at, merged<WARPS>([&](int warp) { return Partial{rows[warp][h][WIDTH], rows[warp][h][WIDTH + 1], rows[warp][h][at]}; }));
    }
  }
};

template <class Problem, class Input>
DEVICE void decode_attention(const Problem& a, const Input& q, const Input& k, const Input& v, f32* found) {
  typedef DecodeAttention<Problem> Block;
  typedef typename Problem::Config Config;
  constexpr int ROUND = Block::AT_ONCE * Block::KEYS;
  launch_dependents();
  const int slice = blockIdx.x % Config::SLICES;
  const uindex_t number = blockIdx.x / Config::SLICES;
  const Item item = a.item(number / a.queries * Block::HEADS, number % a.queries);
  Block block{a, item};
  const index_t length = ceil_div<index_t>(a.keys, Config::SLICES), begin = slice * length, end = least(begin + length, a.keys);
  // A cache's old keys can come from memory while the kernels before make the new ones.
  for (index_t key = begin + threadIdx.x; key < least<index_t>(end, begin + Config::PREFETCHED); key += Block::THREADS) {
    for (int at = 0; at < Config::KEY_WIDTH; at += 8 * Block::RUN) prefetch_line(row_at(k, item, key) + at);
    for (int at = 0; at < Config::VALUE_WIDTH; at += 8 * Block::RUN) prefetch_line(row_at(v, item, key) + at);
  }
  wait_for_inputs();

  typename Block::Piece queries[Block::HEADS];
  FOR_HELD(Block::HEADS) {
    queries[i] = block.template fetch<Config::KEY_WIDTH>(row_at(q, block.head(i), item.first_query), true);
    block.tops[i] = minus_infinity();
  }
  const int own = threadIdx.x / Block::LANES;
  auto next = block.fetch_round(k, v, begin + own, end);
  KEEP_LOOP for (index_t first = begin; first < end; first += ROUND) {
    const auto round = next;
    next = block.fetch_round(k, v, first + ROUND + own, end);
    block.absorb(queries, round, first + own, end);
  }
  block.join([&](const Item& head, int column, const Partial& part) {
    if constexpr (Config::SLICES == 1) return store_mean(a, head, column, part);
    f32* const to = found_at(a, found, head, slice);
    to[column] = part.sum;
    if (column == 0) to[Block::WIDTH] = part.top, to[Block::WIDTH + 1] = part.total;
  });
}

// A thread for each result.
template <class Problem> DEVICE void merge_slices(const Problem& a, const f32* found) {
  constexpr int WIDTH = Problem::Config::VALUE_WIDTH;
  launch_dependents();
  const uindex_t place = uindex_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const Item item = a.item(place / WIDTH);
  wait_for_inputs();
  if (item.batch >= a.batches) return;
  store_mean(a, item, place % WIDTH, merged<Problem::Config::SLICES>([&](int slice) {
    const f32* const from = found_at(a, found, item, slice);
    return Partial{from[WIDTH], from[WIDTH + 1], from[place % WIDTH]};
  }));
}
