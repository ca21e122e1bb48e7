// What the kernels of attention are given: the other half of attention_cuda.rs.

#pragma once

#include "support/team.cuh"

// A matrix for each head. If it is aligned, its rows are contiguous and consist of whole 16 bytes.
struct Heads {
    Data data;
    unsigned batch_step, head_step, row_step, column_step, is_aligned;

    INLINE unsigned offset(Division head, unsigned row, unsigned column) const {
        unsigned matrix = head.quotient * batch_step + head.remainder * head_step;
        return matrix + row * row_step + column * column_step;
    }
};

// `k` has a row for each key. The data of the mask and of the condition may be null.
struct Job {
    Heads q, k, v, mask, condition, out;
    // All heads, and those that share one of `k` and `v`.
    Divisor heads, members;
    unsigned queries, keys, depth, width;
    float scale, replacement;
    unsigned when, clears_nan;

    INLINE Division shared_head(Division head) const {
        return {head.quotient, members.divide(head.remainder).quotient};
    }

    // Applies the condition and the mask to ROWS by COLUMNS scores, and hides the keys past the last.
    template <unsigned ROWS, unsigned COLUMNS, class Query, class Key, class Score>
    INLINE void adjust(Division head, Query query, Key key, Score score) const {
        const auto at = [&](const Heads &of, unsigned i, unsigned j) {
            return of.offset(head, min(query(i), queries - 1), min(key(j), keys - 1));
        };
        if (condition.data) {
            const auto *all = reinterpret_cast<const unsigned char *>(condition.data.address);
            EACH(i, ROWS) EACH(j, COLUMNS) {
                if ((all[at(condition, i, j)] != 0) == when) score(i, j) = replacement;
            }
        }
        if (mask.data && mask.data.type == Type::F32) {
            const auto *all = reinterpret_cast<const float *>(mask.data.address);
            EACH(i, ROWS) EACH(j, COLUMNS) score(i, j) += all[at(mask, i, j)];
        } else if (mask.data) {
            const auto *all = reinterpret_cast<const unsigned short *>(mask.data.address);
            EACH(i, ROWS) EACH(j, COLUMNS) {
                unsigned bits = all[at(mask, i, j)];
                score(i, j) += mask.data.type == Type::F16 ? from_f16(bits) : __uint_as_float(bits << 16);
            }
        }
        if (key(COLUMNS - 1) >= keys) {
            EACH(i, ROWS) EACH(j, COLUMNS) if (key(j) >= keys) score(i, j) = minus_infinity();
        }
    }

    // A weighted sum of values over the total of its weights, whose reciprocal is `factor`.
    INLINE float finish(float sum, float total, float factor) const {
        return keys == 0 || clears_nan && !(total > 0.0f) ? 0.0f : sum * factor;
    }
};

// Takes the greatest score of some further keys, and returns by what the earlier sums must shrink,
// and from what the new weights count. While every key is masked out, they must be 0 and not NaN.
INLINE Floats<2> raise(float &greatest, float most) {
    most = fmaxf(most, greatest);
    float base = most == minus_infinity() ? 0.0f : most, shrink = __expf(greatest - base);
    greatest = most;
    return {shrink, base};
}
