// The calls that only CUDA has. Numbers and layouts are those of cuda.h.

#include "library/call.h"
#include "library/module.h"
#include "ptx/tensor_map.h"

namespace emulator {
namespace {

char primary_context;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  Dim3 grid, block;
  unsigned shared_bytes;
  Stream* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  const Function* function;
  Dim3 grid, block;
  unsigned shared_bytes;
  void **parameters, **extra;
  void *kernel, *context;
};

Launch launch_of(const LaunchConfig& config) {
  constexpr int CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6;
  Launch launch = {{},    nullptr, config.grid, config.block, {1, 1, 1}, config.shared_bytes,
                   false, {}};
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    const auto& [id, value] = config.attributes[i];
    REQUIRE(id == CLUSTER_DIMENSION || id == PROGRAMMATIC_STREAM_SERIALIZATION, INVALID_VALUE,
            "launch attribute %d", id);
    if (id == CLUSTER_DIMENSION) launch.cluster = {value[0], value[1], value[2]};
    if (id == PROGRAMMATIC_STREAM_SERIALIZATION) launch.overlaps = value[0];
  }
  return launch;
}

int device_call(int device, const std::function<void()>& body) {
  return call(Needs::INITIALISATION, [&] {
    REQUIRE(device == 0, INVALID_DEVICE, "no such device");
    body();
  });
}

}  // namespace

extern "C" int cuGetErrorString(int status, const char** text) {
  *text = explain(status);
  return SUCCESS;
}

extern "C" int cuDeviceGet(int* device, int ordinal) {
  return device_call(ordinal, [&] { *device = 0; });
}

extern "C" int cuDeviceGetName(char* name, int capacity, int device) {
  return device_call(device, [&] { snprintf(name, capacity, "Emulated GPU"); });
}

extern "C" int cuDeviceTotalMem_v2(size_t* bytes, int device) {
  return device_call(device, [&] { *bytes = gpu.memory_bytes; });
}

extern "C" int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return device_call(device, [&] {
    switch (attribute) {
      case 1 ... 3: *value = 1024; break;  // a block's limits
      case 4: *value = 64; break;
      case 5: *value = 0x7fffffff; break;  // a grid's
      case 6 ... 7: *value = 65535; break;
      case 13: *value = 1500000; break;  // kHz
      case 16: *value = gpu.multiprocessors; break;
      case 18: *value = false; break;  // integrated
      case 33: *value = 3; break;      // PCI bus and device
      case 34: *value = 1; break;
      case 38: *value = gpu.l2_bytes; break;
      case 75: *value = gpu.capability / 10; break;
      case 76: *value = gpu.capability % 10; break;
      case 81: *value = gpu.shared_per_multiprocessor; break;
      case 97: *value = gpu.shared_per_block; break;
      default: fail(INVALID_VALUE, format("device attribute %d", attribute));
    }
  });
}

extern "C" int cuDevicePrimaryCtxRetain(void** context, int device) {
  return device_call(device, [&] { *context = &primary_context; });
}

extern "C" int cuCtxSetCurrent(void* context) {
  return call(Needs::INITIALISATION, [&] {
    REQUIRE(!context || context == &primary_context, INVALID_CONTEXT, "no such context");
    has_context = context;
  });
}

extern "C" int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED_BYTES = 8, PREFERRED_CARVEOUT = 9,
                NON_PORTABLE_CLUSTER_SIZE = 14;
  return call([&] {
    loaded(function);
    if (attribute == MAX_DYNAMIC_SHARED_BYTES) {
      REQUIRE(unsigned(value) <= gpu.shared_per_block, INVALID_VALUE,
              "a block has %u bytes at most", gpu.shared_per_block);
      function->most_dynamic_shared = value;
    } else if (attribute == NON_PORTABLE_CLUSTER_SIZE) {
      function->allows_large_clusters = value;
    } else {
      REQUIRE(attribute == PREFERRED_CARVEOUT && value >= -1 && value <= 100, INVALID_VALUE,
              "function attribute %d", attribute);
    }
  });
}

extern "C" int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters,
                                void** extra) {
  return call(
      [&] { launch_kernel(function, launch_of(*config), config->stream, parameters, extra); });
}

