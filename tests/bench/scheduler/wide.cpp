// Runs the workload "independent" as a graph that is built once, with a node for
// each variable: a predictor, or with -DTASKFLOW a static graph of Taskflow.
#include "driver.hpp"

static std::vector<yard::Fn> bodies;

static void call(size_t node) {
  if (node < bodies.size()) bodies[node]();
}

#ifdef TASKFLOW
#include <taskflow/taskflow.hpp>

static tf::Executor executor{2};
static tf::Taskflow graph;

static void wide_new(size_t nodes, void (*)(size_t)) {
  for (size_t node = 0; node < nodes; ++node) graph.emplace([node] { call(node); });
}

static void wide_run() { executor.run(graph).wait(); }
#else
extern "C" void wide_new(size_t nodes, void (*call)(size_t));
extern "C" void wide_run();
#endif

struct Wide {
  size_t nodes;

  explicit Wide(size_t n) : nodes(n) { wide_new(n, call); }

  void push(yard::Ids, yard::Ids, yard::Fn fn) {
    bodies.push_back(fn);
    if (bodies.size() == nodes) wait_all();
  }

  void wait_all() {
    yard::in_push = false;
    if (!bodies.empty()) wide_run();
    bodies.clear();
  }
};

int main(int argc, char** argv) { return yard::run<Wide>(argc, argv); }
