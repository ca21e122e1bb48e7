// The core of matrix products and convolutions in f32: the other half of tiling.rs.
//
// A block computes one tile of the result, a slab of the shared axis at a time. While it multiplies
// one slab out of shared memory, the next is on its way to registers, and from there goes to a
// second buffer; so a slab costs one barrier. Each thread keeps a rectangle of sums in registers.
//
// A small tile has too few sums for a block. Its threads form several slices, each of which takes
// its own steps of every slab. At the end all sums pass through shared memory, where the slices are
// added in order, and from where a warp writes neighbouring elements.

#pragma once

#include "linalg/cuda/tile.cuh"

// The steps along the shared axis that a slice takes of each slab.
constexpr unsigned STEPS = 8;

// A thread has DOWN by ACROSS squares of 4 by 4 sums, spread evenly over the tile.
template <unsigned ROWS_, unsigned COLUMNS_, unsigned DOWN_, unsigned ACROSS_, unsigned SLICES_>
struct Tiling {
    static constexpr unsigned ROWS = ROWS_, COLUMNS = COLUMNS_, DOWN = DOWN_, ACROSS = ACROSS_;
    static constexpr unsigned SLICES = SLICES_, SLAB = STEPS * SLICES;
    static constexpr unsigned SLICE = ROWS * COLUMNS / (16 * DOWN * ACROSS), BLOCK = SLICE * SLICES;
};

using Large = Tiling<64, 128, 2, 2, 1>;
using Medium = Tiling<32, 64, 2, 1, 4>;
using Small = Tiling<16, 32, 1, 1, 8>;

// Declares a kernel for each tiling. Three blocks of large tiles keep a multiprocessor busy.
#define FOR_EACH_TILING(DECLARE) DECLARE(Large, 3) DECLARE(Medium, 2) DECLARE(Small, 2)

// A slab of an operand in shared memory. The padding spreads its columns over the banks.
template <class T, unsigned SIDE>
using Slab = float[T::SLAB][SIDE + 4];

// A reader brings slabs of one operand: `fetch` starts the loads of the next, with zeros for what
// lies outside, and `put` stores it. This one is for a matrix whose rows are the shared axis.
template <class T, unsigned SIDE>
struct RowReader {
    static constexpr unsigned ROWS_AT_ONCE = T::BLOCK / (SIDE / 4), QUADS = T::SLAB / ROWS_AT_ONCE;
    const unsigned row = threadIdx.x / (SIDE / 4), column = threadIdx.x % (SIDE / 4) * 4;
    const Matrix matrix;
    unsigned at;
    int columns_left;
    Quad quads[QUADS];

    // For the columns from `first` on, of `size`, and the rows from `top` on.
    INLINE RowReader(Matrix matrix, unsigned top, unsigned first, unsigned size) : matrix(matrix) {
        at = (top + row) * matrix.stride + first + column;
        columns_left = size - first - column;
    }

    INLINE void fetch(unsigned k, unsigned end) {
        EACH(i, QUADS) {
            int count = k + row + i * ROWS_AT_ONCE < end ? columns_left : 0;
            quads[i] = load_some(matrix.data, at, count, 1, matrix.is_aligned);
            at += ROWS_AT_ONCE * matrix.stride;
        }
    }

    INLINE void put(Slab<T, SIDE> &slab) {
        EACH(i, QUADS) store(&slab[row + i * ROWS_AT_ONCE][column], quads[i]);
    }
};

// Adds the products of one slice's steps to a thread's sums, which start at `row` and `column`.
template <class T>
INLINE void accumulate(const float (*left)[T::ROWS + 4], const float (*right)[T::COLUMNS + 4],
                       unsigned row, unsigned column, Quad (&sums)[4 * T::DOWN][T::ACROSS]) {
    EACH(step, STEPS) {
        Quad a[T::DOWN], b[T::ACROSS];
        EACH(i, T::DOWN) a[i] = load<4>(&left[step][row + i * (T::ROWS / T::DOWN)]);
        EACH(j, T::ACROSS) b[j] = load<4>(&right[step][column + j * (T::COLUMNS / T::ACROSS)]);
        EACH(i, 4 * T::DOWN) EACH(j, T::ACROSS) EACH(lane, 4) {
            sums[i][j][lane] += a[i / 4][i % 4] * b[j][lane];
        }
    }
}

template <class T, class Left, class Right>
INLINE void multiply(Left left, Right right, Tile tile, const Sizes &sizes,
                     const Epilogue &epilogue) {
    __shared__ union alignas(16) {
        struct {
            Slab<T, T::ROWS> left;
            Slab<T, T::COLUMNS> right;
        } buffers[2];
        float sums[T::SLICES][T::ROWS][T::COLUMNS];
    } shared;

    // A warp is 4 by 8 threads, whose loads of a step each take one pass over the banks.
    constexpr unsigned WARPS_ACROSS = T::COLUMNS / T::ACROSS / 32;
    unsigned slice = T::SLICES == 1 ? 0 : threadIdx.x / T::SLICE;
    unsigned warp = threadIdx.x % T::SLICE / WARP, lane = threadIdx.x % WARP;
    unsigned row = warp / WARPS_ACROSS * 16 + lane / 8 * 4;
    unsigned column = warp % WARPS_ACROSS * 32 + lane % 8 * 4;

    Quad sums[4 * T::DOWN][T::ACROSS] = {};
    unsigned k = sizes.begin(), end = sizes.end();
    left.fetch(k, end);
    right.fetch(k, end);
    ROLLED for (unsigned turn = 0; k < end; turn ^= 1) {
        auto &buffer = shared.buffers[turn];
        left.put(buffer.left);
        right.put(buffer.right);
        k += T::SLAB;
        left.fetch(k, end);
        right.fetch(k, end);
        __syncthreads();
        accumulate<T>(buffer.left + slice * STEPS, buffer.right + slice * STEPS, row, column, sums);
    }

    __syncthreads();
    EACH(i, 4 * T::DOWN) EACH(j, T::ACROSS) {
        float *to = shared.sums[slice][row + i / 4 * (T::ROWS / T::DOWN) + i % 4];
        store(to + column + j * (T::COLUMNS / T::ACROSS), sums[i][j]);
    }
    __syncthreads();
    if (epilogue.lanes >= 4) {
        write_tile<T, 4, T::DOWN * T::ACROSS>(shared.sums, tile, sizes, epilogue);
    } else {
        write_tile<T, 1, 1>(shared.sums, tile, sizes, epilogue);
    }
}
