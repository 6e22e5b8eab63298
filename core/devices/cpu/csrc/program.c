/* Runs all of a model's layers for one step, instruction by instruction.
 * MLX's bookkeeping for those layers would take as long as a small model's arithmetic. */
#include "program.h"

enum { MAX_PRODUCTS = 8, COST_PER_ELEMENT = 16 };

/* One of the experts that a token is routed to. */
struct choice {
    int32_t expert;
    float weight;
};

static struct linear linear_of(const struct job *job) {
    const struct instruction *op = job->op;
    struct linear l = {op->matrices, op->matrices[1].columns ? op->matrices + 1 : NULL, 0, job->shape.tokens, job->x,
                       op->vectors[0], job->operands[0], job->operands[1], op->eps, job->y, .activation = job->sizes.activation};
    if (op->operands[2] == LAYER_INPUTS)
        l.ups = job->in->layer_inputs + op->layer * l.matrix->columns, l.ups_step = job->sizes.layers * l.matrix->columns;
    return l;
}

static void norm(const void *argument, long token) {
    const struct job *job = argument;
    long width = job->sizes.hidden, first = token * width;
    float normalized[width], factor = job->op->vectors[1] ? *job->op->vectors[1] : 1;
    normalize(job->x + first, job->op->vectors[0], job->op->eps, width, normalized);
    for (long i = 0; i < width; i++)
        job->y[first + i] = (normalized[i] + (job->operands[0] ? job->operands[0][first + i] : 0)) * factor;
}

static void route(const void *argument, long token) {
    const struct job *job = argument;
    long count = job->sizes.experts, top_k = job->sizes.top_k;
    const float *logits = job->x + token * count, *factors = job->op->vectors[0];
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
    for (long rank = 0; rank < top_k; rank++) choices[rank].weight *= (factors ? factors[choices[rank].expert] : 1) / sum;
}

/* Adds up a token's results from its experts, which lie in `spare`, and any residual. */
static void mix(const void *argument, long token) {
    const struct job *job = argument;
    long top_k = job->sizes.top_k, width = job->sizes.hidden;
    const struct choice *choices = (const struct choice *)job->operands[2] + token * top_k;
    for (long i = 0; i < width; i += LANES) {
        floats sums = {0};
        if (job->operands[0]) sums = load(job->operands[0] + token * width + i, width - i, 0);
        for (long rank = 0; rank < top_k; rank++)
            sums += choices[rank].weight * load(job->spare + (token * top_k + rank) * width + i, width - i, 0);
        store(job->y + token * width + i, width - i, sums);
    }
}

/* Each expert has one product for all of its tokens, so that its weights are read once. A pair is a token and one of its choices. */
static void experts(const struct job *job) {
    const struct choice *choices = (const struct choice *)job->operands[2];
    long top_k = job->sizes.top_k, total = job->shape.tokens * top_k, ends[job->sizes.experts + 1], count = 0;
    int32_t *pairs = allocate(2 * total * sizeof(int32_t)), *tokens = pairs + total;
    memset(ends, 0, sizeof ends);
    for (long pair = 0; pair < total; pair++) ends[choices[pair].expert + 1]++;
    for (long expert = 0; expert < job->sizes.experts; expert++) ends[expert + 1] += ends[expert];
    for (long pair = 0; pair < total; pair++) {
        long place = ends[choices[pair].expert]++;
        pairs[place] = pair, tokens[place] = pair / top_k;
    }
    bool is_down = job->op->kind == EXPERTS_DOWN;
    struct linear list[job->sizes.experts], each = linear_of(job);
    if (is_down) each.residual = NULL, each.y = job->spare;
    for (long first = 0; first < total; first = ends[each.expert]) {
        each.expert = choices[pairs[first]].expert, each.rows = ends[each.expert] - first;
        each.sources = (is_down ? pairs : tokens) + first, each.targets = pairs + first;
        list[count++] = each;
    }
    run_linears(list, count);
    if (is_down) parallel(mix, job, job->shape.tokens, COST_PER_ELEMENT * total * job->sizes.hidden);
    release(pairs);
}

static void rotate(const void *argument, long token) {
    const struct job *job = argument;
    const struct instruction *op = job->op;
    struct heads h = job->sizes.of[op->is_window];
    long heads = job->sizes.heads, kv_heads = job->operands[0] ? h.kv_heads : 0, pairs = h.rotary_dims / 2;
    long position = ((const int32_t *)(job->spans[0] + job->shape.spans[0]))[token];
    float cosines[pairs + LANES], sines[pairs + LANES];
    for (long i = 0; i < pairs; i += LANES) {
        floats cosine, sine;
        turn(load(op->vectors[2] + i, pairs - i, 0) * (float)position, &cosine, &sine);
        AT(cosines + i) = cosine * (float)op->scale, AT(sines + i) = sine * (float)op->scale;
    }
    /* The raw values may be the keys, so they come first. */
    for (long head = 0, at = token * kv_heads * h.dims; job->operands[2] && head < kv_heads; head++, at += h.dims)
        normalize(job->operands[2] + at, NULL, op->eps, h.dims, job->operands[1] + at);
    for (long head = 0; head < heads + kv_heads; head++) {
        bool is_key = head >= heads;
        float *to = is_key ? job->operands[0] + (token * kv_heads + head - heads) * h.dims
                           : job->y + (token * heads + head) * h.dims;
        if (!is_key) memcpy(to, job->x + (token * heads + head) * h.dims * (1 + job->sizes.is_gated), h.dims * sizeof(float));
        if (op->vectors[is_key]) normalize(to, op->vectors[is_key], op->eps, h.dims, to);
        for (long i = 0; i < pairs; i += LANES) {
            floats first = load(to + i, pairs - i, 0), second = load(to + pairs + i, pairs - i, 0);
            store(to + i, pairs - i, first * AT(cosines + i) - second * AT(sines + i));
            store(to + pairs + i, pairs - i, first * AT(sines + i) + second * AT(cosines + i));
        }
    }
}

