// Attention for f32, whose scores never leave the multiprocessor.
//
// A block takes some queries of one head and some columns of the values, and goes through the keys
// a tile at a time. For each query it keeps the greatest score so far, and sums that are relative to
// it; when the greatest grows, the sums shrink to match. Half a warp shares four queries.

#include "fused/attention.cuh"

constexpr unsigned BLOCK = 128, QUERIES = 32, KEYS = 64, DEPTH = 32;
constexpr unsigned LANES = 16, OWN_QUERIES = QUERIES * LANES / BLOCK, OWN_KEYS = KEYS / LANES;

// A tile of an operand on its way to shared memory, with zeros for what lies outside.
template <unsigned ROWS, unsigned COLUMNS>
struct Fetched {
    static constexpr unsigned ROWS_AT_ONCE = BLOCK / (COLUMNS / 4), QUADS = ROWS / ROWS_AT_ONCE;
    const unsigned row = threadIdx.x / (COLUMNS / 4), column = threadIdx.x % (COLUMNS / 4) * 4;
    Quad quads[QUADS];

    INLINE Fetched(const Heads &from, Division head, unsigned top, unsigned rows, unsigned left,
                   unsigned columns) {
        EACH(i, QUADS) {
            unsigned at = top + row + i * ROWS_AT_ONCE;
            int count = at < rows ? columns - left - column : 0;
            unsigned first = from.offset(head, at, left + column);
            quads[i] = load_some(from.data.at<float>(0), first, count, from.column_step, from.is_aligned);
        }
    }

    INLINE void put(float (&tile)[ROWS][COLUMNS + 4], float factor = 1.0f) {
        EACH(i, QUADS) {
            EACH(j, 4) quads[i][j] *= factor;
            store(&tile[row + i * ROWS_AT_ONCE][column], quads[i]);
        }
    }
};

// The padding spreads the rows over the banks.
template <unsigned WIDTH>
struct alignas(16) Tiles {
    float q[QUERIES][DEPTH + 4], k[KEYS][DEPTH + 4], v[KEYS][WIDTH + 4], weights[QUERIES][KEYS + 4];
};

template <unsigned WIDTH>
struct Attention {
    static constexpr unsigned OWN_COLUMNS = WIDTH / LANES;
    const Job &job;
    Tiles<WIDTH> &tiles;
    const Tile tile = tile_of_block<QUERIES, WIDTH>(job.queries, job.width);
    const Division head = job.heads.divide(tile.matrix), shared = job.shared_head(head);
    const unsigned top = tile.top, left = tile.left;
    const unsigned row = threadIdx.x / LANES * OWN_QUERIES, lane = threadIdx.x % LANES;
    float scores[OWN_QUERIES][OWN_KEYS], greatest[OWN_QUERIES];
    // A total covers only this thread's keys.
    float totals[OWN_QUERIES] = {}, sums[OWN_QUERIES][OWN_COLUMNS] = {};

    // Sets the scores for the keys from `first` on. It passes a barrier even without any depth.
    INLINE void score(unsigned first) {
        EACH(i, OWN_QUERIES) EACH(j, OWN_KEYS) scores[i][j] = 0.0f;
        unsigned done = 0;
        ROLLED do {
            Fetched<QUERIES, DEPTH> q(job.q, head, top, job.queries, done, job.depth);
            Fetched<KEYS, DEPTH> k(job.k, shared, first, job.keys, done, job.depth);
            __syncthreads();
            q.put(tiles.q, job.scale);
            k.put(tiles.k);
            __syncthreads();
#pragma unroll 2
            for (unsigned at = 0; at < DEPTH; at += 4) {
                Quad queries[OWN_QUERIES], keys[OWN_KEYS];
                EACH(i, OWN_QUERIES) queries[i] = load<4>(&tiles.q[row + i][at]);
                EACH(j, OWN_KEYS) keys[j] = load<4>(&tiles.k[lane + j * LANES][at]);
                EACH(d, 4) EACH(i, OWN_QUERIES) EACH(j, OWN_KEYS) {
                    scores[i][j] += queries[i][d] * keys[j][d];
                }
            }
            done += DEPTH;
        } while (done < job.depth);
    }

    INLINE void mask(unsigned first) {
        job.adjust<OWN_QUERIES, OWN_KEYS>(
            head, [&](unsigned i) { return top + row + i; },
            [&](unsigned j) { return first + lane + j * LANES; },
            [&](unsigned i, unsigned j) -> float & { return scores[i][j]; });
    }

    INLINE void weigh() {
        EACH(i, OWN_QUERIES) {
            float most = minus_infinity();
            EACH(j, OWN_KEYS) most = fmaxf(most, scores[i][j]);
            Floats<2> raised = raise(greatest[i], across_lanes(most, LANES, Greatest()));
            const float shrink = raised[0], base = raised[1];
            totals[i] *= shrink;
            EACH(c, OWN_COLUMNS) sums[i][c] *= shrink;
            EACH(j, OWN_KEYS) {
                float weight = __expf(scores[i][j] - base);
                totals[i] += weight;
                tiles.weights[row + i][lane + j * LANES] = weight;
            }
        }
    }

    INLINE void add_values(unsigned count) {
        ROLLED for (unsigned first = 0; first < count; first += 8) EACH(half, 2) {
            unsigned at = first + 4 * half;
            Quad weights[OWN_QUERIES];
            EACH(i, OWN_QUERIES) weights[i] = load<4>(&tiles.weights[row + i][at]);
            EACH(j, 4) {
                auto values = load<OWN_COLUMNS>(&tiles.v[at + j][lane * OWN_COLUMNS]);
                EACH(i, OWN_QUERIES) EACH(c, OWN_COLUMNS) sums[i][c] += weights[i][j] * values[c];
            }
        }
    }

    INLINE void run() {
        EACH(i, OWN_QUERIES) greatest[i] = minus_infinity();
        ROLLED for (unsigned first = 0; first < job.keys; first += KEYS) {
            Fetched<KEYS, WIDTH> v(job.v, shared, first, job.keys, left, job.width);
            score(first);
            v.put(tiles.v);
            mask(first);
            weigh();
            __syncthreads();
            add_values(min(KEYS, job.keys - first));
        }
        EACH(i, OWN_QUERIES) {
            float total = across_lanes(totals[i], LANES, Plus());
            unsigned query = top + row + i, column = left + lane * OWN_COLUMNS;
            unsigned at = job.out.offset(head, query, column);
            EACH(c, OWN_COLUMNS) if (query < job.queries && column + c < job.width) {
                store<1>(job.out.data, at + c, {job.finish(sums[i][c], total, 1.0f / total)});
            }
        }
    }
};

#define ATTENTION(WIDTH)                                              \
    KERNEL __launch_bounds__(BLOCK, 3) Attention##WIDTH(Job job) {    \
        __shared__ Tiles<WIDTH> tiles;                                \
        Attention<WIDTH>{job, tiles}.run();                           \
    }

ATTENTION(32)
ATTENTION(64)
