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

// Some inputs are contiguous along rows and the outputs along columns. Those inputs, `Staged`, pass
// through a tile in shared memory, so that both sides are coalesced.
template <class Body, int THREADS, int ROWS, int COLUMNS> DEVICE void transpose(const Params& p) {
  launch_dependents();
  constexpr int ITEMS = ROWS * COLUMNS / THREADS;
  __shared__ typename Body::Staged tile[ROWS][COLUMNS + 1];
  const index_t rows = Body::rows(p), columns = Body::columns(p);
  const u32 across = u32(ceil_div<index_t>(columns, COLUMNS));
  const index_t top = index_t(blockIdx.x / across) * ROWS, left = index_t(blockIdx.x % across) * COLUMNS;
  const int thread = threadIdx.x;

  const auto source = Body::locate(p, least(top + thread % ROWS, rows - 1));
  typename Body::Staged staged[ITEMS];
  wait_for_inputs();
  UNROLL for (int item = 0; item < ITEMS; ++item)
    Body::stage(p, source, least(left + thread / ROWS + item * (THREADS / ROWS), columns - 1), staged[item]);
  UNROLL for (int item = 0; item < ITEMS; ++item)
    tile[thread % ROWS][thread / ROWS + item * (THREADS / ROWS)] = staged[item];

  const index_t column = least(left + thread % COLUMNS, columns - 1);
  typename Body::Row targets[ITEMS];
  typename Body::Inputs inputs[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    targets[item] = Body::locate(p, least(top + thread / COLUMNS + item * (THREADS / COLUMNS), rows - 1));
    Body::prefetch(p, targets[item], column, inputs[item]);
    Body::fetch(p, targets[item], column, inputs[item]);
  }
  __syncthreads();
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const int row = thread / COLUMNS + item * (THREADS / COLUMNS);
    if (top + row < rows && left + thread % COLUMNS < columns)
      Body::finish(p, targets[item], column, inputs[item], tile[row][thread % COLUMNS]);
  }
}
