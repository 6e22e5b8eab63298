/* Declarations shared by the C files. The files are compiled once for each instruction set, and blas.py loads the best.
 * A fix to what they compute must raise the CPU's revision in core/cache/keys.py. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLL _Pragma("GCC unroll 32")

/* MLX does not align its buffers, so these types promise no alignment. */
typedef float floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

#define AT(pointer) (*(floats *)(pointer))

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long blocks(long size, long block) { return (size + block - 1) / block; }

/* Returns the vector 0, 1, 2, ... */
INLINE words lanes(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const words *)numbers;
}

/* Returns the lanes that `index` selects from the concatenation of `a` and `b`. */
INLINE words shuffle(words a, words b, words index) {
#ifdef __clang__
    words out;
    UNROLL for (int i = 0; i < LANES; i++) out[i] = index[i] < LANES ? a[index[i]] : b[index[i] - LANES];
    return out;
#else
    return __builtin_shuffle(a, b, index);
#endif
}

INLINE float total(floats v) {
    UNROLL for (int half = LANES / 2; half; half /= 2) v += (floats)shuffle((words)v, (words)v, lanes() ^ half);
    return v[0];
}

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }

/* Loads `count` floats, or a whole vector if there are more. The remaining lanes hold `padding`. */
INLINE floats load(const float *from, long count, float padding) {
    if (count >= LANES) return AT(from);
    floats v = splat(padding);
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store(float *to, long count, floats v) {
    if (count >= LANES) AT(to) = v;
    else memcpy(to, &(floats[]){v}, count * sizeof(float));
}

/* Returns e^x for x <= 0, as 2^n * e^r, where r is small enough for a Taylor series.
 * Below -60 the result is zero, which avoids subnormal numbers. */
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f; /* Adding it leaves the nearest integer in the low bits. */
    floats shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 is split so that the first product is exact. */
    floats series = splat(1.0f / 5040);
    series = ((series * r + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24;
    series = (((series * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
    return choose(x < -60, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

INLINE floats sigmoids(floats x) {
    floats small = exponential(choose(x < 0, x, -x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

INLINE float dot(const float *a, const float *b, long count) {
    floats sums = {0};
    for (long i = 0; i < count; i += LANES) sums += load(a + i, count - i, 0) * load(b + i, count - i, 0);
    return total(sums);
}

INLINE void normalize(const float *x, const float *weight, float eps, long width, float *out) {
    float scale = 1 / sqrtf(dot(x, x, width) / width + eps);
    for (long i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

/* Writes silu(gate) * up. */
INLINE void swiglu(const float *gate, const float *up, long count, float *out) {
    for (long i = 0; i < count; i += LANES) {
        floats v = load(gate + i, count - i, 0);
        store(out + i, count - i, v * sigmoids(v) * load(up + i, count - i, 0));
    }
}

/* Takes one token into a head's state, [dims, key_dims], by the gated delta rule. Its outputs lie `step` apart. */
INLINE void delta_step(float *state, const float *query, const float *key, const float *value, float decay, float rate,
                       long dims, long key_dims, float *out, long step) {
    float changes[dims];
    for (long row = 0; row < dims; row++) changes[row] = (value[row] - decay * dot(state + row * key_dims, key, key_dims)) * rate;
    for (long row = 0; row < dims; row++, state += key_dims) {
        floats output = {0};
        for (long i = 0; i < key_dims; i += LANES) {
            AT(state + i) = AT(state + i) * decay + AT(key + i) * changes[row];
            output += AT(state + i) * AT(query + i);
        }
        out[row * step] = total(output);
    }
}

/* Returns the greatest of `count` floats. */
INLINE float highest(const float *x, long count) {
    floats peaks = splat(-INFINITY);
    for (long i = 0; i < count; i += LANES) {
        floats v = load(x + i, count - i, -INFINITY);
        peaks = choose(v > peaks, v, peaks);
    }
    float peak = peaks[0];
    for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    return peak;
}

/* pool.c: calls run(job, 0) to run(job, count - 1), using threads if `cost` multiply-adds are worth waking them. */
void parallel(void (*run)(const void *job, long index), const void *job, long count, long cost);
void start_threads(int count);

/* weights.c: a matrix as MLX stores it, with one row for each output. kernels.py fills it in. */
enum format { FLOAT32, BFLOAT16, FLOAT16, AFFINE, MXFP4 };
struct storage {
    long bytes, row_bytes, format, bits, group_size, scale_format;
};
struct weights {
    const char *data, *scales, *biases;
    struct storage as;
};
enum { MAX_UNPACK = 768 };

INLINE floats widen_halves(words half, long format) {
    if (format == BFLOAT16) return (floats)(half << 16);
    /* Put float16's fields in float32's places, then correct the exponent's bias. */
    floats value = (floats)((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
    /* An exponent of all ones, which marks infinity and NaN, must stay all ones. */
    return (floats)((words)value | ((words)((half & 0x7c00) == 0x7c00) & 0x7f800000));
}

INLINE floats widen(const char *from, long format) {
    if (format == FLOAT32) return AT(from);
    words half;
    UNROLL for (int i = 0; i < LANES; i++) half[i] = ((const uint16_t *)from)[i];
    return widen_halves(half, format);
}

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
    struct weights weights;
    long first_row; /* The first row to use in `weights`, which may stack the matrices of several experts. */
};
void multiply(const struct product *p);
void multiply_weights(const struct product *p); /* Uses the transpose of `weights` as b. */
/* weights.c: the same for one row and 4-bit weights, with no alpha or beta. Returns false for any other product. */
bool multiply_nibbles(const struct product *p);

/* attention.c: appends a step's keys and values to its sequences, and attends to them. Window 0 means no window. */
struct attention_shape {
    double scale;
    long tokens, kv_heads, spans, depth, window, has_sinks;
};
/* spans.py describes the fields. */
struct span {
    int32_t first_token, num_tokens, start, length, capacity, depth, num_new;
};
struct attention {
    struct attention_shape shape;
    float *const (*buffers)[2];
    const struct span *spans; /* Each token's position follows them. */
    const float *queries, *keys, *values, *sinks;
    float *out;
    long heads, dims, value_dims;
    float *partials; /* `attend` allocates these. */
};
void attend(struct attention a);

/* program.c: runs all of a model's layers for one step. */
struct step_shape {
    long tokens, instructions, width, sequences, spans, depth, ends[3];
};
void run_program(struct step_shape shape, const void *addresses, float *out);

/* layers.c: fills `out`, which is rows x width, from `x`, which is rows x depth. kernels.py writes the requests. */
struct request;
void serve(const struct request *request, struct view x, float *out, long rows, long depth, long width);
