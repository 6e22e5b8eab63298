/* Converts stored weights to float32 a part of a row at a time, so that no whole matrix is ever converted. */
#include "kernels.h"

enum { BLOCK = 32 }; /* Quantised weights fill whole words in blocks of this many, and groups hold whole blocks. */

INLINE void unpack_floats(const char *from, long start, long count, long format, float *out) {
    long size = format == FLOAT32 ? 4 : 2, i = 0;
    from += start * size;
    for (; i + LANES <= count; i += LANES) AT(out + i) = widen(from + i * size, format);
    if (i < count) {
        char tail[sizeof(floats)] ALIGNED = {0};
        memcpy(tail, from + i * size, (count - i) * size);
        AT(out + i) = widen(tail, format);
    }
}

static void unpack_any_floats(const char *from, long start, long count, long format, float *out) {
    if (format == FLOAT32) unpack_floats(from, start, count, FLOAT32, out);
    else if (format == BFLOAT16) unpack_floats(from, start, count, BFLOAT16, out);
    else unpack_floats(from, start, count, FLOAT16, out);
}

INLINE float widen_one(const char *from, long index, long format) {
    if (format == FLOAT32) return ((const float *)from)[index];
    return widen_halves((words){0} + ((const uint16_t *)from)[index], format)[0];
}

/* Returns the quantised codes from weight `first` of a block, which is a little-endian stream of `bits`-wide fields. */
INLINE words codes(const char *block, int first, int bits) {
    words stream = *(const words *)(block + first * bits / 32 * 4), bit = lanes() * bits + first * bits % 32;
    words code = shuffle(stream, stream, bit / 32) >> bit % 32;
    if (32 % bits) code |= shuffle(stream, stream, bit / 32 + 1) << 1 << (31 - bit % 32);
    return code & ((1 << bits) - 1);
}

INLINE void unpack_affine(const struct weights *w, const char *from, long group, long count, int bits, float *out) {
    const char *scales = w->scales, *biases = w->biases;
    long group_size = w->as.group_size, format = w->as.scale_format;
    for (; count > 0; count -= group_size, group++) {
        float scale = widen_one(scales, group, format), bias = widen_one(biases, group, format);
        for (long done = 0; done < group_size; done += BLOCK, from += 4 * bits, out += BLOCK)
            UNROLL for (int i = 0; i < BLOCK; i += LANES)
                AT(out + i) = __builtin_convertvector((ints)codes(from, i, bits), floats) * scale + bias;
    }
}

/* An MXFP4 code is a sign and one of eight magnitudes. Each hex digit of the constant below is twice a magnitude.
 * A scale is an exponent with no mantissa. */
static void unpack_mxfp4(const uint8_t *scales, const char *from, long count, float *out) {
    for (; count > 0; count -= BLOCK, from += BLOCK / 2, out += BLOCK) {
        floats scale = (floats)((words){0} + ((uint32_t)*scales++ << 23)) * 0.5f;
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            words code = codes(from, i, 4), doubled = ((words){0} + 0xc8643210) >> (code & 7) * 4 & 15;
            AT(out + i) = (floats)((words)(__builtin_convertvector((ints)doubled, floats) * scale) | code >> 3 << 31);
        }
    }
}

/* Writes `count` weights of a row, from `start`, and zeros up to a whole vector. The row holds `depth` weights. */
void unpack(const struct weights *w, long row, long start, long count, long depth, float *out) {
    const char *from = w->data + row * w->as.row_bytes;
    if (w->as.format < AFFINE) return unpack_any_floats(from, start, count, w->as.format, out);
    from += start * w->as.bits / 8;
    /* `codes` reads whole vectors, which must not run past the end of the matrix. */
    char copy[MAX_UNPACK + sizeof(words)] ALIGNED;
    long size = count * w->as.bits / 8;
    if (w->data + w->as.bytes - from < size + (long)sizeof(words)) from = memcpy(copy, from, size);
    long group = (row * depth + start) >> __builtin_ctzl(w->as.group_size);
    if (w->as.format == MXFP4) return unpack_mxfp4((const uint8_t *)w->scales + group, from, count, out);
    switch (w->as.bits) {
    case 2: return unpack_affine(w, from, group, count, 2, out);
    case 3: return unpack_affine(w, from, group, count, 3, out);
    case 4: return unpack_affine(w, from, group, count, 4, out);
    case 5: return unpack_affine(w, from, group, count, 5, out);
    case 6: return unpack_affine(w, from, group, count, 6, out);
    case 8: return unpack_affine(w, from, group, count, 8, out);
    }
}

