// Attention over heads of DIMS values, for a batch whose sequences keep their KV in buffers of their own.
//
// A span is one pair of buffers, [kv heads, capacity, DIMS], with the run of the step's tokens that attends to it (see
// spans.py). A block takes 16 rows, each a query of one of the `group` heads that share a KV head, over one part of a
// span's keys. Its four warps take turns at 16 keys. Each keeps its rows' highest score (`top`) and their `total`
// weight, in powers of two. A level is the logarithm of a whole weight, by which merge.cu joins a row's parts.

#include "mma.cuh"

struct alignas(16) Eight { unsigned pairs[4]; };
struct Span { int first_token, num_tokens, start, length, capacity, depth, num_new; };

#define DECLARE(n) Eight *keys##n, Eight *values##n,
#define SELECT(n) if (number == n) keys = keys##n, values = values##n;

extern "C" __global__ void KERNEL(const Eight* queries, const Eight* new_keys, const Eight* new_values,
                                  const Span* spans, const bool* mask, EACH_SPAN(DECLARE) Half* parts,
                                  float* part_levels, int fixed_scale, int num_kv_heads, int group, int num_spans,
                                  int depth, int window, int mask_rows, int mask_width) {
    const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const int number = blockIdx.z / num_kv_heads, kv_head = blockIdx.z % num_kv_heads;
    const Span span = spans[number];
    const int* positions = (const int*)(spans + num_spans);
    const int num_rows = group * span.num_tokens, num_keys = span.length, num_old = span.length - span.num_new;
    if (int(blockIdx.x) * 16 >= num_rows) return;
    const float scale = fixed_scale / float(1 << 24);
    constexpr size_t WIDTH = DIMS / 8;
    Eight *keys = nullptr, *values = nullptr;
    EACH_SPAN(SELECT)
    keys += WIDTH * span.capacity * kv_head, values += WIDTH * span.capacity * kv_head;

    // One block appends the step's keys and values. The others cannot wait for it, so all read them from the inputs.
    auto find = [&](const Eight* old, const Eight* fresh, int key) {
        key = min(key, num_keys - 1);
        return key < num_old ? old + WIDTH * key
                             : fresh + WIDTH * ((span.first_token + key - num_old) * num_kv_heads + kv_head);
    };
    if (!blockIdx.x && !blockIdx.y)
        for (size_t i = WIDTH * num_old + threadIdx.x; i < WIDTH * num_keys; i += blockDim.x) {
            keys[i] = find(keys, new_keys, i / WIDTH)[i % WIDTH];
            values[i] = find(values, new_values, i / WIDTH)[i % WIDTH];
        }

    auto query_of = [&](int row) {
        return (size_t(span.first_token + row / group) * num_kv_heads + kv_head) * group + row % group;
    };
    Eight asked[2][DIMS / 32];
    const bool* allowed[2];
    int first_key[2], last_key[2];
    #pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = min(int(blockIdx.x) * 16 + 8 * half + line, num_rows - 1);
        const int token = span.first_token + row / group, own_key = positions[token] - span.start;
        #pragma unroll
        for (int i = 0; i < DIMS / 32; i++) asked[half][i] = queries[WIDTH * query_of(row) + 4 * i + quarter];
        allowed[half] = mask + size_t(mask_width) * (mask_rows > 1) * token + span.start;
        first_key[half] = window ? own_key - window + 1 : 0, last_key[half] = min(own_key, num_keys - 1);
    }

    float mixed[DIMS / 8][4] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
    for (int start = (blockIdx.y * 4 + warp) * 16; start < num_keys; start += gridDim.y * 64) {
        float scores[2][4] = {};
        #pragma unroll
        for (int side = 0; side < 2; side++) {
            const Eight* key = find(keys, new_keys, start + 8 * side + line);
            #pragma unroll
            for (int i = 0; i < DIMS / 32; i++) {
                const Eight some = key[4 * i + quarter];
                mma(scores[side], asked[0][i].pairs, asked[1][i].pairs, some.pairs);
                mma(scores[side], asked[0][i].pairs + 2, asked[1][i].pairs + 2, some.pairs + 2);
            }
        }
        const int first = start + 2 * quarter, mine[4] = {first, first + 1, first + 8, first + 9};
        unsigned weights[2][2];
        #pragma unroll
        for (int half = 0; half < 2; half++) {
            float own[4], highest = top[half];
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const bool is_near = first_key[half] <= mine[i] && mine[i] <= last_key[half];
                const bool is_seen = is_near && (!mask_rows || allowed[half][mine[i]]);
                own[i] = is_seen ? scale * scores[i / 2][2 * half + i % 2] : -2e30f;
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
            Eight some[4];
            #pragma unroll
            for (int i = 0; i < 4; i++) some[i] = find(values, new_values, mine[i])[8 * run + line];
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                const unsigned bytes = i % 2 ? 0x7632 : 0x5410;
                const unsigned column[2] = {__byte_perm(some[0].pairs[i / 2], some[1].pairs[i / 2], bytes),
                                            __byte_perm(some[2].pairs[i / 2], some[3].pairs[i / 2], bytes)};
                mma(mixed[8 * run + i], weights[0], weights[1], column);
            }
        }
    }

    // The warps add up their shares one after another, so that the rounding is always the same.
    __shared__ float levels[4][16], sums[16][DIMS + 1];
    #pragma unroll
    for (int half = 0; half < 2; half++) {
        for (int gap = 1; gap < 4; gap *= 2) total[half] += __shfl_xor_sync(0xffffffff, total[half], gap);
        if (!quarter) levels[warp][8 * half + line] = top[half] + log2f(fmaxf(total[half], 1));
    }
    __syncthreads();
    auto level_of = [&](int row) {
        float highest = levels[0][row], sum = 0;
        for (int i = 1; i < 4; i++) highest = fmaxf(highest, levels[i][row]);
        for (int i = 0; i < 4; i++) sum += exp2f(levels[i][row] - highest);
        return highest + log2f(sum);
    };
    const float shares[2] = {exp2f(top[0] - level_of(line)), exp2f(top[1] - level_of(line + 8))};
    #pragma unroll 1
    for (int turn = 0; turn < 4; turn++) {
        if (turn == warp) {
            #pragma unroll
            for (int i = 0; i < DIMS / 2; i++) {
                const int product = i / 4, half = i % 4 / 2, column = 2 * quarter + i % 2;
                float& sum = sums[8 * half + line][product / 8 * 64 + 8 * column + product % 8];
                sum = (turn ? sum : 0) + shares[half] * mixed[product][i % 4];
            }
        }
        __syncthreads();
    }
    #pragma unroll 1
    for (int i = warp, row = blockIdx.x * 16 + i; i < 16 && row < num_rows; i += 4, row += 4) {
        const size_t at = (query_of(row) * depth + span.depth) * gridDim.y + blockIdx.y;
        for (int dim = threadIdx.x % 32; dim < DIMS; dim += 32) parts[at * DIMS + dim] = sums[i][dim];
        if (threadIdx.x % 32) continue;
        part_levels[at] = level_of(i);
        // A sequence with fewer spans than the deepest gives its unused slots no weight.
        for (int unused = 1; span.num_new && span.depth + unused < depth; unused++)
            part_levels[at + unused * gridDim.y] = -1e30f;
    }
}
