// The stream kernel for rows that have yet to be normalised. Each block does that for itself, into
// shared memory, which is quicker than waiting for another kernel to.

template <class Knobs, class Body, class Shape, class Left, class... Epilogues>
DEVICE void stream_normed(const Params& p) {
  typedef Stream<Knobs, Left, Epilogues...> Block;
  launch_dependents();
  Params own = p;
  Block block{own};
  auto* const rows = reinterpret_cast<typename Knobs::Element*>(dynamic_shared() + sizeof(typename Block::Shared));
  Knobs::normalised(own) = rows - block.first_row * Knobs::DEPTH;
  if (!block.start()) return;
  KEEP_LOOP for (index_t row = block.first_row; row < least<index_t>(block.first_row + Knobs::ROWS, Body::rows(p)); ++row) {
    Reduction<Body, Shape> norm(own, row, 0, 1, [&] {
      if (row == block.first_row) block.wait();
    });
    norm.template accumulate_through<Body::PASSES - 1>();
    norm.store_points(own);
    // Later kernels may read the rows too.
    if (blockIdx.x == 0) norm.store_points(p);
    __syncthreads();
  }
  block.run();
}
