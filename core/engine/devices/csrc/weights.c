/* Turns a stretch of stored weights into float32, so that no whole matrix is ever widened. */
#include "kernels.h"

enum { BLOCK = 32 }; /* Quantised weights fill whole words in blocks of this many, and groups hold whole blocks. */

INLINE floats widen(const char *from, long format) {
    if (format == FLOAT32) return AT(from);
    words half;
    UNROLL for (int i = 0; i < LANES; i++) half[i] = ((const uint16_t *)from)[i];
    if (format == BFLOAT16) return (floats)(half << 16);
    /* Put float16's fields in float32's places, then correct the exponent's bias. */
    return (floats)((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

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

/* The codes of weights `first` onwards in a block, which is a little-endian stream of `bits`-wide fields. */
INLINE words codes(const char *block, int first, int bits) {
    words stream = *(const words *)(block + first * bits / 32 * 4), bit = lanes() * bits + first * bits % 32;
    words code = shuffle(stream, stream, bit / 32) >> bit % 32;
    if (32 % bits) code |= shuffle(stream, stream, bit / 32 + 1) << 1 << (31 - bit % 32);
    return code & ((1 << bits) - 1);
}

INLINE void unpack_affine(const struct weights *w, const char *from, long group, long count, int bits, float *out) {
    float scales[MAX_UNPACK / BLOCK + LANES], biases[MAX_UNPACK / BLOCK + LANES];
    long group_size = w->group_size, groups = count / group_size;
    unpack_any_floats(w->scales, group, groups, w->scale_format, scales);
    unpack_any_floats(w->biases, group, groups, w->scale_format, biases);
    for (long g = 0; g < groups; g++) {
        float scale = scales[g], bias = biases[g];
        for (long done = 0; done < group_size; done += BLOCK, from += 4 * bits, out += BLOCK)
            UNROLL for (int i = 0; i < BLOCK; i += LANES)
                AT(out + i) = __builtin_convertvector((ints)codes(from, i, bits), floats) * scale + bias;
    }
}

/* A code is a sign and one of eight magnitudes, whose doubles are the digits below. A scale is a bare exponent. */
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
    const char *from = w->data + row * w->row_bytes;
    if (w->format < AFFINE) return unpack_any_floats(from, start, count, w->format, out);
    /* `codes` reads whole vectors, which must not run past the end of the matrix. */
    char packed[MAX_UNPACK + sizeof(words)] ALIGNED;
    memcpy(packed, from + start * w->bits / 8, count * w->bits / 8);
    long group = (row * depth + start) / w->group_size;
    if (w->format == MXFP4) return unpack_mxfp4((const uint8_t *)w->scales + group, packed, count, out);
    switch (w->bits) {
    case 2: return unpack_affine(w, packed, group, count, 2, out);
    case 3: return unpack_affine(w, packed, group, count, 3, out);
    case 4: return unpack_affine(w, packed, group, count, 4, out);
    case 5: return unpack_affine(w, packed, group, count, 5, out);
    case 6: return unpack_affine(w, packed, group, count, 6, out);
    case 8: return unpack_affine(w, packed, group, count, 8, out);
    }
}
