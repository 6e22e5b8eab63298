/* Attention for a batch whose sequences keep their KV in buffers of their own, and may share a prefix.
 *
 * A span is one pair of buffers, [kv heads, capacity, dims], and the range of the step's tokens that attend to it.
 * Adjacent sequences thus read a shared prefix once. A task handles one KV head over one slice of a span, and records
 * each query's highest score, its total weight and its weighted values. A last pass merges those partial results.
 */
#include <stdlib.h>

#include "kernels.h"

enum { SLICES = 4, MIN_SLICE = 256, TILE_KEYS = 256, TILE_QUERIES = 48 };

struct partial {
    float top, total, values[];
};

static struct partial *partial(const struct attention *a, long query, long slot) {
    return (struct partial *)(a->partials + (query * a->shape.depth * SLICES + slot) * (a->value_dims + 2));
}

/* Turns the scores of the keys from `first` to `end` into weights, zeros the others, and rescales the earlier sums. */
static void weigh(float *scores, long count, long first, long end, float *top, float *sum, float *values, long dims) {
    if (first >= end) return (void)memset(scores, 0, count * sizeof(float));
    float peak = fmaxf(*top, highest(scores + first, end - first)), fading = expf(*top - peak);
    floats sums = {0};
    for (long i = first; i < end; i += LANES) {
        floats weights = exponential(load(scores + i, end - i, -INFINITY) - peak);
        store(scores + i, end - i, weights);
        sums += weights;
    }
    memset(scores, 0, first * sizeof(float));
    memset(scores + end, 0, (count - end) * sizeof(float));
    *top = peak, *sum = *sum * fading + total(sums);
    for (long i = 0; i < dims; i++) values[i] *= fading;
}

static void attend_slice(const void *argument, long task) {
    const struct attention *a = argument;
    long slice = task % SLICES, kv_head = task / SLICES % a->shape.kv_heads, number = task / SLICES / a->shape.kv_heads;
    struct span span = a->spans[number];
    const int32_t *positions = (const int32_t *)(a->spans + a->shape.spans);
    long size = blocks(blocks(span.length, SLICES), MIN_SLICE) * MIN_SLICE, end = least(span.length, (slice + 1) * size);
    if (slice * size >= end) return;
    long group = a->heads / a->shape.kv_heads, dims = a->dims, value_dims = a->value_dims, window = a->shape.window;
    const float *keys = a->buffers[number][0] + kv_head * span.capacity * dims;
    const float *values = a->buffers[number][1] + kv_head * span.capacity * value_dims;
    for (long first = 0; first < span.num_tokens * group; first += TILE_QUERIES) {
        long count = least(span.num_tokens * group - first, TILE_QUERIES), rows[TILE_QUERIES];
        float queries[count][dims], mixed[count][value_dims], scores[count][TILE_KEYS], tops[count], sums[count];
        memset(mixed, 0, sizeof mixed);
        for (long i = 0; i < count; i++) {
            rows[i] = (span.first_token + (first + i) / group) * a->heads + kv_head * group + (first + i) % group;
            memcpy(queries[i], a->queries + rows[i] * dims, sizeof queries[i]);
            tops[i] = -__FLT_MAX__, sums[i] = 0;
        }
        for (long key = slice * size; key < end; key += TILE_KEYS) {
            long width = least(end - key, TILE_KEYS);
            multiply(&(struct product){count, width, dims, a->shape.scale, 0, {queries[0], dims, 1},
                                       {keys + key * dims, 1, dims}, scores[0], TILE_KEYS});
            for (long i = 0; i < count; i++) {
                long seen = positions[rows[i] / a->heads] + 1 - span.start - key;
                long hidden = window && seen > window ? seen - window : 0;
                weigh(scores[i], width, hidden, least(seen, width), tops + i, sums + i, mixed[i], value_dims);
            }
            multiply(&(struct product){count, value_dims, width, 1, 1, {scores[0], TILE_KEYS, 1},
                                       {values + key * value_dims, value_dims, 1}, mixed[0], value_dims});
        }
        for (long i = 0; i < count; i++) {
            struct partial *result = partial(a, rows[i], span.depth * SLICES + slice);
            result->top = tops[i], result->total = sums[i];
            memcpy(result->values, mixed[i], sizeof mixed[i]);
        }
    }
}

/* Merges a query's partial results. A sink is one more score, with no value. An unused slot has a total of zero. */
static void merge(const struct attention *a, long query) {
    long slots = a->shape.depth * SLICES;
    float sink = a->shape.has_sinks ? a->sinks[query % a->heads] : -INFINITY, top = sink;
    for (long slot = 0; slot < slots; slot++)
        if (partial(a, query, slot)->total) top = fmaxf(top, partial(a, query, slot)->top);
    float sum = expf(sink - top), *out = memset(a->out + query * a->value_dims, 0, a->value_dims * sizeof(float));
    for (long slot = 0; slot < slots; slot++) {
        const struct partial *part = partial(a, query, slot);
        if (!part->total) continue;
        float share = expf(part->top - top);
        sum += share * part->total;
        for (long i = 0; i < a->value_dims; i++) out[i] += share * part->values[i];
    }
    for (long i = 0; i < a->value_dims; i++) out[i] /= sum;
}

/* Copies the step's keys or values, [tokens, kv heads, dims], to the end of a sequence's buffer. */
static void append(const float *from, float *buffer, struct span span, long kv_heads, long dims) {
    for (long token = 0; token < span.num_new; token++)
        for (long head = 0; head < kv_heads; head++)
            memcpy(buffer + (head * span.capacity + span.length - span.num_new + token) * dims,
                   from + ((span.first_token + token) * kv_heads + head) * dims, dims * sizeof(float));
}

void attend(struct attention a) {
    struct attention_shape shape = a.shape;
    long rows = shape.tokens * a.heads, dims = a.dims, value_dims = a.value_dims;
    if (!(a.partials = malloc(rows * shape.depth * SLICES * (value_dims + 2) * sizeof(float)))) abort();
    for (long slot = 0; slot < rows * shape.depth * SLICES; slot++) partial(&a, 0, slot)->total = 0;
    long cost = 0;
    for (long i = 0; i < shape.spans; i++) {
        append(a.keys, a.buffers[i][0], a.spans[i], shape.kv_heads, dims);
        append(a.values, a.buffers[i][1], a.spans[i], shape.kv_heads, value_dims);
        cost += (a.spans[i].num_tokens * a.heads + 4 * shape.kv_heads) * a.spans[i].length * (dims + value_dims);
    }
    parallel(attend_slice, &a, shape.spans * shape.kv_heads * SLICES, cost);
    for (long query = 0; query < rows; query++) merge(&a, query);
    free(a.partials);
}
