// BatchNormalization by given statistics, for floats. `input` may be `out` itself.

#include "support/data.cuh"

struct Channels {
    Data scale, bias, mean, variance;
};

// No quad may span two channels.
KERNEL BatchNormalization(Data input, Data out, unsigned len, unsigned quads,
                          Divisor pixels, Divisor channels, Channels of, float epsilon) {
    with_elements(len, quads, [&](auto width, unsigned at) {
        unsigned c = channels.divide(pixels.divide(at).quotient).remainder;
        auto raw = fetch<width.LANES>(input, at);
        float factor = load<1>(of.scale, c)[0] / sqrtf(load<1>(of.variance, c)[0] + epsilon);
        float mean = load<1>(of.mean, c)[0], bias = load<1>(of.bias, c)[0];
        auto x = widen(raw, input.type);
        EACH(i, width.LANES) x[i] = (x[i] - mean) * factor + bias;
        store(out, at, x);
    });
}
