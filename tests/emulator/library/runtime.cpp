// The calls on memory, streams, events and graphs, which HIP and CUDA share.

#include <chrono>
#include <map>
#include <optional>

#include "library/call.h"
#include "machine/memory.h"

namespace emulator {
namespace {

// The lengths of the ranges that the program has pinned itself.
std::map<const Byte*, size_t> registered;

void require_device(const void* start, size_t bytes) {
  REQUIRE(is_inside(Memory::DEVICE, start, bytes), INVALID_VALUE,
          "%zu bytes at %s are not device memory", bytes, locate(start).c_str());
}

// A buffer may be freed between capturing a copy and replaying it.
void enqueue_copy(Stream& stream, void* to, const void* from, size_t bytes) {
  enqueue(stream, {nullptr,
                   [=] {
                     require_global(to, bytes);
                     require_global(from, bytes);
                     memmove(to, from, bytes);
                   },
                   {}});
}

int allocate_call(Memory kind, void** start, size_t bytes) {
  return call([&] {
    forbid_while_thread_captures("allocating");
    *start = allocate(kind, bytes);
  });
}

int free_call(Memory kind, void* start) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] {
    forbid_while_thread_captures("freeing");
    drain();
    release(kind, start);
  });
}

// Work runs when the host waits for it. With HIPWRIGHT_EMULATOR_BUSY_MS it first seems to take
// that long to those who poll.
int query_call(const std::function<const Nodes&()>& awaited) {
  using Clock = std::chrono::steady_clock;
  static std::optional<Clock::time_point> end;
  return call([&] {
    if (std::ranges::all_of(awaited(), [](const auto& node) { return node->done; })) return;
    if (!end) end = Clock::now() + std::chrono::milliseconds(setting("HIPWRIGHT_EMULATOR_BUSY_MS", 0));
    REQUIRE(Clock::now() >= *end, NOT_READY, "the work is still running");
    end.reset();
  });
}

}  // namespace

BOTH(hipInit, cuInit, (unsigned flags)) {
  return call(Needs::NOTHING, [&] {
    REQUIRE(flags == 0, INVALID_VALUE, "unknown flags");
    REQUIRE(gpu.is_amd || gpu.capability, NO_DEVICE, "no device is emulated");
    is_initialised = true;
  });
}

BOTH(hipDriverGetVersion, cuDriverGetVersion, (int* version)) {
  return call(Needs::NOTHING, [&] { *version = gpu.is_amd ? 60300000 : 13000; });
}

BOTH(hipGetDeviceCount, cuDeviceGetCount, (int* count)) {
  return call(Needs::INITIALISATION, [&] { *count = 1 + integrated_gpus(); });
}

BOTH(hipMemGetInfo, cuMemGetInfo_v2, (size_t * free, size_t* total)) {
  return call([&] {
    *total = gpu.memory_bytes;
    *free = gpu.memory_bytes - allocated_bytes();
  });
}

BOTH(hipMalloc, cuMemAlloc_v2, (void** start, size_t bytes)) {
  return allocate_call(Memory::DEVICE, start, bytes);
}
BOTH(hipFree, cuMemFree_v2, (void* start)) { return free_call(Memory::DEVICE, start); }
BOTH(hipHostMalloc, cuMemHostAlloc, (void** start, size_t bytes, unsigned flags)) {
  constexpr unsigned MAPPED = 2;
  if (!(flags & MAPPED))
    return call([] { fail(INVALID_VALUE, "pinned memory that is not mapped may not be coherent"); });
  return allocate_call(Memory::PINNED, start, bytes);
}
BOTH(hipHostFree, cuMemFreeHost, (void* start)) { return free_call(Memory::PINNED, start); }

BOTH(hipHostRegister, cuMemHostRegister_v2, (Byte * start, size_t bytes, unsigned)) {
  return call([&] {
    forbid_while_thread_captures("pinning");
    const auto overlaps = [&](auto range) {
      return range.first < start + bytes && start < range.first + range.second;
    };
    REQUIRE(bytes > 0 && std::ranges::none_of(registered, overlaps), INVALID_VALUE,
            "the range is empty, or pinned already");
    registered[start] = bytes;
    ++live_objects;
  });
}

BOTH(hipHostUnregister, cuMemHostUnregister, (Byte * start)) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] {
    forbid_while_thread_captures("unpinning");
    REQUIRE(registered.erase(start), INVALID_VALUE, "the memory was not pinned");
    --live_objects;
  });
}

BOTH(hipMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2,
     (Byte * to, const Byte* from, size_t bytes, Stream* stream)) {
  return call([&] {
    require_device(to, bytes);
    if (is_inside(Memory::PINNED, from, bytes))
      return enqueue_copy(checked(stream), to, from, bytes);
    // Pageable memory is staged before the call returns.
    forbid_during(checked(stream).capture, "copying from pageable memory");
    enqueue(checked(stream),
            {nullptr,
             [to, staged = std::vector(from, from + bytes)] { std::ranges::copy(staged, to); },
             {}});
  });
}

