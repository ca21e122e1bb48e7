// Conv along one or two axes: as a product for f32, and directly for any floats.

#include "linalg/cuda/tiling.cuh"
#include "spatial/window.cuh"

// Reads the input as a matrix that is never written out. It has a column for each output pixel of
// each image. Its rows are the taps, and within a tap the channels, filled up to whole quads; so
// a thread finds its place in the input once for four elements.
template <class T>
struct PatchReader {
    static constexpr unsigned ROWS_AT_ONCE = T::BLOCK / T::COLUMNS * 4;
    static constexpr unsigned QUADS = T::SLAB / ROWS_AT_ONCE;
    const unsigned row = T::BLOCK == T::COLUMNS ? 0 : threadIdx.x / T::COLUMNS * 4;
    const unsigned column = threadIdx.x % T::COLUMNS;
    const Images &images;
    Corner corner;
    unsigned first;
    Quad quads[QUADS];

    // The last of the `size` columns stands in for any beyond it.
    INLINE PatchReader(const Images &images, Tile tile, unsigned size) : images(images) {
        corner = images.plane.corner(min(tile.left + column, size - 1));
        first = images.group(corner.plane, tile.matrix);
    }

    INLINE void fetch(unsigned k, unsigned end) {
        const Plane &plane = images.plane;
        EACH(i, QUADS) {
            unsigned at = k + row + i * ROWS_AT_ONCE;
            auto [tap, quad] = images.chunks.divide(at / 4);
            auto [down, across] = plane.across.taps.divide(tap);
            unsigned y = corner.y + down * plane.down.dilation;
            unsigned x = corner.x + across * plane.across.dilation;
            int count = at < end && plane.contains(y, x) ? images.channels - 4 * quad : 0;
            unsigned offset = first + 4 * quad * plane.inputs() + y * plane.across.input + x;
            quads[i] = load_some(images.data.at<float>(0), offset, count, plane.inputs(), false);
        }
    }

    INLINE void put(Slab<T, T::COLUMNS> &slab) {
        EACH(i, QUADS) EACH(j, 4) slab[row + i * ROWS_AT_ONCE + j][column] = quads[i][j];
    }
};

// For each group, the weights have the rows of `PatchReader`'s matrix, and a column for each filter.
template <class T>
INLINE void convolve(const Images &images, Matrix weights, const Sizes &sizes,
                     const Epilogue &epilogue) {
    Tile tile = tile_of_block<T::ROWS, T::COLUMNS>(sizes.m, sizes.n);
    unsigned top = tile.matrix * sizes.k + sizes.begin();
    weights.is_aligned = true;
    multiply<T>(RowReader<T, T::ROWS>(weights, top, tile.top, sizes.m),
                PatchReader<T>(images, tile, sizes.n), tile, sizes, epilogue);
}

#define CONV(T, BLOCKS)                                                          \
    KERNEL __launch_bounds__(T::BLOCK, BLOCKS)                                   \
    T##Tiles(Images images, Matrix weights, Sizes sizes, Epilogue epilogue) {    \
        convolve<T>(images, weights, sizes, epilogue);                           \
    }
FOR_EACH_TILING(CONV)

// A thread for each output, with the weights as ONNX has them, in the input's type. `filters` are
// those of one group.
KERNEL Direct(Images images, Data weights, Divisor filters, Divisor all_filters,
              unsigned len, Epilogue epilogue) {
    unsigned position = thread_index();
    if (position >= len) return;
    const Plane &plane = images.plane;
    Corner corner = plane.corner(position);
    auto [image, filter] = all_filters.divide(corner.plane);
    const unsigned first = images.group(image, filters.divide(filter).quotient);
    const unsigned taps = images.channels * plane.down.taps.value * plane.across.taps.value;
    const unsigned first_weight = filter * taps;

    float sum = 0.0f;
    // With the size known, the loads of a row of taps can all be on their way.
    const auto add = [&](auto size, auto widen) {
        auto *input = images.data.at<decltype(size)>(first);
        auto *weight = weights.at<decltype(size)>(first_weight);
        ROLLED for (unsigned channel = 0; channel < images.channels; channel++) {
            plane.each_tap(corner, [&](unsigned y, unsigned x) {
                sum += widen(*weight++) * widen(plane.contains(y, x) ? input[y * plane.across.input + x] : 0);
            });
            input += plane.inputs();
        }
    };
    if (weights.type == Type::F32) {
        add(0.0f, [](float x) { return x; });
    } else if (weights.type == Type::F16) {
        add(static_cast<unsigned short>(0), [](unsigned short x) { return from_f16(x); });
    } else {
        add(static_cast<unsigned short>(0), [](unsigned x) { return __uint_as_float(x << 16); });
    }
    unsigned column = position - (corner.plane - image) * epilogue.width.value;
    epilogue.write<1>({sum}, epilogue.read<1>(filter, column));
}
