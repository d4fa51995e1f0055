// What kernels use of hipRTC's own declarations, for a clang without HIP's headers.

#define __HIPCC_RTC__
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
// HIP's second bound counts waves, not blocks.
#define BOUNDS(threads, waves, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(waves)))
#define __launch_bounds__(...) BOUNDS(__VA_ARGS__, 1)

typedef __UINT64_TYPE__ uint64_t;
typedef __UINT32_TYPE__ uint32_t;
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#include <__clang_hip_libdevice_declares.h>
#include <__clang_hip_math.h>

struct Axes {
  unsigned x, y, z;
};
#define AXES(name) \
  Axes{__builtin_amdgcn_##name##_x(), __builtin_amdgcn_##name##_y(), __builtin_amdgcn_##name##_z()}
#define threadIdx (AXES(workitem_id))
#define blockIdx (AXES(workgroup_id))
#define blockDim (AXES(workgroup_size))
#define gridDim \
  (Axes{AXES(grid_size).x / blockDim.x, AXES(grid_size).y / blockDim.y, AXES(grid_size).z / blockDim.z})

__device__ inline void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ inline int __shfl_xor(int value, int mask) {
  const int lane = __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0));
  return __builtin_amdgcn_ds_bpermute((lane ^ mask) << 2, value);
}

template <class Number> __device__ inline Number atomicMax(Number* at, Number x) {
  return __atomic_fetch_max(at, x, __ATOMIC_RELAXED);
}

__device__ inline int __popc(unsigned x) { return __builtin_popcount(x); }
__device__ inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
__device__ inline long long wall_clock64() { return __builtin_readsteadycounter(); }
