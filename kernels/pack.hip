// A few elements in registers, in the form that they have in memory, and their loads and stores.

#ifndef HAS_BF16_CONVERSION
DEVICE u32 bf16_bits(f32 x) {
  const u32 bits = reinterpret<u32>(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}
DEVICE u32 pack_bf16(f32 low, f32 high) { return bf16_bits(low) | bf16_bits(high) << 16; }
#endif

#ifndef HAS_F8_CONVERSION
DEVICE u32 f8_bits(f32 x) {
#ifdef F8_IS_FNUZ
  const f32 magnitude = 2 * fminf(fabsf(x), 240.0f);
#else
  const f32 magnitude = fminf(fabsf(x), 448.0f);
#endif
  const u32 bits = reinterpret<u32>(magnitude);
  const u32 normal = ((bits + 0x7ffffu + (bits >> 20 & 1)) >> 20) - (120 << 3);
  // Floats near 2^14 lie as far apart as the subnormal numbers.
  const u32 subnormal = reinterpret<u32>(magnitude + 0x1p14f) & 15;
  const u32 code = (magnitude < 0x1p-6f ? subnormal : normal) | (reinterpret<u32>(x) >> 24 & 0x80);
#ifdef F8_IS_FNUZ
  return x != x ? 0x80u : code == 0x80 ? 0 : code;
#else
  return x != x ? 0x7fu : code;
#endif
}
DEVICE u32 pack_f8(f32 low, f32 high) { return f8_bits(low) | f8_bits(high) << 8; }
#endif

// Moved into an f16, the lowest byte stands for a 256th of its value.
DEVICE f32 unpack_f8(u32 word) {
  const u32 magnitude = word & 0x7f;
#ifdef F8_IS_FNUZ
  return 128.0f * unpack_f16((word & 0xff) == 0x80 ? 0x7fffu : magnitude << 7 | (word & 0x80) << 8, 0);
#else
  return 256.0f * unpack_f16(magnitude == 0x7f ? 0x7fffu : magnitude << 7 | (word & 0x80) << 8, 0);
#endif
}

// Lanes must be known at compile time, as in an unrolled loop. Unused bits are zero.
template <class Stored, int LANES> struct Pack {
  static constexpr int SIZE = sizeof(Stored), WORDS = (LANES * SIZE + 3) / 4;
  u32 word[WORDS];

  DEVICE Value<Stored> operator[](int lane) const {
    const u32 first = word[lane * SIZE / 4];
    if constexpr (is_same<Stored, f16>) return unpack_f16(first, lane % 2);
    else if constexpr (is_same<Stored, bf16>) return reinterpret<f32>(lane % 2 ? first & 0xffff0000u : first << 16);
    else if constexpr (is_same<Stored, f8>) return unpack_f8(first >> lane % 4 * 8);
    else if constexpr (is_same<Stored, bool>) return (first >> lane % 4 * 8 & 0xff) != 0;
    else if constexpr (SIZE == 8) return reinterpret<Stored>(first | u64(word[2 * lane + 1]) << 32);
    else if constexpr (SIZE == 4) return reinterpret<Stored>(first);
    else return Stored(first >> lane * SIZE % 4 * 8);
  }

  // Sets the bits of a lane that is still zero.
  DEVICE void insert(int lane, u64 bits) {
    word[lane * SIZE / 4] |= u32(bits) << lane * SIZE % 4 * 8;
    if constexpr (SIZE == 8) word[2 * lane + 1] = u32(bits >> 32);
  }

  DEVICE Pack<Stored, 1> only(int lane) const {
    const u32 first = word[lane * SIZE / 4];
    if constexpr (SIZE == 8) return {{first, word[2 * lane + 1]}};
    else return {{first >> lane * SIZE % 4 * 8 & ~0u >> (32 - 8 * SIZE)}};
  }

  // The bits of the first lane of a pack that has no other.
  DEVICE u64 bits() const { return SIZE == 8 ? word[0] | u64(word[WORDS - 1]) << 32 : word[0]; }
};

template <class Stored, int LANES> DEVICE Pack<Stored, LANES> splat(u64 bits) {
  Pack<Stored, LANES> pack = {};
  FOR_LANES(LANES) pack.insert(lane, bits);
  return pack;
}

template <class Stored, int LANES>
DEVICE Pack<Stored, LANES> pack(const Value<Stored> (&values)[LANES]) {
  Pack<Stored, LANES> pack = {};
  FOR_LANES(LANES) {
    if constexpr (!is_same<Stored, Value<Stored>>) {
      if (lane % 2 == 1) continue;
      const f32 low = values[lane], high = LANES == 1 ? 0.0f : values[(lane + 1) % LANES];
      if constexpr (is_same<Stored, f8>) pack.insert(lane, pack_f8(low, high));
      else pack.word[lane / 2] = is_same<Stored, f16> ? pack_f16(low, high) : pack_bf16(low, high);
    } else if constexpr (sizeof(Stored) == 8) pack.insert(lane, reinterpret<u64>(values[lane]));
    else if constexpr (sizeof(Stored) == 4) pack.insert(lane, reinterpret<u32>(values[lane]));
    else if constexpr (sizeof(Stored) == 2) pack.insert(lane, u16(values[lane]));
    else pack.insert(lane, u8(values[lane]));
  }
  return pack;
}

// Reads lanes that lie `stride` elements apart, RUN at a time. A longer run than one needs a stride
// of one and an address that is a multiple of the run's bytes.
template <int LANES, int RUN, class Stored>
DEVICE Pack<Stored, LANES> load(const Stored* from, index_t stride = 1) {
  constexpr int BYTES = RUN * sizeof(Stored);
  Pack<Stored, LANES> pack = {};
  UNROLL for (int run = 0; run < LANES / RUN; ++run) {
    const auto chunk = *reinterpret_cast<const typename ChunkOf<BYTES>::type*>(from + run * RUN * stride);
    if constexpr (BYTES < 4) pack.insert(run * RUN, chunk);
    else UNROLL for (int i = 0; i < BYTES / 4; ++i) pack.word[run * BYTES / 4 + i] = chunk.word[i];
  }
  return pack;
}

template <int RUN, int LANES, class Stored>
DEVICE void store(Stored* to, const Pack<Stored, LANES>& pack, index_t stride = 1) {
  constexpr int BYTES = RUN * sizeof(Stored);
  typedef typename ChunkOf<BYTES>::type Chunk;
  UNROLL for (int run = 0; run < LANES / RUN; ++run) {
    Chunk chunk;
    if constexpr (BYTES < 4) chunk = Chunk(pack.word[run * BYTES / 4] >> run * BYTES % 4 * 8);
    else UNROLL for (int i = 0; i < BYTES / 4; ++i) chunk.word[i] = pack.word[run * BYTES / 4 + i];
    *reinterpret_cast<Chunk*>(to + run * RUN * stride) = chunk;
  }
}

template <class Stored> DEVICE Pack<Stored, 1> pack_one(Value<Stored> value) {
  const Value<Stored> values[1] = {value};
  return pack<Stored>(values);
}

template <class Stored> DEVICE Value<Stored> load_one(const Stored* from) { return load<1, 1>(from)[0]; }
template <class Stored> DEVICE void store_one(Stored* to, Value<Stored> value) { store<1>(to, pack_one<Stored>(value)); }

// The value of the thread whose number differs by `mask`. All threads of the warp must call it.
template <class Number> DEVICE Number shuffle(Number value, int mask) {
  Pack<Number, 1> moved = pack_one<Number>(value);
  UNROLL for (int i = 0; i < moved.WORDS; ++i) moved.word[i] = shuffle_word(moved.word[i], mask);
  return moved[0];
}
