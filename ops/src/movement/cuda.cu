// Moves elements of any size to other places. Where a kernel takes `quads`, the host has seen to it that no quad
// spans two rows.

#include "support/data.cuh"

// The elements that a walk visits from `first` on. A step backwards wraps.
KERNEL Copy(Data input, Data out, unsigned len, unsigned quads, unsigned first, Walk walk) {
    with_elements(len, quads, [&](auto width, unsigned at) {
        move<width.LANES>(input, first + walk.offsets(at).first, out, at, walk.axes[0].step.first);
    });
}

constexpr unsigned TILE = 32;

// Matrices of the output whose columns are contiguous in the input, `step` apart. A block turns a
// tile over in shared memory, so that a warp both reads and writes neighbouring elements.
template <class T>
INLINE void transpose(const T *input, T *out, unsigned rows, unsigned columns, unsigned step,
                      unsigned first, const Walk &matrices) {
    __shared__ T tile[TILE][TILE + 1];  // the padding spreads a column over all banks
    auto [matrix, top, left] = tile_of_block<TILE, TILE>(rows, columns);
    first += matrices.offsets(matrix).first;
    out += matrix * rows * columns;

    unsigned lane = threadIdx.x % TILE;
    EACH(turn, TILE * TILE / THREADS) {
        unsigned i = threadIdx.x / TILE + turn * (THREADS / TILE), row = top + lane;
        if (row < rows && left + i < columns) tile[lane][i] = input[first + (left + i) * step + row];
    }
    __syncthreads();
    EACH(turn, TILE * TILE / THREADS) {
        unsigned i = threadIdx.x / TILE + turn * (THREADS / TILE), column = left + lane;
        if (top + i < rows && column < columns) out[(top + i) * columns + column] = tile[i][lane];
    }
}

#define TRANSPOSE(SIZE, T)                                                                   \
    KERNEL Transpose##SIZE(Data input, Data out, unsigned rows, unsigned columns,            \
                           unsigned step, unsigned first, Walk matrices) {                   \
        transpose(input.at<T>(0), out.at<T>(0), rows, columns, step, first, matrices);       \
    }

TRANSPOSE(2, unsigned short)
TRANSPOSE(4, unsigned)

// An input whose rows of `width` go to the output's rows from `column` on.
struct Part {
    Data data;
    unsigned len, quads, column;
    Divisor width;
};

struct Parts {
    Part all[8];
};

// Each row of the grid copies one part.
KERNEL Concat(Parts parts, Data out, unsigned out_width) {
    const Part &part = parts.all[blockIdx.y];
    with_elements(part.len, part.quads, [&](auto width, unsigned at) {
        auto [row, column] = part.width.divide(at);
        move<width.LANES>(part.data, at, out, row * out_width + part.column + column);
    });
}

// From each block of `size` slices of `width` elements, picks `count` for a block of `out_size`.
struct Picks {
    Divisor width, count;
    unsigned size, out_size;
};

template <unsigned N>
struct Indices {
    unsigned all[N];
};

template <class Index>
INLINE void gather(Data input, Data out, unsigned len, unsigned quads, const Picks &picks,
                   Index index) {
    with_elements(len, quads, [&](auto width, unsigned at) {
        auto [slice, column] = picks.width.divide(at);
        auto [block, pick] = picks.count.divide(slice);
        unsigned from = (block * picks.size + index(pick)) * picks.width.value;
        unsigned to = (block * picks.out_size + pick) * picks.width.value;
        move<width.LANES>(input, from + column, out, to + column);
    });
}

// The indices come with the launch, once the host has checked them.
#define GATHER(N)                                                                         \
    KERNEL Gather##N(Data input, Data out, unsigned len, unsigned quads, Picks picks,     \
                     Indices<N> indices) {                                                \
        gather(input, out, len, quads, picks, [&](unsigned i) { return indices.all[i]; }); \
    }

GATHER(128)
GATHER(1000)

// They are on the device. One that is out of range counts as the last.
KERNEL Take(Data input, Data out, unsigned len, unsigned quads, Picks picks, const unsigned *indices) {
    gather(input, out, len, quads, picks, [&](unsigned i) { return min(indices[i], picks.size - 1); });
}

// The first walk is over the condition and `x`, and the second over `y`.
KERNEL Where(Data condition, Data x, Data y, Data out, unsigned len, Walk first, Walk second) {
    unsigned at = thread_index();
    if (at >= len) return;
    Offsets from = first.offsets(at);
    bool takes_x = *condition.at<unsigned char>(from.first);
    store_bits(out, at, takes_x ? load_bits(x, from.second) : load_bits(y, second.offsets(at).first));
}
