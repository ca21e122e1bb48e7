// What the CUDA kernels share: the other half of gpu.rs.

#pragma once

// The threads of a block, unless a kernel says otherwise.
constexpr unsigned THREADS = 256;
constexpr unsigned WARP = 32, MAX_AXES = 8;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
// A loop that is unrolled, so that the arrays which it indexes stay in registers.
#define EACH(i, count) _Pragma("unroll") for (unsigned i = 0; i < (count); i++)
// A loop that is not, where that would only make the code longer.
#define ROLLED _Pragma("unroll 1")

INLINE unsigned thread_index() { return blockIdx.x * THREADS + threadIdx.x; }
INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// Unlike fmaxf and fminf, these give NaN if either operand is NaN.
INLINE float greater(float a, float b) { return a > b || a != a ? a : b; }
INLINE float lesser(float a, float b) { return a < b || a != a ? a : b; }

// Neighbouring elements, which one instruction moves if their address is a multiple of their size.
template <unsigned N>
struct Floats {
    float lanes[N];

    INLINE float &operator[](unsigned i) { return lanes[i]; }
};
using Quad = Floats<4>;

template <unsigned N>
INLINE Floats<N> repeat(float x) {
    Floats<N> all;
    EACH(i, N) all[i] = x;
    return all;
}

template <unsigned N>
INLINE Floats<N> load(const float *from) {
    if constexpr (N == 8) {
        Quad low = load<4>(from), high = load<4>(from + 4);
        return {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    } else if constexpr (N == 4) {
        float4 all = *reinterpret_cast<const float4 *>(from);
        return {all.x, all.y, all.z, all.w};
    } else if constexpr (N == 2) {
        float2 all = *reinterpret_cast<const float2 *>(from);
        return {all.x, all.y};
    } else {
        return {*from};
    }
}

// Four elements that are `step` apart from `at` on, with zeros for all but the first `count`. If
// they are aligned, the step is 1, and either all may be read or none.
INLINE Quad load_some(const float *data, unsigned at, int count, unsigned step, bool is_aligned) {
    Quad some = repeat<4>(0.0f);
    if (!is_aligned) {
        EACH(i, 4) if (int(i) < count) some[i] = data[at + i * step];
    } else if (count > 0) {
        some = load<4>(data + at);
    }
    return some;
}

INLINE void store(float *to, Quad all) {
    *reinterpret_cast<float4 *>(to) = {all[0], all[1], all[2], all[3]};
}

template <unsigned N>
struct Width {
    static constexpr unsigned LANES = N;
};

// Calls `body` with this thread's part of `len` elements: one of the first `quads` quads, or one
// of the elements after them. It gets their `Width` and their position.
template <class Body>
INLINE void with_elements(unsigned len, unsigned quads, Body body) {
    unsigned i = thread_index();
    if (i < quads) {
        body(Width<4>(), 4 * i);
    } else if (i + 3 * quads < len) {
        body(Width<1>(), i + 3 * quads);
    }
}

struct Division {
    unsigned quotient, remainder;
};

// Divides numbers below 2^31 by multiplying, in a fifth of the instructions.
struct Divisor {
    unsigned value, factor, shift;

    INLINE Division divide(unsigned n) const {
        unsigned quotient = (__umulhi(n, factor) + n) >> shift;
        return {quotient, n - quotient * value};
    }
};

struct Offsets {
    unsigned first, second;
};

// The axes of a shape from the innermost on, each with how far one or two tensors step along it.
struct Walk {
    struct {
        Divisor size;
        Offsets step;
    } axes[MAX_AXES];

    // Where a position, counted in row-major order, lies in the tensors.
    INLINE Offsets offsets(unsigned position) const {
        Offsets at = {0, 0};
        ROLLED for (unsigned i = 0; position != 0 && i < MAX_AXES; i++) {
            auto [rest, index] = axes[i].size.divide(position);
            at.first += index * axes[i].step.first;
            at.second += index * axes[i].step.second;
            position = rest;
        }
        return at;
    }
};

struct Tile {
    unsigned matrix, top, left;
};

// In a grid that covers matrices with tiles: where this block's tile lies.
template <unsigned ROWS, unsigned COLUMNS>
INLINE Tile tile_of_block(unsigned rows, unsigned columns) {
    unsigned across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
    unsigned band = blockIdx.x / across;
    return {band / down, band % down * ROWS, blockIdx.x % across * COLUMNS};
}
