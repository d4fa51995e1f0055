#include "library/call.h"

#include <mutex>
#include <utility>

#include "machine/memory.h"

namespace emulator {
namespace {

std::mutex runtime_lock;
Word calls_made;
// After a kernel's fault every call fails, as on a real GPU.
std::string sticky_fault;
thread_local Failure last_failure;
// HIP 7 keeps a failure until someone asks for it, who may be another user of the runtime.
int unclaimed_status;

// With HIPWRIGHT_EMULATOR_REPORT=FILE, writes there at exit how many calls were made and how many
// objects, buffers and HIP's errors were never released.
void write_report() {
  const char* path = getenv("HIPWRIGHT_EMULATOR_REPORT");
  if (FILE* file = path ? fopen(path, "w") : nullptr) {
    fprintf(file, "%llu %zu\n", calls_made, live_objects + live_buffers() + (unclaimed_status != 0));
    fclose(file);
  }
}

}  // namespace

int call(Needs needs, const std::function<void()>& body) {
  static const Word failing_call = setting("HIPWRIGHT_EMULATOR_FAIL", 0);
  const std::lock_guard guard(runtime_lock);
  if (calls_made == 0) atexit(write_report);
  const bool injected = ++calls_made == failing_call;
  const bool on_device = needs >= Needs::CONTEXT;
  try {
    REQUIRE(needs == Needs::NOTHING || is_initialised, NOT_INITIALIZED,
            "the runtime is not initialised");
    REQUIRE(!on_device || gpu.is_amd || has_context, INVALID_CONTEXT,
            "this thread has no current context");
    const bool fails = injected || (on_device && !sticky_fault.empty());
    if (!fails || needs == Needs::CONTEXT_TO_RELEASE) body();
    REQUIRE(!injected, UNKNOWN, "an injected failure");
    if (on_device && !sticky_fault.empty()) fail(LAUNCH_FAILED, sticky_fault);
    return SUCCESS;
  } catch (const Failure& failure) {
    if (failure.status == LAUNCH_FAILED) sticky_fault = failure.reason;
    last_failure = failure;
    if (gpu.is_amd && failure.status != NOT_READY) unclaimed_status = failure.status;
    return failure.status;
  }
}

extern "C" int hipGetLastError() {
  const std::lock_guard guard(runtime_lock);
  return std::exchange(unclaimed_status, 0);
}

void drain() try {
  if (sticky_fault.empty()) run_everything();
} catch (const Failure& failure) {
  sticky_fault = failure.reason;
}

const char* explain(int status) {
  return status == last_failure.status ? last_failure.reason.c_str() : "unknown error";
}

}  // namespace emulator
