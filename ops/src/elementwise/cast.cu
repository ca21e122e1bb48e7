// Cast between floats, and to and from the types in which masks, positions and pictures come.

#include "support/data.cuh"

KERNEL BetweenFloats(Data input, Data out, unsigned len, unsigned quads) {
    with_elements(len, quads, [&](auto width, unsigned at) {
        store(out, at, load<width.LANES>(input, at));
    });
}

// Towards zero, and saturating.
INLINE long long to_integer(float x, Type type) {
    if (type == Type::Bool) return x != 0.0f;
    if (x != x) return 0;
    if (type == Type::I64) return __float2ll_rz(x);
    return type == Type::I32 ? __float2int_rz(x) : min(__float2uint_rz(x), 255u);
}

KERNEL Other(Data input, Data out, unsigned len, unsigned) {
    unsigned at = thread_index();
    if (at >= len) return;
    if (input.is_float()) {
        store_bits(out, at, to_integer(load<1>(input, at)[0], out.type));
    } else if (long long x = load_integer(input, at); out.is_float()) {
        store<1>(out, at, {static_cast<float>(x)});
    } else {
        store_bits(out, at, out.type == Type::Bool ? x != 0 : x);
    }
}
