// Batches of products of row-major matrices of f32.

#include "linalg/cuda/tiling.cuh"

// The reader for a matrix whose columns are the shared axis. It turns each slab over. Two
// neighbouring threads read one sector of a row, and a warp writes to all banks.
template <class T>
struct ColumnReader {
    static_assert(T::ROWS * T::SLAB == 4 * T::BLOCK);
    const unsigned row = threadIdx.x / 2 % T::ROWS;
    const unsigned column = threadIdx.x / 2 / T::ROWS * 8 + threadIdx.x % 2 * 4;
    const Matrix matrix;
    unsigned at;
    Quad quad;

    // For the rows from `first` to `last`. That one stands in for any beyond it.
    INLINE ColumnReader(Matrix matrix, unsigned first, unsigned last) : matrix(matrix) {
        at = min(first + row, last) * matrix.stride + column;
    }

    INLINE void fetch(unsigned k, unsigned end) {
        quad = load_some(matrix.data, at + k, end - k - column, 1, matrix.is_aligned);
    }

    INLINE void put(Slab<T, T::ROWS> &slab) { EACH(i, 4) slab[column + i][row] = quad[i]; }
};

template <class T>
INLINE void matmul(Matrix a, Matrix b, const Walk &batch, const Sizes &sizes,
                   const Epilogue &epilogue) {
    // The host promises it for large tiles, whose loop has no time to ask.
    if (T::SLICES == 1) a.is_aligned = b.is_aligned = true;
    Tile tile = tile_of_block<T::ROWS, T::COLUMNS>(sizes.m, sizes.n);
    Offsets operands = batch.offsets(tile.matrix);
    unsigned a_top = operands.first * sizes.m, b_top = operands.second * sizes.k + sizes.begin();
    multiply<T>(ColumnReader<T>(a, a_top + tile.top, a_top + sizes.m - 1),
                RowReader<T, T::COLUMNS>(b, b_top, tile.left, sizes.n), tile, sizes, epilogue);
}

#define MATMUL(T, BLOCKS)                                                        \
    KERNEL __launch_bounds__(T::BLOCK, BLOCKS)                                   \
    T##Tiles(Matrix a, Matrix b, Walk batch, Sizes sizes, Epilogue epilogue) {   \
        matmul<T>(a, b, batch, sizes, epilogue);                                 \
    }
FOR_EACH_TILING(MATMUL)

// Adds the results of `shares` shares of the shared axis in order, and finishes them.
KERNEL AddShares(const float *parts, unsigned shares, unsigned len, unsigned quads,
                 Divisor columns, Epilogue epilogue) {
    with_elements(len, quads, [&](auto width, unsigned position) {
        auto [row, column] = columns.divide(position);
        auto terms = epilogue.read<width.LANES>(row, column);
        auto sums = repeat<width.LANES>(0.0f);
#pragma unroll 4
        for (unsigned share = 0; share < shares; share++) {
            auto more = load<width.LANES>(parts + (share * len + terms.offset));
            EACH(i, width.LANES) sums[i] += more[i];
        }
        epilogue.write(sums, terms);
    });
}
