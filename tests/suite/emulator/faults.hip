// Small kernels, each right unless the test defines MISTAKE as true.

typedef unsigned u32;

#ifdef __CUDA_ARCH__
#define SHUFFLE_XOR(value, mask) __shfl_xor_sync(~0u, value, mask)
#else
#define SHUFFLE_XOR __shfl_xor
#endif

// The mistake is a dropped barrier.
extern "C" __global__ void reverse(u32* words) {
  __shared__ u32 staged[256];
  staged[threadIdx.x] = words[threadIdx.x];
  if (!MISTAKE) __syncthreads();
  words[threadIdx.x] = staged[255 - threadIdx.x];
}

// The mistake is a swapped lane.
extern "C" __global__ void sum_waves(u32* words) {
  u32 sum = words[threadIdx.x];
  for (int mask = 1; mask < warpSize; mask *= 2) sum += SHUFFLE_XOR(sum, MISTAKE && mask == 2 ? 1 : mask);
  words[threadIdx.x] = sum;
}

extern "C" __global__ void read_last(u32* words) { words[0] = words[255 + MISTAKE]; }

extern "C" __global__ void read_vector(u32* words) { words[0] = reinterpret_cast<uint4*>(words + 4 + MISTAKE)->x; }

extern "C" __global__ void write_shared(u32* words) {
  __shared__ u32 staged[256];
  staged[threadIdx.x + MISTAKE] = 0;
  __syncthreads();
  words[threadIdx.x] = staged[1];
}

// The mistake is that half a warp waits at a barrier for lanes that wait for it at a shuffle.
extern "C" __global__ void diverge(u32* words) {
  if (!MISTAKE || threadIdx.x % 32 < 16) words[threadIdx.x] = SHUFFLE_XOR(threadIdx.x, 1);
  __syncthreads();
}

#ifdef __gfx942__

// The mistake is to wait only for shared memory, and not for a direct load.
extern "C" __global__ void load_directly(u32* words) {
  __shared__ u32 staged[256];
  __builtin_amdgcn_global_load_lds(words + threadIdx.x, &staged[threadIdx.x / 64 * 64], 4, 0, 0);
  __builtin_amdgcn_s_waitcnt(MISTAKE ? 0xc07f : 0x0f70);
  __builtin_amdgcn_s_barrier();
  words[threadIdx.x] = staged[255 - threadIdx.x];
}

#elif __CUDA_ARCH__ >= 900

// The mistake is to read an asynchronous copy without waiting for it.
extern "C" __global__ void copy_async(u32* words) {
  __shared__ u32 staged[256];
  const u32 to = __cvta_generic_to_shared(&staged[threadIdx.x]);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(words + threadIdx.x) : "memory");
  if (!MISTAKE) asm volatile("cp.async.wait_all;" ::: "memory");
  words[threadIdx.x] = staged[threadIdx.x] + 1;
}

// The mistake is to expect more bytes than the copy brings.
extern "C" __global__ void copy_bulk(u32* words) {
  __shared__ __align__(16) u32 staged[256];
  __shared__ unsigned long long state;
  const u32 to = __cvta_generic_to_shared(staged), barrier = __cvta_generic_to_shared(&state);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                 "fence.proxy.async;"
                 "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], 1024, [%0];"
                 ::"r"(barrier), "r"(1024 + 16 * MISTAKE), "r"(to), "l"(words) : "memory");
  }
  __syncthreads();
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra again;}"
               ::"r"(barrier) : "memory");
  words[threadIdx.x] = staged[255 - threadIdx.x];
}

#endif
