// A contraction on Hopper's matrix cores.
//
// A producer fills a ring of stages in shared memory, each one slice of depth of both operands.
// Consumer warpgroups multiply the stages and run the epilogue straight from their registers.
// Blocks are persistent, so the producer loads the next tile during an epilogue.
//
// `Knobs` is generated:
//   Element             f16, bf16, i8, f8, tf32, or f32 (see `split_float` and, with FINELY, `split_finely`)
//   SLABS, COLUMNS      a consumer's part of a tile: 64 * SLABS rows by COLUMNS
//   CONSUMERS           warpgroups; they share each tile, or with ALTERNATE take tiles in turn,
//                       which hides one's epilogue behind the other's products
//   SPLIT               blocks of a cluster that share a tile's depth
//   DOWN, ACROSS        blocks of a cluster above or beside one another, which share an operand
//   SPARE_REGISTERS     for epilogue inputs that are loaded early, PATCH_REGISTERS to a patch
//   GATHER, REREADS     threads gather the left operand; windows overlap, so L1 should keep it
//   PANELS              the right operand's columns are contiguous, and it loads as square panels
//   LEFT_PANELS         the same for the left operand's rows
//   STREAMED_COLUMNS    the weights lie as stream.hip reads them, in tiles so wide. A stage has two
//                       of its steps, one after the other, each with rows of 64 bytes
//   TRADES              the right operand's columns are in order, so threads swap sums to get runs of four
//   UNALIGNED           rows of results are not aligned, so a thread stores single elements
//   SPLITS_RIGHT        the f32 right operand arrives whole, and `split_stages` makes its planes
//   PROMOTES            each stage's fp8 products are added up outside the matrix cores
//   ONE_TILE            the grid has a block, or a cluster, for each tile

template <class Knobs> struct Layout {
  static constexpr int DEPTH = ROW_BYTES / sizeof(typename Knobs::Element);
  static constexpr int PLANES = is_same<typename Knobs::Element, f32> ? 2 : 1;
  static constexpr int LOADED_PLANES = Knobs::SPLITS_RIGHT ? 1 : PLANES;
  static constexpr int SHARING = Knobs::ALTERNATE ? 1 : Knobs::CONSUMERS, ROWS = 64 * Knobs::SLABS * SHARING;
  static constexpr int PAIR = Knobs::DOWN * Knobs::ACROSS, CLUSTER = Knobs::SPLIT * PAIR;
  static constexpr int LEFT_BYTES = ROWS * ROW_BYTES, PLANE_BYTES = Knobs::COLUMNS * ROW_BYTES;
  static constexpr int PANEL_BYTES = 64 * ROW_BYTES, STAGE_BYTES = LEFT_BYTES + PLANES * PLANE_BYTES;
  static constexpr int BARRIERS = Knobs::STAGES * STAGE_BYTES, EXCHANGE = BARRIERS + 512;
  static constexpr bool REUSED = !Knobs::ONE_TILE || Knobs::STAGES * Knobs::SPLIT * DEPTH < Knobs::DEPTH;
  static constexpr u32 SLICES = (Knobs::DEPTH + DEPTH - 1) / DEPTH;
  typedef RingPlace<Knobs::STAGES> Place;

  u32 base;

  DEVICE u32 left(Place at) const { return base + at.slot * STAGE_BYTES; }
  DEVICE u32 right(Place at) const { return left(at) + LEFT_BYTES; }
  DEVICE u32 filled(Place at) const { return base + BARRIERS + at.slot * 8; }
  DEVICE u32 emptied(Place at) const { return filled(at) + Knobs::STAGES * 8; }
  DEVICE u32 turn(u32 consumer) const { return base + BARRIERS + Knobs::STAGES * 16 + consumer * 8; }
  DEVICE u32 partials_arrived() const { return turn(2); }
  DEVICE u32 split(Place at) const { return turn(3) + at.slot * 8; }
};

struct Tile {
  index_t batch, row, column;

  DEVICE Tile moved(int down, int across) const { return {batch, row + down, column + across}; }
};

// Which tiles, and which slices of their depth, are this block's.
template <class Knobs, class Epilogue> struct Schedule {
  typedef Layout<Knobs> Shared;
  // Tiles go down a band of this many before they go across, so that neighbours share the L2 cache.
  static constexpr u32 BAND = 8 / Knobs::DOWN;
  u32 rank, first, stride, count, down, across, first_slice, slices;
  bool backwards;

  DEVICE Schedule(const Params& p) : backwards(Knobs::backwards(p)) {
    rank = blockIdx.x % Shared::CLUSTER, first = blockIdx.x / Shared::CLUSTER, stride = gridDim.x / Shared::CLUSTER;
    down = u32(ceil_div<index_t>(Epilogue::rows(p), Shared::ROWS * Knobs::DOWN));
    across = u32(ceil_div<index_t>(Epilogue::columns(p), Knobs::COLUMNS * Knobs::ACROSS));
    count = u32(Epilogue::batches(p)) * down * across;
    constexpr u32 ALL = Shared::SLICES;
    const u32 part = rank % Knobs::SPLIT;
    first_slice = ALL * part / Knobs::SPLIT;
    slices = ALL % Knobs::SPLIT == 0 ? ALL / Knobs::SPLIT : ALL * (part + 1) / Knobs::SPLIT - first_slice;
  }

  DEVICE Tile operator[](u32 number) const {
    if (backwards) number = count - 1 - number;
    const u32 batch = number / (down * across), place = number % (down * across);
    const u32 top = place / (BAND * across) * BAND, within_band = place % (BAND * across);
    const bool is_full = down % BAND == 0 || top + BAND <= down;
    const u32 height = is_full ? BAND : down % BAND;
    const u32 column = is_full ? within_band / BAND : within_band / greatest(down % BAND, 1u);
    const u32 row = (top + within_band - column * height) * Knobs::DOWN + rank % Knobs::DOWN;
    return {index_t(batch), index_t(row) * Shared::ROWS, index_t(column * Knobs::ACROSS + rank % Knobs::ACROSS) * Knobs::COLUMNS};
  }
};
