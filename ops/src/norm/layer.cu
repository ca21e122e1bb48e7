// LayerNormalization and RMSNormalization: a team for each row. `input` may be `out` itself.
//
// Each member keeps its first few loads in registers, which for a usual row are all of them.

#include "support/team.cuh"

constexpr unsigned KEPT = 4;

// A row of factors or biases, or with a step one for each row. The data of the biases may be null.
struct Parameter {
    Data data;
    unsigned row_step;
};

struct Job {
    Data input, out;
    Parameter scale, bias;
    unsigned rows, len, is_centred;
    float epsilon;
};

template <unsigned N>
INLINE void normalise(const Job &job) {
    const unsigned row = team_index(), own = row < job.rows ? job.len : 0, first = row * job.len;
    const unsigned start = threadIdx.x * N, step = blockDim.x * N;
    struct Loads {
        Raw<N> x, scale, bias;
    };
    const auto fetch_all = [&](unsigned at) {
        Loads all = {fetch<N>(job.input, first + at)};
        all.scale = fetch<N>(job.scale.data, row * job.scale.row_step + at);
        if (job.bias.data) all.bias = fetch<N>(job.bias.data, row * job.bias.row_step + at);
        return all;
    };
    Loads kept[KEPT] = {};
    Floats<N> xs[KEPT];
    EACH(i, KEPT) if (start + i * step < own) kept[i] = fetch_all(start + i * step);
    EACH(i, KEPT) xs[i] = widen(kept[i].x, job.input.type);
    const auto total = [&](auto term) {
        float sum = 0.0f;
        EACH(i, KEPT) if (start + i * step < own) EACH(j, N) sum += term(xs[i][j]);
        ROLLED for (unsigned at = start + KEPT * step; at < own; at += step) {
            auto x = load<N>(job.input, first + at);
            EACH(j, N) sum += term(x[j]);
        }
        return across_team(sum, Plus()) / job.len;
    };

    const float mean = job.is_centred ? total([](float x) { return x; }) : 0.0f;
    const float variance = total([&](float x) { return (x - mean) * (x - mean); });
    const float factor = 1.0f / sqrtf(variance + job.epsilon);
    const auto write = [&](unsigned at, Floats<N> x, const Loads &loads) {
        auto scales = widen(loads.scale, job.scale.data.type);
        auto biases = widen(loads.bias, job.bias.data.type);
        EACH(j, N) x[j] = (x[j] - mean) * factor * scales[j] + biases[j];
        store(job.out, first + at, x);
    };
    EACH(i, KEPT) if (start + i * step < own) write(start + i * step, xs[i], kept[i]);
    ROLLED for (unsigned at = start + KEPT * step; at < own; at += step) {
        Loads loads = fetch_all(at);
        write(at, widen(loads.x, job.input.type), loads);
    }
}

KERNEL Singly(Job job) { normalise<1>(job); }
KERNEL InQuads(Job job) { normalise<4>(job); }
