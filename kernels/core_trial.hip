// Compares one tile from a `Core` with plain sums. The numbers are small integers, so both are exact.

template <class Element> DEVICE bool core_is_right() {
  typedef Core<Element> Core;
  constexpr int DEPTH = Core::CHUNKS * sizeof(Chunk) / sizeof(Element), PER_CHUNK = DEPTH / Core::CHUNKS;
  __shared__ Panel<16, Core::CHUNKS> left, right;
  const auto value = [](u32 line, u32 depth) { return int((line * 64 + depth + 1) * 2654435761u * (depth | 1) >> 28) - 8; };
  if (threadIdx.x < 16) {
    for (int chunk = 0; chunk < Core::CHUNKS; ++chunk) {
      Value<Element> row[PER_CHUNK], column[PER_CHUNK];
      FOR_LANES(PER_CHUNK) {
        row[lane] = value(threadIdx.x, chunk * PER_CHUNK + lane);
        column[lane] = value(16 + threadIdx.x, chunk * PER_CHUNK + lane);
      }
      *left.at(threadIdx.x, chunk) = for_core<Element>(reinterpret<Chunk>(pack<Element>(row)));
      *right.at(Core::line_of_column(threadIdx.x), chunk) = for_core<Element>(reinterpret<Chunk>(pack<Element>(column)));
    }
  }
  __syncthreads();

  typename Core::Sums sums = {};
  Core::multiply(sums, Core::load_rows(left.from(0, 0)), Core::load_columns(right.from(0, 0)));
  bool is_right = true;
  FOR_LANES(Core::LANE_ROWS * Core::LANE_COLUMNS) {
    const int row = Core::row(lane / Core::LANE_COLUMNS), column = Core::column() + lane % Core::LANE_COLUMNS;
    int expected = 0;
    _Pragma("unroll 1") for (int depth = 0; depth < DEPTH; ++depth) expected += value(row, depth) * value(16 + column, depth);
    is_right &= CORE_FACTOR<Element> * sums[lane] == expected;
  }
  return is_right;
}

// Each thread of one wave writes its verdict.
template <class... Elements> DEVICE void core_trial(bool* verdicts) {
  wait_for_inputs();
  verdicts[threadIdx.x] = (core_is_right<Elements>() & ...);
}
