// Decoder layers, dense or with experts, run by one team from the first to the last.

typedef struct {
    Matrix gate_up, down;
} Mlp;

typedef struct {
    const float *attention_norm, *mlp_norm, *qk_norm;  // qk_norm may be null
    uint16_t *cache;
    const Mlp *experts;  // as many as router.outputs; null in a dense layer
    Matrix qkv, out, router, dense_gate;
    Mlp dense;  // in a layer with experts this is the shared expert, gated by dense_gate, and may be absent
    int heads, kv_heads, dim, window, top_k, normalize;
    float eps;
    int has_output_gate;  // the attention's output gate is then the last outputs of qkv
    DeltaNet delta_net;  // may stand between qkv and out, in place of the attention
} Layer;

typedef struct {
    float *x;  // [rows][hidden], updated in place
    const float *cos, *sin;  // [rows][dim]
    const int *positions, *tables, *blocks;  // row r's block table starts at blocks[tables[r]]
    int rows, first_key;
    const StateRun *runs;  // used by the layers that keep a state
    int num_runs;
} Step;

// The threads share these buffers. A pair is a row with one of its experts, and pairs are sorted by expert.
typedef struct {
    float *normed, *wide, *narrow, *results, *scores, *topk_weights, *prepared;
    int *topk_ids, *pair_of, *row_of, *starts;
} Buffers;

static Context context_of(const Layer *l, const Step *s, int row, int kv_head) {
    const int end = s->positions[row] + 1, first = l->window && end - l->window > s->first_key ? end - l->window : s->first_key;
    const size_t head_halves = 2 * BLOCK * l->dim;
    return (Context){l->cache + kv_head * head_halves, s->blocks + s->tables[row], l->kv_heads * head_halves,
                     l->dim, first, end};
}

static void rotate_and_store(const Layer *l, const Step *s, int row, float *qkv) {
    const int dim = l->dim, half = dim / 2;
    const float *cos = s->cos + row * dim, *sin = s->sin + row * dim + half;
    for (int h = 0; h < l->heads + l->kv_heads; h++) {
        float *head = qkv + h * dim;
        if (l->qk_norm) rms_norm(head, l->qk_norm + h * dim, l->eps, dim, head);
        for (int d = 0; d < half; d++) {
            const float a = head[d], b = head[half + d];
            head[d] = a * cos[d] - b * sin[d];
            head[half + d] = b * cos[d] + a * sin[d];
        }
    }
    for (int h = 0; h < l->kv_heads; h++) {
        const Context c = context_of(l, s, row, h);
        store_last(&c, qkv + (l->heads + h) * dim, qkv + (l->heads + l->kv_heads + h) * dim);
    }
}

static void attention(Team *team, const Layer *l, const Step *s, const Buffers *b) {
    EACH(r, s->rows) rotate_and_store(l, s, r, b->wide + r * l->qkv.outputs);
    barrier(team);
    const int group = l->heads / l->kv_heads;
    EACH_SHARED(item, s->rows * l->kv_heads) {
        const size_t r = item % s->rows, h = item / s->rows, offset = h * group * l->dim;
        const Context c = context_of(l, s, r, h);
        float *out = b->narrow + r * l->out.inputs + offset;
        attend(&c, b->wide + r * l->qkv.outputs + offset, out, group);
        if (l->has_output_gate) {
            const float *opening = b->wide + (r + 1) * l->qkv.outputs - l->out.inputs + offset;
            for (int i = 0; i < group * l->dim; i += LANES) *(vec *)(out + i) *= sigmoid(*(const vec *)(opening + i));
        }
    }
}

static void mix_tokens(Team *team, const Layer *l, const Step *s, const Buffers *b) {
    multiply(team, &l->qkv, b->normed, 0, s->rows, (Output){b->wide});
    barrier(team);
    const DeltaStep delta_step = {&l->delta_net, s->runs, s->num_runs, b->wide, l->qkv.outputs, b->prepared, b->narrow};
    if (l->delta_net.slots) delta_net(team, &delta_step, s->rows, l->eps);
    else attention(team, l, s, b);
    barrier_before(team, &l->out);
    multiply(team, &l->out, b->narrow, 0, s->rows, (Output){s->x, {s->x}});
    barrier(team);
}

static void dense_mlp(Team *team, const Mlp *mlp, int rows, const Buffers *b, Output out) {
    multiply(team, &mlp->gate_up, b->normed, 0, rows, (Output){b->wide});
    barrier(team);
    EACH(r, rows) gate(b->wide + r * mlp->gate_up.outputs, mlp->down.inputs, b->narrow + r * mlp->down.inputs);
    barrier_before(team, &mlp->down);
    multiply(team, &mlp->down, b->narrow, 0, rows, out);
    barrier(team);
}

static void choose_experts(const Layer *l, float *scores, int *topk_ids, float *topk_weights) {
    const int experts = l->router.outputs;
    float top = scores[0], total = 0, kept = 0;
    for (int e = 0; e < experts; e++) top = scores[e] > top ? scores[e] : top;
    for (int e = 0; e < experts; e++) total += scores[e] = expf(scores[e] - top);
    for (int k = 0; k < l->top_k; k++) {
        int best = 0;
        for (int e = 0; e < experts; e++) best = scores[e] > scores[best] ? e : best;
        kept += topk_weights[k] = scores[best];
        topk_ids[k] = best, scores[best] = -1;
    }
    for (int k = 0; k < l->top_k; k++) topk_weights[k] /= l->normalize ? kept : total;
}

