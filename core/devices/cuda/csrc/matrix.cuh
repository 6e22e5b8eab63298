// Multiplies rows of activations by the transpose of a matrix, which is read where it lies and as it is stored.
//
// A warp takes 16 columns. The depth is cut into runs of 32 values, and each quarter of a line unpacks one run of two
// columns at a time, straight into the registers that the tensor cores read.

#pragma once
#include "block.cuh"

// `bits` is 16 for plain weights. Others are affine: a group of weights has a scale and a bias.
struct Matrix {
    const unsigned* weight;
    const Half *scales, *biases, *bias;
    int bits, group, num_columns, depth;
};

template <int BITS> struct Run {
    unsigned words[BITS], scale, bias;

    __device__ void load(const Matrix& matrix, size_t column, int run) {
        const size_t at = column * (matrix.depth / 32) + run;
        #pragma unroll
        for (int i = 0; i < BITS; i += BITS % 4 ? 1 : 4) {
            if constexpr (BITS % 4) words[i] = matrix.weight[BITS * at + i];
            else stream(words + i, matrix.weight + BITS * at + i);
        }
        // A group has one, two or four runs.
        if (BITS < 16) scale = matrix.scales[at >> matrix.group / 64].bits, bias = matrix.biases[at >> matrix.group / 64].bits;
    }

    __device__ unsigned level(int number) const {
        const int word = number * BITS / 32, shift = number * BITS % 32;
        const unsigned rest = shift + BITS > 32 ? words[word + 1] << (32 - shift) : 0;
        return (words[word] >> shift | rest) & ((1 << BITS) - 1);
    }

    // At 4 bits a pair is two weights that lie four apart, since one mask takes both. Put under the exponent of
    // `offset`, they are floats with no conversion.
    __device__ unsigned pair(int i) const {
        if constexpr (BITS == 16) return words[i];
        constexpr unsigned BOTH = 0x10001, OFFSET = (TYPE[0] == 'b' ? 0x4300 : 0x6400) * BOTH;
        constexpr unsigned ONE = (TYPE[0] == 'b' ? 0x3f80 : 0x3c00) * BOTH, SIGN = 0x8000 * BOTH;
        const unsigned levels = BITS == 4 ? multiply_add(words[i / 4] >> i % 4 * 4 & 15 * BOTH | OFFSET, ONE, OFFSET | SIGN)
                                          : pack(level(2 * i), level(2 * i + 1));
        return multiply_add(levels, scale * BOTH, bias * BOTH);
    }
};

// The results for GROUPS groups of eight rows, laid out as `mma` gives them. `squares` has each row's sum of squares.
template <int GROUPS> struct Sums { float values[GROUPS][4] = {}, squares[GROUPS][4] = {}; };

// Some rows of activations. With a `norm`, they are multiplied by it, and their squares are summed first.
struct Rows {
    const Half *x, *norm;
    int count;
};

// Adds the share of every `stride`th run from `first_run`, for the columns from `first_column` that lie before `end`.
template <int BITS, int GROUPS>
__device__ void accumulate(Sums<GROUPS>& sums, const Matrix& matrix, size_t first_column, size_t end, Rows rows,
                           int first_run, int stride) {
    // The loads of several runs are issued together, to keep the memory busy.
    constexpr int AHEAD = BITS <= 4 ? 4 : 2;
    const int num_runs = matrix.depth / 32;
    #pragma unroll 1
    for (int start = first_run; start < num_runs; start += AHEAD * stride) {
        Run<BITS> runs[AHEAD][2];
        #pragma unroll
        for (int i = 0; i < 2 * AHEAD; i++) {
            const int run = min(start + i / 2 * stride + quarter(), num_runs - 1);
            if (start + i / 2 * stride < num_runs) runs[i / 2][i % 2].load(matrix, min(first_column + i % 2 * 8 + line(), end - 1), run);
        }
        #pragma unroll
        for (int ahead = 0; ahead < AHEAD; ahead++) {
            const int run = start + ahead * stride + quarter();
            if (run - quarter() >= num_runs) break;
            unsigned pairs[2][16];
            #pragma unroll
            for (int i = 0; i < 32; i++) pairs[i / 16][i % 16] = runs[ahead][i / 16].pair(i % 16);
            #pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                if (8 * group >= rows.count) break;
                const Eight* x = (const Eight*)(rows.x + size_t(min(8 * group + line(), rows.count - 1)) * matrix.depth);
                #pragma unroll
                for (int i = 0; i < 4; i++) {
                    Eight some = run < num_runs ? x[4 * run + i] : Eight{};
                    unsigned* p = some.pairs;
                    if (rows.norm) {
                        const Eight norm = ((const Eight*)rows.norm)[4 * min(run, num_runs - 1) + i];
                        mma(sums.squares[group], p, p, p), mma(sums.squares[group], p + 2, p + 2, p + 2);
                        for (int j = 0; j < 4; j++) p[j] = multiply_add(p[j], norm.pairs[j], 0);
                    }
                    if (BITS == 4)
                        some = {{__byte_perm(p[0], p[2], 0x5410), __byte_perm(p[0], p[2], 0x7632),
                                 __byte_perm(p[1], p[3], 0x5410), __byte_perm(p[1], p[3], 0x7632)}};
                    mma(sums.values[group], pairs[0] + 4 * i, pairs[1] + 4 * i, p);
                    mma(sums.values[group], pairs[0] + 4 * i + 2, pairs[1] + 4 * i + 2, p + 2);
                }
            }
        }
    }
}

// The same for any of the widths that the kernel is compiled for, which are the set bits of BIT_WIDTHS.
template <int GROUPS, int BITS = 16, typename... Arguments>
__device__ void accumulate_any(Sums<GROUPS>& sums, const Matrix& matrix, Arguments... arguments) {
    if constexpr (BIT_WIDTHS >> BITS & 1)
        if (matrix.bits == BITS) return accumulate<BITS>(sums, matrix, arguments...);
    if constexpr (BITS > 2) accumulate_any<GROUPS, BITS - 1>(sums, matrix, arguments...);
}

// A block's warps share the depth of a tile of 16 rows by 16 columns, and then each thread adds up one result.
struct Shares {
    float values[WARPS][16][16], squares[WARPS][16];

    __device__ void put(const Sums<2>& sums) {
        #pragma unroll
        for (int i = 0; i < 8; i++) values[warp()][i / 4 * 8 + 2 * quarter() + i % 2][line() + i % 4 / 2 * 8] = sums.values[i / 4][i % 4];
        // The squares are the diagonal of the rows' product with themselves.
        if (line() / 2 != quarter()) return;
        #pragma unroll
        for (int i = 0; i < 2; i++) squares[warp()][8 * i + line()] = line() % 2 ? sums.squares[i][1] : sums.squares[i][0];
    }

    __device__ float value(int row, int column) const {
        float total = 0;
        for (int each = 0; each < WARPS; each++) total += values[each][row][column];
        return total;
    }

    __device__ float square(int row) const {
        float total = 0;
        for (int each = 0; each < WARPS; each++) total += squares[each][row];
        return total;
    }
};
