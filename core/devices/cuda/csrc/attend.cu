// One layer's attention, as far as its parts. The grid is tiles by parts by each span's KV heads.

#include "attention.cuh"

#define DECLARE(n) Eight *keys##n, Eight *values##n,
#define SELECT(n) if (number == n) keys = keys##n, values = values##n;

extern "C" __global__ void KERNEL(const Eight* queries, const Eight* new_keys, const Eight* new_values, const Span* spans,
                                  const bool* mask, EACH_SPAN(DECLARE) Half* parts, float* levels, int scale_bits,
                                  int num_kv_heads, int group, int num_spans, int depth, int window, int mask_rows,
                                  int mask_width) {
    const int number = blockIdx.z / num_kv_heads;
    Eight *keys = nullptr, *values = nullptr;
    EACH_SPAN(SELECT)
    const Attention attention = {queries, new_keys, new_values, spans, parts, levels, __int_as_float(scale_bits), num_kv_heads,
                                 group, num_spans, depth, int(gridDim.y), window, mask, mask_rows, mask_width};
    attend(attention, spans[number], keys, values, blockIdx.z % num_kv_heads, blockIdx.x, blockIdx.y);
}
