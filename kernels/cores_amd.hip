// AMD's matrix cores, behind the `Core` that cores_nvidia.hip describes.
//
// The instructions leave a lane several rows of one column. With their operands exchanged, it gets
// neighbouring columns of one row, which it can store together.

template <class Number, int COUNT> struct VectorOf {
  typedef Number type __attribute__((vector_size(COUNT * sizeof(Number))));
};
template <class Number, int COUNT> using Vector = typename VectorOf<Number, COUNT>::type;

// The `index`th of the equal parts of `whole`.
template <class Part, class Whole> DEVICE Part part(const Whole& whole, int index) {
  struct Parts { Part at[sizeof(Whole) / sizeof(Part)]; };
  return reinterpret<Parts>(whole).at[index];
}

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)

#define HAS_ROW_LANES
constexpr int ROW_LANES = 4, LANE_STEP = 16;

// MFMA. Lane l holds chunk l / 16 of line l % 16.
template <class Element> struct Core {
  static constexpr int WAVE = 64, CHUNKS = 4, LANE_ROWS = 1, LANE_COLUMNS = 4;
  typedef Vector<SumOf<Element>, 4> Sums;
  typedef Chunk Rows;
  typedef Chunk Columns;

  static DEVICE int row(int) { return threadIdx.x % 16; }
  static DEVICE int column() { return threadIdx.x % WAVE / 16 * LANE_COLUMNS; }
  static DEVICE int line_of_column(int column) { return column; }

  template <class At> static DEVICE Rows load_rows(At at) { return *at(threadIdx.x % 16, threadIdx.x % WAVE / 16); }
  template <class At> static DEVICE Columns load_columns(At at) { return load_rows(at); }
  static DEVICE Rows rows_from_lanes(const Chunk& own) { return own; }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns) {
#define MFMA(name, ...) \
  UNROLL for (int i = 0; i < int(sizeof(Chunk) / sizeof(__VA_ARGS__)); ++i) \
    sums = __builtin_amdgcn_mfma_##name(part<__VA_ARGS__>(columns, i), part<__VA_ARGS__>(rows, i), sums, 0, 0, 0)
    if constexpr (is_same<Element, f32>) MFMA(f32_16x16x4f32, f32);
#ifdef __gfx942__
    else if constexpr (is_same<Element, tf32>) MFMA(f32_16x16x8_xf32, Vector<f32, 2>);
#endif
#ifdef __gfx950__
    else if constexpr (is_same<Element, f16>) MFMA(f32_16x16x32_f16, Vector<_Float16, 8>);
    else if constexpr (is_same<Element, bf16>) MFMA(f32_16x16x32_bf16, Vector<__bf16, 8>);
    else if constexpr (is_same<Element, i8>) MFMA(i32_16x16x64_i8, Vector<i32, 4>);
#else
    else if constexpr (is_same<Element, f16>) MFMA(f32_16x16x16f16, Vector<_Float16, 4>);
    else if constexpr (is_same<Element, bf16>) MFMA(f32_16x16x16bf16_1k, Vector<i16, 4>);
#endif
#ifdef __gfx90a__
    else MFMA(i32_16x16x16i8, i32);
#else
    else if constexpr (is_same<Element, f8>) MFMA(f32_16x16x32_fp8_fp8, i64);
    else MFMA(i32_16x16x32_i8, i64);
#endif
  }
};

#elif defined(__GFX11__)

#define HAS_ROW_LANES
constexpr int ROW_LANES = 2, LANE_STEP = 16;

// RDNA 3's WMMA. Both halves of the wave hold all of line l % 16, and get alternate lines of the result.
template <class Element> struct Core {
  static constexpr int WAVE = 32, CHUNKS = 2, LANE_ROWS = 1, LANE_COLUMNS = 8;
  typedef Vector<SumOf<Element>, 8> Sums;
  struct Rows { Chunk chunks[2]; };
  typedef Rows Columns;

  static DEVICE int row(int) { return threadIdx.x % 16; }
  static DEVICE int column() { return threadIdx.x % WAVE / 16 * LANE_COLUMNS; }
  static DEVICE int line_of_column(int column) { return column % 8 * 2 + column / 8; }

  template <class At> static DEVICE Rows load_rows(At at) { return {{*at(threadIdx.x % 16, 0), *at(threadIdx.x % 16, 1)}}; }
  template <class At> static DEVICE Columns load_columns(At at) { return load_rows(at); }
  static DEVICE Rows rows_from_lanes(const Chunk& own) {
    Rows rows;
    FOR_LANES(4) {
      const u32 other = shuffle_word(own.word[lane], 16);
      rows.chunks[0].word[lane] = column() == 0 ? own.word[lane] : other;
      rows.chunks[1].word[lane] = column() == 0 ? other : own.word[lane];
    }
    return rows;
  }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns) {
    typedef Vector<_Float16, 16> Halves;
    typedef Vector<i16, 16> Shorts;
    typedef Vector<i32, 4> Bytes;
    if constexpr (is_same<Element, f16>) {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(part<Halves>(columns, 0), part<Halves>(rows, 0), sums);
    } else if constexpr (is_same<Element, bf16>) {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(part<Shorts>(columns, 0), part<Shorts>(rows, 0), sums);
    } else FOR_LANES(2) {
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, part<Bytes>(columns, lane), true, part<Bytes>(rows, lane), sums, false);
    }
  }
};

