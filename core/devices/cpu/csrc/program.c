/* Runs all of a model's layers for one step, instruction by instruction. program.py describes each kind's operands.
 * MLX's bookkeeping for those layers would take as long as a small model's arithmetic. */
#include "kernels.h"

enum kind { PRODUCT, NORM, ROTATE, ATTEND, MERGE, RECUR, ROUTE, EXPERTS_UP, EXPERTS_DOWN };
enum slot { NONE = -1, INPUT = -2, OUTPUT = -3 };

struct sizes {
    long hidden, dims, heads, kv_heads, rotary_dims, is_gated, key_heads, key_dim, value_heads, value_dim, taps;
    long experts, top_k, normalizes_top_k;
};

struct matrix {
    const float *bias;
    struct weights weights;
    long columns, depth;
};

struct instruction {
    long kind, layer, x, y, operands[3];
    double eps, scale;
    struct matrix matrices[2];
    const float *vectors[4];
};

struct program {
    struct sizes sizes;
    struct instruction instructions[];
};

/* Each token's position follows the spans, and then the bounds of the sequences. The recurrent layers' histories are
 * [layers, sequences, taps - 1, channels], and their states [layers, sequences, value heads, value_dim, key_dim]. */
struct inputs {
    const struct program *program;
    const struct span *spans;
    float *const (*buffers)[2];
    float *x;
    const float *history, *state;
};

/* One instruction in one step, with its slots looked up. `spare` is room for a product's intermediate results. */
struct job {
    const struct instruction *op;
    struct sizes sizes;
    struct step_shape shape;
    struct inputs in;
    float *x, *y, *operands[3], *out, *spare;
};

/* One of the experts that a token is routed to. */
struct choice {
    int32_t expert;
    float weight;
};

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* Multiplies some rows by the instruction's matrices, and returns the result, which lies in `spare` after room for them. */
static float *project(const struct job *job, const float *x, long rows, long expert) {
    const struct matrix *matrices = job->op->matrices;
    long columns = matrices[0].columns, depth = matrices[0].depth;
    float *results = job->spare + rows * depth, *second = results + rows * columns;
    for (int i = 0; i < 2 && matrices[i].columns; i++) {
        struct product p = {rows, columns, depth, .alpha = 1, .a = {x, depth, 1}, .c = i ? second : results,
                            .c_step = columns, .weights = matrices[i].weights, .first_row = expert * columns};
        if (!multiply_nibbles(&p)) multiply_weights(&p);
        for (long j = 0; matrices[i].bias && j < rows * columns; j++) p.c[j] += matrices[i].bias[p.first_row + j % columns];
    }
    if (matrices[1].columns) swiglu(results, second, rows * columns, results);
    return results;
}

static void product(const struct job *job) {
    const struct instruction *op = job->op;
    long tokens = job->shape.tokens, columns = op->matrices[0].columns, depth = op->matrices[0].depth;
    for (long token = 0; op->vectors[0] && token < tokens; token++)
        normalize(job->x + token * depth, op->vectors[0], op->eps, depth, job->spare + token * depth);
    const float *results = project(job, op->vectors[0] ? job->spare : job->x, tokens, 0), *residual = job->operands[0];
    if (!residual) return (void)memcpy(job->y, results, tokens * columns * sizeof(float));
    for (long token = 0; token < tokens; token++) {
        float gate = job->operands[1] ? sigmoid(job->operands[1][token]) : 1;
        for (long i = token * columns; i < (token + 1) * columns; i++) job->y[i] = residual[i] + gate * results[i];
    }
}

/* Each expert's tokens are gathered, so that its weights are read once. A pair is a token and one of its choices. */
static void experts(const struct job *job) {
    const struct instruction *op = job->op;
    const struct choice *choices = (const struct choice *)job->operands[2];
    long top_k = job->sizes.top_k, columns = op->matrices[0].columns, depth = op->matrices[0].depth;
    if (op->kind == EXPERTS_DOWN) memmove(job->y, job->operands[0], job->shape.tokens * columns * sizeof(float));
    for (long expert = 0; expert < job->sizes.experts; expert++) {
        long pairs[job->shape.tokens], count = 0;
        for (long pair = 0; pair < job->shape.tokens * top_k; pair++) {
            if (choices[pair].expert != expert) continue;
            float *row = job->spare + count * depth;
            if (op->kind == EXPERTS_UP) normalize(job->x + pair / top_k * depth, op->vectors[0], op->eps, depth, row);
            else memcpy(row, job->x + pair * depth, depth * sizeof(float));
            pairs[count++] = pair;
        }
        const float *result = count ? project(job, job->spare, count, expert) : NULL;
        for (long row = 0; row < count; row++, result += columns) {
            float *mixed = job->y + pairs[row] / top_k * columns, weight = choices[pairs[row]].weight;
            if (op->kind == EXPERTS_UP) memcpy(job->y + pairs[row] * columns, result, columns * sizeof(float));
            else for (long i = 0; i < columns; i++) mixed[i] += weight * result[i];
        }
    }
}

