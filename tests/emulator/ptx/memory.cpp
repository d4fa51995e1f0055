// Loads, stores and asynchronous copies. An asynchronous copy poisons its destination when issued
// and lands as late as it may, which exposes both a buffer reused too early and one read too early.

#include "machine/memory.h"
#include "machine/shared.h"
#include "ptx/instruction.h"
#include "ptx/memory_barrier.h"
#include "ptx/tensor_map.h"

namespace emulator::ptx {
namespace {

constexpr unsigned RANK_MASK = ~0u << RANK_SHIFT;

Byte* global_bytes(Word address, size_t bytes, unsigned alignment) {
  FAULT_UNLESS(address % alignment == 0, "a global address that is not a multiple of %u",
               alignment);
  if (bytes > 0) require_global(reinterpret_cast<Byte*>(address), bytes);
  return reinterpret_cast<Byte*>(address);
}

// The bytes that an ordinary load, store or atomic names.
Byte* operand_bytes(bool in_shared, Word address, unsigned bytes) {
  if (in_shared) return shared_bytes(address, bytes, bytes);
  FAULT_UNLESS(address % bytes == 0, "a misaligned access");
  return reinterpret_cast<Byte*>(address);
}

void pack(const Argument& values, const Frame& f, unsigned width, Byte* to) {
  for (const Register& part : values.parts) {
    const Word value = part.get(f);
    to = static_cast<Byte*>(mempcpy(to, &value, width));
  }
}

Step load_step(const Instruction& in) {
  const bool may_be_polling = in.has("acquire") || in.has("relaxed") || in.has("volatile");
  return [=, &in, width = in.type_bytes(), is_signed = in.from_end(0)[0] == 's',
          in_shared = in.in_shared()](Frame& f) {
    if (may_be_polling) poll();
    const Byte* from = operand_bytes(in_shared, in[1].address(f), width * in[0].parts.size());
    for (const Register& part : in[0].parts) {
      Word value = is_signed && from[width - 1] >> 7 ? ~Word(0) : 0;
      memcpy(&value, from, width);
      part.set(f, value);
      from += width;
    }
  };
}

Step store_step(const Instruction& in) {
  return [&in, width = in.type_bytes(), in_shared = in.in_shared()](Frame& f) {
    pack(in[1], f, width, operand_bytes(in_shared, in[0].address(f), width * in[1].parts.size()));
  };
}

Step atomic_step(const Instruction& in) {
  if (!(in.has("add") || in.has("inc")) || !(in.has("u32") || in.has("s32"))) return nullptr;
  return [&in, returns = in.is("atom"), wraps = in.has("inc"),
          in_shared = in.in_shared()](Frame& f) {
    auto& word = *reinterpret_cast<uint32_t*>(operand_bytes(in_shared, in[returns].address(f), 4));
    const uint32_t old = word, operand = in[returns + 1].get(f);
    word = !wraps ? old + operand : old >= operand ? 0 : old + 1;
    if (returns) in[0].set(f, old);
  };
}

// Starts a write of `bytes` to shared memory, which `barrier` counts once `write` has done it.
void send(unsigned to, unsigned bytes, unsigned alignment, unsigned barrier_address,
          std::function<void(Byte*)> write) {
  FAULT_UNLESS((to & RANK_MASK) == (barrier_address & RANK_MASK),
               "a copy and its barrier are in different blocks");
  const BarrierAddress barrier(barrier_address);
  barrier.state();
  Byte* destination = shared_bytes(to, bytes, alignment);
  memset(destination, POISON, bytes);
  grid->transfer(*barrier.block, [=] {
    write(destination);
    barrier.expect_bytes(-int(bytes));
  });
}

Step async_store_step(const Instruction& in) {
  return [&in, width = in.type_bytes()](Frame& f) {
    std::vector<Byte> data(width * in[1].parts.size());
    pack(in[1], f, width, data.data());
    send(in[0].address(f), data.size(), data.size(), in[2].address(f),
         [data](Byte* to) { std::ranges::copy(data, to); });
  };
}

// A box of a tensor, as `[map, {x, y, ...}]` names it.
struct Tile {
  TensorMap map;
  int corner[5] = {};
  unsigned row_bytes, rows = 1;

