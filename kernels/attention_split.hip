// The two products of `hopper_attention` for f32, at f32 accuracy: see `split_float`.
//
// Queries and weights are split in registers. A team splits each tile's keys and values together,
// from the rings into its scratch, and transposes the values, as tf32 operands cannot be.

template <class Element, class Config> struct SplitProducts {
  typedef Panels<f32, Config::ROWS, Config::KEY_WIDTH> Queries;
  typedef Panels<f32, Config::KEYS, Config::KEY_WIDTH> Keys;
  typedef Panels<f32, Config::KEYS, Config::VALUE_WIDTH> Values;
  typedef Panels<f32, Values::COUNT * Values::WIDTH, Config::KEYS> Transposed;
  template <class Matrix> struct Parts { Matrix heads, corrections; };
  struct Scratch {
    Parts<Keys> keys;
    Parts<Transposed> values;
  };
  template <int STEPS> struct Fragments {
    u32 heads[STEPS][4], corrections[STEPS][4];

    DEVICE void set(int step, int word, SplitFloat split) {
      heads[step][word] = split.head, corrections[step][word] = split.corrections;
    }
  };
  // Splitting together keeps the warpgroups in step anyway.
  typedef GroupBaton<1> Baton;
  static constexpr int SCRATCH_BYTES = sizeof(Scratch), THREADS = Config::GROUPS * WARPGROUP;

  const Queries& whole_queries;
  Scratch& scratch;
  const int warp, team;
  Fragments<Queries::STEPS> queries;

  DEVICE SplitProducts(const Queries& queries, int warp, u8* scratch, int team)
      : whole_queries(queries), scratch(*reinterpret_cast<Scratch*>(scratch)), warp(warp), team(team) {}

  DEVICE void take_queries() {
    const int row = warp * WARP_ROWS + threadIdx.x % 16, side = threadIdx.x / 16 % 2;
    FOR_HELD(Queries::STEPS) {
      u32 words[4];
      load_fragments(words, whole_queries.address() + Queries::offset(row, 2 * i + side));
      FOR_LANES(4) queries.set(i, lane, split_float<true>(reinterpret<f32>(words[lane])));
    }
  }

  DEVICE void start_scores(f32 (&scores)[Config::KEYS / 2], const Keys& keys) {
    constexpr int CHUNKS = Keys::BYTES / 16, ROUNDS = ceil_div(CHUNKS, THREADS);
    const auto offset = [](int round) { return (round * THREADS + threadIdx.x % THREADS) * 16; };
    const auto has = [&](int round) { return CHUNKS % THREADS == 0 || offset(round) < Keys::BYTES; };
    Pack<f32, 4> chunks[ROUNDS];
    FOR_HELD(ROUNDS) if (has(i)) chunks[i] = chunk_at(keys, offset(i));
    FOR_HELD(ROUNDS) if (has(i)) split_into(scratch.keys, offset(i), {chunks[i][0], chunks[i][1], chunks[i][2], chunks[i][3]});
    publish();
    start(scores, queries, scratch.keys);
  }

  // A thread transposes four keys by four columns. A lane's weights are those of keys 2 t and 2 t + 1
  // of each eight, where the matrix cores expect t and t + 4, so the even keys go first.
  template <class Await> DEVICE void prepare_values(const Values& values, Await await_values) {
    constexpr int SQUARES = Values::BYTES / 64;
    await_values();
    UNROLL for (int first = 0; first < SQUARES; first += THREADS) {
      const int square = first + threadIdx.x % THREADS, panels = square / 64;
      if (SQUARES % THREADS != 0 && square >= SQUARES) break;
      // Eight neighbouring threads meet no bank twice, in reading or in writing.
      const int key_chunk = panels / Values::COUNT * 8 + square % 8;
      const int column_chunk = panels % Values::COUNT * 8 + (square / 8 % 8 ^ (square & 6));
      Pack<f32, 4> rows[4];
      FOR_HELD(4) rows[i] = chunk_at(values, Values::offset(key_chunk / 2 * 8 + 2 * i + key_chunk % 2, column_chunk));
      FOR_HELD(4) {
        const f32 column[4] = {rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
        split_into(scratch.values, Transposed::offset(4 * column_chunk + i, key_chunk), column);
      }
    }
  }

  template <int SUMS, class Await>
  DEVICE void add_values(f32 (&sums)[SUMS], const f32 (&weights)[Config::KEYS / 2], const Values&, Await) {
    publish();
    Fragments<Config::KEYS / 8> split;
    FOR_HELD(Config::KEYS / 2) split.set(i / 4, 2 * (i % 2) + half_of(i), split_ordinary<true>(weights[i]));
    // The matrix cores round towards zero, so tiles are added up outside them.
    f32 of_tile[SUMS];
    start(of_tile, split, scratch.values);
    multiply_wait<0>();
    pin(of_tile);
    FOR_HELD(SUMS) sums[i] += of_tile[i];
  }

 private:
  template <class Matrix> static DEVICE Pack<f32, 4> chunk_at(const Matrix& matrix, u32 offset) {
    return load<4, 4>(reinterpret_cast<const f32*>(matrix.bytes + offset));
  }

  template <class Matrix> static DEVICE void split_into(Parts<Matrix>& parts, u32 offset, const f32 (&values)[4]) {
    Pack<u32, 4> heads, corrections;
    FOR_LANES(4) {
      const SplitFloat split = split_float<false>(values[lane]);
      heads.word[lane] = split.head, corrections.word[lane] = split.corrections;
    }
    store<4>(reinterpret_cast<u32*>(parts.heads.bytes + offset), heads);
    store<4>(reinterpret_cast<u32*>(parts.corrections.bytes + offset), corrections);
  }

  // Shows one operand to the team. All have then ended the product with the other, which is free.
  DEVICE void publish() const {
    fence_shared_writes();
    named_sync(1 + team, THREADS);
  }

  // The small terms go first, while the sums are small and lose least to rounding.
  template <int SUMS, int STEPS, class Matrix>
  static DEVICE void start(f32 (&sums)[SUMS], Fragments<STEPS>& left, const Parts<Matrix>& right) {
    FOR_HELD(STEPS) pin(left.heads[i]), pin(left.corrections[i]);
    multiply_begin();
    FOR_HELD(STEPS) multiply<bf16, 2 * SUMS>(sums, left.corrections[i], right.corrections.descriptor(i), i > 0);
    FOR_HELD(STEPS) multiply<tf32, 2 * SUMS>(sums, left.heads[i], right.heads.descriptor(i), true);
    multiply_commit();
  }
};
