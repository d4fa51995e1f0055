// Queued work. Nothing runs until the host waits for it, and then in any order that its
// dependencies allow, which exposes a missing wait between streams or on the host.
#pragma once

#include <thread>

#include "machine/grid.h"

namespace emulator {

struct Node;
using Nodes = std::vector<std::shared_ptr<Node>>;

// A kernel or another action.
struct Node {
  std::shared_ptr<const Launch> launch;
  std::function<void()> action;
  Nodes dependencies;
  bool done = false;
  const struct Function* function = nullptr;
};

struct Stream;

struct Capture {
  Stream* origin;
  std::thread::id thread;
  Nodes nodes;
  std::vector<Stream*> streams;
  bool ended = false, invalidated = false;
};

struct Stream {
  // What the next node depends on.
  Nodes tail, tail_before_capture;
  std::shared_ptr<Capture> capture;
};

struct Event {
  bool is_timed;
  Nodes marked;
  std::shared_ptr<Capture> capture;
  // When the marked work ended, once it has.
  std::shared_ptr<Word> time;
};

// Captured nodes, each after its dependencies.
struct Graph {
  Nodes nodes;
};

struct Replay {
  Graph graph;
};

void enqueue(Stream& stream, Node node);
void record(Event& event, Stream& stream);
void wait_for(Stream& stream, const Event& event);
void replay(const Graph& graph, Stream& stream);

// Runs these nodes and all that they depend on.
void run(const Nodes& wanted);
void run_everything();

void begin_capture(Stream& stream);
Graph end_capture(Stream& stream);
// Rejects a call that a capture forbids, and spoils the capture as the real libraries do.
void forbid_during(const std::shared_ptr<Capture>& capture, const char* call);
void forbid_while_thread_captures(const char* call);

}  // namespace emulator
