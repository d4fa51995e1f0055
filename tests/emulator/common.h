// What every part of the emulator uses: errors, chance, and the facts of the emulated GPU.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "abi.h"

namespace emulator {

using Byte = unsigned char;

// The status codes that HIP and CUDA share.
enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  LAUNCH_FAILED = 719,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURE_UNJOINED = 904,
  CAPTURE_ISOLATION = 905,
  CAPTURED_EVENT = 907,
  UNKNOWN = 999,
};

// Thrown for a call that the real library rejects, and, as LAUNCH_FAILED, for a kernel's fault.
struct Failure {
  Status status;
  std::string reason;
};

[[gnu::format(printf, 1, 2)]] inline std::string format(const char* pattern, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(Status status, const std::string& reason) {
  throw Failure{status, reason};
}

// Macros, so that a message costs nothing until it is needed.
#define REQUIRE(condition, status, ...) ((condition) ? void() : fail(status, format(__VA_ARGS__)))
#define FAULT_UNLESS(condition, ...) REQUIRE(condition, LAUNCH_FAILED, __VA_ARGS__)

// Memory that nothing has written reads as NaN in every float type, and as -1.
constexpr Byte POISON = 0xff;

inline bool is_poison(const Byte* start, const Byte* end) {
  return std::all_of(start, end, [](Byte byte) { return byte == POISON; });
}

inline size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}
inline Word volume(Dim3 size) { return Word(size.x) * size.y * size.z; }

inline Word setting(const char* variable, Word otherwise) {
  const char* text = getenv(variable);
  return text ? strtoull(text, nullptr, 10) : otherwise;
}

inline Word random_state = setting("HIPWRIGHT_EMULATOR_SEED", 0);

// A seeded choice below `bound`.
inline size_t choose(size_t bound) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return (random_state >> 32) * bound >> 32;
}

// Removes and returns the item at `index`, without keeping the others' order.
template <class Item> Item take(std::vector<Item>& items, size_t index) {
  std::swap(items[index], items.back());
  Item item = std::move(items.back());
  items.pop_back();
  return item;
}

struct Gpu {
  std::string architecture;
  bool is_amd;
  // Ten times the compute capability; 0 on AMD.
  unsigned capability;
  unsigned wave_size, shared_per_block, shared_per_multiprocessor;
  // Few, so that persistent kernels loop even on small problems.
  unsigned multiprocessors = setting("HIPWRIGHT_EMULATOR_MULTIPROCESSORS", 8);
  size_t memory_bytes = size_t(4) << 30, l2_bytes = 4 << 20;

  explicit Gpu(const std::string& name) : architecture(name), is_amd(name.starts_with("gfx")) {
    capability = name.starts_with("sm_") ? atoi(name.c_str() + 3) : 0;
    wave_size = name.starts_with("gfx9") ? 64 : 32;
    const unsigned nvidia_kib = capability == 90   ? 227
                                : capability == 80 ? 163
                                : capability > 80  ? 99
                                                   : 64;
    shared_per_block = 1024 * (!is_amd ? nvidia_kib : name == "gfx950" ? 160 : 64);
    shared_per_multiprocessor = shared_per_block + reserved_shared();
  }

  // Shared memory that the system keeps for itself in each block.
  unsigned reserved_shared() const { return capability >= 80 ? 1024 : 0; }

  // Registers are not counted: the emulator does not know how many a kernel needs.
  unsigned resident_blocks(unsigned threads, size_t shared_bytes) const {
    const size_t by_shared =
        shared_per_multiprocessor / std::max<size_t>(shared_bytes + reserved_shared(), 1);
    return std::min<size_t>({2048 / threads, 32, by_shared});
  }
};

// Without an architecture the library loads but finds no device.
inline const Gpu gpu(getenv("HIPWRIGHT_EMULATOR_ARCH") ?: "");

}  // namespace emulator
