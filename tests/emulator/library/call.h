// What surrounds each call into the stand-in runtime: one lock, checked handles, a sticky fault,
// and injected failures.
#pragma once

#include <set>

#include "library/queue.h"

// Exports a function under HIP's name and CUDA's, where the two agree in all else.
#define BOTH(hip_name, cuda_name, parameters) \
  extern "C" int cuda_name parameters __attribute__((alias(#hip_name))); \
  extern "C" int hip_name parameters

namespace emulator {

enum class Needs {
  NOTHING,
  INITIALISATION,
  // Also a current context on CUDA, and no earlier fault.
  CONTEXT,
  // As CONTEXT, for a call that takes effect even when it reports a failure.
  CONTEXT_TO_RELEASE,
};

int call(Needs needs, const std::function<void()>& body);
inline int call(const std::function<void()>& body) { return call(Needs::CONTEXT, body); }

// Why this thread's last call failed with `status`.
const char* explain(int status);

inline bool is_initialised;
inline thread_local bool has_context;
inline size_t live_objects;

// They come first, and differ from the discrete GPU only in what they are called.
inline int integrated_gpus() { return setting("HIPWRIGHT_EMULATOR_INTEGRATED", 0); }

// Handles are never freed, so that a stale one cannot name a newer object.
template <class Object> std::set<const Object*> live;

template <class Object> Object* create(Object object) {
  Object* handle = new Object(std::move(object));
  live<Object>.insert(handle);
  ++live_objects;
  return handle;
}

template <class Object> Object& checked(Object* handle) {
  REQUIRE(live<Object>.contains(handle), INVALID_HANDLE,
          "a handle is invalid or has been destroyed");
  return *handle;
}

// A null stream, or CUDA's name for it, is the default one.
inline Stream& checked(Stream* handle) {
  static Stream default_stream;
  return uintptr_t(handle) <= 1 ? default_stream : checked<Stream>(handle);
}

template <class Object> void destroy(Object* handle) {
  checked(handle) = {};
  live<Object>.erase(handle);
  --live_objects;
}

// Runs the queued work, as freeing memory or code does. A fault is kept for the call to report.
void drain();

}  // namespace emulator
