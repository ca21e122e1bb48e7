// Conv for f16 and bf16 on tensor cores, along one or two axes.

#include "linalg/cuda/half_tiling.cuh"
#include "spatial/window.cuh"

// Reads the input as the matrix of conv.cu's `PatchReader`, with the channels in whole chunks. A
// thread gathers chunks of one column in registers, and neighbours read neighbouring pixels.
template <class T>
struct PatchReader {
    static constexpr bool BY_STEPS = false;
    static constexpr unsigned STEPS_AT_ONCE = T::BLOCK / T::COLUMNS * CHUNK;
    static constexpr unsigned CHUNKS = T::SLAB / STEPS_AT_ONCE;
    using Slab = Half[T::COLUMNS][T::SLAB + CHUNK];
    const unsigned step = threadIdx.x / T::COLUMNS * CHUNK, column = threadIdx.x % T::COLUMNS;
    const Images &images;
    Corner corner;
    unsigned first, k;
    Half gathered[CHUNKS][CHUNK];

    // The last of the `size` columns stands in for any beyond it.
    INLINE PatchReader(const Images &images, Tile tile, unsigned size, unsigned k) : images(images), k(k) {
        corner = images.plane.corner(min(tile.left + column, size - 1));
        first = images.group(corner.plane, tile.matrix);
    }

    INLINE void start(Slab &, int left) {
        const Plane &plane = images.plane;
        const Half *data = reinterpret_cast<const Half *>(images.data.address);
        EACH(i, CHUNKS) {
            const int own = step + i * STEPS_AT_ONCE;
            auto [tap, chunk] = images.chunks.divide((k + own) / CHUNK);
            auto [down, across] = plane.across.taps.divide(tap);
            unsigned y = corner.y + down * plane.down.dilation;
            unsigned x = corner.x + across * plane.across.dilation;
            int count = own < left && plane.contains(y, x) ? images.channels - CHUNK * chunk : 0;
            unsigned at = first + CHUNK * chunk * plane.inputs() + y * plane.across.input + x;
            EACH(j, CHUNK) gathered[i][j] = int(j) < count ? data[at + j * plane.inputs()] : 0;
        }
        k += T::SLAB;
    }

    INLINE void land(Slab &slab) {
        EACH(i, CHUNKS) {
            unsigned words[CHUNK / 2];
            EACH(j, CHUNK / 2) words[j] = gathered[i][2 * j] | gathered[i][2 * j + 1] << 16;
            Half *to = &slab[column][step + i * STEPS_AT_ONCE];
            write_words<CHUNK / 2>(words, reinterpret_cast<unsigned *>(to));
        }
    }
};

// The weights have a row for each filter.
template <class T>
INLINE void convolve(const Images &images, MatrixOf<Half> weights, const Sizes &sizes,
                     const Epilogue &epilogue) {
    Tile tile = tile_of_block<T::ROWS, T::COLUMNS>(sizes.m, sizes.n);
    weights.data += (tile.matrix * sizes.m + tile.top) * weights.stride + sizes.begin();
    multiply<T>(LeftReader<T>{weights.data, weights.stride, int(sizes.m - tile.top)},
                PatchReader<T>(images, tile, sizes.n, sizes.begin()), images.data.type, tile, sizes,
                epilogue);
}

#define CONV(T, BLOCKS)                                                               \
    KERNEL __launch_bounds__(T::BLOCK, BLOCKS)                                        \
    T##Tiles(Images images, MatrixOf<Half> weights, Sizes sizes, Epilogue epilogue) { \
        convolve<T>(images, weights, sizes, epilogue);                                \
    }
FOR_EACH_TILING(CONV)
