/* Matrix products. A task computes one block of the result, a tile at a time, and a tile's sums stay in registers. */
#include "kernels.h"

/* As in BLAS, a beta of zero ignores the old value of c, even if it is NaN. */
INLINE void update(float *c, const float *sums, long count, float alpha, float beta) {
    if (beta == 0)
        for (long i = 0; i < count; i++) c[i] = alpha * sums[i];
    else
        for (long i = 0; i < count; i++) c[i] = alpha * sums[i] + beta * c[i];
}

/* Copies `count` elements of a row, from `start`, and zeros up to `padded`. */
INLINE void gather(struct view from, long row, long start, long count, long padded, float *out) {
    const float *first = from.data + row * from.row_step + start * from.step;
    long i = 0;
    if (from.step == 1)
        for (; i + LANES <= count; i += LANES) AT(out + i) = AT(first + i);
    for (; i < count; i++) out[i] = first[i * from.step];
    for (; i < padded; i++) out[i] = 0;
}

/* Dot products of rows with rows. Weights are read in their own order, and once for up to DOT_BLOCK_ROWS rows. */

enum {
    DOT_ROWS = REGISTERS == 32 ? 4 : 3,
    DOT_COLUMNS = REGISTERS == 32 ? 6 : 4,
    DOT_BLOCK_ROWS = 132,
    DOT_BLOCK_COLUMNS = 96,
    DOT_FEW_ROWS = 16,
    UNPACKED = -1, /* The format of weights that were widened into a buffer. */
    DOT_STEP = MAX_UNPACK + 16, /* A multiple of a large power of two would crowd a few cache sets. */
};

/* Adds up each of `count` vectors in place: the sum of vector i becomes float i. */
INLINE void sum_each(floats *v, int count) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLL for (int i = 0; i < DOT_ROWS * DOT_COLUMNS; i += 2) {
            if (i >= count) break;
            words a = (words)v[i], b = (words)v[i + 1 < count ? i + 1 : i];
            v[i / 2] = (floats)shuffle(a, b, lanes() * 2) + (floats)shuffle(a, b, lanes() * 2 + 1);
        }
        count = (count + 1) / 2;
    }
}

/* `b` holds a tile's weights in `format`, in rows `step` bytes apart. A later tile's weights are prefetched. */
INLINE void dot_tile(int rows, long format, const float *a, const char *b, long step, long depth, float *out) {
    floats sums[DOT_ROWS * DOT_COLUMNS];
    UNROLL for (int i = 0; i < rows * DOT_COLUMNS; i++) sums[i] = (floats){0};
    for (long k = 0; k < depth; k += LANES, b += LANES * (format == BFLOAT16 ? 2 : 4))
        UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
            if (format != UNPACKED) __builtin_prefetch(b + (j + 2 * DOT_COLUMNS) * step, 0, 2);
            floats weights = widen(b + j * step, format == BFLOAT16 ? BFLOAT16 : FLOAT32);
            UNROLL for (int i = 0; i < rows; i++) sums[i * DOT_COLUMNS + j] += AT(a + i * DOT_STEP + k) * weights;
        }
    sum_each(sums, rows * DOT_COLUMNS);
    UNROLL for (int i = 0; i < blocks(rows * DOT_COLUMNS, LANES); i++) AT(out + i * LANES) = sums[i];
}

/* Adds the products of `depth` inputs to one tile's columns of c, for each of the `height` rows in `a`. */
INLINE void dot_tiles(const struct product *p, long format, const float *a, const char *b, long step, long depth,
                      float beta, float *c, long height, long width) {
    float sums[DOT_ROWS * DOT_COLUMNS + LANES] ALIGNED;
    for (long row = 0; row < height; row += DOT_ROWS, a += DOT_ROWS * DOT_STEP) {
        long rows = least(height - row, DOT_ROWS);
        if (rows == DOT_ROWS) dot_tile(DOT_ROWS, format, a, b, step, depth, sums);
        else if (rows == 3) dot_tile(3, format, a, b, step, depth, sums);
        else if (rows == 2) dot_tile(2, format, a, b, step, depth, sums);
        else dot_tile(1, format, a, b, step, depth, sums);
        for (long i = 0; i < rows; i++, c += p->c_step)
            if (width >= DOT_COLUMNS) update(c, sums + i * DOT_COLUMNS, DOT_COLUMNS, p->alpha, beta);
            else update(c, sums + i * DOT_COLUMNS, width, p->alpha, beta);
    }
}

/* Prefetches the next tile's weights while this one is computed. */
INLINE void prefetch(const struct weights *w, long row, long start, long count) {
    const char *from = w->data + row * w->as.row_bytes + start * w->as.bits / 8;
    for (long byte = 0; byte < count * w->as.bits / 8; byte += 64) __builtin_prefetch(from + byte, 0, 2);
}

/* With many rows it is faster to convert a tile's weights into a buffer first. With few, they are read directly. */
INLINE void dot_columns(const struct product *p, const float *a, long top, long height, long left, long start) {
    const struct weights *w = &p->weights;
    long depth = least(p->k - start, MAX_UNPACK), width = p->n - left, step = w->as.row_bytes;
    float beta = start ? 1 : p->beta, *c = p->c + top * p->c_step + left;
    if (height <= DOT_FEW_ROWS && width >= DOT_COLUMNS && depth % LANES == 0 && w->as.format <= BFLOAT16) {
        const char *b = w->data + (p->first_row + left) * step + start * w->as.bits / 8;
        if (w->as.format == BFLOAT16) return dot_tiles(p, BFLOAT16, a, b, step, depth, beta, c, height, width);
        return dot_tiles(p, FLOAT32, a, b, step, depth, beta, c, height, width);
    }
    float b[DOT_COLUMNS][DOT_STEP] ALIGNED;
    for (long j = 0; j < DOT_COLUMNS; j++) {
        prefetch(w, p->first_row + least(left + j + DOT_COLUMNS, p->n - 1), start, depth);
        unpack(w, p->first_row + least(left + j, p->n - 1), start, depth, p->k, b[j]);
    }
    dot_tiles(p, UNPACKED, a, (const char *)b, sizeof b[0], depth, beta, c, height, width);
}

