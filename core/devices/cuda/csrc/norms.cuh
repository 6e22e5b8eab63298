// A program's norms that no product follows: the last one, and those of queries and keys with their rotation.

#pragma once
#include "step.cuh"

// A block takes a token.
__device__ void normalize(const Instruction& op, const Step& step, int token) {
    const Half* x = step[op.x] + size_t(token) * HIDDEN;
    float squares = 0;
    for (int i = threadIdx.x; i < HIDDEN; i += THREADS) squares += float(x[i]) * x[i];
    workspace[warp()] = warp_sum(squares);
    __syncthreads();
    const float scale = rsqrtf(warp_sum(lane() < WARPS ? workspace[lane()] : 0) / HIDDEN + op.eps);
    for (int i = threadIdx.x; i < HIDDEN; i += THREADS)
        step[op.y][size_t(token) * HIDDEN + i] = x[i] * scale * ((const float*)op.vectors[0])[i];
}

// A warp takes one head of a token's queries or keys. Its lanes lie 32 values apart, so each holds whole pairs.
__device__ void rotate(const Instruction& op, const Step& step, const int* positions, int item) {
    constexpr int SHARE = DIMS / 32, PAIRS = ROTARY_DIMS / 64;
    const int token = (item * WARPS + warp()) / (NUM_HEADS + NUM_KV_HEADS), head = (item * WARPS + warp()) % (NUM_HEADS + NUM_KV_HEADS);
    if (token >= step.num_tokens) return;
    const bool is_key = head >= NUM_HEADS;
    Half* to = is_key ? step[op.operands[0]] + (token * NUM_KV_HEADS + head - NUM_HEADS) * DIMS : step[op.y] + (token * NUM_HEADS + head) * DIMS;
    const Half* from = is_key ? to : step[op.x] + (token * NUM_HEADS + head) * DIMS * (1 + IS_GATED);
    const float *norm = (const float*)op.vectors[is_key], *frequencies = (const float*)op.vectors[2];
    float x[SHARE], squares = 0;
    #pragma unroll
    for (int i = 0; i < SHARE; i++) x[i] = from[32 * i + lane()], squares += x[i] * x[i];
    const float scale = rsqrtf(warp_sum(squares) / DIMS + op.eps);
    #pragma unroll
    for (int i = 0; i < SHARE; i++) x[i] *= norm ? scale * norm[32 * i + lane()] : 1;
    #pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        float sine, cosine;
        sincosf(positions[token] * frequencies[32 * i + lane()], &sine, &cosine);
        const float first = x[i], second = x[PAIRS + i];
        x[i] = first * cosine - second * sine, x[PAIRS + i] = first * sine + second * cosine;
    }
    #pragma unroll
    for (int i = 0; i < SHARE; i++) to[32 * i + lane()] = x[i];
}