extern "C" int cuGraphGetNodes(Graph* graph, Node** nodes, size_t* count) {
  return call([&] {
    const Nodes& all = checked(graph).nodes;
    *count = nodes ? std::min(*count, all.size()) : all.size();
    for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = all[i].get();
  });
}

extern "C" int cuGraphKernelNodeGetParams_v2(const Node* node, KernelNode* kernel) {
  return call([&] {
    REQUIRE(node->launch, INVALID_VALUE, "the node is no kernel");
    const Launch& launch = *node->launch;
    *kernel = {node->function, launch.grid, launch.block, launch.shared_bytes, {}, {}, {}, {}};
  });
}

// Queued replays have copies of the nodes, and so keep their launches.
extern "C" int cuGraphExecKernelNodeSetParams_v2(Replay* replay, Node* node,
                                                 const KernelNode* kernel) {
  return call([&] {
    const auto is_node = [&](const auto& own) { return own.get() == node; };
    REQUIRE(std::ranges::any_of(checked(replay).graph.nodes, is_node) &&
                kernel->function == node->function,
            INVALID_VALUE, "the graph has no such node with that function");
    Launch launch = *node->launch;
    launch.grid = kernel->grid, launch.block = kernel->block;
    launch.shared_bytes = kernel->shared_bytes;
    node->launch = completed(kernel->function, launch, kernel->parameters, kernel->extra);
  });
}

extern "C" int cuTensorMapEncodeTiled(TensorMap* map, unsigned type, unsigned rank, Byte* address,
                                      const Word* sizes, const Word* byte_strides,
                                      const unsigned* box, const unsigned* steps,
                                      unsigned interleave, unsigned swizzle, unsigned promotion,
                                      unsigned fill) {
  static constexpr uint8_t ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  return call([&] {
    REQUIRE(gpu.capability >= 90, INVALID_VALUE, "tensor maps need compute capability 9.0");
    REQUIRE(type < std::size(ELEMENT_BYTES) && interleave == 0 && swizzle <= 3 && promotion <= 3 &&
                fill == 0,
            INVALID_VALUE, "the emulator has no model of this type, interleave, swizzle or fill");
    REQUIRE(uintptr_t(map) % 64 == 0, INVALID_VALUE, "the map is not aligned to 64 bytes");
    REQUIRE(rank >= 1 && rank <= 5, INVALID_VALUE, "the rank is not from 1 to 5");
    REQUIRE(uintptr_t(address) % 16 == 0, INVALID_VALUE, "the address is not a multiple of 16");
    *map = {TensorMap::MAGIC,
            uint8_t(rank),
            ELEMENT_BYTES[type],
            uint8_t(swizzle ? 16 << swizzle : 0),
            address,
            {},
            {},
            {}};
    Word box_bytes = map->element_bytes;
    for (unsigned axis = 0; axis < rank; ++axis) {
      REQUIRE(sizes[axis] >= 1 && sizes[axis] <= Word(1) << 32, INVALID_VALUE,
              "a size is not from 1 to 2^32");
      REQUIRE(box[axis] >= 1 && box[axis] <= 256, INVALID_VALUE,
              "a side of the box is not from 1 to 256");
      REQUIRE(steps[axis] == 1, INVALID_VALUE, "the emulator has no model of element strides");
      const Word stride = axis == 0 ? map->element_bytes : byte_strides[axis - 1];
      REQUIRE(axis == 0 || (stride % 16 == 0 && stride >> 40 == 0), INVALID_VALUE,
              "a stride is not a multiple of 16 below 2^40");
      map->sizes[axis] = sizes[axis];
      map->byte_strides[axis] = stride;
      map->box[axis] = box[axis];
      box_bytes *= box[axis];
    }
    const unsigned row_bytes = box[0] * map->element_bytes;
    REQUIRE(row_bytes % 16 == 0, INVALID_VALUE, "a row of the box is not a multiple of 16 bytes");
    REQUIRE(!swizzle || row_bytes <= map->swizzle_bytes, INVALID_VALUE,
            "a row of the box is wider than the swizzle");
    REQUIRE(box_bytes <= gpu.shared_per_multiprocessor, INVALID_VALUE,
            "the box is larger than shared memory");
  });
}

}  // namespace emulator
