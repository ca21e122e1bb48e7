// A window that slides over a plane: the other half of `plane` in cuda.rs.

#pragma once

#include "support/data.cuh"

struct Slide {
    Divisor output, taps;
    unsigned input, stride, dilation, before, after;

    // Where an output's first tap lies. In the padding before the input this wraps, so that any
    // position outside the input is at least `input`.
    INLINE unsigned start(unsigned index) const { return index * stride - before; }
};

struct Corner {
    unsigned plane, y, x;
};

struct Plane {
    Slide down, across;

    INLINE unsigned inputs() const { return down.input * across.input; }
    INLINE bool contains(unsigned y, unsigned x) const { return y < down.input && x < across.input; }

    // Where the window lies for a position in planes of outputs.
    INLINE Corner corner(unsigned position) const {
        auto [rest, column] = across.output.divide(position);
        auto [plane, row] = down.output.divide(rest);
        return {plane, down.start(row), across.start(column)};
    }

    // Calls `visit` with the position of each tap of a window.
    template <class Visit>
    INLINE void each_tap(Corner corner, Visit visit) const {
        ROLLED for (unsigned i = 0; i < down.taps.value; i++) {
#pragma unroll 3
            for (unsigned j = 0; j < across.taps.value; j++) {
                visit(corner.y + i * down.dilation, corner.x + j * across.dilation);
            }
        }
    }
};

// The input of a convolution.
struct Images {
    Data data;
    // Of one group, and of all.
    unsigned channels, all_channels;
    // The chunks of 16 bytes that would hold one group's channels.
    Divisor chunks;
    Plane plane;

    // Where a group of an image starts.
    INLINE unsigned group(unsigned image, unsigned index) const {
        return (image * all_channels + index * channels) * plane.inputs();
    }
};
