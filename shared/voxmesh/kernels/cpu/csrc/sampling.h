// A token for each row of logits, by the method and the draws of ../sampler.py.

typedef struct {
    float temperature, top_k, top_p;
} SamplingParams;

// Draw number `index` of a key, as in core/draws.py.
static float gumbel(uint64_t key, int index) {
    uint64_t x = key + (index + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    x ^= x >> 31;
    return -log(-log(((x >> 12) + 0.5) * 0x1p-52));
}

enum { SUM_STRIDE = 4 * LANES };

// Counts or sums the weights that are at least `cutoff`.
INLINE float total_from(const float *weights, int count, float cutoff, const int is_count) {
    vec totals[4] = {0};
    for (int i = 0; i < count; i += SUM_STRIDE)
        UNROLL for (int v = 0; v < 4; v++) {
            const vec chunk = ((const vec *)(weights + i))[v];
            totals[v] += (vec)((chunk >= cutoff) & (ivec)(is_count ? splat(1) : chunk));
        }
    return sum_of_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// The highest cutoff, from `lowest` to 1, whose total reaches `target`. Floats that are not negative have the order
// of their bits, so this is a bisection of integers, and nothing is sorted.
INLINE float find_cutoff(const float *weights, int count, float lowest, float target, const int is_count) {
    union { float value; int bits; } low = {lowest}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits + 1) / 2;
        if (total_from(weights, count, middle.value, is_count) >= target) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

// The Gumbel-max choice among weights, with the key's draws from `first_draw` on.
static int choose(const float *weights, int count, uint64_t key, int first_draw) {
    int best = 0;
    float best_score = -INFINITY;
    for (int i = 0; i < count; i++) {
        const float score = weights[i] > 0 ? logf(weights[i]) + gumbel(key, first_draw + i) : -INFINITY;
        if (score > best_score) best = i, best_score = score;
    }
    return best;
}

static int sample_row(const float *logits, int vocabulary, SamplingParams params, uint64_t key) {
    const int side = (int)sqrt(vocabulary - 1) + 1, count = CEIL_DIV(side * side, SUM_STRIDE) * SUM_STRIDE;
    float *weights = memcpy(scratch(SCORES, count * sizeof(float)), logits, vocabulary * sizeof(float));
    for (int i = vocabulary; i < count; i++) weights[i] = -INFINITY;
    const float top = largest(weights, count);
    if (params.temperature == 0) {
        for (int i = 0; i < vocabulary; i++)
            if (weights[i] == top) return i;
        return 0;  // the logits are NaN
    }
    for (int i = 0; i < count; i += LANES) {
        const vec score = (*(vec *)(weights + i) - top) / params.temperature;
        *(vec *)(weights + i) = (vec)((score > MIN_EXPONENT) & (ivec)exp_lanes(score));
    }
    float cutoff = 0;
    if (params.top_k > 0) cutoff = find_cutoff(weights, count, 0, params.top_k, 1);
    if (params.top_p < 1) cutoff = find_cutoff(weights, count, cutoff, params.top_p * total_from(weights, count, cutoff, 0), 0);
    for (int i = 0; i < count; i += LANES) *(ivec *)(weights + i) &= *(vec *)(weights + i) >= cutoff;
    float *masses = scratch(MIXED_VALUES, side * sizeof(float));
    for (int group = 0; group < side; group++) {
        vec sums = {0};
        for (int i = 0; i < side; i += LANES) sums += load_some(weights + group * side + i, side - i);
        masses[group] = sum_of_lanes(sums);
    }
    const int group = choose(masses, side, key, 0);
    return group * side + choose(weights + group * side, side, key, side);
}

typedef struct {
    const float *logits;
    int rows, vocabulary;
    const SamplingParams *params;
    const uint64_t *keys;
    int64_t *tokens;
} Sampling;

static void sample_task(Team *team, const void *arguments) {
    const Sampling *s = arguments;
    EACH(r, s->rows) s->tokens[r] = sample_row(s->logits + r * s->vocabulary, s->vocabulary, s->params[r], s->keys[r]);
}

void sample(const float *logits, int rows, int vocabulary, const SamplingParams *params, const uint64_t *keys,
            int64_t *tokens, int threads) {
    run_team(rows > 1 ? threads : 1, sample_task, &(Sampling){logits, rows, vocabulary, params, keys, tokens});
}
