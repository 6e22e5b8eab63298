// Multiplies rows of activations by the transpose of a matrix, which is read where it lies and as it is stored.
//
// A warp takes two tiles of 16 columns. The depth is cut into runs of 32 values. In one turn, each quarter of a line
// unpacks a run of each of its four columns, straight into the registers that the tensor cores read. Unpacking, and not
// the memory, is what limits the speed, so it is written to take few instructions.

#pragma once
#include "block.cuh"

// `bits` is 16 for plain weights, or MXFP4. Others are affine: a group of weights has a scale and a bias.
constexpr int MXFP4 = 1;
struct Matrix {
    const unsigned* weight;
    const Half *scales, *biases, *bias;
    int bits, group, num_columns, depth;
};

// Where a line's four columns start: two of the first tile, and two of the second.
struct Columns {
    const unsigned* weight[4];
    const Half *scales[4], *biases[4];
    int bits, group, depth;

    // The tiles start at `first` of one matrix and `second` of another, or of the same. None reads from `end` on.
    __device__ Columns(const Matrix& one, const Matrix& other, size_t first, size_t second, size_t end)
        : bits(one.bits), group(one.group), depth(one.depth) {
        #pragma unroll
        for (int i = 0; i < 4; i++) point(i, i < 2 ? one : other, min((i < 2 ? first : second) + i % 2 * 8 + line(), end - 1));
    }

    // The line takes four neighbours.
    __device__ Columns(const Matrix& matrix, size_t first) : bits(matrix.bits), group(matrix.group), depth(matrix.depth) {
        #pragma unroll
        for (int i = 0; i < 4; i++) point(i, matrix, first + i);
    }

    __device__ void point(int i, const Matrix& matrix, size_t column) {
        const bool is_mxfp4 = BIT_WIDTHS >> MXFP4 & 1 && bits == MXFP4;
        const size_t num_words = depth / 32 * (is_mxfp4 ? 4 : bits), num_groups = depth / 32 >> group / 64;
        weight[i] = matrix.weight + column * num_words;
        scales[i] = (const Half*)((const char*)matrix.scales + column * num_groups * (2 - is_mxfp4));
        biases[i] = matrix.biases + column * num_groups;
    }
};

// Some rows of activations. With a `norm`, they are multiplied by it, and their squares are summed first.
struct Rows {
    const Half *x, *norm;
    int count;

    __device__ const Half* at(int row, int depth) const { return x + min(row, count - 1) * depth; }
};

// The results for two tiles and GROUPS groups of eight rows, laid out as `mma` gives them.
template <int GROUPS> struct Sums { float values[2][GROUPS][4] = {}, squares[GROUPS][4] = {}; };

template <int BITS> struct Run {
    // A bfloat16 whose only set bits are among its lowest eight is that number times 2^-133. So one mask turns two
    // 4-bit weights, which lie four apart, into floats. The scale makes up all of that factor but SHRINKAGE.
    static constexpr bool IS_MASKED = BITS == 4 && TYPE[0] == 'b';
    static constexpr float SHRINKAGE = IS_MASKED ? 1 << 24 : 1;
    unsigned words[BITS];
    Half scale, bias;

    __device__ void load(const Columns& columns, int column, unsigned run) {
        #pragma unroll
        for (int i = 0; i < BITS; i += BITS % 4 ? 1 : 4) {
            if constexpr (BITS % 4) words[i] = columns.weight[column][BITS * run + i];
            else stream(words + i, columns.weight[column] + BITS * run + i);
        }
        // A group has one, two or four runs.
        const unsigned group = run >> unsigned(columns.group) / 64;
        if (BITS < 16) scale = in_global_memory(columns.scales[column])[group], bias = in_global_memory(columns.biases[column])[group];
    }

    __device__ unsigned level(int number) const {
        const int word = number * BITS / 32, shift = number * BITS % 32;
        const unsigned rest = shift + BITS > 32 ? words[word + 1] << (32 - shift) : 0;
        return (words[word] >> shift | rest) & ((1 << BITS) - 1);
    }

    __device__ unsigned pair(int i) const {
        auto both = [](unsigned bits) { return bits * 0x10001; };
        auto times_two_to = [&](int power, Half value) { return multiply_add(both(value.bits), both(127 + power << 7), 0); };
        if constexpr (BITS == 16) return words[i];
        if constexpr (!IS_MASKED) return multiply_add(pack(level(2 * i), level(2 * i + 1)), both(scale.bits), both(bias.bits));
        const unsigned levels = words[i / 4] >> (i & 2) * 4 & both(i % 2 ? 0xf0 : 0x0f);
        return multiply_add(levels, times_two_to(i % 2 ? 105 : 109, scale), times_two_to(-24, bias));
    }
};

