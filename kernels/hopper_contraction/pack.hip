// Copies an operand of a contraction into the dense matrices that `hopper_contraction` loads:
// [batch][plane][line][depth], with zeros after the last line and the last step of depth.
//
// With `Packing::RUN` above 2, lines are permuted within each 4 * RUN, so that the pairs of columns
// that the matrix cores give one thread are RUN neighbours. With two planes, f32 is split.

template <class Operand, class Packing> DEVICE void hopper_pack(const Params& p) {
  typedef typename Packing::Element Element;
  constexpr int CHUNK = 16 / sizeof(Element), CHUNKS = Packing::PADDED_DEPTH / CHUNK, RUN = Packing::RUN;
  launch_dependents();
  // A convolution's packed windows can outgrow `index_t` where its tensors do not.
  const i64 lines = Packing::padded_lines(p), number = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const index_t batch = index_t(number / (lines * CHUNKS));
  const i64 place = number % (lines * CHUNKS);
  // Threads take this many chunks of a line before the next line. When they transpose, that is just
  // enough for both their loads and their stores to fill sectors.
  constexpr int TURNING = CHUNKS % 4 == 0 && CHUNK == 4 ? 4 : CHUNKS % 2 == 0 ? 2 : 1;
  constexpr int ALONG = Packing::LINES_ARE_CLOSER ? TURNING : CHUNKS;
  const index_t line = index_t(place / ALONG % lines);
  const index_t depth = index_t(place / ALONG / lines * ALONG + place % ALONG) * CHUNK;
  const index_t column = line / (4 * RUN) * (4 * RUN) + line % 8 / 2 * RUN + line % (4 * RUN) / 8 * 2 + line % 2;
  wait_for_inputs();
  if (batch >= Operand::batches(p)) return;

  Value<Element> values[CHUNK] = {};
  UNROLL for (int first = 0; first < CHUNK; first += Operand::LANES) {
    if (column >= Operand::lines(p) || depth + first >= Packing::DEPTH) break;
    const auto fetched = Operand::fetch(p, Operand::locate(p, batch, column), depth + first);
    FOR_LANES(Operand::LANES) values[first + lane] = fetched[lane % Operand::FETCHED];
  }
  Element* const to = Packing::destination(p) + (batch * lines * Packing::PLANES + line) * (CHUNKS * CHUNK) + depth;
  if constexpr (Packing::PLANES == 2) store_planes<Packing::FINELY>(to, to + lines * (CHUNKS * CHUNK), values);
  else store<CHUNK>(to, pack<Element>(values));
}

// Gives weights that were packed with one plane both of theirs.
template <class Splitting> DEVICE void hopper_split(const Params& p) {
  constexpr i64 PLANE = Splitting::PLANE;
  launch_dependents();
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 4;
  const auto packed = load<4, 4>(Splitting::source(p) + least<i64>(first, Splitting::ELEMENTS - 4));
  const f32 values[4] = {packed[0], packed[1], packed[2], packed[3]};
  wait_for_inputs();
  f32* const to = Splitting::destination(p) + first + first / PLANE * PLANE;
  if (first < Splitting::ELEMENTS) store_planes<Splitting::FINELY>(to, to + PLANE, values);
}
