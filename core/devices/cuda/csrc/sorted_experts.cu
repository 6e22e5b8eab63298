// y = each row of x times the transpose of its expert's quantised matrix. The rows are sorted by expert.
//
// A block gives 128 columns of 64 rows, a warp 16 of the columns. It unpacks each expert among those rows once.

#include "matrix.cuh"

extern "C" __global__ void KERNEL(const Half* x, const unsigned* weight, const Half* scales, const Half* biases,
                                  const int* experts, Half* y, int bits, int group, int num_columns, int depth,
                                  int num_rows) {
    const int first_column = (blockIdx.x * WARPS + warp()) * 16, last_row = min(int(blockIdx.y + 1) * 64, num_rows);
    if (first_column >= num_columns) return;
    const Matrix matrix = {weight, scales, biases, nullptr, bits, group, num_columns, depth};
    for (int first = blockIdx.y * 64, count; first < last_row; first += count) {
        auto is_same = [&](int row) { return row < last_row && experts[row] == experts[first]; };
        count = warp_sum(is_same(first + lane()) + is_same(first + 32 + lane()));
        const size_t start = size_t(experts[first]) * num_columns;
        Sums<8> sums;
        accumulate_any(sums, matrix, start + first_column, start + num_columns, Rows{x + size_t(first) * depth, nullptr, count}, 0, 4);
        #pragma unroll
        for (int i = 0; i < 32; i++) {
            const int row = i / 4 * 8 + 2 * quarter() + i % 2, column = first_column + line() + i % 4 / 2 * 8;
            if (row < count && column < num_columns) y[size_t(first + row) * num_columns + column] = sums.values[i / 4][i % 4];
        }
    }
}
