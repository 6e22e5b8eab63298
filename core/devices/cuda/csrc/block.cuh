// What all kernels here share. A block is eight warps, and `workspace` is whichever operation's that it is running.

#pragma once
#include "instructions.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

struct alignas(16) Eight { unsigned pairs[4]; };

__shared__ float workspace[WARPS * 16 * 65];

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int line() { return lane() / 4; }
__device__ inline int quarter() { return threadIdx.x % 4; }

__device__ inline float warp_sum(float value) {
    for (int gap = 16; gap; gap /= 2) value += __shfl_xor_sync(0xffffffff, value, gap);
    return value;
}

__device__ inline float warp_max(float value) {
    for (int gap = 16; gap; gap /= 2) value = fmaxf(value, __shfl_xor_sync(0xffffffff, value, gap));
    return value;
}

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
