#pragma once

#include "common.h"

namespace emulator {

// Turns preprocessed device source into host C++, line for line. Only what a macro cannot express
// changes: `asm` statements, `__shared__` declarations and `__global__` functions.
std::string rewrite_for_host(const std::string& source);

}  // namespace emulator