static void add_scaled(float *x, const float *y, float scale, int width) {
    for (int i = 0; i < width; i++) x[i] += scale * y[i];
}

// A counting sort.
static void sort_pairs(const Buffers *b, int pairs, int experts, int top_k) {
    memset(b->starts, 0, (experts + 1) * sizeof(int));
    for (int i = 0; i < pairs; i++) b->starts[b->topk_ids[i]]++;
    for (int e = 0; e < experts; e++) b->starts[e + 1] += b->starts[e];
    for (int i = 0; i < pairs; i++) {
        b->pair_of[i] = --b->starts[b->topk_ids[i]];
        b->row_of[b->pair_of[i]] = i / top_k;
    }
}

static void mixture(Team *team, const Layer *l, const Step *s, const Buffers *b) {
    const int experts = l->router.outputs, k = l->top_k, pairs = s->rows * k;
    const size_t hidden = l->router.inputs, inner = l->experts->down.inputs;
    const int *starts = b->starts;
    multiply(team, &l->router, b->normed, 0, s->rows, (Output){b->scores});
    barrier(team);
    EACH(r, s->rows) choose_experts(l, b->scores + r * experts, b->topk_ids + r * k, b->topk_weights + r * k);
    barrier(team);
    if (team->thread == 0) sort_pairs(b, pairs, experts, k);
    barrier(team);
    for (int e = 0; e < experts; e++)
        multiply(team, &l->experts[e].gate_up, b->normed, b->row_of + starts[e], starts[e + 1] - starts[e],
                 (Output){b->wide + starts[e] * 2 * inner});
    barrier(team);
    EACH(p, pairs) gate(b->wide + p * 2 * inner, inner, b->narrow + p * inner);
    barrier(team);
    for (int e = 0; e < experts; e++)
        multiply(team, &l->experts[e].down, b->narrow + starts[e] * inner, 0, starts[e + 1] - starts[e],
                 (Output){b->results + starts[e] * hidden});
    barrier(team);
    EACH(r, s->rows) for (size_t i = r * k; i < (r + 1) * k; i++)
        add_scaled(s->x + r * hidden, b->results + b->pair_of[i] * hidden, b->topk_weights[i], hidden);
    barrier(team);
    if (l->dense.down.weights) {
        multiply(team, &l->dense_gate, b->normed, 0, s->rows, (Output){b->scores});
        dense_mlp(team, &l->dense, s->rows, b, (Output){b->results});
        EACH(r, s->rows) add_scaled(s->x + r * hidden, b->results + r * hidden, 1 / (1 + expf(-b->scores[r])), hidden);
        barrier(team);
    }
}

typedef struct {
    const Layer *layers;
    int count;
    const Step *step;
    const Buffers *buffers;
} Stack;

static void layers_task(Team *team, const void *arguments) {
    const Stack *stack = arguments;
    const Step *s = stack->step;
    const Buffers *b = stack->buffers;
    const size_t hidden = stack->layers->qkv.inputs;
    for (const Layer *l = stack->layers; l < stack->layers + stack->count; l++) {
        EACH(r, s->rows) rms_norm(s->x + r * hidden, l->attention_norm, l->eps, hidden, b->normed + r * hidden);
        barrier_before(team, &l->qkv);
        mix_tokens(team, l, s, b);
        EACH(r, s->rows) rms_norm(s->x + r * hidden, l->mlp_norm, l->eps, hidden, b->normed + r * hidden);
        barrier_before(team, l->experts ? &l->router : &l->dense.gate_up);
        if (l->experts) mixture(team, l, s, b);
        else dense_mlp(team, &l->dense, s->rows, b, (Output){s->x, {s->x}});
    }
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

// Returns 0, or 1 if memory ran out.
int run_layers(const Layer *layers, int count, const Step *s, int threads) {
    const size_t rows = s->rows, hidden = layers->qkv.inputs;
    size_t wide = 0, k = 0, experts = 0;  // the most that a row needs in any layer
    for (const Layer *l = layers; l < layers + count; l++) {
        wide = larger(wide, larger(l->qkv.outputs, l->dense.gate_up.outputs));
        if (l->experts) wide = larger(wide, l->top_k * l->experts->gate_up.outputs);
        k = larger(k, l->top_k);
        experts = larger(experts, l->router.outputs);
    }
    size_t prepared = 0;
    for (int i = 0; i < s->num_runs; i++) prepared += (s->runs[i].replayed + s->runs[i].count) * wide;
    float *memory = malloc(4 * (prepared + rows * (hidden + 2 * wide + k * hidden + experts + 4 * k) + experts + 1));
    if (!memory) return 1;
    Buffers b = {.prepared = memory, .normed = memory + prepared};
    b.wide = b.normed + rows * hidden;
    b.narrow = b.wide + rows * wide;
    b.results = b.narrow + rows * wide;
    b.scores = b.results + rows * k * hidden;
    b.topk_weights = b.scores + rows * experts;
    b.topk_ids = (int *)(b.topk_weights + rows * k);
    b.pair_of = b.topk_ids + rows * k;
    b.row_of = b.pair_of + rows * k;
    b.starts = b.row_of + rows * k;
    run_team(threads, layers_task, &(Stack){layers, count, s, &b});
    free(memory);
    return 0;
}
