// Device and pinned memory. A buffer ends within 16 bytes of a guard page, starts out poisoned, and
// stays unmapped once freed.
#pragma once

#include "common.h"

namespace emulator {

enum class Memory { DEVICE, PINNED };

Byte* allocate(Memory kind, size_t bytes);
void release(Memory kind, void* start);

// Whether the range lies within one live buffer.
bool is_inside(Memory kind, const void* start, size_t bytes);
// Faults unless a kernel may touch the range.
void require_global(const void* start, size_t bytes);
// Faults if anything wrote between a buffer and its guard pages.
void check_margins();
// Says where an address lies, for messages.
std::string locate(const void* address);

size_t allocated_bytes();
size_t live_buffers();

}  // namespace emulator
