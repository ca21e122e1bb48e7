// Softmax and LogSoftmax for floats: a team for each of `lines` lines of `len` elements, which are
// `step` apart. `input` may be `out` itself.

#include "support/team.cuh"

template <unsigned N>
INLINE void softmax(Data input, Data out, unsigned lines, unsigned len, Divisor step,
                    bool is_log) {
    auto [block, column] = step.divide(team_index());
    unsigned own = team_index() < lines ? len : 0, first = block * len * step.value + column;
    auto place = [&](unsigned at) { return first + at * step.value; };

    // A NaN is lost here, but it reaches every result through the sum.
    float most = minus_infinity(), sum = 0.0f;
    SHARE(at, own, N) {
        auto x = load<N>(input, place(at));
        EACH(i, N) most = fmaxf(most, x[i]);
    }
    most = across_team(most, Greatest());
    SHARE(at, own, N) {
        auto x = load<N>(input, place(at));
        EACH(i, N) sum += expf(x[i] - most);
    }
    sum = across_team(sum, Plus());
    float by = is_log ? logf(sum) : 1.0f / sum;
    SHARE(at, own, N) {
        auto x = load<N>(input, place(at));
        EACH(i, N) x[i] = is_log ? x[i] - most - by : expf(x[i] - most) * by;
        store(out, place(at), x);
    }
}

#define SOFTMAX(name, N)                                                                     \
    KERNEL name(Data input, Data out, unsigned lines, unsigned len, Divisor step,            \
                unsigned is_log) {                                                           \
        softmax<N>(input, out, lines, len, step, is_log);                                    \
    }

SOFTMAX(Singly, 1)
SOFTMAX(InQuads, 4)
