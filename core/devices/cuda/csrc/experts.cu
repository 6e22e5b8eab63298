// y = each row of x times the transpose of its expert's quantised matrix.
//
// A block gives 256 columns of `block_rows` rows, and a warp 32 of the columns. Either the rows are sorted by expert,
// and it unpacks each expert among its 32 rows once, or it has only one row.

#include "matrix.cuh"

extern "C" __global__ void KERNEL(const Half* x, const unsigned* weight, const Half* scales, const Half* biases,
                                  const int* experts, Half* y, int bits, int group, int num_columns, int depth,
                                  int num_rows, int block_rows) {
    const int first_column = (blockIdx.y * WARPS + warp()) * 32, end_row = min(int(blockIdx.x + 1) * block_rows, num_rows);
    if (first_column >= num_columns) return;
    const Matrix matrix = {weight, scales, biases, nullptr, bits, group, num_columns, depth};
    for (int first = blockIdx.x * block_rows, count; first < end_row; first += count) {
        count = warp_sum(first + lane() < end_row && experts[first + lane()] == experts[first]);
        const size_t start = size_t(experts[first]) * num_columns;
        const Columns columns = {matrix, matrix, start + first_column, start + first_column + 16, start + num_columns};
        const Sums<4> sums = multiply<4, false>(columns, {x + size_t(first) * depth, nullptr, count}, 0, 4);
        #pragma unroll
        for (int i = 0; i < 32; i++) {
            const int row = i % 16 / 4 * 8 + 2 * quarter() + i % 2, column = first_column + i / 16 * 16 + i % 4 / 2 * 8 + line();
            if (row < count && column < num_columns) y[size_t(first + row) * num_columns + column] = sums.values[i / 16][i % 16 / 4][i % 4];
        }
    }
}
