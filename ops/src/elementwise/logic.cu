// What masks and positions are made with: a thread for each output.

#include "support/data.cuh"

// A pair of operands, as `BINARY` takes them.
#define PAIR(name, ...)                                                                  \
    KERNEL name(Data left, Data right, Data out, unsigned len, unsigned how, Walk walk) { \
        unsigned at = thread_index();                                                    \
        if (at >= len) return;                                                           \
        Offsets from = walk.offsets(at);                                                 \
        __VA_ARGS__                                                                      \
    }

// In the order of `ON_INTEGERS`. They wrap.
PAIR(Integers, {
    long long a = load_integer(left, from.first), b = load_integer(right, from.second);
    unsigned long long x = a, y = b;
    store_bits(out, at, how == 0 ? x + y : how == 1 ? x - y : how == 2 ? x * y
                                                            : (a > b) == (how == 3) ? x : y);
})

// `how` has a bit each for less, equal and greater.
PAIR(Compare, {
    unsigned outcome;
    if (left.is_float()) {
        float a = load<1>(left, from.first)[0], b = load<1>(right, from.second)[0];
        outcome = (a < b) | (a == b) << 1 | (a > b) << 2;
    } else {
        long long a = load_integer(left, from.first), b = load_integer(right, from.second);
        outcome = (a < b) | (a == b) << 1 | (a > b) << 2;
    }
    *out.at<bool>(at) = outcome & how;
})

// Bit `i` of `how` is the result if `i` operands are true.
PAIR(Connect, {
    unsigned count = load_integer(left, from.first) + load_integer(right, from.second);
    *out.at<bool>(at) = how >> count & 1;
})

// `Not` for booleans, and `IsNaN` for floats.
KERNEL Test(Data input, bool *out, unsigned len) {
    unsigned at = thread_index();
    if (at >= len) return;
    out[at] = input.is_float() ? isnan(load<1>(input, at)[0]) : !load_integer(input, at);
}