static void dot_block(const void *job, long index) {
    const struct product *p = job;
    long across = blocks(p->n, DOT_BLOCK_COLUMNS), stretches = blocks(p->k, MAX_UNPACK);
    long top = index / across * DOT_BLOCK_ROWS, height = least(p->m - top, DOT_BLOCK_ROWS);
    long left = index % across * DOT_BLOCK_COLUMNS, right = least(p->n, left + DOT_BLOCK_COLUMNS);
    /* With few rows, the buffer holds more of each row, so the weights are read sequentially. */
    float a[DOT_BLOCK_ROWS][DOT_STEP] ALIGNED;
    for (long first = 0, count; first < stretches; first += count) {
        count = least(stretches - first, DOT_BLOCK_ROWS / height);
        for (long s = 0; s < count; s++) {
            long start = (first + s) * MAX_UNPACK, depth = least(p->k - start, MAX_UNPACK);
            for (long i = 0; i < height; i++)
                gather(p->a, top + i, start, depth, blocks(depth, LANES) * LANES, a[s * height + i]);
        }
        for (long column = left; column < right; column += DOT_COLUMNS)
            for (long s = 0; s < count; s++)
                dot_columns(p, a[s * height], top, height, column, (first + s) * MAX_UNPACK);
    }
}

void multiply_weights(const struct product *p) {
    long count = blocks(p->m, DOT_BLOCK_ROWS) * blocks(p->n, DOT_BLOCK_COLUMNS);
    parallel(dot_block, p, count, (p->m + 4) * p->n * p->k);
}

/* Sums of the rows of b, each scaled by an element of a. This suits an untransposed b, and short rows of a. */

enum {
    SUM_ROWS = 6,
    SUM_VECTORS = REGISTERS == 32 ? 4 : 2,
    SUM_COLUMNS = SUM_VECTORS * LANES,
    SUM_BLOCK_ROWS = 192,
    SUM_DEPTH = 128,
};

INLINE void sum_tile(int rows, struct view a, const float *b, long b_step, long depth, float *out) {
    floats sums[SUM_ROWS * SUM_VECTORS];
    UNROLL for (int i = 0; i < rows * SUM_VECTORS; i++) sums[i] = (floats){0};
    for (long k = 0; k < depth; k++)
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int j = 0; j < SUM_VECTORS; j++)
                sums[i * SUM_VECTORS + j] += a.data[i * a.row_step + k * a.step] * AT(b + k * b_step + j * LANES);
    UNROLL for (int i = 0; i < rows * SUM_VECTORS; i++) AT(out + i * LANES) = sums[i];
}

static void sum_block(const void *job, long index) {
    const struct product *p = job;
    long down = blocks(p->m, SUM_BLOCK_ROWS);
    long top = index % down * SUM_BLOCK_ROWS, bottom = least(p->m, top + SUM_BLOCK_ROWS);
    long left = index / down * SUM_COLUMNS, width = least(p->n - left, SUM_COLUMNS);
    float b[SUM_DEPTH][SUM_COLUMNS] ALIGNED, sums[SUM_ROWS][SUM_COLUMNS] ALIGNED;
    /* One pass even when k is zero, to scale c. */
    for (long start = 0; start == 0 || start < p->k; start += SUM_DEPTH) {
        long depth = least(p->k - start, SUM_DEPTH);
        /* A copy pays only if it is used for several tiles. */
        bool is_direct = p->b.step == 1 && width == SUM_COLUMNS && bottom - top <= 2 * SUM_ROWS;
        const float *from = is_direct ? p->b.data + start * p->b.row_step + left : b[0];
        long step = is_direct ? p->b.row_step : SUM_COLUMNS;
        for (long k = 0; !is_direct && k < depth; k++) gather(p->b, start + k, left, width, SUM_COLUMNS, b[k]);
        for (long row = top, rows; row < bottom; row += rows) {
            struct view a = p->a;
            a.data += row * a.row_step + start * a.step;
            if (bottom - row >= SUM_ROWS) sum_tile(rows = SUM_ROWS, a, from, step, depth, sums[0]);
            else if (bottom - row >= 3) sum_tile(rows = 3, a, from, step, depth, sums[0]);
            else sum_tile(rows = 1, a, from, step, depth, sums[0]);
            for (long i = 0; i < rows; i++)
                update(p->c + (row + i) * p->c_step + left, sums[i], width, p->alpha, start ? 1 : p->beta);
        }
    }
}

void multiply(const struct product *p) {
    /* Transposing b is worthwhile only for many short rows, as in attention's scores during prefill. */
    if (p->b.row_step == 1 && p->b.step != 1 && p->k && (p->k > 256 || p->m < 48)) {
        struct product dots = *p;
        dots.weights = (struct weights){(const char *)p->b.data, .as = {.row_bytes = 4 * p->b.step, FLOAT32, 32}};
        return multiply_weights(&dots);
    }
    parallel(sum_block, p, blocks(p->m, SUM_BLOCK_ROWS) * blocks(p->n, SUM_COLUMNS), (p->m + 4) * p->n * p->k);
}
