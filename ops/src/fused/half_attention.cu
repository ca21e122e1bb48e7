// Attention for f16 and bf16 on tensor cores, by the method of attention.cu.
//
// A warp takes 16 queries. Its scores become the left operand of the second product without leaving
// their registers. The next keys and values arrive while it works. All operands must be aligned.

#include "fused/attention.cuh"
#include "support/tensor_cores.cuh"

constexpr unsigned BLOCK = 128, QUERIES = 64, KEYS = 64;

// The depth and the width are at most SIZE.
template <unsigned SIZE>
struct Tiles {
    Half q[QUERIES][SIZE + CHUNK], k[2][KEYS][SIZE + CHUNK], v[2][KEYS][SIZE + CHUNK];
};

template <unsigned SIZE, Type TYPE>
INLINE void attend(const Job &job) {
    Tiles<SIZE> &tiles = *reinterpret_cast<Tiles<SIZE> *>(dynamic_shared);
    const Tile tile = tile_of_block<QUERIES, SIZE>(job.queries, job.width);
    const Division head = job.heads.divide(tile.matrix), shared = job.shared_head(head);
    const unsigned lane = threadIdx.x % WARP, row = threadIdx.x / WARP * 16;
    const auto start = [&](unsigned first, unsigned turn) {
        const int keys = job.keys - first;
        const Half *k = job.k.data.at<Half>(job.k.offset(shared, first, 0));
        const Half *v = job.v.data.at<Half>(job.v.offset(shared, first, 0));
        copy_tile<KEYS, SIZE, BLOCK>(tiles.k[turn], k, job.k.row_step, keys, job.depth);
        copy_tile<KEYS, SIZE, BLOCK>(tiles.v[turn], v, job.v.row_step, keys, job.width);
    };
    const Half *q = job.q.data.at<Half>(job.q.offset(head, tile.top, 0));
    copy_tile<QUERIES, SIZE, BLOCK>(tiles.q, q, job.q.row_step, job.queries - tile.top, job.depth);
    start(0, 0);
    group_copies();

    // A lane has two queries. Its totals cover only its own keys.
    const auto query = [&](unsigned i) { return tile.top + row + lane / 4 + 8 * i; };
    float greatest[2] = {minus_infinity(), minus_infinity()}, totals[2] = {};
    Quad sums[SIZE / 8] = {};
    ROLLED for (unsigned first = 0, turn = 0; first < job.keys; first += KEYS, turn ^= 1) {
        await_copies<0>();
        __syncthreads();
        if (first + KEYS < job.keys) start(first + KEYS, turn ^ 1);
        group_copies();
        if (tile.top + row >= job.queries) continue;

        Quad scores[KEYS / 8] = {};
        EACH(step, SIZE / 16) {
            const Fragments queries = load_left(tiles.q, row, 16 * step);
            EACH(j, KEYS / 16) {
                const Fragments keys = load_right<false>(tiles.k[turn], 16 * step, 16 * j);
                multiply_add<TYPE>(scores[2 * j], scores[2 * j + 1], queries, keys);
            }
        }
        const auto score = [&](unsigned i, unsigned j) -> float & { return scores[j / 2][2 * i + j % 2]; };
        const auto key = [&](unsigned j) { return first + j / 2 * 8 + lane % 4 * 2 + j % 2; };
        EACH(i, 2) EACH(j, KEYS / 4) score(i, j) *= job.scale;
        job.adjust<2, KEYS / 4>(head, query, key, score);
        EACH(i, 2) {
            float most = minus_infinity();
            EACH(j, KEYS / 4) most = fmaxf(most, score(i, j));
            Floats<2> raised = raise(greatest[i], across_lanes(most, 4, Greatest()));
            totals[i] *= raised[0];
            EACH(c, SIZE / 8) EACH(j, 2) sums[c][2 * i + j] *= raised[0];
            EACH(j, KEYS / 4) totals[i] += score(i, j) = __expf(score(i, j) - raised[1]);
        }
        EACH(step, KEYS / 16) {
            Fragments weights;
            EACH(i, 4) {
                Quad &own = scores[2 * step + i / 2];
                weights.of[i] = pair(own[i % 2 * 2], own[i % 2 * 2 + 1], TYPE);
            }
            EACH(c, SIZE / 16) {
                const Fragments values = load_right<true>(tiles.v[turn], 16 * step, 16 * c);
                multiply_add<TYPE>(sums[2 * c], sums[2 * c + 1], weights, values);
            }
        }
    }

    EACH(i, 2) {
        const float total = across_lanes(totals[i], 4, Plus()), factor = 1.0f / total;
        EACH(c, SIZE / 8) {
            const unsigned column = 8 * c + lane % 4 * 2;
            if (query(i) >= job.queries || column >= job.width) continue;
            *job.out.data.at<unsigned>(job.out.offset(head, query(i), column)) =
                pair(job.finish(sums[c][2 * i], total, factor),
                     job.finish(sums[c][2 * i + 1], total, factor), TYPE);
        }
    }
}

#define ATTENTION(SIZE)                                                                              \
    KERNEL __launch_bounds__(BLOCK) F16Attention##SIZE(Job job) { attend<SIZE, Type::F16>(job); }    \
    KERNEL __launch_bounds__(BLOCK) BF16Attention##SIZE(Job job) { attend<SIZE, Type::BF16>(job); }

ATTENTION(32)
ATTENTION(64)
ATTENTION(128)
