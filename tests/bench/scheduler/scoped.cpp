// opweave with a top-level scope, such as each run of a predictor has.
#include "driver.hpp"

extern "C" void scope_new(size_t variables);
extern "C" void scope_push(const yard::Ids* reads, const yard::Ids* writes, void (*call)(void*), void* arg);
extern "C" void scope_wait();

struct Scoped {
  explicit Scoped(size_t n) { scope_new(n); }
  void push(yard::Ids reads, yard::Ids writes, yard::Fn fn) { scope_push(&reads, &writes, fn.call, fn.arg); }
  void wait_all() { scope_wait(); }
};

int main(int argc, char** argv) { return yard::run<Scoped>(argc, argv); }
