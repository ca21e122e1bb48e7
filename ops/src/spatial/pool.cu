// The pools for floats, along one or two axes: a thread for each output.

#include "spatial/window.cuh"

KERNEL MaxPool(Data input, Data out, unsigned len, Plane plane, unsigned) {
    unsigned position = thread_index();
    if (position >= len) return;
    Corner corner = plane.corner(position);
    unsigned first = corner.plane * plane.inputs();
    float most = minus_infinity();
    plane.each_tap(corner, [&](unsigned y, unsigned x) {
        if (!plane.contains(y, x)) return;
        most = greater(most, load<1>(input, first + y * plane.across.input + x)[0]);
    });
    store<1>(out, position, {most});
}

// A last window may overhang the padding, and that part never counts.
INLINE bool is_padded_input(const Slide &slide, unsigned at) {
    return at + slide.before < slide.before + slide.input + slide.after;
}

KERNEL AveragePool(Data input, Data out, unsigned len, Plane plane,
                   unsigned counts_padding) {
    unsigned position = thread_index();
    if (position >= len) return;
    Corner corner = plane.corner(position);
    unsigned first = corner.plane * plane.inputs();
    float sum = 0.0f;
    unsigned count = 0;
    plane.each_tap(corner, [&](unsigned y, unsigned x) {
        if (plane.contains(y, x)) sum += load<1>(input, first + y * plane.across.input + x)[0];
        bool is_padded = is_padded_input(plane.down, y) && is_padded_input(plane.across, x);
        count += counts_padding ? is_padded : plane.contains(y, x);
    });
    store<1>(out, position, {sum / count});
}
