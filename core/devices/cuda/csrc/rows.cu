// Copies KV between its buffers and the rows of a cache file. MLX would launch a kernel for each buffer.
//
// A buffer has [heads, capacity, width] units of UNIT bytes. A row has one token's heads from each buffer in turn.
// A block takes one token of one buffer.

struct alignas(UNIT) Unit { char bytes[UNIT]; };
struct Column { int heads, width, offset; };

// The rows are `old_rows` on their way to the buffers, and `new_rows` on their way from them.
extern "C" __global__ void KERNEL(Unit* const* buffers, const Column* columns, const Unit* old_rows, Unit* new_rows,
                                  int row_units, int capacity, int first, int is_to_buffers) {
    const Column column = columns[blockIdx.y];
    for (int i = threadIdx.x; i < column.heads * column.width; i += blockDim.x) {
        const size_t in_rows = size_t(blockIdx.x) * row_units + column.offset + i;
        Unit& kept = buffers[blockIdx.y][(size_t(i / column.width) * capacity + first + blockIdx.x) * column.width + i % column.width];
        if (is_to_buffers) kept = old_rows[in_rows];
        else new_rows[in_rows] = kept;
    }
}
