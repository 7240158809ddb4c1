// Paged attention. For each block and key head the cache holds float16 keys as [dim][BLOCK], so that a vector
// scores several positions at once, and then values as [BLOCK][dim]. dim is a multiple of 16.

enum { BLOCK = 16, TILE_HEADS = 4 };

// One key head of one sequence, seen from a query that attends to positions from `first` up to `end`.
typedef struct {
    uint16_t *cache;  // this head's part of block 0
    const int *blocks;
    size_t block_halves;
    int dim, first, end;
} Context;

INLINE uint16_t *keys_at(const Context *c, int position) {
    return c->cache + c->blocks[position / BLOCK] * c->block_halves + position % BLOCK;
}

INLINE uint16_t *values_at(const Context *c, int position) {
    return c->cache + c->blocks[position / BLOCK] * c->block_halves + (BLOCK + position % BLOCK) * c->dim;
}

// Caches the key and the value of the context's last position.
static void store_last(const Context *c, const float *key, const float *value) {
    uint16_t *keys = keys_at(c, c->end - 1), *values = values_at(c, c->end - 1), some[LANES];
    for (int d = 0; d < c->dim; d += LANES) {
        narrow_halves(*(const vec *)(key + d), some);
        for (int i = 0; i < LANES; i++) keys[(d + i) * BLOCK] = some[i];
        narrow_halves(*(const vec *)(value + d), values + d);
    }
}

// Sums `vectors` vectors of the values, from dimension d on. Several sums at once keep the multipliers busy.
INLINE void mix_values(const Context *c, const float *weights, int stride, const float *totals, float *out, int d,
                       const int heads, const int vectors) {
    vec sums[TILE_HEADS][VALUE_VECTORS] = {0};
    for (int at = c->first; at < c->end;) {
        const uint16_t *values = values_at(c, at) + d;
        for (int stop = MIN(c->end, (at / BLOCK + 1) * BLOCK); at < stop; at++, values += c->dim)
            UNROLL for (int v = 0; v < vectors; v++) {
                const vec value = widen_halves(values + v * LANES);
                UNROLL for (int h = 0; h < heads; h++) sums[h][v] += weights[h * stride + at - c->first] * value;
            }
    }
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int v = 0; v < vectors; v++) *(vec *)(out + h * c->dim + d + v * LANES) = sums[h][v] / totals[h];
}

INLINE void attend_heads(const Context *c, const float *q, float *out, const int heads) {
    const int dim = c->dim, base = c->first / LANES * LANES, count = (c->end - base + LANES - 1) / LANES * LANES;
    float *scores = scratch(SCORES, sizeof(float) * TILE_HEADS * count), totals[TILE_HEADS];
    const float scale = 1 / sqrtf(dim);
    for (int at = 0; at < count; at += LANES) {
        const uint16_t *keys = keys_at(c, base + at), *next = keys_at(c, base + MIN(at + BLOCK, count - LANES));
        vec even[TILE_HEADS] = {0}, odd[TILE_HEADS] = {0};
        for (int d = 0; d < dim; d += 2) {
            __builtin_prefetch(next + d * BLOCK);
            __builtin_prefetch(keys + (dim + d) * BLOCK, 0, 2);  // this block's values
            const vec first = widen_halves(keys + d * BLOCK), second = widen_halves(keys + (d + 1) * BLOCK);
            UNROLL for (int h = 0; h < heads; h++) even[h] += q[h * dim + d] * first, odd[h] += q[h * dim + d + 1] * second;
        }
        UNROLL for (int h = 0; h < heads; h++) *(vec *)(scores + h * count + at) = (even[h] + odd[h]) * scale;
    }
    for (int h = 0; h < heads; h++) {
        float *head_scores = scores + h * count;  // the lanes outside the range were scored on stale keys
        for (int at = 0; at < c->first - base; at++) head_scores[at] = -INFINITY;
        for (int at = c->end - base; at < count; at++) head_scores[at] = -INFINITY;
        totals[h] = exponentiate(head_scores, count, largest(head_scores, count));
    }
    const float *weights = scores + c->first - base;
    int d = 0;
    for (; d + VALUE_VECTORS * LANES <= dim; d += VALUE_VECTORS * LANES)
        mix_values(c, weights, count, totals, out, d, heads, VALUE_VECTORS);
    for (; d < dim; d += LANES) mix_values(c, weights, count, totals, out, d, heads, 1);
}

// q and out are [heads][dim]: the query heads that share this key head.
static void attend(const Context *c, const float *q, float *out, int heads) {
    for (int h = 0; h < heads; h += TILE_HEADS) {
#define HEADS(n) case n: attend_heads(c, q + h * c->dim, out + h * c->dim, n); break;
        switch (MIN(TILE_HEADS, heads - h)) { HEADS(1) HEADS(2) HEADS(3) HEADS(4) }
    }
}
