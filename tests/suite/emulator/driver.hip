struct Params {
  unsigned* words;
  unsigned factor, addend;
  // Whether a kernel that may start early waits for the one before it.
  unsigned waits;
};

extern "C" __global__ void __launch_bounds__(64) update(const Params p) {
#if __CUDA_ARCH__ >= 900
  if (p.waits) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  unsigned& word = p.words[blockIdx.x * blockDim.x + threadIdx.x];
  word = word * p.factor + p.addend;
}
