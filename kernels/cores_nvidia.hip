// `mma.sync`, from sm_80 on. cores_amd.hip offers the same struct.
//
// A wave adds to a 16 by 16 tile the products of 16 rows and 16 columns, over `CHUNKS` chunks of
// depth. Which lane takes which part of the depth does not matter, as long as both operands agree.
template <class Element> struct Core {
  static constexpr int WAVE = 32, CHUNKS = 2, LANE_ROWS = 2, LANE_COLUMNS = 4;
  // Element `i * LANE_COLUMNS + j` is at `row(i)`, `column() + j`.
  typedef SumOf<Element> Sums[LANE_ROWS * LANE_COLUMNS];
  typedef Chunk Rows;
  typedef Chunk Columns;

  static DEVICE int row(int index) { return threadIdx.x % WAVE / 4 + 8 * index; }
  static DEVICE int column() { return threadIdx.x % 4 * LANE_COLUMNS; }
  // The line in which a column must lie for each lane's sums to be neighbours.
  static DEVICE int line_of_column(int column) { return (column & 2) << 2 | column / 4 * 2 | (column & 1); }

  // `at(line, chunk)` gives an address in shared memory.
  template <class At> static DEVICE Rows load_rows(At at) {
    const u32 address = u32(__cvta_generic_to_shared(at(threadIdx.x % 16, threadIdx.x % WAVE / 16)));
    Rows rows;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(rows.word[0]), "=r"(rows.word[1]), "=r"(rows.word[2]), "=r"(rows.word[3])
                 : "r"(address) : "memory");
    return rows;
  }
  template <class At> static DEVICE Columns load_columns(At at) { return load_rows(at); }
  // Rows of which each lane has computed its own chunk.
  static DEVICE Rows rows_from_lanes(const Chunk& own) { return own; }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns) {
#define MMA(form, sum, sums) FOR_LANES(2) \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[2 * lane]), sum(sums[2 * lane + 1]), sum(sums[2 * lane + 4]), sum(sums[2 * lane + 5]) \
      : "r"(rows.word[0]), "r"(rows.word[1]), "r"(rows.word[2]), "r"(rows.word[3]), \
        "r"(columns.word[lane]), "r"(columns.word[lane + 2]))
    if constexpr (is_same<Element, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f", sums);
    else if constexpr (is_same<Element, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", sums);
    else if constexpr (is_same<Element, tf32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", sums);
    else if constexpr (is_same<Element, f8>) {
      // The instruction keeps only about 14 bits of a sum, so long ones are made outside.
      Sums products = {};
      MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f", products);
      FOR_LANES(LANE_ROWS * LANE_COLUMNS) sums[lane] += products[lane];
    } else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r", sums);
  }
};

// `ldmatrix` would tear doubles apart, so lane l loads chunk l % 4 of two lines itself.
template <> struct Core<f64> {
  static constexpr int WAVE = 32, CHUNKS = 4, LANE_ROWS = 2, LANE_COLUMNS = 4;
  typedef f64 Sums[LANE_ROWS * LANE_COLUMNS];
  struct Rows { Pack<f64, 2> lines[2]; };
  typedef Rows Columns;

  // Gives the two lines that are read together different banks, however long they are.
  static DEVICE int spread(int line) { return line ^ line % 2 * 4; }
  static DEVICE int row(int index) { return spread(Core<f16>::row(index)); }
  static DEVICE int column() { return Core<f16>::column(); }
  static DEVICE int line_of_column(int column) { return spread(Core<f16>::line_of_column(column)); }

  template <class At> static DEVICE Rows load_rows(At at) {
    Rows rows;
    FOR_LANES(2) rows.lines[lane] = reinterpret<Pack<f64, 2>>(Chunk(*at(row(lane), threadIdx.x % 4)));
    return rows;
  }
  template <class At> static DEVICE Columns load_columns(At at) { return load_rows(at); }

  static DEVICE void multiply(Sums& sums, const Rows& rows, const Columns& columns) {
    UNROLL for (int step = 0; step < 2; ++step) FOR_LANES(2) {
#if __CUDA_ARCH__ >= 900
      asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+d"(sums[2 * lane]), "+d"(sums[2 * lane + 1]), "+d"(sums[2 * lane + 4]), "+d"(sums[2 * lane + 5])
          : "d"(rows.lines[0][step]), "d"(rows.lines[1][step]), "d"(columns.lines[lane][step]));
#else
      UNROLL for (int i = 0; i < 2; ++i)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[4 * i + 2 * lane]), "+d"(sums[4 * i + 2 * lane + 1])
            : "d"(rows.lines[i][step]), "d"(columns.lines[lane][step]));
#endif
    }
  }
};
