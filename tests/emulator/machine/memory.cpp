#include "machine/memory.h"

#include <sys/mman.h>

namespace emulator {
namespace {

constexpr size_t PAGE = 4096, BUFFER_GUARD = 1 << 20, BUFFER_ALIGNMENT = 16, CHECKED_BEFORE = 64;

struct Buffer {
  Memory kind;
  Byte* start;
  size_t bytes;

  Byte* end() const { return start + bytes; }
  Byte* pages() const { return start - uintptr_t(start) % PAGE; }
  Byte* pages_end() const { return start + round_up(bytes, BUFFER_ALIGNMENT); }
};

// Both by the start of the guard below the buffer.
std::map<const void*, Buffer> buffers, freed_buffers;
size_t device_bytes;

// The buffer whose pages or guards hold `address`.
const Buffer* around(const std::map<const void*, Buffer>& among, const void* address) {
  auto after = among.upper_bound(address);
  if (after == among.begin()) return nullptr;
  const Buffer& buffer = std::prev(after)->second;
  return address < buffer.pages_end() + BUFFER_GUARD ? &buffer : nullptr;
}

}  // namespace

Byte* allocate(Memory kind, size_t bytes) {
  REQUIRE(bytes > 0, INVALID_VALUE, "an allocation of no bytes");
  REQUIRE(bytes <= gpu.memory_bytes - device_bytes, OUT_OF_MEMORY, "out of memory");
  const size_t span = round_up(bytes, PAGE);
  void* base =
      mmap(nullptr, span + 2 * BUFFER_GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Byte* pages = static_cast<Byte*>(base) + BUFFER_GUARD;
  REQUIRE(base != MAP_FAILED && mprotect(pages, span, PROT_READ | PROT_WRITE) == 0, OUT_OF_MEMORY,
          "out of memory");
  memset(pages, POISON, span);
  Byte* start = pages + span - round_up(bytes, BUFFER_ALIGNMENT);
  buffers[base] = {kind, start, bytes};
  if (kind == Memory::DEVICE) device_bytes += bytes;
  return start;
}

void release(Memory kind, void* start) {
  const Buffer* found = around(buffers, start);
  REQUIRE(found && found->start == start && found->kind == kind, INVALID_VALUE, "freeing %s",
          locate(start).c_str());
  const Buffer buffer = *found;
  mmap(buffer.pages(), buffer.pages_end() - buffer.pages(), PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  freed_buffers.insert(buffers.extract(buffer.pages() - BUFFER_GUARD));
  if (kind == Memory::DEVICE) device_bytes -= buffer.bytes;
}

bool is_inside(Memory kind, const void* start, size_t bytes) {
  const Buffer* buffer = around(buffers, start);
  return buffer && buffer->kind == kind && start >= buffer->start && start <= buffer->end() &&
         bytes <= size_t(buffer->end() - static_cast<const Byte*>(start));
}

void require_global(const void* start, size_t bytes) {
  FAULT_UNLESS(is_inside(Memory::DEVICE, start, bytes) || is_inside(Memory::PINNED, start, bytes),
               "an access of %zu bytes at %s", bytes, locate(start).c_str());
}

void check_margins() {
  for (const auto& [base, buffer] : buffers) {
    const Byte* before = std::max(buffer.pages(), buffer.start - CHECKED_BEFORE);
    FAULT_UNLESS(is_poison(before, buffer.start) && is_poison(buffer.end(), buffer.pages_end()),
                 "a write just outside a buffer of %zu bytes", buffer.bytes);
  }
}

std::string locate(const void* address) {
  const Buffer* live = around(buffers, address);
  const Buffer* buffer = live ?: around(freed_buffers, address);
  if (!buffer) return format("%p, which is in no buffer", address);
  const ptrdiff_t offset = static_cast<const Byte*>(address) - buffer->start;
  return format("offset %td of a %sbuffer of %zu bytes", offset, live ? "" : "freed ",
                buffer->bytes);
}

size_t allocated_bytes() { return device_bytes; }
size_t live_buffers() { return buffers.size(); }

}  // namespace emulator
