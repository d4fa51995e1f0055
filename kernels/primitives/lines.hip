// What the primitives that do not fuse share. Their tensors are dense and row-major.

// A tensor seen as [outer, length, inner]. A line runs along the middle axis.
struct Axis {
  index_t outer, length, inner;
  DEVICE index_t lines() const { return outer * inner; }
  DEVICE index_t at(index_t line, index_t position) const {
    return (line / inner * length + position) * inner + line % inner;
  }
};

DEVICE index_t thread_number() { return index_t(blockIdx.x) * index_t(blockDim.x) + index_t(threadIdx.x); }
