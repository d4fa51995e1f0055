// In a timed run each kernel notes when it starts and ends. Unlike events between kernels, this
// leaves their overlap as it is in any other run.

DEVICE void stamp_start(u64* stamps) {
  if (stamps && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) stamps[0] = device_clock();
}

// The last store wins. Early blocks of a large grid cannot be the last, and stay quiet.
DEVICE void stamp_end(u64* stamps) {
  if (stamps && threadIdx.x % WARP == 0 && blockIdx.x + 512 >= gridDim.x) stamps[1] = device_clock();
}
