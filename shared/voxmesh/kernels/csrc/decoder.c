// Decoder layers, dense or with experts, run in one parallel region. native.py mirrors the structs.
#include "matrix.h"

#include "attention.h"
#include "memory.h"

typedef struct {
    Matrix gate_up, down;
} Mlp;

typedef struct {
    const float *attention_norm, *mlp_norm, *qk_norm;  // qk_norm may be null
    uint16_t *cache;
    const Mlp *experts;  // router.outputs of them; null in a dense layer
    Matrix qkv, out, router, dense_gate;
    Mlp dense;  // beside experts it is the shared one, behind dense_gate, and may be absent
    int heads, kv_heads, dim, window, top_k, normalize;
    float eps;
} Layer;

typedef struct {
    float *x;  // [rows][hidden], updated in place
    const float *cos, *sin;  // [rows][dim]
    const int *positions, *tables, *blocks;  // row r's block table starts at blocks[tables[r]]
    int rows, first_key;
} Step;

// Shared by the threads. A pair is one row's visit to one expert, and pairs are sorted by expert.
typedef struct {
    float *normed, *wide, *narrow, *results, *scores, *shares;
    int *chosen, *pair_of, *row_of, *starts;
} Buffers;

#define BARRIER _Pragma("omp barrier")
#define EACH(i, count) _Pragma("omp for schedule(static)") for (size_t i = 0; i < (size_t)(count); i++)

static void rms_norm(const float *x, const float *weight, float eps, int width, float *y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < width; i++) squares += x[i] * x[i];
    const float scale = 1 / sqrtf(squares / width + eps);
    for (int i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

static void gate(const float *gate_up, int inner, float *y) {
    int i = 0;
    for (; i + LANES <= inner; i += LANES) {
        vec g = *(const vec *)(gate_up + i);
        *(vec *)(y + i) = g / (1 + exp_lanes(-g)) * *(const vec *)(gate_up + inner + i);
    }
    for (; i < inner; i++) y[i] = gate_up[i] / (1 + expf(-gate_up[i])) * gate_up[inner + i];
}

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
        uint16_t *keys = keys_at(&c, c.end - 1), *values = values_at(&c, c.end - 1), some[8];
        for (int d = 0; d < dim; d += 8) {
            narrow(qkv + (l->heads + h) * dim + d, some);
            for (int i = 0; i < 8; i++) keys[(d + i) * BLOCK] = some[i];
            narrow(qkv + (l->heads + l->kv_heads + h) * dim + d, values + d);
        }
    }
}

static void attention(const Layer *l, const Step *s, const Buffers *b) {
    multiply(&l->qkv, b->normed, 0, s->rows, b->wide, 0);
    BARRIER
    EACH(r, s->rows) rotate_and_store(l, s, r, b->wide + r * l->qkv.outputs);
    const int group = l->heads / l->kv_heads;
#pragma omp for schedule(dynamic)
    for (int item = 0; item < s->rows * l->kv_heads; item++) {
        const size_t r = item % s->rows, h = item / s->rows, offset = h * group * l->dim;
        const Context c = context_of(l, s, r, h);
        attend(&c, b->wide + r * l->qkv.outputs + offset, b->narrow + r * l->out.inputs + offset, group);
    }
    multiply(&l->out, b->narrow, 0, s->rows, s->x, 1);
    BARRIER
}

static void dense_mlp(const Mlp *mlp, int rows, const Buffers *b, float *y, int add) {
    multiply(&mlp->gate_up, b->normed, 0, rows, b->wide, 0);
    BARRIER
    EACH(r, rows) gate(b->wide + r * mlp->gate_up.outputs, mlp->down.inputs, b->narrow + r * mlp->down.inputs);
    multiply(&mlp->down, b->narrow, 0, rows, y, add);
    BARRIER
}

static void choose_experts(const Layer *l, float *scores, int *chosen, float *shares) {
    const int experts = l->router.outputs;
    float top = scores[0], total = 0, kept = 0;
    for (int e = 0; e < experts; e++) top = scores[e] > top ? scores[e] : top;
    for (int e = 0; e < experts; e++) total += scores[e] = expf(scores[e] - top);
    for (int k = 0; k < l->top_k; k++) {
        int best = 0;
        for (int e = 0; e < experts; e++) best = scores[e] > scores[best] ? e : best;
        kept += shares[k] = scores[best];
        chosen[k] = best, scores[best] = -1;
    }
    for (int k = 0; k < l->top_k; k++) shares[k] /= l->normalize ? kept : total;
}

static void add_scaled(float *x, const float *y, float scale, int width) {
    for (int i = 0; i < width; i++) x[i] += scale * y[i];
}

