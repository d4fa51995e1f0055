// The calls that only HIP has.

#include "library/call.h"
#include "library/module.h"

namespace emulator {

static bool exists(int ordinal) { return ordinal >= 0 && ordinal <= integrated_gpus(); }

extern "C" const char* hipGetErrorString(int status) { return explain(status); }

extern "C" int hipSetDevice(int ordinal) {
  return call(Needs::INITIALISATION,
              [&] { REQUIRE(exists(ordinal), INVALID_DEVICE, "no such device"); });
}

// The offsets are those of `hipDeviceProp_tR0600` in HIP's header.
extern "C" int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  return call(Needs::INITIALISATION, [&] {
    REQUIRE(exists(ordinal), INVALID_DEVICE, "no such device");
    const bool is_integrated = ordinal < integrated_gpus();
    const auto put = [&](size_t offset, auto value) {
      memcpy(properties + offset, &value, sizeof value);
    };
    memset(properties, 0, 1472);
    strcpy(properties, is_integrated ? "Emulated integrated GPU" : "Emulated GPU");
    put(396, int(is_integrated));
    put(288, gpu.memory_bytes);
    put(296, size_t(gpu.shared_per_block));
    put(308, gpu.wave_size);
    for (size_t offset : {320, 324, 328, 332}) put(offset, 1024);
    put(336, 0x7fffffff);
    for (size_t offset : {340, 344}) put(offset, 65536);
    put(348, 1500000);  // kHz
    put(584, 3);        // PCI bus and device
    put(588, 1);
    put(388, gpu.multiprocessors);
    put(616, int(gpu.l2_bytes));
    snprintf(properties + 1160, 256, "%s%s", gpu.architecture.c_str(),
             gpu.wave_size == 64 ? ":sramecc+:xnack-" : "");
    put(1416, size_t(gpu.shared_per_multiprocessor));
  });
}

extern "C" int hipModuleLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y,
                                     unsigned grid_z, unsigned block_x, unsigned block_y,
                                     unsigned block_z, unsigned shared_bytes, Stream* stream,
                                     void** parameters, void** extra) {
  return call([&] {
    Launch launch = {};
    launch.grid = {grid_x, grid_y, grid_z};
    launch.block = {block_x, block_y, block_z};
    launch.cluster = {1, 1, 1};
    launch.shared_bytes = shared_bytes;
    launch_kernel(function, launch, stream, parameters, extra);
  });
}

namespace {

constexpr const char* KNOWN_ISAS[] = {
    "amdgcn-amd-amdhsa--gfx900",  "amdgcn-amd-amdhsa--gfx906",  "amdgcn-amd-amdhsa--gfx90a",
    "amdgcn-amd-amdhsa--gfx942",  "amdgcn-amd-amdhsa--gfx950",  "amdgcn-amd-amdhsa--gfx1030",
    "amdgcn-amd-amdhsa--gfx1100", "amdgcn-amd-amdhsa--gfx1151", "amdgcn-amd-amdhsa--gfx1201",
};

}  // namespace

extern "C" int amd_comgr_get_isa_count(size_t* count) {
  *count = std::size(KNOWN_ISAS);
  return SUCCESS;
}

extern "C" int amd_comgr_get_isa_name(size_t index, const char** name) {
  *name = KNOWN_ISAS[index];
  return SUCCESS;
}

}  // namespace emulator