// A weight is a sign, two bits of exponent and one of mantissa. In a bfloat16's lowest such bits, that is its value
// times 2^-126. A run's scale is a byte that holds only an exponent.
template <> struct Run<MXFP4> {
    static constexpr bool IS_MASKED = true;
    static constexpr float SHRINKAGE = 1 << 24;
    unsigned words[4], exponent;

    __device__ void load(const Columns& columns, int column, unsigned run) {
        stream(words, columns.weight[column] + 4 * run);
        exponent = ((const unsigned char*)columns.scales[column])[run];
    }

    __device__ unsigned pair(int i) const {
        const unsigned codes = words[i / 4] >> i % 4 * 4;
        return multiply_add(codes << 6 & 0x01c001c0 | codes << 12 & 0x80008000, (exponent + 102) * 0x00800080, 0);
    }
};

// The weights that a lane reads for one turn.
template <int BITS> struct Runs {
    Run<BITS> runs[4];

    // Returns the number of the lane's run.
    __device__ unsigned load(const Columns& columns, int first_run) {
        const unsigned run = min(first_run + quarter(), columns.depth / 32 - 1);
        #pragma unroll
        for (int i = 0; i < 4; i++) runs[i].load(columns, i, run);
        return run;
    }

    // `activations(group, i)` gives the lane's `i`th eight values of the run, in its row of that group.
    template <int GROUPS, int MAX_GROUPS, typename Read> __device__ void multiply(Sums<MAX_GROUPS>& sums, Read activations) const {
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            unsigned pairs[4][4];
            #pragma unroll
            for (int j = 0; j < 16; j++) pairs[j / 4][j % 4] = runs[j / 4].pair(4 * i + j % 4);
            #pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                Eight some = activations(group, i);
                unsigned* p = some.pairs;
                if (Run<BITS>::IS_MASKED)
                    some = {{__byte_perm(p[0], p[2], 0x5410), __byte_perm(p[0], p[2], 0x7632),
                             __byte_perm(p[1], p[3], 0x5410), __byte_perm(p[1], p[3], 0x7632)}};
                #pragma unroll
                for (int j = 0; j < 4; j++)
                    mma(sums.values[j % 2][group], pairs[j % 2 * 2] + (j & 2), pairs[j % 2 * 2 + 1] + (j & 2), p + (j & 2));
            }
        }
    }
};

// All that a lane reads for one turn, where the activations come straight from global memory.
template <int BITS, int GROUPS, bool HAS_NORM> struct Turn {
    Runs<BITS> runs;
    Eight x[GROUPS + HAS_NORM][4];

    __device__ void load(const Columns& columns, const Eight* const* rows, int first_run) {
        const unsigned run = runs.load(columns, first_run);
        #pragma unroll
        for (int i = 0; i < 4 * (GROUPS + HAS_NORM); i++) x[i / 4][i % 4] = in_global_memory(rows[i / 4] + 4 * run)[i % 4];
    }

    template <int MAX_GROUPS> __device__ void multiply(Sums<MAX_GROUPS>& sums) const {
        runs.template multiply<GROUPS>(sums, [&](int group, int i) {
            Eight some = x[group][i];
            if constexpr (HAS_NORM) {
                unsigned* p = some.pairs;
                mma(sums.squares[group], p, p, p), mma(sums.squares[group], p + 2, p + 2, p + 2);
                for (int j = 0; j < 4; j++) p[j] = multiply_add(p[j], x[GROUPS][i].pairs[j], 0);
            }
            return some;
        });
    }
};