static void attention(const struct job *job) {
    const struct instruction *op = job->op;
    struct step_shape step = job->shape;
    struct heads h = job->sizes.of[op->is_window];
    long kind = op->is_window;
    struct attention_shape shape = {op->scale, step.tokens, h.kv_heads, step.spans[kind], step.depth[kind],
                                    kind ? job->sizes.window : 0, op->vectors[0] != NULL,
                                    step.kv_format[kind], kind ? 0 : step.kv_bits, step.kv_group_size};
    attend(&(struct attention){shape, job->in->buffers[kind] + op->layer * shape.spans * buffers_per_span(shape.bits),
                               job->spans[kind], job->x, job->operands[0], job->operands[1], op->vectors[0], job->spare,
                               job->sizes.heads, h.dims, h.dims});
}

/* `attend` joins its own parts, into `spare`. So this only applies any gates. */
static void merge(const void *argument, long token) {
    const struct job *job = argument;
    long dims = job->sizes.of[job->op->is_window].dims;
    for (long row = token * job->sizes.heads; row < (token + 1) * job->sizes.heads; row++)
        for (long i = 0; i < dims; i += LANES) {
            floats v = load(job->spare + row * dims + i, dims - i, 0);
            if (job->sizes.is_gated) v *= sigmoids(load(job->operands[0] + (2 * row + 1) * dims + i, dims - i, 0));
            store(job->y + row * dims + i, dims - i, v);
        }
}

static void run(const struct job *job) {
    struct sizes s = job->sizes;
    long tokens = job->shape.tokens, cost = COST_PER_ELEMENT * tokens * s.hidden;
    switch (job->op->kind) {
    case NORM: return parallel(norm, job, tokens, cost);
    case ROTATE: return parallel(rotate, job, tokens, cost);
    case ATTEND: return attention(job);
    case MERGE: return parallel(merge, job, tokens, cost);
    case RECUR:
        return parallel(recur, job, job->shape.sequences * s.value_heads,
                        4 * tokens * s.value_heads * s.value_dim * s.key_dim);
    case ROUTE: return parallel(route, job, tokens, COST_PER_ELEMENT * tokens * s.experts * s.top_k);
    case EXPERTS_UP:
    case EXPERTS_DOWN: return experts(job);
    }
}

/* `out` gets the hidden states, any next histories and any next states, up to each of `ends`. The rest is scratch. */
void run_program(struct step_shape shape, const void *inputs, float *out) {
    const struct inputs *in = inputs;
    const struct program *program = in->program;
    struct progress whole = {INFINITY}, *progress = in->progress ? in->progress : &whole;
    out = progress->out = progress->next ? progress->out : out;
    float *scratch = (float *)(blocks((uintptr_t)(out + shape.ends[2]), 64) * 64);
    struct job job = {NULL, program->sizes, shape, in, .out = out, .spare = scratch + shape.tokens * program->width};
    job.spans[0] = (const struct span *)(in->numbers + shape.sequences + 1);
    job.spans[1] = (const struct span *)((const int32_t *)(job.spans[0] + shape.spans[0]) + shape.tokens);
    /* The products of a stage run as one job, when the stage ends. The last instruction is not a product. */
    struct linear products[MAX_PRODUCTS];
    for (long first = progress->next, count = 0; progress->next < program->count; progress->next++) {
        const struct instruction *op = job.op = program->instructions + progress->next;
        const long slots[] = {op->x, op->y, op->operands[0], op->operands[1], op->operands[2]};
        float **found[] = {&job.x, &job.y, job.operands, job.operands + 1, job.operands + 2};
        for (int i = 0; i < 5; i++)
            *found[i] = slots[i] >= 0 ? scratch + slots[i] * shape.tokens : slots[i] == INPUT ? in->x : slots[i] == OUTPUT ? out : NULL;
        if (count && (count == MAX_PRODUCTS || op->stage != op[-1].stage)) run_linears(products, count), count = 0;
        if (progress->next > first && op->stage != op[-1].stage && now() * 1e-9 > progress->deadline) return;
        if (op->kind == PRODUCT) products[count++] = linear_of(&job);
        else run(&job);
    }
}