static void route(const struct job *job, long token) {
    long count = job->sizes.experts, top_k = job->sizes.top_k;
    const float *logits = job->x + token * count;
    struct choice *choices = (struct choice *)job->y + token * top_k;
    float top = highest(logits, count), sum = 0;
    bool is_chosen[count];
    memset(is_chosen, 0, sizeof is_chosen);
    for (long rank = 0; rank < top_k; rank++) {
        long best = -1;
        for (long i = 0; i < count; i++)
            if (!is_chosen[i] && (best < 0 || logits[i] > logits[best])) best = i;
        is_chosen[best] = true, choices[rank] = (struct choice){best, expf(logits[best] - top)};
    }
    for (long i = 0; i < count; i++) sum += is_chosen[i] || !job->sizes.normalizes_top_k ? expf(logits[i] - top) : 0;
    for (long rank = 0; rank < top_k; rank++) choices[rank].weight /= sum;
}

static void rotate(const void *argument, long token) {
    const struct job *job = argument;
    struct sizes s = job->sizes;
    long pairs = s.rotary_dims / 2, position = ((const int32_t *)(job->in.spans + job->shape.spans))[token];
    float cosines[pairs], sines[pairs];
    for (long i = 0; i < pairs; i++) {
        float angle = position * job->op->vectors[2][i];
        cosines[i] = cosf(angle), sines[i] = sinf(angle);
    }
    for (long head = 0; head < s.heads + s.kv_heads; head++) {
        bool is_key = head >= s.heads;
        float *to = is_key ? job->operands[0] + (token * s.kv_heads + head - s.heads) * s.dims : job->y + (token * s.heads + head) * s.dims;
        if (!is_key) memcpy(to, job->x + (token * s.heads + head) * s.dims * (1 + s.is_gated), s.dims * sizeof(float));
        if (job->op->vectors[is_key]) normalize(to, job->op->vectors[is_key], job->op->eps, s.dims, to);
        for (long i = 0; i < pairs; i++) {
            float first = to[i], second = to[pairs + i];
            to[i] = first * cosines[i] - second * sines[i], to[pairs + i] = first * sines[i] + second * cosines[i];
        }
    }
}

/* `attend` joins its own parts, into `spare`. So this only applies any gates. */
static void merge(const struct job *job) {
    long dims = job->sizes.dims, rows = job->shape.tokens * job->sizes.heads;
    if (!job->sizes.is_gated) return (void)memcpy(job->y, job->spare, rows * dims * sizeof(float));
    for (long row = 0; row < rows; row++)
        for (long i = 0; i < dims; i += LANES) {
            floats gates = sigmoids(load(job->operands[0] + (2 * row + 1) * dims + i, dims - i, 0));
            store(job->y + row * dims + i, dims - i, gates * load(job->spare + row * dims + i, dims - i, 0));
        }
}