static void mixture(const Layer *l, const Step *s, const Buffers *b) {
    const int experts = l->router.outputs, k = l->top_k, pairs = s->rows * k;
    const size_t hidden = l->router.inputs, inner = l->experts->down.inputs;
    int *starts = b->starts;
    multiply(&l->router, b->normed, 0, s->rows, b->scores, 0);
    BARRIER
    EACH(r, s->rows) choose_experts(l, b->scores + r * experts, b->chosen + r * k, b->shares + r * k);
#pragma omp single
    {  // a counting sort
        memset(starts, 0, (experts + 1) * sizeof(int));
        for (int i = 0; i < pairs; i++) starts[b->chosen[i]]++;
        for (int e = 0; e < experts; e++) starts[e + 1] += starts[e];
        for (int i = 0; i < pairs; i++) b->row_of[b->pair_of[i] = --starts[b->chosen[i]]] = i / k;
    }
    for (int e = 0; e < experts; e++)
        multiply(&l->experts[e].gate_up, b->normed, b->row_of + starts[e], starts[e + 1] - starts[e],
                 b->wide + starts[e] * 2 * inner, 0);
    BARRIER
    EACH(p, pairs) gate(b->wide + p * 2 * inner, inner, b->narrow + p * inner);
    for (int e = 0; e < experts; e++)
        multiply(&l->experts[e].down, b->narrow + starts[e] * inner, 0, starts[e + 1] - starts[e],
                 b->results + starts[e] * hidden, 0);
    BARRIER
    EACH(r, s->rows) for (size_t i = r * k; i < (r + 1) * k; i++)
        add_scaled(s->x + r * hidden, b->results + b->pair_of[i] * hidden, b->shares[i], hidden);
    if (l->dense.down.weights) {
        multiply(&l->dense_gate, b->normed, 0, s->rows, b->scores, 0);
        dense_mlp(&l->dense, s->rows, b, b->results, 0);
        EACH(r, s->rows) add_scaled(s->x + r * hidden, b->results + r * hidden, 1 / (1 + expf(-b->scores[r])), hidden);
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
        k = larger(k, l->top_k), experts = larger(experts, l->router.outputs);
    }
    float *memory = malloc(4 * (rows * (hidden + 2 * wide + k * hidden + experts + 4 * k) + experts + 1));
    if (!memory) return 1;
    Buffers b = {.normed = memory};
    b.wide = b.normed + rows * hidden, b.narrow = b.wide + rows * wide, b.results = b.narrow + rows * wide;
    b.scores = b.results + rows * k * hidden, b.shares = b.scores + rows * experts;
    b.chosen = (int *)(b.shares + rows * k), b.pair_of = b.chosen + rows * k;
    b.row_of = b.pair_of + rows * k, b.starts = b.row_of + rows * k;
#pragma omp parallel num_threads(threads)
    for (const Layer *l = layers; l < layers + count; l++) {
        EACH(r, rows) rms_norm(s->x + r * hidden, l->attention_norm, l->eps, hidden, b.normed + r * hidden);
        attention(l, s, &b);
        EACH(r, rows) rms_norm(s->x + r * hidden, l->mlp_norm, l->eps, hidden, b.normed + r * hidden);
        if (l->experts) mixture(l, s, &b);
        else dense_mlp(&l->dense, rows, &b, s->x, 1);
    }
    free(memory);
    return 0;
}

void linear(const Matrix *m, const float *x, const int *index, int rows, float *y, int threads) {
    const int blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    if (blocks < 4 * threads) {
#pragma omp parallel num_threads(threads)
        multiply(m, x, index, rows, y, 0);
        return;
    }
    // With many rows, each thread takes whole blocks of them, as a team of one, and stages only its own.
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int block = 0; block < blocks; block++) {
        const size_t first = (size_t)block * BLOCK_ROWS;
#pragma omp parallel num_threads(1)
        multiply(m, index ? x : x + first * m->inputs, index ? index + first : 0, MIN(BLOCK_ROWS, rows - first),
                 y + first * m->outputs, 0);
    }
}

void normalize(const float *x, const float *weight, float eps, int rows, int width, float *y) {
    for (size_t r = 0; r < (size_t)rows; r++) rms_norm(x + r * width, weight, eps, width, y + r * width);
}

// y = x + gain * sin(frequency * x)^2. The square has period pi, so the angle reduces to [-pi/2, pi/2].
void snake(const float *x, const float *frequency, const float *gain, int rows, int width, float *y, int threads) {
#pragma omp parallel for num_threads(threads)
    for (size_t r = 0; r < (size_t)rows; r++)
#pragma omp simd
        for (int c = 0; c < width; c++) {
            const float angle = x[r * width + c] * frequency[c], turns = (angle * 0.318309886f + 12582912.0f) - 12582912.0f;
            const float a = angle - turns * 3.140625f - turns * 9.67653590e-4f, q = a * a;
            const float sine = a * (1 - q * (1 / 6.f - q * (1 / 120.f - q * (1 / 5040.f - q * (1 / 362880.f - q * (1 / 39916800.f))))));
            y[r * width + c] = x[r * width + c] + gain[c] * sine * sine;
        }
}

int panel_outputs(void) { return PANEL; }
