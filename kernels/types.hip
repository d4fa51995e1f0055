// Basic types. The run-time compilers have no standard headers, so nothing is included.
// `index_t` and `uindex_t`, of 32 bits unless a tensor is too large, are defined for each kernel.

#define DEVICE __device__ inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KEEP_LOOP _Pragma("unroll 1")
#define FOR_LANES(count) UNROLL for (int lane = 0; lane < (count); ++lane)
// Matrix cores give each thread two rows.
#define FOR_HALVES UNROLL for (int h = 0; h < 2; ++h)

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

// The narrow floats exist only in memory: arithmetic on them is done in f32. `f8` is OCP's E4M3,
// or with F8_IS_FNUZ the form whose bits mean half as much, and whose only NaN is negative zero.
struct f8 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
// f32 storage of which the matrix cores read the upper 19 bits: AMD's xf32.
struct tf32 { u32 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class Stored> struct ValueOf { typedef Stored type; };
template <> struct ValueOf<f8> { typedef f32 type; };
template <> struct ValueOf<f16> { typedef f32 type; };
template <> struct ValueOf<bf16> { typedef f32 type; };
template <class Stored> using Value = typename ValueOf<Stored>::type;

// What one instruction moves to or from memory.
template <int BYTES> struct ChunkOf {
  struct alignas(BYTES) type { u32 word[BYTES / 4]; };
};
template <> struct ChunkOf<1> { typedef u8 type; };
template <> struct ChunkOf<2> { typedef u16 type; };

// Selects an overload by a number.
template <int NUMBER> struct Tag {};

template <class To, class From> DEVICE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From), "the sizes differ");
  union { From from; To to; } both = {from};
  return both.to;
}

template <class Number> DEVICE constexpr Number least(Number a, Number b) { return a < b ? a : b; }
template <class Number> DEVICE constexpr Number greatest(Number a, Number b) { return a < b ? b : a; }
template <class Number> DEVICE constexpr Number ceil_div(Number a, Number b) { return (a + b - 1) / b; }

// Whether 0 <= index < bound.
DEVICE bool within(index_t index, index_t bound) { return uindex_t(index) < uindex_t(bound); }

// Divides numbers below 2^31 by a size that is known only at run time.
struct Divisor {
  u32 multiplier, shift;
};
DEVICE u32 operator/(u32 dividend, const Divisor& by) {
  return (__umulhi(dividend, by.multiplier) + dividend) >> by.shift;
}

// Where a kernel reports an index from data that is out of range, and the code of its lookup.
struct Fault {
  u32* status;
  u64 code;
};

// The first fault stays, as later ones may only follow from it.
DEVICE void report(const Fault& fault, bool is_valid) {
  if (!is_valid && *fault.status == 0) *fault.status = u32(fault.code);
}

// Turns an index from data, which may count from the end, into a place on its axis, or else zero. This
// form leaves reporting to the caller, since later loads could not pass a store to memory.
template <class Index> DEVICE bool resolve(Index index, index_t bound, index_t& place, bool& all_valid) {
  const auto wrapped = index + (index < 0 ? bound : 0);
  const bool is_valid = (wrapped >= 0) & (wrapped < bound);
  place = is_valid ? index_t(wrapped) : 0;
  all_valid &= is_valid;
  return is_valid;
}

template <class Index> DEVICE bool resolve(Index index, index_t bound, index_t& place, const Fault& fault) {
  bool is_valid = true;
  resolve(index, bound, place, is_valid);
  report(fault, is_valid);
  return is_valid;
}

// The driver's opaque description of a tensor for the bulk copy engine.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Shuffles stay within 32 lanes, which is right on waves of 64 too.
constexpr int WARP = 32;
