// Joins the parts that attend.cu gives. A block takes a row. A sink is one more score for its head, with no value.

#include "mma.cuh"

extern "C" __global__ void KERNEL(const Half* parts, const float* part_levels, const float* sinks, Half* merged,
                                  int num_parts, int num_sinks) {
    const size_t first = size_t(blockIdx.x) * num_parts;
    const float sink = num_sinks ? sinks[blockIdx.x % num_sinks] * 1.44269504f : -2e30f;
    float highest = sink, sum = 0;
    for (int i = 0; i < num_parts; i++) highest = fmaxf(highest, part_levels[first + i]);
    float total = exp2f(sink - highest);
    for (int i = 0; i < num_parts; i++) {
        const float weight = exp2f(part_levels[first + i] - highest);
        // An unused part was never written.
        if (weight > 0) total += weight, sum += weight * float(parts[(first + i) * blockDim.x + threadIdx.x]);
    }
    merged[size_t(blockIdx.x) * blockDim.x + threadIdx.x] = sum / total;
}