/* Takes one value head of one sequence. The state that the step starts from is left as it is. */
static void recur(const void *argument, long task) {
    const struct job *job = argument;
    struct sizes s = job->sizes;
    const float *const *vectors = job->op->vectors;
    const int32_t *bounds = (const int32_t *)(job->in.spans + job->shape.spans) + job->shape.tokens;
    long sequence = task / s.value_heads, head = task % s.value_heads, group = s.value_heads / s.key_heads;
    long first = bounds[sequence], end = bounds[sequence + 1], place = job->op->layer * job->shape.sequences + sequence;
    long keys = s.key_heads * s.key_dim, channels = 2 * keys + s.value_heads * s.value_dim, past = s.taps - 1;
    /* The head's channels are its query, its key and its value. */
    long starts[] = {head / group * s.key_dim, keys + head / group * s.key_dim, 2 * keys + head * s.value_dim};
    long widths[] = {s.key_dim, s.key_dim, s.value_dim}, state_size = s.value_dim * s.key_dim;
    long history_at = place * past * channels, state_at = (place * s.value_heads + head) * state_size;
    float *state = memcpy(job->out + job->shape.ends[1] + state_at, job->in.state + state_at, state_size * sizeof(float));
    const float *inputs[past + end - first];
    for (long i = 0; i < past; i++) inputs[i] = job->in.history + history_at + i * channels;
    for (long token = first; token < end; token++) inputs[past + token - first] = job->x + token * channels;

    for (long token = first; token < end; token++) {
        float mixed[3][s.key_dim + s.value_dim], output[s.value_dim];
        for (int part = 0; part < 3; part++) {
            float *own = memset(mixed[part], 0, sizeof mixed[part]);
            for (long tap = 0; tap < s.taps; tap++)
                for (long i = 0, at = starts[part]; i < widths[part]; i++, at++) own[i] += vectors[0][at * s.taps + tap] * inputs[token - first + tap][at];
            for (long i = 0; i < widths[part]; i += LANES) store(own + i, widths[part] - i, load(own + i, widths[part] - i, 0) * sigmoids(load(own + i, widths[part] - i, 0)));
            float scale = part < 2 ? 1 / sqrtf((dot(own, own, s.key_dim) + 1e-6f) * (part ? 1 : s.key_dim)) : 1;
            for (long i = 0; i < widths[part]; i++) own[i] *= scale;
        }
        long row = token * s.value_heads + head;
        float time = job->operands[1][row] + vectors[2][head], rate = sigmoid(job->operands[2][row]);
        float decay = expf(-expf(vectors[1][head]) * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))));
        delta_step(state, mixed[0], mixed[1], mixed[2], decay, rate, s.value_dim, s.key_dim, output, 1);
        normalize(output, vectors[3], job->op->eps, s.value_dim, output);
        swiglu(job->operands[0] + row * s.value_dim, output, s.value_dim, job->y + row * s.value_dim);
    }
    /* The heads of a group share a query and a key, whose inputs the first of them keeps. */
    for (int part = head % group ? 2 : 0; part < 3; part++)
        for (long i = 0; i < past; i++)
            memcpy(job->out + job->shape.ends[0] + history_at + i * channels + starts[part], inputs[end - first + i] + starts[part], widths[part] * sizeof(float));
}

static void run(const struct job *job) {
    const struct instruction *op = job->op;
    struct sizes s = job->sizes;
    long tokens = job->shape.tokens;
    switch (op->kind) {
    case PRODUCT: return product(job);
    case EXPERTS_UP:
    case EXPERTS_DOWN: return experts(job);
    case ROTATE: return parallel(rotate, job, tokens, 32 * tokens * s.heads * s.dims);
    case MERGE: return merge(job);
    case RECUR: return parallel(recur, job, job->shape.sequences * s.value_heads, 16 * tokens * s.value_heads * s.value_dim * s.key_dim);
    case ATTEND:
        return attend((struct attention){{op->scale, tokens, s.kv_heads, job->shape.spans, job->shape.depth},
                                         job->in.buffers + op->layer * job->shape.spans, job->in.spans, job->x, job->operands[0],
                                         job->operands[1], NULL, job->spare, s.heads, s.dims, s.dims});
    }
    for (long token = 0; token < tokens; token++)
        if (op->kind == ROUTE) route(job, token);
        else normalize(job->x + token * s.hidden, op->vectors[0], op->eps, s.hidden, job->y + token * s.hidden);
}

/* `out` gets the hidden states, any next histories and any next states, up to each of `ends`. The rest is scratch. */
void run_program(struct step_shape shape, const void *addresses, float *out) {
    struct job job = {.shape = shape, .out = out};
    memcpy(&job.in, addresses, sizeof job.in);
    job.sizes = job.in.program->sizes;
    float *scratch = out + shape.ends[2];
    job.spare = scratch + shape.tokens * shape.width;
    for (long index = 0; index < shape.instructions; index++) {
        const struct instruction *op = job.op = job.in.program->instructions + index;
        const long slots[] = {op->x, op->y, op->operands[0], op->operands[1], op->operands[2]};
        float **found[] = {&job.x, &job.y, job.operands, job.operands + 1, job.operands + 2};
        for (int i = 0; i < 5; i++)
            *found[i] = slots[i] >= 0 ? scratch + slots[i] * shape.tokens : slots[i] == INPUT ? job.in.x : slots[i] == OUTPUT ? out : NULL;
        run(&job);
    }
}
