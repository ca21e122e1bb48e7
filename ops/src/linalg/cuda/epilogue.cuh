// What a product or a convolution does to finished sums: the other half of epilogue.rs.

#pragma once

#include "elementwise/activation.cuh"

// In the order of `ACTIVATIONS`.
enum class Activation : unsigned {
    None, Clip, Gelu, HardSwish, LeakyRelu, Relu, Sigmoid, Swish, Tanh, TanhGelu
};

// A module has one copy of this for each width, which keeps it small.
template <unsigned N>
static __device__ __noinline__ Floats<N> activate(Floats<N> x, Activation kind, float a, float b) {
#define CASE(name)                                          \
    if (kind == Activation::name) {                         \
        EACH(i, N) x[i] = activation::name(x[i], a, b);     \
        return x;                                           \
    }
    CASE(Gelu) CASE(Clip) CASE(HardSwish) CASE(LeakyRelu)
    CASE(Sigmoid) CASE(Swish) CASE(Tanh) CASE(TanhGelu)
#undef CASE
    return x;
}

// The sums are a matrix. Its columns are cut into images of `width`, which lie `image_step` apart
// in the output. A plain product is one image.
struct Epilogue {
    Data out;
    // Each may be null. The scale has a factor for each row, and the residual is like the output.
    Data scale, bias, residual;
    float alpha, beta;
    unsigned bias_row_step, bias_column_step;
    Divisor width;
    unsigned image_step;
    Activation activation;
    float parameters[2];
    // How many elements it can take at a time: 1, 4 or 8.
    unsigned lanes;

    // All that must be read for some sums, so that a thread can wait for several at once.
    template <unsigned N>
    struct Terms {
        unsigned offset;
        Raw<1> scale;
        Raw<N> bias, residual;
    };

    template <unsigned N>
    INLINE Terms<N> read(unsigned row, unsigned column) const {
        auto [image, pixel] = width.divide(column);
        unsigned offset = image * image_step + row * width.value + pixel;
        Terms<N> terms = {offset};
        if (scale) terms.scale = fetch<1>(scale, row);
        unsigned at = row * bias_row_step + column * bias_column_step;
        if (bias) terms.bias = fetch<N>(bias, at, bias_column_step);
        if (residual) terms.residual = fetch<N>(residual, offset);
        return terms;
    }

    // Writes `shift` elements after the place in the output.
    template <unsigned N>
    INLINE void write(Floats<N> sums, Terms<N> terms, unsigned shift = 0) const {
        float factor = scale ? alpha * widen(terms.scale, scale.type)[0] : alpha;
        auto biases = widen(terms.bias, bias.type, bias_column_step);
        EACH(i, N) sums[i] = sums[i] * factor + beta * biases[i];
        if (residual) {
            auto more = widen(terms.residual, residual.type);
            EACH(i, N) sums[i] += more[i];
        }
        if (activation == Activation::Relu) {
            EACH(i, N) sums[i] = activation::Relu(sums[i]);
        } else if (activation != Activation::None) {
            sums = activate(sums, activation, parameters[0], parameters[1]);
        }
        store(out, shift + terms.offset, sums);
    }
};