BOTH(hipMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2,
     (Byte * to, const Byte* from, size_t bytes, Stream* stream)) {
  return call([&] {
    require_device(from, bytes);
    if (is_inside(Memory::PINNED, to, bytes)) return enqueue_copy(checked(stream), to, from, bytes);
    // A copy to pageable memory ends before the call returns.
    forbid_during(checked(stream).capture, "copying to pageable memory");
    run(checked(stream).tail);
    memcpy(to, from, bytes);
  });
}

BOTH(hipMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2,
     (Byte * to, const Byte* from, size_t bytes, Stream* stream)) {
  return call([&] {
    require_device(to, bytes);
    require_device(from, bytes);
    REQUIRE(to + bytes <= from || from + bytes <= to, INVALID_VALUE, "a copy overlaps itself");
    enqueue_copy(checked(stream), to, from, bytes);
  });
}

BOTH(hipMemsetD8Async, cuMemsetD8Async, (Byte * to, Byte value, size_t bytes, Stream* stream)) {
  return call([&] {
    require_device(to, bytes);
    enqueue(checked(stream), {nullptr,
                              [=] {
                                require_global(to, bytes);
                                memset(to, value, bytes);
                              },
                              {}});
  });
}

BOTH(hipStreamCreateWithFlags, cuStreamCreate, (Stream * *stream, unsigned)) {
  return call([&] { *stream = create(Stream{}); });
}

BOTH(hipStreamDestroy, cuStreamDestroy_v2, (Stream * stream)) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] {
    forbid_during(checked(stream).capture, "destroying a stream");
    destroy(stream);
  });
}

BOTH(hipStreamSynchronize, cuStreamSynchronize, (Stream * stream)) {
  return call([&] {
    forbid_during(checked(stream).capture, "synchronising");
    forbid_while_thread_captures("synchronising");
    run(checked(stream).tail);
  });
}

BOTH(hipStreamQuery, cuStreamQuery, (Stream * stream)) {
  return query_call([&]() -> const Nodes& { return checked(stream).tail; });
}

BOTH(hipEventQuery, cuEventQuery, (Event * event)) {
  return query_call([&]() -> const Nodes& { return checked(event).marked; });
}

BOTH(hipStreamWaitEvent, cuStreamWaitEvent, (Stream * stream, Event* event, unsigned)) {
  return call([&] { wait_for(checked(stream), checked(event)); });
}

BOTH(hipEventCreateWithFlags, cuEventCreate, (Event * *event, unsigned flags)) {
  constexpr unsigned DISABLE_TIMING = 2;
  return call([&] { *event = create(Event{!(flags & DISABLE_TIMING), {}, {}, {}}); });
}

BOTH(hipEventDestroy, cuEventDestroy_v2, (Event * event)) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] { destroy(event); });
}

BOTH(hipEventRecord, cuEventRecord, (Event * event, Stream* stream)) {
  return call([&] { record(checked(event), checked(stream)); });
}

BOTH(hipEventSynchronize, cuEventSynchronize, (Event * event)) {
  return call([&] {
    REQUIRE(!checked(event).capture, CAPTURED_EVENT, "the event was last recorded in a capture");
    forbid_while_thread_captures("synchronising");
    run(event->marked);
  });
}

BOTH(hipEventElapsedTime, cuEventElapsedTime, (float* milliseconds, Event* start, Event* end)) {
  return call([&] {
    for (Event* event : {start, end}) {
      REQUIRE(checked(event).time, INVALID_HANDLE,
              "the event is not timed, or was not recorded outside a capture");
      REQUIRE(event->marked[0]->done, NOT_READY, "the event has not been waited for");
    }
    *milliseconds = (double(*end->time) - double(*start->time)) / 1e6;
  });
}

BOTH(hipStreamBeginCapture, cuStreamBeginCapture_v2, (Stream * stream, int mode)) {
  constexpr int THREAD_LOCAL = 1;
  return call([&] {
    REQUIRE(mode == THREAD_LOCAL, INVALID_VALUE, "the emulator captures only in thread-local mode");
    begin_capture(checked(stream));
  });
}

BOTH(hipStreamEndCapture, cuStreamEndCapture, (Stream * stream, Graph** graph)) {
  Graph captured;
  *graph = nullptr;
  const int status =
      call(Needs::CONTEXT_TO_RELEASE, [&] { captured = end_capture(checked(stream)); });
  return status ?: call([&] { *graph = create(std::move(captured)); });
}

BOTH(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags,
     (Replay * *replay, Graph* graph, Word)) {
  return call([&] { *replay = create(Replay{checked(graph)}); });
}

BOTH(hipGraphDestroy, cuGraphDestroy, (Graph * graph)) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] { destroy(graph); });
}

BOTH(hipGraphLaunch, cuGraphLaunch, (Replay * handle, Stream* stream)) {
  return call([&] { replay(checked(handle).graph, checked(stream)); });
}

BOTH(hipGraphExecDestroy, cuGraphExecDestroy, (Replay * replay)) {
  return call(Needs::CONTEXT_TO_RELEASE, [&] { destroy(replay); });
}

}  // namespace emulator
