// Regions without a reduction. `Body` is generated: its `prefetch` loads constants and its `fetch`
// everything else, and `finish` computes and stores, each for `Body::LANES` consecutive points.

// All loops are row loops. A thread's loads are all in flight before it uses the first.
template <class Body, int THREADS, int ITEMS> DEVICE void pointwise(const Params& p, index_t block) {
  launch_dependents();
  const index_t first = (block * THREADS * ITEMS + index_t(threadIdx.x)) * Body::LANES;
  constexpr int STEP = THREADS * Body::LANES;
  typename Body::Row rows[ITEMS];
  typename Body::Inputs inputs[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    // Past the end the last points are read again, so that no branch separates the loads.
    rows[item] = Body::locate(p, least(first + item * STEP, Body::rows(p) - Body::LANES));
    Body::prefetch(p, rows[item], 0, inputs[item]);
  }
  wait_for_inputs();
  UNROLL for (int item = 0; item < ITEMS; ++item) Body::fetch(p, rows[item], 0, inputs[item]);
  UNROLL for (int item = 0; item < ITEMS; ++item)
    if (first + item * STEP < Body::rows(p)) Body::finish(p, rows[item], 0, inputs[item]);
}

// Several regions, each with its stretch of the blocks.
template <int THREADS, class Body, class... Rest> DEVICE void together(const Params& p, index_t block) {
  const index_t own = ceil_div<index_t>(Body::rows(p), THREADS * Body::LANES);
  if (sizeof...(Rest) == 0 || block < own) pointwise<Body, THREADS, 1>(p, block);
  else if constexpr (sizeof...(Rest) > 0) together<THREADS, Rest...>(p, block - own);
}

// Some inputs are contiguous along rows and the outputs along columns. `Reader` loads those inputs,
// with its lanes along the rows, and they pass through a tile in shared memory to `Body`, whose lanes
// lie along the columns.
template <class Reader, class Body, int THREADS, int ROWS, int COLUMNS> DEVICE void transpose(const Params& p) {
  launch_dependents();
  constexpr int READS = ROWS * COLUMNS / THREADS / Reader::LANES, WRITES = ROWS * COLUMNS / THREADS / Body::LANES;
  __shared__ typename Reader::Cell tile[ROWS][COLUMNS + 1];
  const index_t rows = Body::rows(p), columns = Body::columns(p);
  const u32 across = u32(ceil_div<index_t>(columns, COLUMNS));
  const index_t top = index_t(blockIdx.x / across) * ROWS, left = index_t(blockIdx.x % across) * COLUMNS;
  // A point's place among the tile's, for reading and then for writing.
  const auto read_at = [](int item) { return (threadIdx.x + item * THREADS) * Reader::LANES; };
  const auto write_at = [](int item) { return (threadIdx.x + item * THREADS) * Body::LANES; };

  typename Reader::Staged staged[READS];
  wait_for_inputs();
  UNROLL for (int item = 0; item < READS; ++item) {
    const auto row = Reader::locate(p, least<index_t>(top + read_at(item) % ROWS, rows - Reader::LANES));
    Reader::stage(p, row, least<index_t>(left + read_at(item) / ROWS, columns - 1), staged[item]);
  }
  UNROLL for (int item = 0; item < READS; ++item)
    FOR_LANES(Reader::LANES) tile[read_at(item) % ROWS + lane][read_at(item) / ROWS] = Reader::cell(p, staged[item], lane);

  const int first = write_at(0) % COLUMNS;
  const index_t column = least(left + first, columns - Body::LANES);
  typename Body::Row targets[WRITES];
  typename Body::Inputs inputs[WRITES];
  UNROLL for (int item = 0; item < WRITES; ++item) {
    targets[item] = Body::locate(p, least<index_t>(top + write_at(item) / COLUMNS, rows - 1));
    Body::prefetch(p, targets[item], column, inputs[item]);
    Body::fetch(p, targets[item], column, inputs[item]);
  }
  __syncthreads();
  UNROLL for (int item = 0; item < WRITES; ++item) {
    const int row = write_at(item) / COLUMNS;
    typename Body::Staged turned = {};
    FOR_LANES(Body::LANES) Body::insert(p, tile[row][first + lane], lane, turned);
    if (top + row < rows && left + first < columns) Body::finish(p, targets[item], column, inputs[item], turned);
  }
}
