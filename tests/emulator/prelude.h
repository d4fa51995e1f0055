// Host twins of what hipRTC and NVRTC declare by themselves. It follows abi.h, ahead of each
// source.

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Forced inlining only slows the host compiler.
#define always_inline

#define threadIdx (::emulator::place->thread)
#define blockIdx (::emulator::place->block)
#define blockDim (::emulator::place->block_size)
#define gridDim (::emulator::place->grid_size)
constexpr int warpSize = EMULATOR_WAVE_SIZE;
typedef decltype(sizeof 0) size_t;

namespace emulator {

template <class To, class From> To as(From from) { return __builtin_bit_cast(To, from); }

template <class Value> Word bits(Value value) {
  Word word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

template <class Declaration> Declaration* shared() {
  static char site;
  return static_cast<Declaration*>(static_shared(&site, sizeof(Declaration), alignof(Declaration)));
}

template <class Type> struct Plain {
  using type = Type;
};
template <class Type> struct Plain<const Type&> {
  using type = Type;
};
template <class Parameter> typename Plain<Parameter>::type parameter_of(void (*)(Parameter));

constexpr unsigned most_threads(unsigned threads = 1024, unsigned = 0, unsigned = 0) {
  return threads;
}
constexpr Dim3 cluster(unsigned x = 0, unsigned y = 1, unsigned z = 1) { return {x, y, z}; }

template <auto FUNCTION> constexpr Kernel describe(unsigned threads, Dim3 cluster) {
  using Parameter = decltype(parameter_of(FUNCTION));
  return {[](const void* p) { FUNCTION(*static_cast<const Parameter*>(p)); }, sizeof(Parameter),
          threads, cluster};
}

template <class Value> Value shuffle_value(Word lanes, Value value, unsigned source) {
  Word word = bits(value), moved = shuffle(lanes, unsigned(word), source);
  if (sizeof value > 4) moved |= Word(shuffle(lanes, unsigned(word >> 32), source)) << 32;
  __builtin_memcpy(&value, &moved, sizeof value);
  return value;
}

// The lane at `position` in this lane's group of `width`, or this lane if there is none.
inline unsigned lane_at(unsigned position, unsigned width) {
  return position < width ? place->lane / width * width + position : place->lane;
}

}  // namespace emulator

#define EMULATOR_MATH_1(name) \
  float name##f(float) noexcept; \
  double name(double) noexcept;
#define EMULATOR_MATH_2(name) \
  float name##f(float, float) noexcept; \
  double name(double, double) noexcept;
extern "C" {
EMULATOR_MATH_1(exp)
EMULATOR_MATH_1(exp2)
EMULATOR_MATH_1(expm1)
EMULATOR_MATH_1(log)
EMULATOR_MATH_1(log2)
EMULATOR_MATH_1(log10)
EMULATOR_MATH_1(log1p)
EMULATOR_MATH_1(sqrt)
EMULATOR_MATH_1(sin)
EMULATOR_MATH_1(cos)
EMULATOR_MATH_1(tan)
EMULATOR_MATH_1(asin)
EMULATOR_MATH_1(acos)
EMULATOR_MATH_1(atan)
EMULATOR_MATH_1(sinh)
EMULATOR_MATH_1(cosh)
EMULATOR_MATH_1(tanh)
EMULATOR_MATH_1(asinh)
EMULATOR_MATH_1(acosh)
EMULATOR_MATH_1(atanh)
EMULATOR_MATH_1(erf)
EMULATOR_MATH_1(erfc)
EMULATOR_MATH_1(floor)
EMULATOR_MATH_1(ceil)
EMULATOR_MATH_1(trunc)
EMULATOR_MATH_1(rint)
EMULATOR_MATH_1(nearbyint)
EMULATOR_MATH_1(round)
EMULATOR_MATH_1(fabs)
EMULATOR_MATH_1(cbrt)
EMULATOR_MATH_2(pow)
EMULATOR_MATH_2(fmod)
EMULATOR_MATH_2(fmin)
EMULATOR_MATH_2(fmax)
EMULATOR_MATH_2(atan2)
EMULATOR_MATH_2(copysign)
EMULATOR_MATH_2(hypot)
EMULATOR_MATH_2(nextafter)
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
float ldexpf(float, int) noexcept;
double ldexp(double, int) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
int printf(const char*, ...);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class Real> bool isnan(Real x) { return __builtin_isnan(x); }
template <class Real> bool isinf(Real x) { return __builtin_isinf(x); }
template <class Real> bool isfinite(Real x) { return __builtin_isfinite(x); }
template <class Real> bool signbit(Real x) { return __builtin_signbit(x); }
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? b : a; }
#define __expf expf
#define __logf logf
#define __log2f log2f
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __frcp_rn(float x) { return 1 / x; }

inline unsigned __float_as_uint(float x) { return emulator::as<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::as<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::as<float>(x); }
inline float __int_as_float(int x) { return emulator::as<float>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return emulator::Word(a) * b >> 32; }
inline emulator::Word __umul64hi(emulator::Word a, emulator::Word b) {
  return (unsigned __int128)a * b >> 64;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(emulator::Word x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((emulator::Word(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  }
  return result;
}

#define EMULATOR_VECTORS(name, Element) \
  struct alignas(2 * sizeof(Element)) name##2 { Element x, y; }; \
  struct alignas(4 * sizeof(Element)) name##4 { Element x, y, z, w; }; \
  inline name##2 make_##name##2(Element x, Element y) { return {x, y}; } \
  inline name##4 make_##name##4(Element x, Element y, Element z, Element w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)

inline void __syncthreads() { emulator::sync_block(false); }
inline int __syncthreads_count(int vote) { return emulator::sync_block(vote); }
inline int __syncthreads_or(int vote) { return emulator::sync_block(vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::sync_block(!vote) == 0; }
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
template <class Value> Value __ldg(const Value* from) { return *from; }

// Only one thread runs at a time. An update that changes nothing may be a loop waiting for one.
#define EMULATOR_ATOMIC(name, updated) \
  template <class Value> Value name(Value* at, typename emulator::Plain<Value>::type x) { \
    const Value old = *at; \
    if ((*at = updated) == old) emulator::poll(); \
    return old; \
  }
EMULATOR_ATOMIC(atomicAdd, old + x)
EMULATOR_ATOMIC(atomicSub, old - x)
EMULATOR_ATOMIC(atomicExch, x)
EMULATOR_ATOMIC(atomicMin, min(old, x))
EMULATOR_ATOMIC(atomicMax, max(old, x))
EMULATOR_ATOMIC(atomicOr, old | x)
EMULATOR_ATOMIC(atomicAnd, old& x)
EMULATOR_ATOMIC(atomicInc, old >= x ? 0 : old + 1)
template <class Value> Value atomicCAS(Value* at, typename emulator::Plain<Value>::type expected,
                                       typename emulator::Plain<Value>::type x) {
  const Value old = *at;
  if (old == expected)
    *at = x;
  else
    emulator::poll();
  return old;
}

#ifdef __CUDA_ARCH__

template <class Value> Value __shfl_sync(unsigned lanes, Value value, int source, int width = 32) {
  return emulator::shuffle_value(lanes, value, emulator::lane_at(source & (width - 1), width));
}
template <class Value>
Value __shfl_xor_sync(unsigned lanes, Value value, int mask, int width = 32) {
  return emulator::shuffle_value(lanes, value,
                                 emulator::lane_at(emulator::place->lane % width ^ mask, width));
}
template <class Value>
Value __shfl_up_sync(unsigned lanes, Value value, unsigned by, int width = 32) {
  return emulator::shuffle_value(lanes, value,
                                 emulator::lane_at(emulator::place->lane % width - by, width));
}
template <class Value>
Value __shfl_down_sync(unsigned lanes, Value value, unsigned by, int width = 32) {
  return emulator::shuffle_value(lanes, value,
                                 emulator::lane_at(emulator::place->lane % width + by, width));
}
inline unsigned __ballot_sync(unsigned lanes, int vote) { return emulator::ballot(lanes, vote); }
inline int __any_sync(unsigned lanes, int vote) { return emulator::ballot(lanes, vote) != 0; }
inline int __all_sync(unsigned lanes, int vote) { return emulator::ballot(lanes, !vote) == 0; }
inline void __syncwarp(unsigned lanes = ~0u) { emulator::ballot(lanes, false); }
inline void __nanosleep(unsigned) { emulator::poll(); }
inline void __trap() { emulator::trap(); }
inline size_t __cvta_generic_to_shared(const void* pointer) {
  return emulator::shared_address(pointer);
}
inline void* __cvta_shared_to_generic(size_t address) { return emulator::generic_address(address); }
inline size_t __cvta_generic_to_global(const void* pointer) { return size_t(pointer); }
template <class Value> Value __ldcg(const Value* from) { return *from; }
template <class Value> Value __ldcs(const Value* from) { return *from; }
template <class Value> void __stcg(Value* to, Value value) { *to = value; }
#define __builtin_assume(condition) ((condition) ? void() : emulator::trap())

#else

namespace emulator {

constexpr Word WAVE = ~Word(0) >> (64 - warpSize);

// AMD's shuffles run on whichever lanes are active, so half a wave of 64 may shuffle by itself.
inline Word lanes_within(unsigned span) {
  return span <= 32 ? Word(~0u) << (place->lane & 32) : WAVE;
}

}  // namespace emulator

template <class Value> Value __shfl(Value value, int source, int width = warpSize) {
  return emulator::shuffle_value(emulator::lanes_within(width), value,
                                 emulator::lane_at(source & (width - 1), width));
}
template <class Value> Value __shfl_xor(Value value, int mask, int width = warpSize) {
  const unsigned source = emulator::lane_at(emulator::place->lane % width ^ mask, width);
  return emulator::shuffle_value(emulator::lanes_within(mask + 1), value, source);
}
template <class Value> Value __shfl_up(Value value, unsigned by, int width = warpSize) {
  const unsigned source = emulator::lane_at(emulator::place->lane % width - by, width);
  return emulator::shuffle_value(emulator::lanes_within(width), value, source);
}
template <class Value> Value __shfl_down(Value value, unsigned by, int width = warpSize) {
  const unsigned source = emulator::lane_at(emulator::place->lane % width + by, width);
  return emulator::shuffle_value(emulator::lanes_within(width), value, source);
}
inline emulator::Word __ballot(int vote) { return emulator::ballot(emulator::WAVE, vote); }
inline void __builtin_amdgcn_wave_barrier() { __ballot(false); }
inline void __builtin_amdgcn_s_sleep(int) { emulator::poll(); }
inline void __builtin_amdgcn_s_barrier() { emulator::sync_block(false); }
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_s_setprio(int) {}
inline unsigned __builtin_amdgcn_readfirstlane(unsigned word) {
  return emulator::shuffle(emulator::WAVE, word, 0);
}
inline void __builtin_amdgcn_global_load_lds(void* from, void* to, unsigned bytes, int offset, int) {
  if (offset != 0) emulator::trap();
  emulator::load_directly(from, to, bytes);
}
// Only a count of zero for global loads has an effect: all else completes at once.
inline void __builtin_amdgcn_s_waitcnt(int counters) {
  if ((counters & 0xc00f) == 0) emulator::wait_for_direct_loads();
}
typedef unsigned short __bf16;
// The counter runs at 100 MHz.
inline long long wall_clock64() { return emulator::nanoseconds() / 10; }
inline float __builtin_amdgcn_exp2f(float x) { return exp2f(x); }
inline float __builtin_amdgcn_logf(float x) { return log2f(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }
inline float __builtin_amdgcn_rsqf(float x) { return rsqrtf(x); }
inline float __builtin_amdgcn_sqrtf(float x) { return sqrtf(x); }

// Operand types and architectures are left to the real compiler to check.
#define EMULATOR_MATRIX(name) \
  template <class Operand, class Sums> \
  Sums __builtin_amdgcn_##name(Operand a, Operand b, Sums sums, int = 0, int = 0, int = 0) { \
    emulator::run_amd_matrix(#name, &a, &b, &sums); \
    return sums; \
  }
#define EMULATOR_SIGNED_MATRIX(name) \
  template <class Operand, class Sums> Sums __builtin_amdgcn_##name( \
      bool a_is_signed, Operand a, bool b_is_signed, Operand b, Sums sums, bool clamps) { \
    if (!a_is_signed || !b_is_signed || clamps) emulator::trap(); \
    emulator::run_amd_matrix(#name, &a, &b, &sums); \
    return sums; \
  }
EMULATOR_MATRIX(mfma_f32_16x16x16f16)
EMULATOR_MATRIX(mfma_f32_16x16x16bf16_1k)
EMULATOR_MATRIX(mfma_f32_16x16x4f32)
EMULATOR_MATRIX(mfma_f32_16x16x8_xf32)
EMULATOR_MATRIX(mfma_i32_16x16x16i8)
EMULATOR_MATRIX(mfma_i32_16x16x32_i8)
EMULATOR_MATRIX(mfma_f32_16x16x32_fp8_fp8)
EMULATOR_MATRIX(mfma_f32_16x16x32_f16)
EMULATOR_MATRIX(mfma_f32_16x16x32_bf16)
EMULATOR_MATRIX(mfma_i32_16x16x64_i8)
EMULATOR_MATRIX(wmma_f32_16x16x16_fp8_fp8_w32_gfx12)
EMULATOR_MATRIX(wmma_f32_16x16x16_f16_w32)
EMULATOR_MATRIX(wmma_f32_16x16x16_f16_w32_gfx12)
EMULATOR_MATRIX(wmma_f32_16x16x16_bf16_w32)
EMULATOR_MATRIX(wmma_f32_16x16x16_bf16_w32_gfx12)
EMULATOR_SIGNED_MATRIX(wmma_i32_16x16x16_iu8_w32)
EMULATOR_SIGNED_MATRIX(wmma_i32_16x16x16_iu8_w32_gfx12)

// Selectors count the bytes of `low`, then of `high`.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  if (selectors & 0xf8f8f8f8) emulator::trap();
  const unsigned pairs = selectors | selectors >> 4;
  return __byte_perm(low, high, (pairs & 0xff) | (pairs >> 8 & 0xff00));
}

template <class Pair> float __builtin_amdgcn_fdot2(Pair a, Pair b, float sum, bool) {
  return sum + float(a[0]) * float(b[0]) + float(a[1]) * float(b[1]);
}
inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

#endif
