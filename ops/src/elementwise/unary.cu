// Functions of one float. `input` may be `out` itself.

#include "elementwise/activation.cuh"

#define UNARY(name, formula)                                                           \
    KERNEL name(Data input, Data out, unsigned len, unsigned quads, Floats<2> attrs) { \
        with_elements(len, quads, [&](auto width, unsigned at) {                       \
            auto all = load<width.LANES>(input, at);                                   \
            EACH(i, width.LANES) {                                                     \
                float x = all[i];                                                      \
                all[i] = formula;                                                      \
            }                                                                          \
            store(out, at, all);                                                       \
        });                                                                            \
    }
#define ACTIVATE(name) UNARY(name, activation::name(x, attrs[0], attrs[1]))

// The sine of `x` plus some quarter turns. The library's needs local memory for large arguments.
static __device__ __noinline__ float sine(float x, int quarters) {
    // A quarter turn in two parts leaves an exact remainder for arguments below 2^50.
    double turns = rint(x * 0.63661977236758134);
    float r = fma(turns, -6.123233995736766e-17, fma(turns, -1.5707963267948966, double(x)));
    int quarter = static_cast<long long>(turns) + quarters;
    r = activation::Clip(r, -1.0f, 1.0f);
    float s = r * r;
    float y = quarter & 1
        ? 1.0f + s * (-0.5f + s * (1.0f / 24 + s * (-1.0f / 720 + s * (1.0f / 40320 - s / 3628800))))
        : r + r * s * (-1.0f / 6 + s * (1.0f / 120 + s * (-1.0f / 5040 + s / 362880)));
    return quarter & 2 ? -y : y;
}

UNARY(Abs, fabsf(x))
UNARY(Cos, sine(x, 1))
UNARY(Erf, erff(x))
UNARY(Exp, expf(x))
UNARY(Log, logf(x))
UNARY(Neg, -x)
UNARY(Reciprocal, 1.0f / x)
UNARY(Sin, sine(x, 0))
UNARY(Sqrt, sqrtf(x))

ACTIVATE(Clip)
ACTIVATE(Gelu)
ACTIVATE(HardSigmoid)
ACTIVATE(HardSwish)
ACTIVATE(LeakyRelu)
ACTIVATE(Relu)
ACTIVATE(Sigmoid)
ACTIVATE(Tanh)
ACTIVATE(TanhGelu)
