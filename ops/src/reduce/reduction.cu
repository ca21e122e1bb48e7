// The table of reduction.rs for floats: a team for each output.

#include "support/team.cuh"

struct Sum : Plus {
    INLINE static float start() { return 0.0f; }
    INLINE static float term(float x) { return x; }
    INLINE static float finish(float total, unsigned) { return total; }
};

struct L2 : Sum {
    INLINE static float term(float x) { return x * x; }
    INLINE static float finish(float total, unsigned) { return sqrtf(total); }
};

struct Max : Sum {
    INLINE static float start() { return minus_infinity(); }
    INLINE float operator()(float a, float b) const { return greater(a, b); }
};

struct Mean : Sum {
    INLINE static float finish(float total, unsigned count) { return count ? total / count : 0; }
};

template <class Fold, unsigned N>
INLINE float share_of(Data input, unsigned first, unsigned count, const Walk &reduced) {
    float total = Fold::start();
    SHARE(at, count, N) {
        auto x = load<N>(input, first + reduced.offsets(at).first);
        EACH(i, N) total = Fold()(total, Fold::term(x[i]));
    }
    return total;
}

// Makes `len` outputs of `count` elements each.
#define REDUCTION(Fold)                                                                       \
    KERNEL Reduce##Fold(Data input, Data out, unsigned len, unsigned count,                   \
                        unsigned in_quads, Walk kept, Walk reduced) {                         \
        unsigned output = team_index(), own = output < len ? count : 0;                       \
        unsigned first = kept.offsets(output).first;                                          \
        float total = in_quads ? share_of<Fold, 4>(input, first, own, reduced)                \
                               : share_of<Fold, 1>(input, first, own, reduced);               \
        total = across_team(total, Fold());                                                   \
        if (output >= len || threadIdx.x != 0) return;                                        \
        store<1>(out, output, {Fold::finish(total, count)});                                  \
    }

REDUCTION(L2)
REDUCTION(Max)
REDUCTION(Mean)
REDUCTION(Sum)