#elif defined(__GFX12__)

#define HAS_ROW_LANES
constexpr int ROW_LANES = 2, LANE_STEP = 16;

// RDNA 4's WMMA. Lane l holds chunk l / 16 of line l % 16.
template <class Element> struct Core {
  static constexpr int WAVE = 32, CHUNKS = 2, LANE_ROWS = 1, LANE_COLUMNS = 8;
  typedef Vector<SumOf<Element>, 8> Sums;
  typedef Chunk Rows;
  typedef Chunk Columns;

  static DEVICE int row(int) { return threadIdx.x % 16; }
  static DEVICE int column() { return threadIdx.x % WAVE / 16 * LANE_COLUMNS; }
  static DEVICE int line_of_column(int column) { return column; }

  template <class At> static DEVICE Rows load_rows(At at) { return *at(threadIdx.x % 16, threadIdx.x % WAVE / 16); }
  template <class At> static DEVICE Columns load_columns(At at) { return load_rows(at); }
  static DEVICE Rows rows_from_lanes(const Chunk& own) { return own; }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns) {
    typedef Vector<_Float16, 8> Halves;
    typedef Vector<i16, 8> Shorts;
    typedef Vector<i32, 2> Bytes;
    if constexpr (is_same<Element, f16>) {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(part<Halves>(columns, 0), part<Halves>(rows, 0), sums);
    } else if constexpr (is_same<Element, bf16>) {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(part<Shorts>(columns, 0), part<Shorts>(rows, 0), sums);
    } else if constexpr (is_same<Element, f8>) FOR_LANES(2) {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(part<Bytes>(columns, lane), part<Bytes>(rows, lane), sums);
    } else FOR_LANES(2) {
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, part<Bytes>(columns, lane), true, part<Bytes>(rows, lane), sums, false);
    }
  }
};

#else

// No matrix cores, but dot products of two f16 or four i8. A lane holds the lines of its own sums.
template <class Element> struct Core {
  static constexpr int WAVE = 32, CHUNKS = 1, LANE_ROWS = 2, LANE_COLUMNS = 4;
  typedef Vector<SumOf<Element>, 8> Sums;
  struct Rows { Chunk lines[LANE_ROWS]; };
  struct Columns { Chunk lines[LANE_COLUMNS]; };

  static DEVICE int row(int index) { return threadIdx.x % WAVE / 4 + 8 * index; }
  static DEVICE int column() { return threadIdx.x % 4 * LANE_COLUMNS; }
  static DEVICE int line_of_column(int column) { return column % 4 * 4 + column / 4; }

  template <class At> static DEVICE Rows load_rows(At at) { return {{*at(row(0), 0), *at(row(1), 0)}}; }
  template <class At> static DEVICE Columns load_columns(At at) {
    Columns columns;
    FOR_LANES(LANE_COLUMNS) columns.lines[lane] = *at(4 * lane + threadIdx.x % 4, 0);
    return columns;
  }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns) {
    typedef Vector<_Float16, 2> Pair;
    UNROLL for (int word = 0; word < 4; ++word) FOR_LANES(8) {
      const u32 a = rows.lines[lane / LANE_COLUMNS].word[word], b = columns.lines[lane % LANE_COLUMNS].word[word];
      if constexpr (is_same<Element, f16>) sums[lane] = __builtin_amdgcn_fdot2(reinterpret<Pair>(a), reinterpret<Pair>(b), sums[lane], false);
      else sums[lane] = __builtin_amdgcn_sdot4(i32(a), i32(b), sums[lane], false);
    }
  }
};

#endif
