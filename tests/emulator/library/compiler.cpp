// Stands in for hipRTC and NVRTC: compiles device source into a shared object with g++.

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "library/call.h"
#include "library/module.h"
#include "library/rewrite.h"

asm(R"(
  .pushsection .rodata
  .globl emulator_prelude
  .hidden emulator_prelude
emulator_prelude:
  .incbin "abi.h"
  .incbin "prelude.h"
  .byte 0
  .popsection
)");
extern "C" const char emulator_prelude[];

namespace emulator {
namespace {

constexpr int COMPILATION_FAILED = 6;

struct Program {
  std::string source, log, image;
};

// A file in memory, which child processes reach by its path.
class Scratch {
 public:
  explicit Scratch(const std::string& contents = "") : file(memfd_create("scratch", MFD_CLOEXEC)) {
    REQUIRE(write(file, contents.data(), contents.size()) == ssize_t(contents.size()), UNKNOWN,
            "%s", strerror(errno));
  }
  ~Scratch() { close(file); }

  std::string path() const { return format("/proc/%d/fd/%d", getpid(), file); }

  std::string read() const {
    std::string contents(lseek(file, 0, SEEK_END), '\0');
    REQUIRE(pread(file, contents.data(), contents.size(), 0) == ssize_t(contents.size()), UNKNOWN,
            "%s", strerror(errno));
    return contents;
  }

 private:
  int file;
};

// Runs a compiler on `source` and returns what it wrote, or fails with its messages.
std::string run_compiler(const char* compiler, const std::string& source,
                         std::vector<std::string> arguments, std::string* log = nullptr) {
  const Scratch input(source), output, messages;
  arguments.insert(arguments.begin(), {compiler, "-o", output.path()});
  arguments.push_back("-");
  std::vector<char*> pointers;
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t redirections;
  posix_spawn_file_actions_init(&redirections);
  posix_spawn_file_actions_addopen(&redirections, STDIN_FILENO, input.path().c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&redirections, STDERR_FILENO, messages.path().c_str(), O_WRONLY,
                                   0);
  pid_t child;
  int status = posix_spawnp(&child, compiler, &redirections, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&redirections);
  REQUIRE(status == 0, UNKNOWN, "%s does not start: %s", compiler, strerror(status));
  if (waitpid(child, &status, 0) < 0 || status != 0) fail(UNKNOWN, messages.read());
  if (log) *log = messages.read();
  return output.read();
}

std::string run_host_compiler(const std::string& source, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"-std=c++20", "-w", "-fmax-errors=5"});
  return run_compiler("g++", source, arguments);
}

// What the real compiler predefines for this architecture.
std::vector<std::string> macros_of(const Gpu& target) {
  std::vector<std::string> macros = {format("-DEMULATOR_WAVE_SIZE=%u", target.wave_size)};
  if (target.is_amd) {
    const std::string family = target.architecture.substr(3, target.architecture.size() - 5);
    macros.insert(macros.end(), {"-D__HIP_DEVICE_COMPILE__", "-D__HIPCC_RTC__", "-D__AMDGCN__",
                                 "-D__" + target.architecture + "__", "-D__GFX" + family + "__"});
  } else {
    macros.insert(macros.end(),
                  {"-D__CUDACC_RTC__", format("-D__CUDA_ARCH__=%u0", target.capability)});
    if (target.architecture == "sm_90a") macros.push_back("-D__CUDA_ARCH_FEAT_SM90_ALL");
  }
  return macros;
}

std::string build_image(const std::string& source, const Gpu& target) {
  std::vector<std::string> preprocess = macros_of(target);
  preprocess.insert(preprocess.end(), {"-E", "-nostdinc", "-x", "c++"});
  const std::string whole = emulator_prelude + ("#line 1 \"kernel.hip\"\n" + source);
  // A GPU faults on a misaligned access. Kernels leave the emulator's symbols and libm's undefined.
  const std::string code = run_host_compiler(rewrite_for_host(run_host_compiler(whole, preprocess)),
                                             {"-O1",
                                              "-march=native",
                                              "-pipe",
                                              "-fno-strict-aliasing",
                                              "-ffp-contract=off",
                                              "-fno-math-errno",
                                              "-fwrapv",
                                              "-fno-exceptions",
                                              "-fno-threadsafe-statics",
                                              "-fno-gnu-unique",
                                              "-fsanitize=alignment",
                                              "-fsanitize-undefined-trap-on-error",
                                              "-fvisibility-inlines-hidden",
                                              "-fno-semantic-interposition",
                                              "-fPIC",
                                              "-shared",
                                              "-nostdlib",
                                              "-s",
                                              "-Wl,-Bsymbolic",
                                              "-x",
                                              "c++-cpp-output"});
  ImageHeader header;
  snprintf(header.architecture, sizeof header.architecture, "%s", target.architecture.c_str());
  header.bytes = code.size();
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + code;
}

}  // namespace

BOTH(hiprtcVersion, nvrtcVersion, (int* major, int* minor)) {
  *major = *minor = 0;
  return SUCCESS;
}

BOTH(hiprtcCreateProgram, nvrtcCreateProgram,
     (Program * *program, const char* source, const char*, int, const char* const*,
      const char* const*)) {
  *program = new Program{source, {}, {}};
  return SUCCESS;
}

BOTH(hiprtcDestroyProgram, nvrtcDestroyProgram, (Program * *program)) {
  delete *program;
  return SUCCESS;
}

BOTH(hiprtcCompileProgram, nvrtcCompileProgram,
     (Program * program, int count, const char* const* options))
try {
  const auto target = std::find_if(options, options + count, [](std::string_view option) {
    return option.starts_with("--offload-arch=") || option.starts_with("--gpu-architecture=");
  });
  REQUIRE(target != options + count, INVALID_VALUE, "no option names an architecture");
  if (const char* real = getenv("HIPWRIGHT_EMULATOR_COMPILER"))
    program->image = run_compiler(real, program->source, {options, options + count}, &program->log);
  else
    program->image = build_image(program->source, Gpu(strchr(*target, '=') + 1));
  return SUCCESS;
} catch (const Failure& failure) {
  program->log = failure.reason;
  return COMPILATION_FAILED;
}

BOTH(hiprtcGetProgramLogSize, nvrtcGetProgramLogSize, (Program * program, size_t* bytes)) {
  *bytes = program->log.size() + 1;
  return SUCCESS;
}

BOTH(hiprtcGetProgramLog, nvrtcGetProgramLog, (Program * program, char* log)) {
  strcpy(log, program->log.c_str());
  return SUCCESS;
}

BOTH(hiprtcGetCodeSize, nvrtcGetCUBINSize, (Program * program, size_t* bytes)) {
  *bytes = program->image.size();
  return SUCCESS;
}

BOTH(hiprtcGetCode, nvrtcGetCUBIN, (Program * program, char* image)) {
  std::ranges::copy(program->image, image);
  return SUCCESS;
}

}  // namespace emulator
