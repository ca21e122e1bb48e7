// Teams of neighbouring threads that make one number of many. A team is a row of its block, and
// its size is a power of two.

#pragma once

#include "support/data.cuh"

INLINE unsigned team_index() { return blockIdx.x * blockDim.y + threadIdx.y; }

// A loop over this member's share of `len` elements, `width` at a time.
#define SHARE(i, len, width) \
    ROLLED for (unsigned i = threadIdx.x * (width); i < (len); i += blockDim.x * (width))

// Gives each of `lanes` neighbours in a warp the combination of their values.
template <class Combine>
INLINE float across_lanes(float value, unsigned lanes, Combine combine) {
    EACH(level, 5) {
        unsigned distance = 1 << level;
        if (distance < lanes) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    }
    return value;
}

// The same for a team. Every thread of the block must get here.
template <class Combine>
INLINE float across_team(float value, Combine combine) {
    value = across_lanes(value, blockDim.x, combine);
    if (blockDim.x <= WARP) return value;

    __shared__ float of_warps[THREADS / WARP];
    unsigned warps = blockDim.x / WARP;
    float *ours = of_warps + threadIdx.y * warps;
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % WARP == 0) ours[threadIdx.x / WARP] = value;
    __syncthreads();
    value = ours[0];
    ROLLED for (unsigned warp = 1; warp < warps; warp++) value = combine(value, ours[warp]);
    return value;
}

struct Plus {
    INLINE float operator()(float a, float b) const { return a + b; }
};

// It passes over NaN.
struct Greatest {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};
