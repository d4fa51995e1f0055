// Loaded kernels, and the checks on a launch.
#pragma once

#include "library/queue.h"

namespace emulator {

// An image is this header, then a shared object for the host.
struct ImageHeader {
  char magic[8] = "EMULATE";
  char architecture[16] = {};
  Word bytes = 0;
};

struct Function {
  std::string name;
  const Kernel* kernel;
  unsigned most_dynamic_shared;
  bool allows_large_clusters = false;
};

const Function& loaded(const Function* function);

// Checks the launch's shape, and fills in its kernel and parameter.
std::shared_ptr<Launch> completed(const Function* function, Launch launch, void** parameters,
                                  void** extra);

// Does that, and queues it.
void launch_kernel(const Function* function, Launch launch, Stream* stream, void** parameters,
                   void** extra);

}  // namespace emulator
