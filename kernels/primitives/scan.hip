// Running reductions, and the coordinates of a tensor's true elements, which are a running count.
//
// `Shape::PARTS` threads share a line. In each round a thread takes `Shape::ITEMS` consecutive
// positions, `Shape::RUN` to a load. With `Shape::ACROSS`, neighbouring threads take neighbouring lines.
//
// A few long lines are cut into `Shape::SEGMENTS`, and a first launch (`Shape::ONLY_TOTALS`) reduces
// each. Unlike a scan that looks back at whichever blocks have finished, this rounds alike in every run.

template <class Combine, class Shape, class Number> struct Scanner {
  static constexpr int PARTS = Shape::PARTS, ITEMS = Shape::ITEMS, RUN = Shape::RUN;
  static constexpr int SLOTS = Shape::THREADS / PARTS, PART_STRIDE = Shape::ACROSS ? SLOTS : 1;
  static constexpr int PARTS_IN_WARP = PART_STRIDE >= WARP ? 1 : least(PARTS, WARP / PART_STRIDE);
  static constexpr int WARPS = PARTS / PARTS_IN_WARP;

  const Number identity;
  const Combine combine = {};
  const int slot = Shape::ACROSS ? threadIdx.x % SLOTS : threadIdx.x / PARTS;
  const int part = Shape::ACROSS ? threadIdx.x / SLOTS : threadIdx.x % PARTS;

  // Replaces this part's total with that of all parts, and gives that of those before it.
  DEVICE Number exchange(Number& total) const {
    Number before = identity;
    UNROLL for (int distance = 1; distance < PARTS_IN_WARP; distance *= 2) {
      const Number other = shuffle(total, distance * PART_STRIDE);
      if (part & distance) before = combine(other, before);
      total = combine(total, other);
    }
    if constexpr (WARPS > 1) {
      __shared__ Number partial[WARPS][SLOTS];
      __syncthreads();
      if (part % PARTS_IN_WARP == 0) partial[part / PARTS_IN_WARP][slot] = total;
      __syncthreads();
      total = identity;
      UNROLL for (int warp = 0; warp < WARPS; ++warp) {
        if (warp == part / PARTS_IN_WARP) before = combine(total, before);
        total = combine(total, partial[warp][slot]);
      }
    }
    return before;
  }

  // `write(at, elements, totals)` gets each run of elements, and the running total at each.
  template <class Stored, class Write> DEVICE void run(Axis axis, const Stored* from, Number* totals, Write write) const {
    launch_dependents();
    constexpr int STEP = PARTS * ITEMS;
    const index_t wanted = index_t(blockIdx.x) * SLOTS + slot, line = least(wanted, axis.lines() - 1);
    const index_t start = axis.at(line, 0), length = ceil_div<index_t>(ceil_div<index_t>(axis.length, STEP), Shape::SEGMENTS) * STEP;
    const int segment = blockIdx.y;
    const index_t begin = segment * length, end = least(begin + length, axis.length);
    wait_for_inputs();

    Number carry = identity;
    if constexpr (Shape::SEGMENTS > 1 && !Shape::ONLY_TOTALS) {
      for (int earlier = part; earlier < segment; earlier += PARTS) carry = combine(carry, totals[earlier * axis.lines() + line]);
      exchange(carry);
    }
    for (index_t round = begin; round < end; round += STEP) {
      const index_t first = round + part * ITEMS;
      Pack<Stored, RUN> elements[ITEMS / RUN];
      UNROLL for (int run = 0; run < ITEMS / RUN; ++run)
        elements[run] = load<RUN, RUN>(from + start + least(first + run * RUN, end - RUN) * axis.inner);
      Number running[ITEMS], total = identity;
      UNROLL for (int item = 0; item < ITEMS; ++item) {
        if (first + item / RUN * RUN < end) total = combine(total, Number(elements[item / RUN][item % RUN]));
        running[item] = total;
      }
      if constexpr (!Shape::ONLY_TOTALS) {
        const Number before = combine(carry, exchange(total));
        UNROLL for (int run = 0; run < ITEMS / RUN; ++run) {
          Number results[RUN];
          FOR_LANES(RUN) results[lane] = combine(before, running[run * RUN + lane]);
          if (wanted == line && first + run * RUN < end) write(start + (first + run * RUN) * axis.inner, elements[run], results);
        }
      }
      carry = combine(carry, total);
    }
    if constexpr (Shape::ONLY_TOTALS) {
      exchange(carry);
      if (wanted == line && part == 0) totals[segment * axis.lines() + line] = carry;
    }
  }
};

template <class Combine, class Shape, class Stored>
DEVICE void scan(Axis axis, const Stored* from, Value<Stored>* totals, Stored* to, Value<Stored> identity) {
  Scanner<Combine, Shape, Value<Stored>>{identity}.run(axis, from, totals, [=](index_t at, const auto&, const auto& results) {
    store<Shape::RUN>(to + at, pack<Stored>(results));
  });
}

// `sizes` are the extents of the tensor's axes, and `to` has `count` coordinates for each.
template <class Shape, class Count, class... Sizes>
DEVICE void nonzero(Axis axis, const bool* from, Count* totals, i64* to, index_t count, Sizes... sizes) {
  constexpr int RANK = sizeof...(Sizes);
  const uindex_t extents[RANK] = {uindex_t(sizes)...};
  Scanner<Sum, Shape, Count>{0}.run(axis, from, totals, [&](index_t at, const auto& flags, const auto& seen) {
    FOR_LANES(Shape::RUN) if (flags[lane] && seen[lane] <= count) {
      uindex_t rest = at + lane;
      UNROLL for (int row = RANK - 1; row > 0; rest /= extents[row--]) to[row * count + seen[lane] - 1] = rest % extents[row];
      to[seen[lane] - 1] = rest;
    }
  });
}
