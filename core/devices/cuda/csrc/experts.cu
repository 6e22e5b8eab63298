// y = the rows of x times the transposes of their experts' quantised matrices, plus any biases.
//
// A pair is a token and one of its experts. y has a row for each pair, and x has one for each `pairs_per_row` of them.
// `order` lists the pairs. A block takes `block_pairs` of those, at most PAIRS, and each of its warps 32 columns.
// Either the list is sorted by expert, and a block unpacks each expert among its pairs once, or a block has one pair.
// All warps need the same activations, and the L1 cache is too slow to give them to each. So they go through shared
// memory, where the next turn's arrive while this turn's are multiplied.

#include "matrix.cuh"

constexpr int BITS = WEIGHT_BITS, NUM_RUNS = DEPTH / 32;

// A turn is 128 values of each row, in 16 pieces. These are shuffled so that no two lanes meet in a bank.
__shared__ Eight turns[2][PAIRS][16];
__device__ Eight& piece_at(int run, int row, int piece) { return turns[run / 4 % 2][row][piece ^ (row % 2 * 2 + piece / 8)]; }

// The block starts to copy the turn that begins at `run`. What lies past the depth counts as zero.
template <int GROUPS> __device__ void fetch_turn(const Half* const* rows, int count, int run) {
    const int piece = threadIdx.x % 16;
    #pragma unroll
    for (int i = 0; i < 8 * GROUPS; i += THREADS / 16) {
        const int row = i + threadIdx.x / 16;
        if (row >= count) break;
        if (IS_DEPTH_RAGGED && run + piece / 4 >= NUM_RUNS) piece_at(run, row, piece) = {};
        else copy_soon(&piece_at(run, row, piece), (const Eight*)rows[row] + 4 * run + piece);
    }
}

// Multiplies `count` rows by one expert, in as few groups of eight as will do, and writes a line's four columns.
template <int GROUPS>
__device__ void multiply_expert(const Columns& columns, const Half* const* rows, const unsigned* pairs, int count,
                                const Half* bias, Half* y, int num_columns) {
    if constexpr (GROUPS > 2)
        if (count <= 8 * (GROUPS - 2)) return multiply_expert<GROUPS - 2>(columns, rows, pairs, count, bias, y, num_columns);
    Sums<GROUPS> sums;
    __syncthreads();
    fetch_turn<GROUPS>(rows, count, 0);
    // Other blocks hide the wait for the weights. Loading those a turn ahead was measured to be slower.
    #pragma unroll 1
    for (int run = 0; run < NUM_RUNS; run += 4) {
        Runs<BITS> runs;
        runs.load(columns, run);
        await_copies(), __syncthreads();
        if (run + 4 < NUM_RUNS) fetch_turn<GROUPS>(rows, count, run + 4);
        runs.template multiply<GROUPS>(sums, [&](int group, int i) { return piece_at(run, 8 * group + line(), 4 * quarter() + i); });
    }
    #pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
        const int row = i / 2 * 8 + 2 * quarter() + i % 2;
        auto result = [&](int column) {
            return sums.values[column / 2][i / 2][column % 2 * 2 + i % 2] * Run<BITS>::SHRINKAGE + (bias ? float(bias[column]) : 0);
        };
        if (y && row < count)
            *(size_t*)(y + size_t(pairs[row]) * num_columns) = pack(result(0), result(1)) | size_t(pack(result(2), result(3))) << 32;
    }
}

// The number of columns is a multiple of four.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
KERNEL(const Half* x, const unsigned* weight, const Half* scales, const Half* biases, const Half* bias,
       const unsigned* experts, const unsigned* order, Half* y, int num_columns, int has_bias, int num_pairs,
       int pairs_per_row, int block_pairs) {
    __shared__ unsigned pairs[PAIRS], own_experts[PAIRS];
    __shared__ const Half* rows[PAIRS];
    const int num_tiles = (num_columns + THREADS - 1) / THREADS, start = blockIdx.x / num_tiles * block_pairs;
    const int end = min(block_pairs, num_pairs - start), column = blockIdx.x % num_tiles * THREADS + threadIdx.x / 4 * 4;
    if (const int i = threadIdx.x; i < end)
        pairs[i] = order[start + i], own_experts[i] = experts[pairs[i]], rows[i] = x + size_t(pairs[i] / pairs_per_row) * DEPTH;
    __syncthreads();
    const Matrix matrix = {weight, scales, biases, nullptr, BITS, GROUP, num_columns, DEPTH};
    for (int first = 0, count; first < end; first += count) {
        count = 0;
        for (int i = first + lane(); i < end; i += 32) count += own_experts[i] == own_experts[first];
        count = warp_sum(count);
        // A line that is past the last column still helps to fetch, and writes nothing.
        const size_t at = size_t(own_experts[first]) * num_columns + min(column, num_columns - 4);
        multiply_expert<PAIRS / 8>({matrix, at}, rows + first, pairs + first, count, has_bias ? bias + at : nullptr,
                                   column < num_columns ? y + column : nullptr, num_columns);
    }
}
