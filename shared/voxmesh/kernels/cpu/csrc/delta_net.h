// The mixing of a gated DeltaNet layer, token by token. kernels/delta_rule.py is its reference, and describes a slot.
// The columns of a state do not mix, so each head's is stored as tiles of [key_dim][STATE_COLUMNS], which fit in the L1 cache.

enum { STATE_COLUMNS = 32, STATE_VECTORS = STATE_COLUMNS / LANES, EMPTY_STATE = -1 };

typedef struct {
    const float *taps, *decay_speed, *decay_bias, *norm;
    float *slots;  // null in a layer of attention
    int slot_floats, heads, key_heads, key_dim, value_dim, num_taps;
} DeltaNet;

// A StateRun, which starts at the step's row `first`. Its last rows may be drafts.
typedef struct {
    int source, target, first, count, replayed, drafts;
} StateRun;

// A run may read the slot that the one before it wrote, so each item of work takes all the runs in order.
typedef struct {
    const DeltaNet *net;
    const StateRun *runs;
    int num_runs;
    const float *projected;  // [rows][stride]: a row's inputs, and then its gate
    size_t stride;
    float *prepared;  // [replayed and new rows][input_width]
    float *out;  // [rows][heads * value_dim]
} DeltaStep;

static int channels_of(const DeltaNet *n) { return 2 * n->key_heads * n->key_dim + n->heads * n->value_dim; }

static size_t input_width(const DeltaNet *n) { return channels_of(n) + 2 * n->heads; }

static float *slot_at(const DeltaNet *n, int slot) { return n->slots + (size_t)slot * n->slot_floats; }

static float *history_at(const DeltaNet *n, int slot, int row) {
    return slot_at(n, slot) + n->heads * n->key_dim * n->value_dim + row * input_width(n);
}

// A run's inputs are its history and then its own rows. Before a sequence's start they are zeros, and the result is null.
static const float *input_at(const DeltaStep *d, const StateRun *run, int row) {
    const int from_history = d->net->num_taps - 1 + run->replayed;
    if (row >= from_history) return d->projected + (run->first + row - from_history) * d->stride;
    return run->source == EMPTY_STATE ? 0 : history_at(d->net, run->source, row);
}

static void convolve_head(const DeltaStep *d, const StateRun *run, int row, int column, int width, float *restrict y) {
    memset(y, 0, width * sizeof(float));
    for (int tap = 0; tap < d->net->num_taps; tap++) {
        const float *x = input_at(d, run, row + tap), *weights = d->net->taps + tap * channels_of(d->net) + column;
        if (x) for (int i = 0; i < width; i++) y[i] += x[column + i] * weights[i];
    }
    activate(SILU, y, width, y);
}

static void scale_to_length(float *x, int width, float length) {
    const float scale = length / sqrtf(sum_of_squares(x, width, 1) + 1e-6f);
    for (int i = 0; i < width; i++) x[i] *= scale;
}

static void rates_and_decays(const DeltaNet *n, const float *x, float *y) {
    for (int h = 0; h < n->heads; h++) {
        const float a = x[n->heads + h] + n->decay_bias[h];
        y[h] = 1 / (1 + expf(-x[h]));
        y[n->heads + h] = expf(MAX(MIN_EXPONENT, -n->decay_speed[h] * (a > 20 ? a : log1pf(expf(a)))));
    }
}

// A part is one head of q, k or v, or last of all the rates and decays.
static void prepare_part(const DeltaStep *d, int part) {
    const DeltaNet *n = d->net;
    const int reach = n->num_taps - 1, qk_heads = 2 * n->key_heads, is_last = part == qk_heads + n->heads;
    const int column = MIN(part, qk_heads) * n->key_dim + MAX(part - qk_heads, 0) * n->value_dim;
    const int width = is_last ? 2 * n->heads : part < qk_heads ? n->key_dim : n->value_dim;
    float *y = d->prepared + column;
    for (const StateRun *run = d->runs; run < d->runs + d->num_runs; run++) {
        const int rows = run->replayed + run->count;
        for (int row = 0; row < rows; row++, y += input_width(n)) {
            if (is_last) rates_and_decays(n, input_at(d, run, reach + row) + column, y);
            else convolve_head(d, run, row, column, width, y);
            if (part < qk_heads) scale_to_length(y, width, part < n->key_heads ? 1 / sqrtf(width) : 1);
        }
        for (int row = 0; row < reach + run->drafts; row++) {  // in one slot, rows move only towards the start
            const float *x = input_at(d, run, rows - run->drafts + row);
            float *kept = history_at(n, run->target, row) + column;
            if (x) memcpy(kept, x + column, width * sizeof(float));
            else memset(kept, 0, width * sizeof(float));
        }
    }
}

