#include "library/queue.h"

#include <utility>

namespace emulator {
namespace {

constexpr Word NODE_NANOSECONDS = 1000;

Nodes queued_nodes;
std::vector<std::shared_ptr<Capture>> captures;

// The unfinished nodes among `wanted` and their dependencies, in a random valid order.
std::vector<Node*> schedule(const Nodes& wanted) {
  std::map<Node*, std::vector<Node*>> dependents;
  std::map<Node*, size_t> blockers;
  std::vector<Node*> unvisited, free, order;
  for (const auto& node : wanted) unvisited.push_back(node.get());
  while (!unvisited.empty()) {
    Node* node = take(unvisited, unvisited.size() - 1);
    if (node->done || !blockers.emplace(node, 0).second) continue;
    for (const auto& dependency : node->dependencies) {
      if (dependency->done) continue;
      dependents[dependency.get()].push_back(node);
      ++blockers[node];
      unvisited.push_back(dependency.get());
    }
    if (blockers[node] == 0) free.push_back(node);
  }
  while (!free.empty()) {
    order.push_back(take(free, choose(free.size())));
    for (Node* dependent : dependents[order.back()])
      if (--blockers[dependent] == 0) free.push_back(dependent);
  }
  return order;
}

}  // namespace

void enqueue(Stream& stream, Node node) {
  REQUIRE(!stream.capture || !stream.capture->invalidated, CAPTURE_INVALIDATED,
          "an earlier call spoiled the capture");
  node.dependencies.insert(node.dependencies.end(), stream.tail.begin(), stream.tail.end());
  stream.tail = {std::make_shared<Node>(std::move(node))};
  (stream.capture ? stream.capture->nodes : queued_nodes).push_back(stream.tail[0]);
}

void record(Event& event, Stream& stream) {
  event.time = nullptr;
  if (event.is_timed && !stream.capture) {
    event.time = std::make_shared<Word>();
    enqueue(stream, {nullptr, [time = event.time] { *time = device_clock; }, {}});
  }
  event.marked = stream.tail;
  event.capture = stream.capture;
}

void wait_for(Stream& stream, const Event& event) {
  if (event.capture && !stream.capture) {
    REQUIRE(!event.capture->ended, INVALID_VALUE,
            "the event was recorded in a capture that has ended");
    stream.capture = event.capture;
    stream.capture->streams.push_back(&stream);
    stream.tail_before_capture = std::exchange(stream.tail, {});
  }
  REQUIRE(event.capture == stream.capture || (!event.capture && event.marked.empty()),
          CAPTURE_ISOLATION, "a capture cannot wait for work outside it");
  stream.tail.insert(stream.tail.end(), event.marked.begin(), event.marked.end());
}

void replay(const Graph& graph, Stream& stream) {
  forbid_during(stream.capture, "launching a graph");
  std::map<const Node*, std::shared_ptr<Node>> copies;
  Node end = {nullptr, [] {}, {}};
  for (const auto& node : graph.nodes) {
    auto copy = copies[node.get()] = std::make_shared<Node>(*node);
    for (auto& dependency : copy->dependencies) dependency = copies.at(dependency.get());
    if (copy->dependencies.empty()) copy->dependencies = stream.tail;
    queued_nodes.push_back(copy);
    end.dependencies.push_back(copy);
  }
  enqueue(stream, std::move(end));
}

void run(const Nodes& wanted) {
  // A kernel stays unfinished until we know whether the next one may start beside it.
  std::unique_ptr<Grid> unfinished;
  for (Node* node : schedule(wanted)) {
    auto next = node->launch ? std::make_unique<Grid>(*node->launch) : nullptr;
    if (next && node->launch->overlaps && unfinished) next->start_early();
    if (unfinished) unfinished->finish();
    unfinished = std::move(next);
    if (node->action) node->action();
    device_clock += NODE_NANOSECONDS;
    node->done = true;
    node->dependencies.clear();
  }
  if (unfinished) unfinished->finish();
  unfinished.reset();
  std::erase_if(queued_nodes, [](const auto& node) { return node->done; });
}

void run_everything() { run(Nodes(queued_nodes)); }

void begin_capture(Stream& stream) {
  REQUIRE(!stream.capture, ILLEGAL_STATE, "the stream is already capturing");
  stream.capture =
      std::make_shared<Capture>(Capture{&stream, std::this_thread::get_id(), {}, {&stream}});
  stream.tail_before_capture = std::exchange(stream.tail, {});
  captures.push_back(stream.capture);
}

Graph end_capture(Stream& stream) {
  const auto capture = stream.capture;
  REQUIRE(capture && capture->origin == &stream && capture->thread == std::this_thread::get_id(),
          ILLEGAL_STATE, "this thread began no capture on this stream");
  const bool joined = schedule(stream.tail).size() == capture->nodes.size();
  for (Stream* member : capture->streams) {
    member->capture = nullptr;
    member->tail = std::exchange(member->tail_before_capture, {});
  }
  capture->ended = true;
  std::erase(captures, capture);
  REQUIRE(!capture->invalidated, CAPTURE_INVALIDATED, "an earlier call spoiled the capture");
  REQUIRE(joined, CAPTURE_UNJOINED, "a forked stream was not joined before the capture ended");
  return {std::move(capture->nodes)};
}

void forbid_during(const std::shared_ptr<Capture>& capture, const char* call) {
  if (!capture) return;
  capture->invalidated = true;
  fail(CAPTURE_UNSUPPORTED, format("%s is not allowed during a capture", call));
}

void forbid_while_thread_captures(const char* call) {
  for (const auto& capture : captures)
    if (capture->thread == std::this_thread::get_id()) forbid_during(capture, call);
}

}  // namespace emulator
