// Quantising, dequantising, and products with quantised matrices: the other half of cuda.rs.

#include "support/team.cuh"

// Integers in the low `bits` bits of their elements. Where there are none, all are 0.
struct Codes {
    Data data;
    unsigned bits, is_signed;

    INLINE int operator[](unsigned at) const {
        if (!data) return 0;
        unsigned high = static_cast<unsigned>(load_bits(data, at)) << (32 - bits);
        return is_signed ? static_cast<int>(high) >> (32 - bits) : high >> (32 - bits);
    }

    // Rounds with ties to even, adds the zero point and saturates. NaN becomes the least.
    INLINE void set(unsigned at, float x, int zero) const {
        int low = is_signed ? -(1 << (bits - 1)) : 0, mask = (1 << bits) - 1;
        float clamped = fminf(fmaxf(x, low - zero), low + mask - zero);
        store_bits(data, at, (__float2int_rn(clamped) + zero) & mask);
    }
};

// Which scale and zero point each element has.
struct Groups {
    Divisor inner, size, block;
    unsigned steps[3];

    INLINE unsigned of(unsigned at) const {
        auto [line, within] = inner.divide(at);
        auto [outer, index] = size.divide(line);
        return outer * steps[0] + block.divide(index).quotient * steps[1] + within * steps[2];
    }
};

KERNEL Quantise(Data x, Data scales, Codes zeros, Codes out, unsigned len, Groups groups) {
    unsigned at = thread_index();
    if (at >= len) return;
    unsigned group = groups.of(at);
    out.set(at, load<1>(x, at)[0] / load<1>(scales, group)[0], zeros[group]);
}

KERNEL Dequantise(Codes x, Data scales, Codes zeros, Data out, unsigned len, Groups groups) {
    unsigned at = thread_index();
    if (at >= len) return;
    unsigned group = groups.of(at);
    store<1>(out, at, {(float(x[at]) - float(zeros[group])) * load<1>(scales, group)[0]});
}

// Each block gives the magnitudes of the least and of the greatest of its share, or 0.
KERNEL FindRanges(const float *x, unsigned len, float2 *ranges) {
    float below = 0.0f, above = 0.0f;
    ROLLED for (unsigned at = thread_index(); at < len; at += gridDim.x * THREADS) {
        below = fmaxf(below, -x[at]), above = fmaxf(above, x[at]);
    }
    float2 range = {across_team(below, Greatest()), across_team(above, Greatest())};
    if (threadIdx.x == 0) ranges[blockIdx.x] = range;
}

// There are no more ranges than a block has threads.
KERNEL QuantiseToRange(const float *x, unsigned len, const float2 *ranges, Codes out, float *its_scale,
                       Codes its_zero) {
    float2 range = threadIdx.x < gridDim.x ? ranges[threadIdx.x] : float2{};
    float below = across_team(range.x, Greatest()), above = across_team(range.y, Greatest());
    float scale = above + below == 0.0f ? 1.0f : (above + below) / 255.0f;
    int zero = __float2int_rn(fminf(fmaxf(below / scale, 0.0f), 255.0f));
    if (thread_index() == 0) *its_scale = scale, store_bits(its_zero.data, 0, zero);
    ROLLED for (unsigned at = thread_index(); at < len; at += gridDim.x * THREADS) {
        out.set(at, x[at] / scale, zero);
    }
}

// Matrices of bytes, whose *lines* are the rows of the left operand or the columns of the right one.
struct Operand {
    const unsigned char *bytes;
    Codes zeros;
    unsigned lines, line_step, step, is_signed, zero_count;

    // Four neighbours in a line, as signed bytes, with 0 beyond the matrix.
    INLINE int word(unsigned matrix, unsigned line, unsigned first, unsigned k) const {
        unsigned all = 0, start = matrix * lines * k + line * line_step, flip = is_signed ? 0 : 0x80;
        EACH(i, 4) if (line < lines && first + i < k) {
            all |= (bytes[start + (first + i) * step] ^ flip) << 8 * i;
        }
        return all;
    }

    // What stands for 0 in those.
    INLINE int zero(unsigned matrix, unsigned line) const {
        return zeros[(matrix * lines + line) % zero_count] - (is_signed ? 0 : 128);
    }
};