/* Most of decoding multiplies one row by 4-bit weights, and this case skips the unpacking. Each lane holds a word of
 * eight codes. The row is rearranged to match, into one vector for each of the eight and a ninth with their sum. */

enum { SPAN = 8 * LANES, COLUMNS_PER_TASK = 32, MAX_DEPTH = 65536, PREFETCH_BYTES = 2048 };

struct nibbles {
    const struct product *product;
    floats (*row)[9];
};

static void nibble_columns(const void *argument, long task) {
    const struct nibbles *job = argument;
    const struct product *p = job->product;
    const struct weights *w = &p->weights;
    long shift = __builtin_ctzl(w->as.group_size), groups = p->k >> shift;
    long left = task * COLUMNS_PER_TASK, count = least(p->n - left, COLUMNS_PER_TASK);
    const char *from = w->data + (p->first_row + left) * w->as.row_bytes;
    words group_of_lane = lanes() * 8 >> (int)shift;
    float scales[count * groups + 2 * LANES], biases[count * groups + 2 * LANES];
    AT(scales + count * groups) = AT(biases + count * groups) = (floats){0};
    unpack_any_floats(w->scales, (p->first_row + left) * groups, count * groups, w->as.scale_format, scales);
    unpack_any_floats(w->biases, (p->first_row + left) * groups, count * groups, w->as.scale_format, biases);
    /* A row's last span may reach into the next row, whose inputs are zeros. It must not reach past the matrix. */
    char last_row[w->as.row_bytes + sizeof(words)];
    for (long column = 0; column < count; column++, from += w->as.row_bytes) {
        bool is_last = from + sizeof last_row > w->data + w->as.bytes;
        const words *codes = (const words *)(is_last ? memcpy(last_row, from, w->as.row_bytes) : from);
        floats sums = {0};
        for (long span = 0; span < blocks(p->k, SPAN); span++) {
            __builtin_prefetch((const char *)(codes + span) + PREFETCH_BYTES);
            words word = codes[span];
            floats *x = job->row[span], dots = __builtin_convertvector((ints)(word >> 28), floats) * x[7];
            UNROLL for (int i = 0; i < 7; i++)
                dots += __builtin_convertvector((ints)(word & 15 << 4 * i), floats) * x[i];
            long group = column * groups + (span * SPAN >> shift);
            words scale = (words)AT(scales + group), bias = (words)AT(biases + group);
            scale = shuffle(scale, scale, group_of_lane), bias = shuffle(bias, bias, group_of_lane);
            sums += dots * (floats)scale + x[8] * (floats)bias;
        }
        p->c[left + column] = total(sums);
    }
}

bool multiply_nibbles(const struct product *p) {
    struct storage as = p->weights.as;
    if (p->m != 1 || as.format != AFFINE || as.bits != 4 || p->k > MAX_DEPTH) return false;
    floats row[blocks(p->k, SPAN)][9] ALIGNED;
    memset(row[(p->k - 1) / SPAN], 0, sizeof row[0]);
    for (long word = 0; word < p->k / 8; word++) {
        const float *x = p->a.data + 8 * word;
        floats *span = row[word / LANES];
        /* All codes but the last are masked and not shifted, so their inputs are divided to match. */
        UNROLL for (int i = 0; i < 8; i++) span[i][word % LANES] = x[i] / (i < 7 ? 1 << 4 * i : 1);
        span[8][word % LANES] = x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7];
    }
    parallel(nibble_columns, &(struct nibbles){p, row}, blocks(p->n, COLUMNS_PER_TASK), 2 * p->n * p->k);
    return true;
}
