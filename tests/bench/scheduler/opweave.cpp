// opweave through its C API, configured by the environment. With -DBLOCKING the
// operations run on the custom-op pool.
#include <opweave.h>

#include <memory>

#include "driver.hpp"

struct Opweave {
  OpweaveEngine* engine = nullptr;
  std::vector<OpweaveVar*> vars;
  std::vector<std::unique_ptr<yard::Fn>> boxed;

  static void check(OpweaveError* error) {
    if (!error) return;
    std::fprintf(stderr, "%s\n", opweave_error_message(error));
    std::exit(1);
  }

  explicit Opweave(size_t n) : vars(n) {
    check(opweave_engine_new(nullptr, &engine));
    for (auto& v : vars) check(opweave_var_new(engine, &v));
  }

  ~Opweave() {
    for (auto v : vars) opweave_var_free(v);
    opweave_engine_free(engine);
  }

  // The C API carries one pointer. The timed function has a trampoline of its
  // own; the others pay for an allocation.
  void push(yard::Ids reads, yard::Ids writes, yard::Fn fn) {
    if (fn.call == yard::execute) {
      submit(reads, writes, fn.arg, [](OpweaveContext*, void* arg) -> OpweaveError* {
        yard::execute(arg);
        return nullptr;
      });
    } else {
      boxed.push_back(std::make_unique<yard::Fn>(fn));
      submit(reads, writes, boxed.back().get(), [](OpweaveContext*, void* arg) -> OpweaveError* {
        (*static_cast<yard::Fn*>(arg))();
        return nullptr;
      });
    }
  }

  void submit(yard::Ids reads, yard::Ids writes, void* arg, OpweaveBody body) {
    OpweaveVar *r[3], *w[3];
    for (int i = 0; i < reads.size; ++i) r[i] = vars[reads.id[i]];
    for (int i = 0; i < writes.size; ++i) w[i] = vars[writes.id[i]];
#ifdef BLOCKING
    const OpweavePushOptions blocking{sizeof blocking, OPWEAVE_PUSH_BLOCKING}, *options = &blocking;
#else
    const OpweavePushOptions* options = nullptr;
#endif
    check(opweave_push(engine, r, reads.size, w, writes.size, body, arg, options));
  }

  void wait_all() { check(opweave_wait_all(engine)); }
};

int main(int argc, char** argv) { return yard::run<Opweave>(argc, argv); }
