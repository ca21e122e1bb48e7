// The table of binary.rs, and Pow, for floats. Either operand may be `out` itself.

#include "support/data.cuh"

#define BINARY(name, formula)                                                              \
    KERNEL name(Data left, Data right, Data out, unsigned len, unsigned quads, Walk walk) { \
        with_elements(len, quads, [&](auto width, unsigned at) {                           \
            Offsets from = walk.offsets(at), step = walk.axes[0].step;                     \
            auto first = fetch<width.LANES>(left, from.first, step.first);                 \
            auto others = load<width.LANES>(right, from.second, step.second);              \
            auto all = widen(first, left.type, step.first);                                \
            EACH(i, width.LANES) {                                                         \
                float a = all[i], b = others[i];                                           \
                all[i] = formula;                                                          \
            }                                                                              \
            store(out, at, all);                                                           \
        });                                                                                \
    }

static __device__ __noinline__ float power(float a, float b) { return powf(a, b); }

BINARY(Add, a + b)
BINARY(Sub, a - b)
BINARY(Mul, a * b)
BINARY(Div, a / b)
BINARY(Max, greater(a, b))
BINARY(Min, lesser(a, b))
BINARY(Pow, b == 2.0f ? a * a : power(a, b))
