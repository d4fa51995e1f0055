// AMD's builtins, with the functions that nvidia.hip describes.

#define KERNEL_PARAMETER const

DEVICE u8* dynamic_shared() {
  extern __shared__ __attribute__((aligned(16))) u8 dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// Here a kernel starts only when the one before it has ended.
DEVICE void launch_dependents() {}
DEVICE void wait_for_inputs() {}
DEVICE void prefetch_line(const void*) {}

DEVICE u64 device_clock() { return wall_clock64(); }

DEVICE u32 shuffle_word(u32 word, int mask) { return u32(__shfl_xor(int(word), mask)); }

DEVICE f32 unpack_f16(u32 word, int half) { return f32(reinterpret<_Float16>(u16(word >> 16 * half))); }

DEVICE u32 pack_f16(f32 low, f32 high) {
  return reinterpret<u16>(_Float16(low)) | u32(reinterpret<u16>(_Float16(high))) << 16;
}

DEVICE f32 rounded_product(f32 a, f32 b) {
#pragma clang fp contract(off)
  return a * b;
}

DEVICE f32 approximate_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
DEVICE f32 approximate_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
DEVICE f32 approximate_sqrt(f32 x) { return sqrtf(x); }

// Each hexadecimal digit of `selector` picks one of eight bytes. HIP's own `__byte_perm` goes through memory.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  const u32 pairs = (selector & 0xff) | (selector & 0xff00) << 8;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x0f0f0f0f);
}