  Tile(const Argument& argument, const Frame& f) {
    const auto* source = reinterpret_cast<const TensorMap*>(argument.get(f));
    const auto& parameter = grid->launch.parameter;
    const bool is_parameter =
        uintptr_t(source) - uintptr_t(parameter.data()) < parameter.size() * sizeof parameter[0];
    FAULT_UNLESS(is_parameter || is_inside(Memory::DEVICE, source, sizeof map),
                 "a tensor map that is neither a __grid_constant__ nor in device memory");
    FAULT_UNLESS(uintptr_t(source) % 64 == 0 && source->magic == TensorMap::MAGIC,
                 "an address that holds no tensor map");
    map = *source;
    FAULT_UNLESS(argument.parts.size() == 1u + map.rank,
                 "%zu coordinates for a tensor map of rank %u", argument.parts.size() - 1,
                 map.rank);
    for (unsigned axis = 0; axis < map.rank; ++axis) corner[axis] = argument.parts[1 + axis].get(f);
    for (unsigned axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
    row_bytes = map.box[0] * map.element_bytes;
    FAULT_UNLESS(corner[0] * map.element_bytes % 16 == 0,
                 "a tile whose rows do not start at a multiple of 16 bytes");
    FAULT_UNLESS(!map.swizzle_bytes || row_bytes == map.swizzle_bytes,
                 "the emulator has no model of rows narrower than their swizzle");
  }

  unsigned bytes() const { return rows * row_bytes; }

  // Calls `copy(shared, global, bytes)` for each 16-byte chunk, with its bytes that are in the
  // tensor.
  template <class Copy> void each_chunk(Byte* start, Copy copy) const {
    const int64_t first_byte = int64_t(corner[0]) * map.element_bytes,
                  tensor_row_bytes = map.sizes[0] * map.element_bytes;
    for (unsigned row = 0; row < rows; ++row) {
      Byte* global_row = map.address;
      bool inside = true;
      for (unsigned axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
        const Word position = int64_t(corner[axis]) + rest % map.box[axis];
        inside &= position < map.sizes[axis];
        global_row += position * map.byte_strides[axis];
      }
      const int64_t low = std::max<int64_t>(first_byte, 0),
                    high = std::min(first_byte + row_bytes, tensor_row_bytes);
      if (inside && low < high) require_global(global_row + low, high - low);
      for (unsigned byte = 0; byte < row_bytes; byte += 16) {
        const int64_t at = first_byte + byte;
        const size_t present = inside && at >= 0 ? std::clamp<int64_t>(high - at, 0, 16) : 0;
        copy(swizzled(start + row * row_bytes + byte, map.swizzle_bytes), global_row + at, present);
      }
    }
  }
};

Step bulk_load_step(const Instruction& in) {
  return [&in, is_tensor = in.has("tensor"), multicasts = in.has("multicast::cluster")](Frame& f) {
    unsigned bytes;
    std::function<void(Byte*)> write;
    if (is_tensor) {
      const Tile tile(in[1], f);
      bytes = tile.bytes();
      write = [tile](Byte* start) {
        tile.each_chunk(start, [](Byte* to, const Byte* from, size_t present) {
          memset(to, 0, 16);
          std::copy_n(from, present, to);
        });
      };
    } else {
      bytes = in[2].get(f);
      FAULT_UNLESS(bytes % 16 == 0, "a bulk copy of %u bytes", bytes);
      // The source may be shared memory too.
      const Byte* from = in.has("global") ? global_bytes(in[1].address(f), bytes, 16)
                                          : shared_bytes(in[1].address(f), bytes, 16);
      write = [=](Byte* to) { memcpy(to, from, bytes); };
    }
    const size_t barrier_index = is_tensor ? 2 : 3;
    const unsigned to = in[0].address(f), barrier = in[barrier_index].address(f),
                   alignment = is_tensor ? 128 : 16;
    if (!multicasts) return send(to, bytes, alignment, barrier, write);
    for (unsigned rank = 0; rank < 16; ++rank) {
      const unsigned block = rank << RANK_SHIFT;
      if (in[barrier_index + 1].get(f) >> rank & 1)
        send(block | offset_of(to), bytes, alignment, block | offset_of(barrier), write);
    }
  };
}

Step bulk_store_step(const Instruction& in) {
  return [&in, is_tensor = in.has("tensor")](Frame& f) {
    AsyncQueue& stores = queue_in(self->bulk_stores);
    if (!is_tensor) {
      const unsigned bytes = in[2].get(f);
      FAULT_UNLESS(bytes % 16 == 0, "a bulk copy of %u bytes", bytes);
      Byte *to = global_bytes(in[0].address(f), bytes, 16),
           *from = shared_bytes(in[1].address(f), bytes, 16);
      return stores.push([=] { memcpy(to, from, bytes); });
    }
    const Tile tile(in[0], f);
    FAULT_UNLESS(std::ranges::min(tile.corner) >= 0, "a tile is stored at a negative coordinate");
    stores.push([tile, start = shared_bytes(in[1].address(f), tile.bytes(), 128)] {
      tile.each_chunk(start, [](const Byte* from, Byte* to, size_t present) {
        std::copy_n(from, present, to);
      });
    });
  };
}

Step bulk_step(const Instruction& in) {
  if (in.has("im2col")) return nullptr;
  if (in.has("commit_group")) return [](Frame&) { queue_in(self->bulk_stores).commit(); };
  if (in.has("wait_group"))
    return [&in](Frame& f) { queue_in(self->bulk_stores).wait(in[0].get(f)); };
  if (in.has("prefetch") && in.has("tensor")) return [&in](Frame& f) { Tile(in[0], f); };
  if (in.has("prefetch"))
    return [&in](Frame& f) { global_bytes(in[0].address(f), uint32_t(in[1].get(f)), 16); };
  return in.has("bulk_group") ? bulk_store_step(in) : bulk_load_step(in);
}

Step copy_step(const Instruction& in) {
  if (in.has("commit_group")) return [](Frame&) { queue_in(self->copies).commit(); };
  if (in.has("wait_group")) return [&in](Frame& f) { queue_in(self->copies).wait(in[0].get(f)); };
  if (in.has("wait_all")) {
    return [](Frame&) {
      queue_in(self->copies).commit();
      self->copies->wait(0);
    };
  }
  if (in.has("mbarrier")) {
    return [&in, counts_itself = !in.has("noinc")](Frame& f) {
      const BarrierAddress barrier(in[0].address(f));
      barrier.state().pending += counts_itself;
      AsyncQueue& copies = queue_in(self->copies);
      grid->transfer(*barrier.block, [barrier, &copies, issued = copies.issued()] {
        copies.complete(issued);
        barrier.arrive(1);
      });
    };
  }
  return [&in, has_source_size = in.arguments.size() > 3u + in.has("L2::cache_hint")](Frame& f) {
    const unsigned bytes = in[2].get(f), present = has_source_size ? in[3].get(f) : bytes;
    FAULT_UNLESS(present <= bytes, "cp.async of %u bytes from %u", bytes, present);
    Byte* to = shared_bytes(in[0].address(f), bytes, bytes);
    std::array<Byte, 16> data = {};
    if (present > 0) memcpy(data.data(), global_bytes(in[1].address(f), present, bytes), present);
    memset(to, POISON, bytes);
    queue_in(self->copies).push([=] { memcpy(to, data.data(), bytes); });
  };
}

}  // namespace

Step memory_step(const Instruction& in) {
  if (in.is("cp.async.bulk")) return bulk_step(in);
  if (in.is("cp.async")) return copy_step(in);
  if (in.is("st.async")) return async_store_step(in);
  if (in.is("ld")) return load_step(in);
  if (in.is("st")) return store_step(in);
  if (in.is("atom") || in.is("red")) return atomic_step(in);
  if (in.is("prefetch")) return [](Frame&) {};
  if (in.is("createpolicy")) return [&in](Frame& f) { in[0].set(f, 0); };
  if (in.is("mapa.shared::cluster"))
    return [&in](Frame& f) { in[0].set(f, in[2].get(f) << RANK_SHIFT | offset_of(in[1].get(f))); };
  return nullptr;
}

}  // namespace emulator::ptx
