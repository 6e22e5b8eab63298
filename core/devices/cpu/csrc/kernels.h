/* Declarations shared by the C files. The files are compiled once for each instruction set, and blas.py loads the best.
 * A fix to what they compute must raise the CPU's revision in core/cache/keys.py. */
#include <stdlib.h>

#include "vectors.h"

/* Returns memory that is aligned to a cache line. A kernel has no way to report that there is none. */
INLINE void *allocate(long size) {
    char *memory = malloc(size + 64);
    if (!memory) abort();
    char *aligned = memory + 64 - (uintptr_t)memory % 64;
    aligned[-1] = aligned - memory;
    return aligned;
}

INLINE void release(void *aligned) { free((char *)aligned - ((char *)aligned)[-1]); }

/* pool.c: calls run(job, 0) to run(job, count - 1), using threads if `cost` multiply-adds are worth waking them. */
void parallel(void (*run)(const void *job, long index), const void *job, long count, long cost);
void start_threads(int count);
extern int num_threads;
/* The nanoseconds of the clock that Python's time.monotonic reads. */
long now(void);

/* weights.c: a matrix as MLX stores it, with one row for each output. kernels.py fills it in. */
struct storage {
    long bytes, row_bytes, format, bits, group_size, scale_format;
};
struct weights {
    const char *data, *scales, *biases;
    struct storage as;
};
enum { MAX_UNPACK = 256 };
void unpack(const struct weights *w, long row, long start, long count, long depth, float *out);

/* product.c: c = alpha * a @ b + beta * c, where a is m x k. Steps are in elements, from row to row and along a row. */
struct view {
    const float *data;
    long row_step, step;
};
struct product {
    long m, n, k;
    float alpha, beta;
    struct view a, b;
    float *c;
    long c_step;
};
void multiply(const struct product *p);
/* Adds a @ b to c on this thread, where n is a multiple of LANES. With `is_fresh`, c's old values are ignored. */
void add_product(long m, long n, long k, struct view a, const float *b, long b_step, float *c, long c_step, bool is_fresh);

/* linear.c: y = residual + sigmoid(gate) * matrix(norm(x)), for a list of products that do not depend on one another. */
struct matrix {
    const float *bias;
    struct weights weights;
    long columns, depth;
};
struct linear {
    const struct matrix *matrix, *up; /* With `up`, the two results go through the activation. */
    long expert, rows;
    const float *x, *norm, *residual, *gates;
    float eps, *y;
    const int32_t *sources, *targets; /* Each row's place in x and in y, unless they are simply the first rows. */
    enum { SILU, GELU, CLAMPED } activation;
    const float *ups; /* These may take the place of the results of `up`. */
    long ups_step;
};
void run_linears(const struct linear *list, long count);

/* How an input is multiplied: as it is, or rounded to integers of 16 or of 8 bits. */
enum form { FLOATS, SHORTS, BYTES };

/* A block of a product: `columns` rows of the weights from `first`, times the rows of an input in the kernel's own form. */
struct block {
    const struct weights *weights;
    long first, columns, depth, rows;
    enum form form;
    const char *input;
    long input_step;
    float *out; /* Its rows lie BLOCK_STEP apart. It may be overwritten up to a whole vector of rows and of columns. */
};
enum { BLOCK_ROWS = 256, BLOCK_COLUMNS = 96, BLOCK_STEP = BLOCK_COLUMNS + 16 };

/* stream.c: for a few rows, which lie `input_step` apart. Those for quantised weights are made by `round_row`. */
enum { MAX_STREAMED_GROUPS = 2048 };
long rounded_size(long depth);
void round_row(const float *x, long depth, struct storage as, void *input);
void stream_block(const struct block *block);

/* tiles.c and panels.c: for many rows. `pack_strip` makes the pieces of LANES rows, which lie `input_step` apart. */
enum { PANEL_COLUMNS = 12, PIECE_DEPTH = MAX_UNPACK };
long piece_size(enum form form);
void pack_strip(const float *const *rows, long depth, long group_size, enum form form, char *input, long input_step);
void tile_block(const struct block *block);

/* attention.c: appends a step's keys and values to its sequences, if it has any, and attends to them. Window 0 means no window. */
struct attention_shape {
    double scale;
    long tokens, kv_heads, spans, depth, window, has_sinks;
    long format, bits, group_size; /* With bits the KV is affine, and `format` is that of its scales and biases. */
};
/* spans.py describes the fields. */
struct span {
    int32_t first_token, num_tokens, start, length, capacity, depth, num_new;
};
struct attention {
    struct attention_shape shape;
    char *const *buffers; /* Each span's keys and values, and if they are affine, their scales and then their biases. */
    const struct span *spans; /* Each token's position follows them. */
    const float *queries, *keys, *values, *sinks;
    float *out;
    long heads, dims, value_dims;
};
INLINE long buffers_per_span(long bits) { return bits ? 6 : 2; }
void attend(const struct attention *a);

/* kv.c: writes the new keys and values of one KV head into a span, and describes what it holds. Side 1 is the values. */
void append(const struct attention *a, long span, long kv_head);
struct weights stored(const struct attention *a, long span, long kv_head, int side);

/* program.c: runs all of a model's layers for one step. */
struct step_shape {
    long tokens, sequences, piece_rows, ends[3];
    long spans[2], depth[2], kv_format[2]; /* Those of the full layers, and those of the windows. */
    long kv_bits, kv_group_size;
};
void run_program(struct step_shape shape, const void *inputs, float *out);

/* recurrent.c: takes tokens into a head's state, [dims, key_dims], by the gated delta rule. `key_dims` is whole vectors. */
struct delta_token {
    const float *query, *key, *value;
    float *out, decay, rate;
};
void delta_rule(const float *old, float *state, long dims, long key_dims, const struct delta_token *tokens, long count,
                long out_step);

/* sample.c: returns the token for one row of logits. A temperature of 0 is greedy, and a top_k of 0 keeps all. */
struct sampling {
    uint32_t key[2], top_k;
    float temperature, top_p, min_p;
};
long sample(const struct sampling *s, const float *logits, long count);

/* layers.c: fills `out`, which is rows x width, from `x`, which is rows x depth. kernels.py writes the requests. */
struct request;
void serve(const struct request *request, struct view x, float *out, long rows, long depth, long width);
