// What kernels on matrix cores share. A line is a row of the left operand or a column of the right.

// Sixteen bytes of one line's depth.
typedef ChunkOf<16>::type Chunk;

template <class Element> struct SumType { typedef f32 type; };
template <> struct SumType<f64> { typedef f64 type; };
template <> struct SumType<i8> { typedef i32 type; };
template <class Element> using SumOf = typename SumType<Element>::type;

// The chunks that cover all banks of shared memory.
#ifdef __gfx950__
constexpr int BANK_CHUNKS = 16;
#else
constexpr int BANK_CHUNKS = 8;
#endif

// Lines in shared memory. Chunks trade places so that lanes which read together take different banks.
template <int LINES, int CHUNKS> struct Panel {
  Chunk chunks[LINES][CHUNKS];

  static DEVICE u32 partner(u32 line, u32 chunk) {
    constexpr int TRADED = least(CHUNKS & -CHUNKS, BANK_CHUNKS);
    return chunk ^ line * least(TRADED, 8) / 8 % TRADED;
  }
  DEVICE Chunk* at(u32 line, u32 chunk) { return &chunks[line][partner(line, chunk)]; }

  // Addresses within 16 lines, for a `Core` to load from.
  DEVICE auto from(int first_line, int first_chunk) {
    return [=](u32 line, u32 chunk) { return at(line, first_chunk + chunk) + first_line * CHUNKS; };
  }
};

// Operands go through `for_core`, and sums are then multiplied by `CORE_FACTOR`.
template <class Element> DEVICE Chunk for_core(const Chunk& chunk) { return chunk; }
template <class Element> constexpr int CORE_FACTOR = 1;

#if defined(__gfx942__) && !defined(F8_IS_FNUZ)
// CDNA 3 reads an fp8 number as half of its value, and its only NaN has the bits of negative zero.
template <> DEVICE Chunk for_core<f8>(const Chunk& chunk) {
  constexpr u32 SIGNS = 0x80808080;
  Chunk converted;
  FOR_LANES(4) {
    const u32 magnitudes = chunk.word[lane] & ~SIGNS;
    const u32 nonzero = (magnitudes + ~SIGNS) & SIGNS, nan = (magnitudes + 0x01010101) & SIGNS;
    converted.word[lane] = (chunk.word[lane] & nonzero) | (magnitudes ^ (nan - (nan >> 7))) | nan;
  }
  return converted;
}
template <> constexpr int CORE_FACTOR<f8> = 4;
#endif

struct TilePlace {
  u32 batch, down, across;
};

// Consecutive blocks go to different dies, each with its own L2 cache, so each die gets a consecutive
// range of tiles. Those are numbered down bands of a few rows, so that neighbours share operands.
template <int DIES> DEVICE TilePlace place_of_block(u32 row_tiles, u32 column_tiles) {
  constexpr u32 BAND = 4;
  const u32 die = blockIdx.x % DIES;
  const u32 number = die * (gridDim.x / DIES) + least(die, gridDim.x % DIES) + blockIdx.x / DIES;
  const u32 tile = number % (row_tiles * column_tiles);
  const u32 band_top = tile / column_tiles / BAND * BAND, band_rows = least(BAND, row_tiles - band_top);
  const u32 in_band = tile - band_top * column_tiles;
  return {number / (row_tiles * column_tiles), band_top + in_band % band_rows, in_band / band_rows};
}