INLINE int add_products(int a, int b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// A thread has 4 by 4 of a tile's sums. The zero points come off at the end, by the lines' totals.
KERNEL MultiplyIntegers(Operand a, Operand b, Walk batch, unsigned k, int *out) {
    constexpr unsigned SIDE = 64, WORDS = 16, ONES = 0x01010101;
    __shared__ int left[WORDS][SIDE + 1], right[WORDS][SIDE + 1];
    const Tile tile = tile_of_block<SIDE, SIDE>(a.lines, b.lines);
    const Offsets matrices = batch.offsets(tile.matrix);
    const unsigned y = threadIdx.x / 16, x = threadIdx.x % 16;
    int sums[4][4] = {}, row_totals[4] = {}, column_totals[4] = {};
    ROLLED for (unsigned first = 0; first < k; first += 4 * WORDS) {
        __syncthreads();
        EACH(i, 4) {
            left[x][y + 16 * i] = a.word(matrices.first, tile.top + y + 16 * i, first + 4 * x, k);
            right[y][x + 16 * i] = b.word(matrices.second, tile.left + x + 16 * i, first + 4 * y, k);
        }
        __syncthreads();
        ROLLED for (unsigned word = 0; word < WORDS; word++) {
            int rows[4], columns[4];
            EACH(i, 4) {
                rows[i] = left[word][y + 16 * i], columns[i] = right[word][x + 16 * i];
                row_totals[i] = add_products(rows[i], ONES, row_totals[i]);
                column_totals[i] = add_products(columns[i], ONES, column_totals[i]);
            }
            EACH(i, 4) EACH(j, 4) sums[i][j] = add_products(rows[i], columns[j], sums[i][j]);
        }
    }
    unsigned row_zeros[4], column_zeros[4];
    EACH(i, 4) {
        row_zeros[i] = a.zero(matrices.first, min(tile.top + y + 16 * i, a.lines - 1));
        column_zeros[i] = b.zero(matrices.second, min(tile.left + x + 16 * i, b.lines - 1));
    }
    EACH(i, 4) EACH(j, 4) {
        unsigned row = tile.top + y + 16 * i, column = tile.left + x + 16 * j;
        unsigned sum = sums[i][j] - column_zeros[j] * row_totals[i] -
                       row_zeros[i] * (column_totals[j] - k * column_zeros[j]);
        if (row < a.lines && column < b.lines) out[(tile.matrix * a.lines + row) * b.lines + column] = sum;
    }
}

// The weights of `MatMulNBits`. Its zero points are floats, packed codes, or absent.
struct Blocks {
    const unsigned char *codes;
    Data scales, zeros;
    unsigned k, n, bits, block_shift, blocks, zero_bytes;

    // Eight neighbours in a column, from a multiple of 8 on.
    INLINE Floats<8> weights(unsigned column, unsigned first) const {
        const unsigned block = first >> block_shift, group = column * blocks + block, mask = (1 << bits) - 1;
        float zero = 1 << (bits - 1), scale = load<1>(scales, group)[0];
        if (zeros && zeros.is_float()) {
            zero = load<1>(zeros, group)[0];
        } else if (zeros) {
            zero = *zeros.at<unsigned char>(column * zero_bytes + block * bits / 8) >> block * bits % 8 & mask;
        }
        const unsigned char *from = codes + ((column * blocks << (block_shift - 3)) + first / 8) * bits;
        unsigned words[2] = {};
        if (bits == 2) words[0] = *reinterpret_cast<const unsigned short *>(from);
        if (bits == 4) read_words<1>(reinterpret_cast<const unsigned *>(from), words);
        if (bits == 8) read_words<2>(reinterpret_cast<const unsigned *>(from), words);
        unsigned long long all = words[0] | static_cast<unsigned long long>(words[1]) << 32;
        Floats<8> eight;
        EACH(i, 8) eight[i] = (float(static_cast<unsigned>(all >> i * bits) & mask) - zero) * scale;
        return eight;
    }
};

// Writes the weights as a matrix whose rows have `stride` elements, with zeros after the columns.
KERNEL Unpack(Blocks b, Data out, Divisor stride) {
    auto [eighth, column] = stride.divide(thread_index());
    if (8 * eighth >= b.k) return;
    Floats<8> eight = column < b.n ? b.weights(column, 8 * eighth) : repeat<8>(0.0f);
    EACH(i, 8) if (8 * eighth + i < b.k) store<1>(out, (8 * eighth + i) * stride.value + column, {eight[i]});
}

// A warp for each element of the result. The rows of `a` are whole eights, and aligned.
KERNEL MultiplyFewRows(Data a, Blocks b, Data bias, Data out) {
    const unsigned column = thread_index() / WARP, row = blockIdx.y, lane = threadIdx.x % WARP;
    if (column >= b.n) return;
    float sum = 0.0f;
    ROLLED for (unsigned first = 8 * lane; first < b.k; first += 8 * WARP) {
        Floats<8> x = load<8>(a, row * b.k + first), weights = b.weights(column, first);
        EACH(i, 8) sum += x[i] * weights[i];
    }
    sum = across_lanes(sum, WARP, Plus());
    if (lane == 0) store<1>(out, row * b.n + column, {bias ? sum + load<1>(bias, column)[0] : sum});
}
