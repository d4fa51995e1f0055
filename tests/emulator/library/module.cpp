#include "library/module.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library/call.h"

namespace emulator {

struct Module {
  void* code;
  std::vector<Function*> functions;
};

namespace {

void* load_code(const ImageHeader& header) {
  // Kernels find the emulator's functions, and through it libm's, among the global symbols.
  dlopen("libemulator.so", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  const bool written = file >= 0 && write(file, &header + 1, header.bytes) == ssize_t(header.bytes);
  // The loader takes equal paths for the same library, and descriptors are reused: so the path
  // spells a serial number in redundant slashes and dots.
  static Word serial;
  std::string path = "/proc/self/fd/";
  for (Word bits = ++serial; bits; bits >>= 1) path += bits & 1 ? "./" : "/";
  void* code = written ? dlopen((path + std::to_string(file)).c_str(), RTLD_NOW) : nullptr;
  close(file);
  REQUIRE(code, INVALID_IMAGE, "the image does not load: %s",
          written ? dlerror() : strerror(errno));
  return code;
}

void check_shape(const Function& function, const Launch& launch) {
  const auto [grid, block, cluster] = std::array{launch.grid, launch.block, launch.cluster};
  const unsigned most_threads = std::min(function.kernel->most_threads, 1024u);
  REQUIRE(volume(grid) > 0 && volume(block) > 0, INVALID_VALUE, "an empty grid or block");
  REQUIRE(volume(block) <= most_threads && (gpu.is_amd || block.z <= 64), INVALID_VALUE,
          "%llu threads in a block, of %u at most", volume(block), most_threads);
  const bool grid_fits =
      gpu.is_amd ? Word(grid.x) * block.x >> 32 == 0 && grid.y <= 65536 && grid.z <= 65536
                 : grid.x >> 31 == 0 && grid.y <= 65535 && grid.z <= 65535;
  REQUIRE(grid_fits, INVALID_VALUE, "the grid is too large");
  REQUIRE(launch.shared_bytes <= function.most_dynamic_shared, INVALID_VALUE,
          "%u bytes of dynamic shared memory, of %u at most", launch.shared_bytes,
          function.most_dynamic_shared);
  const unsigned most_blocks = gpu.capability < 90 ? 1 : function.allows_large_clusters ? 16 : 8;
  REQUIRE(volume(cluster) > 0 && volume(cluster) <= most_blocks, INVALID_VALUE,
          "%llu blocks in a cluster, of %u at most", volume(cluster), most_blocks);
  REQUIRE(grid.x % cluster.x == 0 && grid.y % cluster.y == 0 && grid.z % cluster.z == 0,
          INVALID_VALUE, "the cluster does not divide the grid");
  REQUIRE(function.kernel->parameter_bytes <= 4096, INVALID_VALUE,
          "a parameter of more than 4096 bytes");
}

}  // namespace

const Function& loaded(const Function* function) {
  REQUIRE(live<Function>.contains(function), INVALID_HANDLE,
          "the function is invalid, or its module is unloaded");
  return *function;
}

std::shared_ptr<Launch> completed(const Function* handle, Launch launch, void** parameters,
                                  void** extra) {
  const Function& function = loaded(handle);
  REQUIRE(parameters && !extra, INVALID_VALUE,
          "the emulator takes parameters only as an array of pointers");
  if (function.kernel->cluster.x) launch.cluster = function.kernel->cluster;
  check_shape(function, launch);
  launch.name = function.name;
  launch.kernel = function.kernel;
  launch.parameter.resize(round_up(function.kernel->parameter_bytes, 64) / 64);
  memcpy(launch.parameter.data(), parameters[0], function.kernel->parameter_bytes);
  return std::make_shared<Launch>(std::move(launch));
}

void launch_kernel(const Function* handle, Launch launch, Stream* stream, void** parameters,
                   void** extra) {
  auto whole = completed(handle, std::move(launch), parameters, extra);
  // A graph may outlive the module.
  enqueue(checked(stream), {std::move(whole), [handle] { loaded(handle); }, {}, false, handle});
}

BOTH(hipModuleLoadData, cuModuleLoadData, (Module * *module, const ImageHeader* image)) {
  return call([&] {
    forbid_while_thread_captures("loading a module");
    REQUIRE(memcmp(image->magic, ImageHeader().magic, sizeof image->magic) == 0, INVALID_IMAGE,
            "the image is not from the emulator's compiler");
    REQUIRE(image->architecture == gpu.architecture, NO_BINARY_FOR_GPU, "the image is for %s",
            image->architecture);
    *module = create(Module{load_code(*image), {}});
  });
}

BOTH(hipModuleUnload, cuModuleUnload, (Module * module)) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] {
    forbid_while_thread_captures("unloading a module");
    drain();
    for (Function* function : checked(module).functions) destroy(function);
    dlclose(module->code);
    destroy(module);
  });
}

BOTH(hipModuleGetFunction, cuModuleGetFunction,
     (Function * *function, Module* module, const char* name)) {
  return call([&] {
    const void* kernel =
        dlsym(checked(module).code, (std::string("emulator_kernel_") + name).c_str());
    REQUIRE(kernel, NOT_FOUND, "the module has no kernel of that name");
    for (Function* known : module->functions)
      if (known->kernel == kernel) return void(*function = known);
    const unsigned most_dynamic_shared = gpu.is_amd ? gpu.shared_per_block : 48 << 10;
    *function = create(Function{name, static_cast<const Kernel*>(kernel), most_dynamic_shared});
    module->functions.push_back(*function);
  });
}

}  // namespace emulator
