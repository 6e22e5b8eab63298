// Attention over heads of DIMS values, for a batch whose sequences keep their KV in buffers of their own.
//
// A span is one pair of buffers, [kv heads, capacity, DIMS], with the run of the step's tokens that attends to it (see
// spans.py). A block takes a tile of 16 rows, each a query of one of the `group` heads that share a KV head, over one
// part of a span's keys. Its warps take turns at 16 keys. Each keeps its rows' highest score (`top`) and their `total`
// weight, in powers of two. A level is the logarithm of a whole weight, by which `merge` joins a row's parts.

#pragma once
#include "block.cuh"

constexpr float NO_LEVEL = -1e30f, LOG2_E = 1.44269504f;

struct Span { int first_token, num_tokens, start, length, capacity, depth, num_new; };

// Each token's position follows the spans. A mask of no rows hides nothing.
struct Attention {
    const Eight *queries, *new_keys, *new_values;
    const Span* spans;
    Half* parts;
    float *levels, scale;
    int num_kv_heads, group, num_spans, depth, num_parts, window;
    const bool* mask;
    int mask_rows, mask_width;
};

__device__ void attend(const Attention& a, const Span span, Eight* keys, Eight* values, int kv_head, int tile, int part) {
    constexpr int WIDTH = DIMS / 8;
    const int num_rows = min(a.group * span.num_tokens - 16 * tile, 16), num_old = span.length - span.num_new;
    if (num_rows <= 0) return;
    keys += size_t(WIDTH) * span.capacity * kv_head, values += size_t(WIDTH) * span.capacity * kv_head;
    auto token_of = [&](int row) { return span.first_token + (16 * tile + row) / a.group; };
    auto query_of = [&](int row) { return (token_of(row) * a.num_kv_heads + kv_head) * a.group + (16 * tile + row) % a.group; };
    auto slot_of = [&](int row) { return (size_t(query_of(row)) * a.depth + span.depth) * a.num_parts + part; };
    // A sequence with fewer spans than the deepest gives its unused slots no weight.
    if (threadIdx.x < num_rows)
        for (int unused = 1; span.num_new && span.depth + unused < a.depth; unused++)
            a.levels[slot_of(threadIdx.x) + unused * a.num_parts] = NO_LEVEL;
    if (part * WARPS * 16 >= span.length) {
        if (threadIdx.x < num_rows) a.levels[slot_of(threadIdx.x)] = NO_LEVEL;
        return;
    }

    // One block appends the step's keys and values. The others cannot wait for it, so all read them from the inputs.
    const int first_new = (span.first_token - num_old) * a.num_kv_heads + kv_head;
    auto find = [&](const Eight* old, const Eight* fresh, int key) {
        key = min(key, span.length - 1);
        const unsigned place = key < num_old ? key : key * a.num_kv_heads + first_new;
        return (key < num_old ? old : fresh) + WIDTH * place;
    };
    if (!tile && !part)
        for (int i = WIDTH * num_old + threadIdx.x; i < WIDTH * span.length; i += THREADS) {
            keys[i] = find(keys, a.new_keys, i / WIDTH)[i % WIDTH];
            values[i] = find(values, a.new_values, i / WIDTH)[i % WIDTH];
        }

    Eight asked[2][DIMS / 32];
    const bool* allowed[2];
    int first_key[2], last_key[2];
    #pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = min(8 * half + line(), num_rows - 1);
        const int own_key = ((const int*)(a.spans + a.num_spans))[token_of(row)] - span.start;
        #pragma unroll
        for (int i = 0; i < DIMS / 32; i++) asked[half][i] = a.queries[WIDTH * query_of(row) + 4 * i + quarter()];
        allowed[half] = a.mask + size_t(a.mask_width) * (a.mask_rows > 1) * token_of(row) + span.start;
        first_key[half] = a.window ? own_key - a.window + 1 : 0, last_key[half] = min(own_key, span.length - 1);
    }

    float mixed[DIMS / 8][4] = {}, top[2] = {NO_LEVEL, NO_LEVEL}, total[2] = {};
    for (int start = (part * WARPS + warp()) * 16; start < span.length; start += a.num_parts * WARPS * 16) {
        const int first = start + 2 * quarter(), mine[4] = {first, first + 1, first + 8, first + 9};
        // Where the registers allow it, the values are on their way while the scores are computed.
        constexpr int NUM_EARLY = DIMS <= 128 ? DIMS / 64 : 0;
        Eight some[DIMS / 64][4];
        auto load_values = [&](int run) {
            #pragma unroll
            for (int i = 0; i < 4; i++) some[run][i] = find(values, a.new_values, mine[i])[8 * run + line()];
        };
        #pragma unroll
        for (int run = 0; run < NUM_EARLY; run++) load_values(run);
        float scores[2][4] = {};
        #pragma unroll
        for (int side = 0; side < 2; side++) {
            const Eight* key = find(keys, a.new_keys, start + 8 * side + line());
            #pragma unroll
            for (int i = 0; i < DIMS / 32; i++) {
                const Eight piece = key[4 * i + quarter()];
                mma(scores[side], asked[0][i].pairs, asked[1][i].pairs, piece.pairs);
                mma(scores[side], asked[0][i].pairs + 2, asked[1][i].pairs + 2, piece.pairs + 2);
            }
        }
        unsigned weights[2][2];
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            float own[4], highest = top[half];
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const bool is_near = first_key[half] <= mine[i] && mine[i] <= last_key[half];
                const bool is_seen = is_near && (!a.mask_rows || allowed[half][mine[i]]);
                own[i] = is_seen ? a.scale * LOG2_E * scores[i / 2][2 * half + i % 2] : 2 * NO_LEVEL;
                highest = fmaxf(highest, own[i]);
            }
            for (int gap = 1; gap < 4; gap *= 2) highest = fmaxf(highest, __shfl_xor_sync(0xffffffff, highest, gap));
            const float fading = exp2f(top[half] - highest);
            top[half] = highest, total[half] *= fading;
            #pragma unroll
            for (int i = 0; i < 4; i++) total[half] += own[i] = exp2f(own[i] - highest);
            weights[half][0] = pack(own[0], own[1]), weights[half][1] = pack(own[2], own[3]);
            #pragma unroll
            for (int i = 0; i < DIMS / 4; i++) mixed[i / 2][2 * half + i % 2] *= fading;
        }
        #pragma unroll
        for (int run = 0; run < DIMS / 64; run++) {
            if (run >= NUM_EARLY) load_values(run);
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                const unsigned bytes = i % 2 ? 0x7632 : 0x5410;
                const unsigned column[2] = {__byte_perm(some[run][0].pairs[i / 2], some[run][1].pairs[i / 2], bytes),
                                            __byte_perm(some[run][2].pairs[i / 2], some[run][3].pairs[i / 2], bytes)};
                mma(mixed[8 * run + i], weights[0], weights[1], column);
            }
        }
    }

    // The warps' shares are added up in a fixed order, 64 values of each row at a time. The last column has the levels.
    auto& shares = *(float (*)[WARPS][16][65])workspace;
    #pragma unroll
    for (int half = 0; half < 2; half++) {
        for (int gap = 1; gap < 4; gap *= 2) total[half] += __shfl_xor_sync(0xffffffff, total[half], gap);
        if (!quarter()) shares[warp()][8 * half + line()][64] = top[half] + log2f(fmaxf(total[half], 1));
    }
    __syncthreads();
    float portions[2];
    #pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = 8 * half + line();
        float highest = NO_LEVEL, sum = 0;
        for (int each = 0; each < WARPS; each++) highest = fmaxf(highest, shares[each][row][64]);
        for (int each = 0; each < WARPS; each++) sum += exp2f(shares[each][row][64] - highest);
        portions[half] = exp2f(top[half] - highest) / sum;
        if (!warp() && !quarter() && row < num_rows) a.levels[slot_of(row)] = highest + log2f(sum);
    }
    #pragma unroll
    for (int run = 0; run < DIMS / 64; run++) {
        if (run) __syncthreads();
        #pragma unroll
        for (int i = 0; i < 32; i++) {
            const int product = i / 4, half = i % 4 / 2, column = 2 * quarter() + i % 2;
            if (8 * half < num_rows)
                shares[warp()][8 * half + line()][8 * column + product] = portions[half] * mixed[8 * run + product][i % 4];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < 64 * num_rows; i += THREADS) {
            float sum = 0;
            for (int each = 0; each < WARPS; each++) sum += shares[each][i / 64][i % 64];
            a.parts[slot_of(i / 64) * DIMS + 64 * run + i % 64] = sum;
        }
    }
}

// A warp joins one row's parts. A sink is one more score, with no value. The result is scaled by the sigmoid of any gates.
__device__ void merge(const Half* parts, const float* levels, int num_slots, float sink, const Half* gates, Half* merged) {
    float highest = sink * LOG2_E, sums[DIMS / 32] = {};
    for (int slot = lane(); slot < num_slots; slot += 32) highest = fmaxf(highest, levels[slot]);
    highest = warp_max(highest);
    float total = exp2f(sink * LOG2_E - highest);
    #pragma unroll 8
    for (int slot = 0; slot < num_slots; slot++) {
        const float weight = exp2f(levels[slot] - highest);
        total += weight;
        #pragma unroll
        for (int i = 0; i < DIMS / 32; i++) {
            // An unused slot was never written.
            const float value = parts[slot * DIMS + 32 * i + lane()];
            sums[i] += weight > 0 ? weight * value : 0;
        }
    }
    #pragma unroll
    for (int i = 0; i < DIMS / 32; i++) merged[32 * i + lane()] = sums[i] / total * (gates ? sigmoid(gates[32 * i + lane()]) : 1);
}
