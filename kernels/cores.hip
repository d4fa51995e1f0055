// What kernels on matrix cores share. A line is a row of the left operand or a column of the right.

// Sixteen bytes of one line's depth.
typedef ChunkOf<16>::type Chunk;

template <class Element> struct SumType { typedef f32 type; };
template <> struct SumType<i8> { typedef i32 type; };
template <class Element> using SumOf = typename SumType<Element>::type;

// Lines in shared memory. Chunks trade places so that those of eight lines in a row cover all banks.
template <int LINES, int CHUNKS> struct Panel {
  Chunk chunks[LINES][CHUNKS];

  DEVICE Chunk* at(u32 line, u32 chunk) {
    constexpr int TRADED = least(CHUNKS & -CHUNKS, 8);
    return &chunks[line][chunk ^ line * TRADED / 8 % TRADED];
  }

  // Addresses within 16 lines, for a `Core` to load from.
  DEVICE auto from(int first_line, int first_chunk) {
    return [=](u32 line, u32 chunk) { return at(line, first_chunk + chunk) + first_line * CHUNKS; };
  }
};
