// What a kernel compiled for the host calls in the emulator. Kernels include no standard header.
#ifndef EMULATOR_ABI_H
#define EMULATOR_ABI_H

namespace emulator {

using Word = unsigned long long;

struct Dim3 {
  unsigned x, y, z;
};

struct Place {
  Dim3 thread, block, block_size, grid_size;
  unsigned lane;
};

// The running thread's place.
extern const Place* place;

// Exported as `emulator_kernel_NAME` for each `__global__` function.
struct Kernel {
  void (*enter)(const void* parameter);
  unsigned parameter_bytes;
  unsigned most_threads;
  // From `__cluster_dims__`, or zeros.
  Dim3 cluster;
};

void* dynamic_shared();
// The running block's copy of the `__shared__` declaration that `site` stands for.
void* static_shared(const void* site, unsigned bytes, unsigned alignment);
unsigned shared_address(const void* pointer);
void* generic_address(unsigned address);

// Waits for the block, and counts the threads whose `vote` is true.
unsigned sync_block(bool vote);
// These wait for `lanes` of the wave. A lane that takes no part reads as all ones.
unsigned shuffle(Word lanes, unsigned word, unsigned source_lane);
Word ballot(Word lanes, bool vote);
// Lets other threads and blocks run, from a loop that waits for one of them.
void poll();
[[noreturn]] void trap();
Word nanoseconds();

// One `asm` statement. `constraints` has two characters for each operand, such as "=r" or " l";
// `operands` has the address of each output and the bits of each input.
void run_ptx(void*& site, const char* text, const char* constraints, Word* operands);

// d = a * b + c by the AMD matrix instruction `name`, on this lane's registers. `d` holds c on
// entry.
void run_amd_matrix(const char* name, const void* a, const void* b, void* d);

// Starts a wave's copy of `bytes` from each lane's `from`, to consecutive places in shared memory.
void load_directly(const void* from, void* to, unsigned bytes);
void wait_for_direct_loads();

}  // namespace emulator

#endif
