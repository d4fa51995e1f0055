// NVIDIA's assembly and builtins. amd.hip offers the same functions.

#define KERNEL_PARAMETER const __grid_constant__

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// Lets the next kernel start. It runs beside this one until it calls `wait_for_inputs`.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for all earlier kernels. Before it a kernel may read constants, and write nothing.
// Every kernel must call it, or the next one's wait would not cover the kernels before.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Asks the L2 cache for 128 bytes. It may come before `wait_for_inputs`.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Ticks at one rate, and agrees between multiprocessors.
DEVICE u64 device_clock() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

DEVICE u32 shuffle_word(u32 word, int mask) { return __shfl_xor_sync(0xffffffffu, word, mask); }

DEVICE f32 unpack_f16(u32 word, int half) {
  f32 low, high;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(low), "=f"(high) : "r"(word));
  return half == 0 ? low : high;
}

DEVICE u32 pack_f16(f32 low, f32 high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(word) : "f"(low), "f"(high));
#endif
  return word;
}

#if __CUDA_ARCH__ >= 800
#define HAS_BF16_CONVERSION
DEVICE u32 pack_bf16(f32 low, f32 high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  return word;
}

DEVICE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

#if __CUDA_ARCH__ >= 890
#define HAS_F8_CONVERSION
DEVICE u32 pack_f8(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

// A product that is rounded, and never fused with a later addition.
DEVICE f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }

// One instruction each, good to about 22 bits. Subnormal numbers count as zero.
DEVICE f32 approximate_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32 approximate_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As accurate, for subnormal numbers too.
DEVICE f32 approximate_sqrt(f32 x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each hexadecimal digit of `selector` picks one of eight bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
