// The instructions of tensor cores, for 16-bit floats. They need compute capability 8.0.
//
// A warp holds a matrix in fragments of 8 by 8: lane `4 * row + pair` has two neighbours of that row.
// The PTX manual has the layouts, under "Matrix Fragments for mma.m16n8k16".

#pragma once

#include "support/data.cuh"

// The bits of an `f16` or a `bf16`.
using Half = unsigned short;
// The elements that one copy moves. As padding of a row, they spread eight rows over all banks.
constexpr unsigned CHUNK = 8;

extern __shared__ uint4 dynamic_shared[];

INLINE unsigned shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy a chunk into shared memory, or zeros, for which `from` is not read.
INLINE void copy_chunk(Half *to, const Half *from, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(is_there ? 16 : 0)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last.
INLINE void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the last few. Other threads need a barrier after that.
template <unsigned PENDING>
INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

struct Fragments {
    unsigned of[4];
};

// Four fragments, of which each eight lanes name the rows of one. Each may be turned over.
template <bool TURNS>
INLINE Fragments load_fragments(const Half *row) {
    Fragments all;
#define LOAD(how)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(all.of[0]), "=r"(all.of[1]), "=r"(all.of[2]), "=r"(all.of[3])      \
                 : "r"(shared_address(row))                                         \
                 : "memory")
    if constexpr (TURNS) {
        LOAD(".trans");
    } else {
        LOAD("");
    }
#undef LOAD
    return all;
}

// 16 rows by 16 steps of the shared axis, from a left operand.
template <unsigned STRIDE>
INLINE Fragments load_left(const Half (*rows)[STRIDE], unsigned row, unsigned step) {
    unsigned lane = threadIdx.x % WARP;
    return load_fragments<false>(&rows[row + lane % 16][step + lane / 16 * 8]);
}

// 16 steps by 16 columns, from a right operand with a row for each step, or else for each column.
template <bool BY_STEPS, unsigned STRIDE>
INLINE Fragments load_right(const Half (*rows)[STRIDE], unsigned step, unsigned column) {
    unsigned lane = threadIdx.x % WARP;
    if (BY_STEPS) return load_fragments<true>(&rows[step + lane % 16][column + lane / 16 * 8]);
    return load_fragments<false>(&rows[column + lane / 16 * 8 + lane % 8][step + lane / 8 % 2 * 8]);
}

// Adds their product to two blocks of 16 by 8 sums. A lane has two neighbours in the row `lane / 4`
// of each, and then the two that are 8 rows below.
template <Type TYPE>
INLINE void multiply_add(Quad &first, Quad &second, const Fragments &left, const Fragments &right) {
#define MMA(type, sums, at)                                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
        : "r"(left.of[0]), "r"(left.of[1]), "r"(left.of[2]), "r"(left.of[3]), "r"(right.of[at]), \
          "r"(right.of[at + 1]))
    if constexpr (TYPE == Type::F16) {
        MMA("f16", first, 0);
        MMA("f16", second, 2);
    } else {
        MMA("bf16", first, 0);
        MMA("bf16", second, 2);
    }
#undef MMA
}

// Copies tiles of ROWS by COLUMNS into shared memory, with zeros for what lies outside the matrix.
template <unsigned ROWS, unsigned COLUMNS, unsigned BLOCK>
INLINE void copy_tile(Half (*to)[COLUMNS + CHUNK], const Half *corner, unsigned stride, int rows,
                      int columns) {
    constexpr unsigned ACROSS = COLUMNS / CHUNK, ROWS_AT_ONCE = BLOCK / ACROSS;
    const int first = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK;
    EACH(i, (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE) {
        const int row = first + i * ROWS_AT_ONCE;
        if (ROWS % ROWS_AT_ONCE != 0 && row >= int(ROWS)) return;
        copy_chunk(&to[row][column], corner + (row * stride + column), row < rows && column < columns);
    }
}
