// CDNA's loads from global to shared memory. One poisons its destination when issued and lands only
// when it is waited for, which exposes both a stage reused too early and one read too early.

#include "machine/shared.h"
#include "machine/sync.h"

namespace emulator {

void load_directly(const void* from, void* to, unsigned bytes) {
  FAULT_UNLESS(bytes == 4 || (bytes == 16 && gpu.architecture == "gfx950"),
               "%s has no direct load of %u bytes", gpu.architecture.c_str(), bytes);
  FAULT_UNLESS(uintptr_t(from) % 4 == 0, "a direct load from a misaligned address");
  meet(group_of(gpu.wave_size), "its wave, at a direct load", to, [](void* const* lanes) {
    for (unsigned lane = 0; lane < gpu.wave_size; ++lane)
      FAULT_UNLESS(lanes[lane] == lanes[0], "a wave's direct load needs one destination");
  });
  Byte* const own = shared_bytes(shared_address(to) + place->lane * bytes, bytes, 4);
  std::array<Byte, 16> data;
  memcpy(data.data(), from, bytes);
  memset(own, POISON, bytes);
  queue_in(self->copies).push([=] { memcpy(own, data.data(), bytes); });
}

void wait_for_direct_loads() {
  if (self->copies) self->copies->complete(self->copies->issued());
}

}  // namespace emulator
