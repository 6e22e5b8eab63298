// Qwen3.5's recurrent layer between its projections: the convolution, the gated delta rule and the gated norm.
//
// A block takes one value head of one sequence, token by token. Each warp keeps some rows of the head's state in its
// registers. The state that a step starts from is left as it is, since a rejected draft token goes back to it.

#pragma once
#include "step.cuh"

// The last inputs of the convolution, [layers, sequences, TAPS - 1, CHANNELS], and the matrices of the delta rule,
// [layers, sequences, VALUE_HEADS, VALUE_DIM, KEY_DIM]. `bounds` has each sequence's first token, and the last one's end.
struct States {
    const Half* history;
    const float* state;
    Half* next_history;
    float* next_state;
    const int* bounds;
    int num_sequences;
};

#if KEY_DIM
__device__ void recur(const Instruction& op, const Step& step, const States& states, int item) {
    constexpr int CHANNELS = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM, OWN = 2 * KEY_DIM + VALUE_DIM;
    constexpr int GROUP = VALUE_HEADS / KEY_HEADS, SHARE = KEY_DIM / 32, ROWS = VALUE_DIM / WARPS;
    const int sequence = item / VALUE_HEADS, head = item % VALUE_HEADS;
    const int first = states.bounds[sequence], end = states.bounds[sequence + 1];
    const size_t place = size_t(op.layer) * states.num_sequences + sequence;
    const float *taps = (const float*)op.vectors[0], *norm = (const float*)op.vectors[3];
    const float decay_rate = expf(((const float*)op.vectors[1])[head]), time_bias = ((const float*)op.vectors[2])[head];

    // The head's own channels are its query, its key and its value.
    auto channel_of = [&](int i) {
        return i < 2 * KEY_DIM ? (i / KEY_DIM * KEY_HEADS + head / GROUP) * KEY_DIM + i % KEY_DIM
                               : 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + i - 2 * KEY_DIM;
    };
    auto input = [&](int token, int channel) {
        return token >= first ? step[op.x][size_t(token) * CHANNELS + channel]
                              : states.history[(place * (TAPS - 1) + token - first + TAPS - 1) * CHANNELS + channel];
    };
    const size_t state_at = ((place * VALUE_HEADS + head) * VALUE_DIM + warp() * ROWS) * KEY_DIM + lane();
    float rows[ROWS][SHARE], *mixed = workspace, *outputs = workspace + OWN;
    #pragma unroll
    for (int i = 0; i < ROWS * SHARE; i++) rows[i / SHARE][i % SHARE] = states.state[state_at + 32 * i];

    for (int token = first; token < end; token++) {
        const float time = step[op.operands[1]][token * VALUE_HEADS + head] + time_bias;
        const float rate = sigmoid(step[op.operands[2]][token * VALUE_HEADS + head]);
        for (int i = threadIdx.x; i < OWN; i += THREADS) {
            float sum = 0;
            for (int tap = 0; tap < TAPS; tap++) sum += taps[channel_of(i) * TAPS + tap] * input(token + tap - TAPS + 1, channel_of(i));
            mixed[i] = sum * sigmoid(sum);
        }
        __syncthreads();
        const float decay = expf(-decay_rate * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))));
        float query[SHARE], key[SHARE], query_squares = 0, key_squares = 0, overlap = 0;
        #pragma unroll
        for (int i = 0; i < SHARE; i++) {
            query[i] = mixed[32 * i + lane()], key[i] = mixed[KEY_DIM + 32 * i + lane()];
            query_squares += query[i] * query[i], key_squares += key[i] * key[i], overlap += query[i] * key[i];
        }
        const float query_scale = rsqrtf((warp_sum(query_squares) + 1e-6f) * KEY_DIM), key_scale = rsqrtf(warp_sum(key_squares) + 1e-6f);
        overlap = warp_sum(overlap);
        float reads[ROWS];
        #pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float recalled = 0, read = 0;
            #pragma unroll
            for (int i = 0; i < SHARE; i++) rows[row][i] *= decay, recalled += rows[row][i] * key[i], read += rows[row][i] * query[i];
            const float change = (mixed[2 * KEY_DIM + warp() * ROWS + row] - warp_sum(recalled) * key_scale) * rate * key_scale;
            #pragma unroll
            for (int i = 0; i < SHARE; i++) rows[row][i] += change * key[i];
            reads[row] = (warp_sum(read) + change * overlap) * query_scale;
        }
        #pragma unroll
        for (int row = 0; row < ROWS; row++) outputs[warp() * ROWS + row] = reads[row];
        __syncthreads();
        float squares = 0;
        for (int i = lane(); i < VALUE_DIM; i += 32) squares += outputs[i] * outputs[i];
        const float scale = rsqrtf(warp_sum(squares) / VALUE_DIM + op.eps);
        for (int i = threadIdx.x; i < VALUE_DIM; i += THREADS) {
            const size_t at = size_t(token * VALUE_HEADS + head) * VALUE_DIM + i;
            const float gate = step[op.operands[0]][at];
            step[op.y][at] = outputs[i] * scale * norm[i] * gate * sigmoid(gate);
        }
    }

    #pragma unroll
    for (int i = 0; i < ROWS * SHARE; i++) states.next_state[state_at + 32 * i] = rows[i / SHARE][i % SHARE];
    // The heads of a group share a query and a key, whose inputs the first of them keeps.
    for (int i = threadIdx.x + (head % GROUP ? 2 * KEY_DIM : 0); i < OWN; i += THREADS)
        for (int tap = 0; tap < TAPS - 1; tap++)
            states.next_history[(place * (TAPS - 1) + tap) * CHANNELS + channel_of(i)] = input(end + tap - TAPS + 1, channel_of(i));
}
#else
__device__ void recur(const Instruction&, const Step&, const States&, int) {}
#endif
