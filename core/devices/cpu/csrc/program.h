/* A program as launcher.py encodes it. program.py describes each kind of instruction and its operands. */
#include "kernels.h"

enum kind { PRODUCT, NORM, ROTATE, ATTEND, MERGE, RECUR, ROUTE, EXPERTS_UP, EXPERTS_DOWN };
enum slot { NONE = -1, INPUT = -2, OUTPUT = -3, LAYER_INPUTS = -4 };

struct heads {
    long dims, kv_heads, rotary_dims;
};

struct sizes {
    long hidden, heads, is_gated, window, activation, layers, key_heads, key_dim, value_heads, value_dim, taps;
    long experts, top_k, normalizes_top_k;
    struct heads of[2]; /* Those of the full layers, and those of the windows. */
};

struct instruction {
    long kind, stage, layer, is_window, x, y, operands[3];
    double eps, scale;
    struct matrix matrices[2];
    const float *vectors[4];
};

struct program {
    long count, width;
    struct sizes sizes;
    struct instruction instructions[];
};

/* How far a step has come that runs in slices. A call stops at the first end of a stage after `deadline`, which is in
 * seconds. The next call goes on in the first one's output. */
struct progress {
    double deadline;
    long next;
    float *out;
};

/* The recurrent layers' histories are [layers, sequences, taps - 1, channels], and their states [layers, sequences,
 * value heads, value_dim, key_dim]. Both lie in pieces, each with `piece_rows` of the first two axes.
 * `numbers` has the bounds of the sequences, and then the numbers of each table. */
struct inputs {
    const struct program *program;
    char *const *buffers[2];
    float *x, *layer_inputs;
    const float *const *histories, *const *states;
    struct progress *progress;
    int32_t numbers[];
};

/* One instruction in one step, with its slots looked up. `spare` is room for the results of attention or of the experts. */
struct job {
    const struct instruction *op;
    struct sizes sizes;
    struct step_shape shape;
    const struct inputs *in;
    const struct span *spans[2];
    float *x, *y, *operands[3], *out, *spare;
};

/* recurrent.c: takes one value head of one sequence. The state that the step starts from is left as it is. */
void recur(const void *job, long task);
