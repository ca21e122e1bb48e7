// The activation functions, for their own operators and for epilogues. `a` and `b` are the
// attributes of those that have any.

#pragma once

#include "support/data.cuh"

#define ACTIVATION(name, formula) \
    INLINE float name(float x, float a = 0.0f, float b = 0.0f) { return formula; }

namespace activation {

ACTIVATION(Clip, (x < a ? a : x) > b ? b : x < a ? a : x)
ACTIVATION(Gelu, x * (0.5f + 0.5f * erff(x * 0.70710678f)))
ACTIVATION(HardSigmoid, Clip(a * x + b, 0.0f, 1.0f))
ACTIVATION(HardSwish, x * Clip((x + 3.0f) * (1.0f / 6.0f), 0.0f, 1.0f))
ACTIVATION(LeakyRelu, x < 0.0f ? a * x : x)
ACTIVATION(Relu, x <= 0.0f ? 0.0f : x)
ACTIVATION(Sigmoid, 1.0f / (1.0f + expf(-x)))
ACTIVATION(Swish, x * Sigmoid(x))
ACTIVATION(Tanh, tanhf(x))
ACTIVATION(TanhGelu, x * Sigmoid(x * (x * x * 0.07135482f + 1.5957691f)))

}  // namespace activation