// One token takes a tile from `from` to `to`, which may be the same. The tile `next` is prefetched meanwhile.
static void advance_tile(const DeltaNet *n, const float *token, int head, int column, const vec *from, vec *to, const vec *next,
                         float *out) {
    const int keys = n->key_heads * n->key_dim;
    const float *q = token + head / (n->heads / n->key_heads) * n->key_dim, *k = q + keys;
    const vec *v = (const vec *)(token + 2 * keys + head * n->value_dim + column);
    const float rate = token[channels_of(n) + head], decay = token[channels_of(n) + n->heads + head];
    vec recalled[STATE_VECTORS] = {0}, update[STATE_VECTORS], sums[STATE_VECTORS] = {0};
    for (int i = 0; i < n->key_dim; i++) {
        __builtin_prefetch(next + i * STATE_VECTORS, 0, 2);
        UNROLL for (int c = 0; c < STATE_VECTORS; c++) recalled[c] += k[i] * from[i * STATE_VECTORS + c];
    }
    UNROLL for (int c = 0; c < STATE_VECTORS; c++) update[c] = rate * (v[c] - decay * recalled[c]);
    for (int i = 0, rows = n->key_dim; i < rows; i++) {
        const float key = k[i], query = q[i];
        __builtin_prefetch(next + i * STATE_VECTORS + STATE_VECTORS / 2, 0, 2);
        UNROLL for (int c = 0; c < STATE_VECTORS; c++) {
            const vec state = decay * from[i * STATE_VECTORS + c] + key * update[c];
            to[i * STATE_VECTORS + c] = state;
            sums[c] += query * state;
        }
    }
    if (out) memcpy(out, sums, sizeof sums);
}

static void mix_tile(const DeltaStep *d, int tile) {
    const DeltaNet *n = d->net;
    const size_t tile_floats = n->key_dim * STATE_COLUMNS, offset = tile * tile_floats, values = n->heads * n->value_dim;
    const int head = tile * STATE_COLUMNS / n->value_dim, column = tile * STATE_COLUMNS % n->value_dim;
    vec *spare = scratch(SPARE_STATE, tile_floats * sizeof(float));
    const float *token = d->prepared;
    for (int index = 0; index < d->num_runs; index++) {
        const StateRun *run = d->runs + index, *following = d->runs + (index + 1) % d->num_runs;
        const vec *next = (const vec *)(slot_at(n, following->target) + offset + (following == d->runs ? tile_floats : 0));
        const vec *from = run->source == EMPTY_STATE ? memset(spare, 0, tile_floats * sizeof(float)) : slot_at(n, run->source) + offset;
        for (int row = -run->replayed; row < run->count; row++, token += input_width(n)) {
            vec *to = row < run->count - run->drafts ? (vec *)(slot_at(n, run->target) + offset) : spare;
            float *out = row < 0 ? 0 : d->out + (run->first + row) * values + tile * STATE_COLUMNS;
            advance_tile(n, token, head, column, from, to, next, out);
            from = to;
        }
    }
}

// From `projected` to `out`, normed and gated. No barrier follows.
static void delta_net(Team *team, const DeltaStep *d, int rows, float eps) {
    const DeltaNet *n = d->net;
    EACH(part, 2 * n->key_heads + n->heads + 1) prepare_part(d, part);
    barrier(team);
    EACH_SHARED(tile, n->heads * n->value_dim / STATE_COLUMNS) mix_tile(d, tile);
    barrier(team);
    EACH(item, rows * n->heads) {
        float *y = d->out + item * n->value_dim;
        const float *z = d->projected + item / n->heads * d->stride + input_width(n) + item % n->heads * n->value_dim;
        rms_norm(y, n->norm, eps, n->value_dim, y);
        for (int i = 0; i < n->value_dim; i += LANES) *(vec *)(y + i) *= *(const vec *)(z + i) * sigmoid(*(const vec *)(z + i));
    }
}
