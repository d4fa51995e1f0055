// Non-maximum suppression. A block takes one list of boxes in its sorted order, CHUNK at a time, and
// stops when it has picked enough.

struct alignas(16) Box {
  f32 top, left, bottom, right;
  DEVICE f32 area() const { return rounded_product(bottom - top, right - left); }
};

DEVICE bool overlaps(const Box& a, const Box& b, f32 limit) {
  const Box both = {fmaxf(a.top, b.top), fmaxf(a.left, b.left), fminf(a.bottom, b.bottom), fminf(a.right, b.right)};
  return both.bottom > both.top && both.right > both.left && both.area() / (a.area() + b.area() - both.area()) > limit;
}

// `lists` is [images, boxes, classes], with the classes of an image in consecutive blocks. `memory` has
// room for each list's picked boxes. Each warp's boxes of a chunk are a word of bits.
template <int CHUNK>
DEVICE void suppress(Axis lists, index_t count, const f32* corners, const u64* sorted, const f32* threshold, f32* memory, i64* picks) {
  launch_dependents();
  constexpr int WORDS = CHUNK / WARP;
  __shared__ Box chunk[CHUNK];
  __shared__ u32 rivals[WORDS][CHUNK], votes[WORDS];
  __shared__ bool is_dropped[CHUNK];
  const int own = threadIdx.x % CHUNK, part = threadIdx.x / CHUNK;
  const index_t list = blockIdx.x;
  const Box* boxes = reinterpret_cast<const Box*>(corners) + list / lists.inner * lists.length;
  const auto* records = reinterpret_cast<const Record<u32>*>(sorted) + list * lists.length;
  Box* picked = reinterpret_cast<Box*>(memory) + list * count;
  picks += list * count;
  wait_for_inputs();
  const f32 limit = *threshold;

  index_t found = 0;
  for (index_t first = 0; first < lists.length && found < count && records[first].key != ~0u; first += CHUNK) {
    const Record<u32> record = records[least(first + own, lists.length - 1)];
    const Box box = boxes[record.position];
    if (part == 0) chunk[own] = box, is_dropped[own] = first + own >= lists.length || record.key == ~0u;
    __syncthreads();
    bool is_covered = false;
    _Pragma("unroll 4") for (index_t pick = part; pick < found; pick += WORDS) is_covered |= overlaps(box, picked[pick], limit);
    if (is_covered) is_dropped[own] = true;
    u32 earlier = 0;
    for (int bit = 0; bit < least(WARP, own - part * WARP); ++bit) earlier |= u32(overlaps(box, chunk[part * WARP + bit], limit)) << bit;
    rivals[part][own] = earlier;
    __syncthreads();

    // A box stays if none of its earlier rivals does. Each round settles at least one more box, and
    // most chunks take a few.
    u32 staying[WORDS] = {};
    bool stays, has_changed;
    do {
      stays = !is_dropped[own];
      UNROLL for (int word = 0; word < WORDS; ++word) stays &= !(rivals[word][own] & staying[word]);
      u32 vote = u32(stays) << own % WARP;
      UNROLL for (int distance = 1; distance < WARP; distance *= 2) vote |= shuffle_word(vote, distance);
      if (part == 0 && own % WARP == 0) votes[own / WARP] = vote;
      __syncthreads();
      has_changed = false;
      UNROLL for (int word = 0; word < WORDS; ++word) has_changed |= votes[word] != staying[word], staying[word] = votes[word];
      __syncthreads();
    } while (has_changed);

    index_t rank = found;
    UNROLL for (int word = 0; word < WORDS; ++word) {
      if (word == own / WARP) rank = found + __popc(staying[word] & ((1u << own % WARP) - 1));
      found += __popc(staying[word]);
    }
    if (part == 0 && stays && rank < count) picked[rank] = box, picks[rank] = record.position;
  }
  for (index_t rank = found + index_t(threadIdx.x); rank < count; rank += CHUNK * WORDS) picks[rank] = -1;
}
