// y = x times the transpose of a quantised matrix. A block gives 16 columns of 16 rows.

#include "matrix.cuh"

extern "C" __global__ void KERNEL(const Half* x, const unsigned* weight, const Half* scales, const Half* biases, Half* y,
                                  int bits, int group, int num_columns, int depth, int num_rows) {
    const int first_row = blockIdx.x * 16, first_column = blockIdx.y * 16;
    const Rows rows = {x + size_t(first_row) * depth, nullptr, num_rows - first_row};
    Sums<2> sums;
    const Matrix matrix = {weight, scales, biases, nullptr, bits, group, num_columns, depth};
    accumulate_any(sums, matrix, first_column, num_columns, rows, 4 * warp(), 4 * WARPS);
    Shares& shares = *(Shares*)workspace;
    shares.put(sums);
    __syncthreads();
    const int row = threadIdx.x / 16, column = threadIdx.x % 16;
    if (row < rows.count && first_column + column < num_columns)
        y[size_t(first_row + row) * num_columns + first_column + column] = shares.value(row, column);
}
