// A program's products: plain ones, and those of a mixture of experts. An item of work is a tile of 16 columns.

#pragma once
#include "step.cuh"

// The norm before the product, and the SwiGLU, the gate and the residual after it, cost no pass of their own.
__device__ void product(const Instruction& op, const Step& step, int item) {
    const int width = op.matrices[0].num_columns, depth = op.matrices[0].depth, num_tiles = (width + 15) / 16;
    int first_row, first_token, first_column, count;
    size_t start = 0;
    if (op.kind == PRODUCT) {
        // Neighbouring items have the same columns, so the weights come from memory once.
        const int num_groups = (step.num_tokens + 15) / 16;
        first_row = first_token = item % num_groups * 16, first_column = item / num_groups * 16;
        count = step.num_tokens - first_token;
    } else {
        first_row = item / num_tiles, first_token = first_row / TOP_K, first_column = item % num_tiles * 16, count = 1;
        start = size_t(((const Choice*)step[op.operands[2]])[first_row].expert) * width;
    }
    const Rows rows = {step[op.x] + size_t(first_token) * depth, (const Half*)op.vectors[0], count};
    const int num_matrices = op.matrices[1].weight ? 2 : 1, row = threadIdx.x / 16, column = first_column + threadIdx.x % 16;
    const bool is_inside = row < count && column < width;
    const size_t at = size_t(first_row + row) * width + column;
    const float residual = is_inside && op.operands[0] != NONE ? float(step[op.operands[0]][at]) : 0;
    Shares* shares = (Shares*)workspace;
    #pragma unroll 1
    for (int i = 0; i < num_matrices; i++) {
        Sums<2> sums;
        accumulate_any(sums, op.matrices[i], start + first_column, start + width, rows, 4 * warp(), 4 * WARPS);
        shares[i].put(sums);
    }
    __syncthreads();
    if (!is_inside) return;
    const float scale = rows.norm ? rsqrtf(shares[0].square(row) / depth + op.eps) : 1;
    auto result = [&](int i) {
        const Half* bias = op.matrices[i].bias;
        return scale * shares[i].value(row, threadIdx.x % 16) + (bias ? float(bias[start + column]) : 0);
    };
    float y = result(0);
    if (num_matrices == 2) y *= sigmoid(y) * result(1);
    if (op.operands[1] != NONE) y *= sigmoid(step[op.operands[1]][first_row + row]);
    step[op.y][at] = y + residual;
}

// Starts to fetch an item's weights. Six threads call this, one for each array.
__device__ void prefetch_product(const Instruction& op, const Step& step, int item, int array) {
    const Matrix& matrix = op.matrices[array / 3];
    const int num_groups = (step.num_tokens + 15) / 16, first_column = item / num_groups * 16;
    const char* from = (const char*)(array % 3 == 0 ? (const void*)matrix.weight : array % 3 == 1 ? matrix.scales : matrix.biases);
    if (!from || item % num_groups) return;
    const int column_bytes = array % 3 ? 2 * matrix.depth / matrix.group : matrix.depth / 8 * matrix.bits;
    prefetch(from + size_t(first_column) * column_bytes, min(16, matrix.num_columns - first_column) * column_bytes);
}

// A warp chooses a token's experts. A key is a logit with its expert's number in the low bits, which it does not use.
__device__ void route(const Instruction& op, const Step& step, int item) {
    constexpr int SHARE = (NUM_EXPERTS + 31) / 32;
    const int token = item * WARPS + warp();
    if (token >= step.num_tokens) return;
    float keys[SHARE], top = 0, total = 0, chosen = 0;
    auto logit = [](float key) { return __int_as_float(__float_as_int(key) & 0xffff0000); };
    #pragma unroll
    for (int i = 0; i < SHARE; i++) {
        const int expert = 32 * i + lane();
        keys[i] = expert < NUM_EXPERTS ? __int_as_float(step[op.x][token * NUM_EXPERTS + expert].bits << 16 | expert) : NO_LEVEL;
    }
    for (int rank = 0; rank < TOP_K; rank++) {
        float best = NO_LEVEL;
        for (float key : keys) best = fmaxf(best, key);
        best = warp_max(best);
        for (float& key : keys) key = key == best ? NO_LEVEL : key;
        top = rank ? top : logit(best), chosen = lane() == rank ? best : chosen;
        total += expf(logit(best) - top);
    }
    float others = 0;
    for (float key : keys) others += expf(logit(key) - top);
    if (!NORMALIZES_TOP_K) total += warp_sum(others);
    // Logits that are not numbers must still name an expert.
    const int expert = min(__float_as_int(chosen) & 0xffff, NUM_EXPERTS - 1);
    if (lane() < TOP_K) ((Choice*)step[op.y])[token * TOP_K + lane()] = {expert, expf(logit(chosen) - top) / total};
}

// Each warp takes one of a token's experts, so that adding up the warps' shares also mixes the experts.
__device__ void experts_down(const Instruction& op, const Step& step, int item) {
    const Matrix& matrix = op.matrices[0];
    const int width = matrix.num_columns, token = item / (width / 16), first_column = item % (width / 16) * 16;
    Sums<2> mixed;
    for (int rank = warp(); rank < TOP_K; rank += WARPS) {
        const Choice choice = ((const Choice*)step[op.operands[2]])[token * TOP_K + rank];
        const size_t start = size_t(choice.expert) * width;
        const Rows row = {step[op.x] + size_t(token * TOP_K + rank) * matrix.depth, nullptr, 1};
        Sums<1> sums;
        accumulate_any(sums, matrix, start + first_column, start + width, row, 0, 4);
        for (int i = 0; i < 4; i++) mixed.values[0][i] += choice.weight * sums.values[0][i];
    }
    Shares& shares = *(Shares*)workspace;
    shares.put(mixed);
    __syncthreads();
    const size_t at = size_t(token) * width + first_column + threadIdx.x;
    if (threadIdx.x < 16) step[op.y][at] = shares.value(0, threadIdx.x) + step[op.operands[0]][at];
}
