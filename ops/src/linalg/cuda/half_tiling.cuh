// The core of matrix products and convolutions on tensor cores: the other half of tiling.rs.
//
// A block computes one tile of the result, a slab of the shared axis at a time. Several slabs are on
// their way into shared memory while it multiplies one, and a slab costs one barrier. Each warp keeps
// a rectangle of sums, in f32. In a small tile the warps form slices, as in tiling.cuh.

#pragma once

#include "linalg/cuda/tile.cuh"
#include "support/tensor_cores.cuh"

// A slice has DOWN by ACROSS warps.
template <unsigned ROWS_, unsigned COLUMNS_, unsigned SLAB_, unsigned DOWN_, unsigned ACROSS_,
          unsigned SLICES_, unsigned STAGES_>
struct Tiling {
    static constexpr unsigned ROWS = ROWS_, COLUMNS = COLUMNS_, SLAB = SLAB_, STAGES = STAGES_;
    static constexpr unsigned DOWN = DOWN_, ACROSS = ACROSS_, SLICES = SLICES_;
    static constexpr unsigned BLOCK = WARP * DOWN * ACROSS * SLICES;
};

using Large = Tiling<128, 128, 32, 2, 2, 1, 4>;
using Medium = Tiling<64, 64, 64, 2, 2, 1, 3>;
using Small = Tiling<32, 32, 128, 1, 1, 4, 4>;
using Thin = Tiling<16, 32, 128, 1, 1, 4, 4>;
// Each with the number of its blocks for which a multiprocessor must have registers.
#define FOR_EACH_TILING(DECLARE) DECLARE(Large, 2) DECLARE(Medium, 3) DECLARE(Small, 2) DECLARE(Thin, 2)

// A reader brings the slabs of one operand, in order. `start` begins on the next, which has `left`
// steps up to the end of the share, and it is there after `land` and the wait for this thread's copies.

// For a matrix whose columns are the shared axis.
template <class T>
struct LeftReader {
    using Slab = Half[T::ROWS][T::SLAB + CHUNK];
    const Half *corner;
    const unsigned stride;
    const int rows;

    INLINE void start(Slab &slab, int left) {
        copy_tile<T::ROWS, T::SLAB, T::BLOCK>(slab, corner, stride, rows, left);
        corner += T::SLAB;
    }
};

template <class T, Type TYPE, bool BY_STEPS, class LeftSlab, class RightSlab, class Sums>
INLINE void accumulate(const LeftSlab &left, const RightSlab &right, unsigned slice, unsigned row,
                       unsigned column, Sums &sums) {
    constexpr unsigned HIGH = T::ROWS / T::DOWN / 16, WIDE = T::COLUMNS / T::ACROSS / 16;
    EACH(turn, T::SLAB / T::SLICES / 16) {
        const unsigned step = (turn * T::SLICES + slice) * 16;
        Fragments a[HIGH], b[WIDE];
        EACH(i, HIGH) a[i] = load_left(left, row + 16 * i, step);
        EACH(j, WIDE) b[j] = load_right<BY_STEPS>(right, step, column + 16 * j);
        EACH(i, HIGH) EACH(j, WIDE) multiply_add<TYPE>(sums[i][2 * j], sums[i][2 * j + 1], a[i], b[j]);
    }
}

template <class T, class Right>
INLINE void multiply(LeftReader<T> left, Right right, Type type, Tile tile, const Sizes &sizes,
                     const Epilogue &epilogue) {
    union Shared {
        struct {
            typename LeftReader<T>::Slab left;
            typename Right::Slab right;
        } stages[T::STAGES];
        float sums[T::SLICES][T::ROWS][T::COLUMNS + CHUNK];
    };
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared);

    constexpr unsigned HIGH = T::ROWS / T::DOWN / 16, WIDE = T::COLUMNS / T::ACROSS / 8;
    const unsigned warp = threadIdx.x / WARP, slice = warp / (T::DOWN * T::ACROSS);
    const unsigned row = warp / T::ACROSS % T::DOWN * HIGH * 16, column = warp % T::ACROSS * WIDE * 8;
    Quad sums[HIGH][WIDE] = {};

    // The first turns only start slabs, and the last only multiply.
    const int steps = sizes.end() - sizes.begin();
    int unstarted = steps;
    ROLLED for (unsigned stage = 0; stage < T::STAGES - 1; stage++, unstarted -= T::SLAB) {
        if (unstarted > 0) {
            left.start(shared.stages[stage].left, unstarted);
            right.start(shared.stages[stage].right, unstarted);
            right.land(shared.stages[stage].right);
        }
        group_copies();
    }
    unsigned stage = 0, free = T::STAGES - 1;
    ROLLED for (int done = 0; done < steps; done += T::SLAB, unstarted -= T::SLAB) {
        await_copies<T::STAGES - 2>();
        __syncthreads();
        if (unstarted > 0) {
            left.start(shared.stages[free].left, unstarted);
            right.start(shared.stages[free].right, unstarted);
        }
        group_copies();
        const auto &[a, b] = shared.stages[stage];
        if (type == Type::F16) {
            accumulate<T, Type::F16, Right::BY_STEPS>(a, b, slice, row, column, sums);
        } else {
            accumulate<T, Type::BF16, Right::BY_STEPS>(a, b, slice, row, column, sums);
        }
        if (unstarted > 0) right.land(shared.stages[free].right);
        free = stage;
        stage = stage + 1 == T::STAGES ? 0 : stage + 1;
    }

    __syncthreads();
    const unsigned lane = threadIdx.x % WARP;
    EACH(i, HIGH) EACH(j, WIDE) EACH(half, 2) {
        float *to = shared.sums[slice][row + 16 * i + 8 * half + lane / 4] + column + 8 * j;
        reinterpret_cast<float2 *>(to)[lane % 4] = {sums[i][j][2 * half], sums[i][j][2 * half + 1]};
    }
    __syncthreads();
    if (epilogue.lanes == 8) {
        write_tile<T, 8, T::ROWS * T::COLUMNS >= 16 * T::BLOCK ? 2 : 1>(shared.sums, tile, sizes, epilogue);
    } else {
        // With a larger batch, NVRTC 11.8 never ends.
        write_tile<T, 1, 1>(shared.sums, tile, sizes, epilogue);
    }
}