// Sums the turn that starts at `first_run`, and one every `stride` runs after it.
template <int BITS, int GROUPS, bool HAS_NORM, int MAX_GROUPS>
__device__ void accumulate(Sums<MAX_GROUPS>& sums, const Columns& columns, Rows rows, int first_run, int stride) {
    const int num_runs = columns.depth / 32;
    const Eight* starts[GROUPS + 1];
    #pragma unroll
    for (int i = 0; i <= GROUPS; i++)
        starts[i] = (const Eight*)(i < GROUPS ? rows.at(8 * i + line(), columns.depth) : rows.norm);
    // Keeping more turns on their way was measured to be slower, since they take all the registers.
    #pragma unroll 1
    for (int run = first_run; run < num_runs; run += stride) {
        Turn<BITS, GROUPS, HAS_NORM> turn;
        turn.load(columns, starts, run);
        // A lane that is past the depth has read the last run again.
        if (IS_DEPTH_RAGGED && run + quarter() >= num_runs) {
            #pragma unroll
            for (int i = 0; i < 4 * GROUPS; i++) turn.x[i / 4][i % 4] = {};
        }
        turn.multiply(sums);
    }
    #pragma unroll
    for (int i = 0; i < 8 * GROUPS; i++) sums.values[i % 2][i / 8][i % 8 / 2] *= Run<BITS>::SHRINKAGE;
}

// Returns the sums of at most MAX_GROUPS groups of rows, by the form of `accumulate` that is made for the case at hand.
// The set bits of BIT_WIDTHS are the widths that the kernel is compiled for.
template <int MAX_GROUPS, bool MAY_HAVE_NORM, int BITS = 16>
__device__ Sums<MAX_GROUPS> multiply(const Columns& columns, Rows rows, int first_run, int stride) {
    if constexpr (!(BIT_WIDTHS >> BITS & 1)) {
        return multiply<MAX_GROUPS, MAY_HAVE_NORM, BITS - 1>(columns, rows, first_run, stride);
    } else {
        if constexpr (BIT_WIDTHS % (1 << BITS))
            if (columns.bits < BITS) return multiply<MAX_GROUPS, MAY_HAVE_NORM, BITS - 1>(columns, rows, first_run, stride);
        Sums<MAX_GROUPS> sums;
        const bool has_norm = MAY_HAVE_NORM && rows.norm, is_one_group = MAX_GROUPS == 1 || rows.count <= 8;
        if (has_norm && is_one_group) accumulate<BITS, 1, MAY_HAVE_NORM>(sums, columns, rows, first_run, stride);
        else if (has_norm) accumulate<BITS, MAX_GROUPS, MAY_HAVE_NORM>(sums, columns, rows, first_run, stride);
        else if (is_one_group) accumulate<BITS, 1, false>(sums, columns, rows, first_run, stride);
        else accumulate<BITS, MAX_GROUPS, false>(sums, columns, rows, first_run, stride);
        return sums;
    }
}

// Some neighbouring warps, which share the depth of one product. A block's last warps may belong to none that it has.
struct Team {
    int size = WARPS, number = 0, rank = warp();

    __device__ static Team among(int num_teams) { return {WARPS / num_teams, warp() / (WARPS / num_teams), warp() % (WARPS / num_teams)}; }
};

// Each warp's share of two tiles of 16 rows, which its team's threads then add up.
struct Shares {
    float values[2][WARPS][16][16], squares[WARPS][16];

    template <int GROUPS> __device__ void put(const Sums<GROUPS>& sums) {
        #pragma unroll
        for (int i = 0; i < 8 * GROUPS; i++)
            values[i / 4 % 2][warp()][i / 8 * 8 + 2 * quarter() + i % 2][line() + i % 4 / 2 * 8] = sums.values[i / 4 % 2][i / 8][i % 4];
        // The squares are the diagonal of the rows' product with themselves.
        if (line() / 2 != quarter()) return;
        #pragma unroll
        for (int i = 0; i < GROUPS; i++) squares[warp()][8 * i + line()] = line() % 2 ? sums.squares[i][1] : sums.squares[i][0];
    }

    struct Total { float values[2], square; };

    __device__ Total total(int row, int column, Team team = {}) const {
        Total total = {};
        #pragma unroll 4
        for (int each = team.number * team.size; each < (team.number + 1) * team.size; each++)
            total.values[0] += values[0][each][row][column], total.values[1] += values[1][each][row][column], total.square += squares[each][row];
        return total;
    }
};
