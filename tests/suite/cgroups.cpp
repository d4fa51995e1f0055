// Preloaded, it shows a process the files in $CGROUP_FILES as its /proc/PID/cgroup and mountinfo.

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

extern "C" int open64(const char* path, int flags, int mode) {
  static const auto real = reinterpret_cast<decltype(&open64)>(dlsym(RTLD_NEXT, "open64"));
  const std::filesystem::path given = path, name = given.filename();
  const bool is_replaced = given.parent_path().parent_path() == "/proc" && (name == "cgroup" || name == "mountinfo");
  return real((is_replaced ? getenv("CGROUP_FILES") / name : given).c_str(), flags, mode);
}
