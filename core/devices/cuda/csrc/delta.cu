// The gated delta rule. A warp owns one row of one head's state, which stays in its registers for the whole chunk.

extern "C" __global__ void KERNEL(const float* queries, const float* keys, const float* values, const float* decays,
                                  const float* rates, const float* state, float* output, float* next_state,
                                  int length) {
    constexpr int SHARE = KEY_DIM / 32;
    const size_t warp = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
    const int first = threadIdx.x % 32 * SHARE;
    const int column = warp % VALUE_DIM, head = warp / VALUE_DIM % VALUE_HEADS;
    const int key_head = head / (VALUE_HEADS / KEY_HEADS);
    const size_t start = warp / VALUE_DIM / VALUE_HEADS * length;
    float row[SHARE], key[SHARE];
    for (int i = 0; i < SHARE; i++) row[i] = state[warp * KEY_DIM + first + i];
    for (size_t token = start; token < start + length; token++) {
        const size_t keys_at = (token * KEY_HEADS + key_head) * KEY_DIM + first, head_at = token * VALUE_HEADS + head;
        const float decay = decays[head_at];
        float recalled = 0, read = 0;
        for (int i = 0; i < SHARE; i++) {
            key[i] = keys[keys_at + i];
            row[i] *= decay;
            recalled += row[i] * key[i];
        }
        for (int gap = 16; gap; gap /= 2) recalled += __shfl_xor_sync(0xffffffff, recalled, gap);
        const float value = values[head_at * VALUE_DIM + column];
        const float change = (value - recalled) * rates[head_at];
        for (int i = 0; i < SHARE; i++) {
            row[i] += key[i] * change;
            read += row[i] * queries[keys_at + i];
        }
        for (int gap = 16; gap; gap /= 2) read += __shfl_xor_sync(0xffffffff, read, gap);
        if (first == 0) output[head_at * VALUE_DIM + column] = read;
    }
    for (int i = 0; i < SHARE; i++) next_state[warp * KEY_DIM + first + i] = row[i];
}
