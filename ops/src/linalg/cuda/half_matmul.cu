// Batches of products of aligned row-major matrices of f16 or bf16.

#include "linalg/cuda/half_tiling.cuh"

// The reader for a matrix whose rows are the shared axis.
template <class T>
struct RightReader {
    static constexpr bool BY_STEPS = true;
    using Slab = Half[T::SLAB][T::COLUMNS + CHUNK];
    const Half *corner;
    const unsigned stride;
    const int columns;

    INLINE void start(Slab &slab, int left) {
        copy_tile<T::SLAB, T::COLUMNS, T::BLOCK>(slab, corner, stride, left, columns);
        corner += T::SLAB * size_t(stride);
    }

    INLINE void land(Slab &) {}
};

template <class T>
INLINE void matmul(MatrixOf<Half> a, MatrixOf<Half> b, const Walk &batch, Type type,
                   const Sizes &sizes, const Epilogue &epilogue) {
    Tile tile = tile_of_block<T::ROWS, T::COLUMNS>(sizes.m, sizes.n);
    Offsets operands = batch.offsets(tile.matrix);
    a.data += (operands.first * sizes.m + tile.top) * a.stride + sizes.begin();
    b.data += (operands.second * sizes.k + sizes.begin()) * b.stride + tile.left;
    multiply<T>(LeftReader<T>{a.data, a.stride, int(sizes.m - tile.top)},
                RightReader<T>{b.data, b.stride, int(sizes.n - tile.left)}, type, tile, sizes,
                epilogue);
}

#define MATMUL(T, BLOCKS)                                                                    \
    KERNEL __launch_bounds__(T::BLOCK, BLOCKS)                                               \
    T##Tiles(MatrixOf<Half> a, MatrixOf<Half> b, Walk batch, Sizes sizes, Epilogue epilogue, \
             Type type) {                                                                    \
        matmul<T>(a, b, batch, type, sizes, epilogue);                                       \
    }
FOR_EACH_TILING(MATMUL)
