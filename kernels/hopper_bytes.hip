// Hopper's products of 8-bit numbers, and of tf32 from shared memory. Only kernels that need them pay for parsing them.

#define OF_BYTES(n, shape, tail, A, B, ADD, ...) if constexpr (N == n) asm volatile( \
  "{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #n shape \
  " {" PLACES_##n "}, %" #A ", %" #B ", add" tail ";}" \
  : SUMS_##n : "l"(a), "l"(b), "r"(int(add)));

template <int N> DEVICE void multiply_tf32(f32 (&sums)[N / 2], u64 a, u64 b, bool add) {
  EACH_WIDTH(OF_BYTES, "k8.f32.tf32.tf32", ", 1, 1")
}

// The matrix cores keep about 14 bits of these sums, which is far more than the factors have.
template <int N> DEVICE void multiply_bytes(f32 (&sums)[N / 2], u64 a, u64 b, bool add) {
  EACH_WIDTH(OF_BYTES, "k32.f32.e4m3.e4m3", ", 1, 1")
}

#undef SUM
#define SUM(i) "+r"(sums[i])
template <int N> DEVICE void multiply_bytes(i32 (&sums)[N / 2], u64 a, u64 b, bool add) {
  EACH_WIDTH(OF_BYTES, "k32.s32.s8.s8", "")
}
