// What the products with and without tensor cores share: their sizes, and writing a finished tile.

#pragma once

#include "linalg/cuda/epilogue.cuh"

// Products of `m` by `k` with `k` by `n`, which have `len` elements in all. Each row of the grid
// takes `share` of the shared axis, and writes a whole result of its own.
struct Sizes {
    unsigned m, k, n, share, len;

    INLINE unsigned begin() const { return blockIdx.y * share; }
    INLINE unsigned end() const { return min(k, begin() + share); }
};

// A matrix whose rows are `stride` apart. If it is aligned, each row starts at a multiple of 16
// bytes, and the rest of its last 16 may be read.
template <class Element>
struct MatrixOf {
    const Element *data;
    unsigned stride, is_aligned;
};
using Matrix = MatrixOf<float>;

// Adds up the slices and writes the tile, N elements at a time and BATCH times that between waits.
template <class T, unsigned N, unsigned BATCH, unsigned STRIDE>
INLINE void write_tile(const float (&sums)[T::SLICES][T::ROWS][STRIDE], Tile tile,
                       const Sizes &sizes, const Epilogue &epilogue) {
    constexpr unsigned ROWS_AT_ONCE = T::BLOCK / (T::COLUMNS / N);
    unsigned column = threadIdx.x % (T::COLUMNS / N) * N, rows = min(T::ROWS, sizes.m - tile.top);
    unsigned first = threadIdx.x / (T::COLUMNS / N), top = tile.matrix * sizes.m + tile.top;
    if (tile.left + column >= sizes.n) return;
    ROLLED for (; first < rows; first += BATCH * ROWS_AT_ONCE) {
        Epilogue::Terms<N> terms[BATCH];
        EACH(i, BATCH) {
            unsigned row = min(first + i * ROWS_AT_ONCE, rows - 1);
            terms[i] = epilogue.read<N>(top + row, tile.left + column);
        }
        EACH(i, BATCH) {
            unsigned row = first + i * ROWS_AT_ONCE;
            if (row >= rows) return;
            Floats<N> total = load<N>(&sums[0][row][column]);
            EACH(slice, T::SLICES) if (slice > 0) {
                Floats<N> more = load<N>(&sums[slice][row][column]);
                EACH(lane, N) total[lane] += more[lane];
            }
            epilogue.write(total, terms[i], blockIdx.y * sizes.len);
        }
    }
}
