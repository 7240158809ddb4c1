// Attention over a fixed memory, such as a clip, in which every query sees every frame. For each head its keys
// and its values are packed as two matrices, so both products are `multiply`.

enum { MEMORY_BLOCK_QUERIES = 24 };  // their scores stay in the second-level cache, beside the keys and values

typedef struct {
    char *packed;
    const float *score_bias;  // for each frame; may be null
    int frames, heads, dim, format;
} Memory;

static void matrices_of(const Memory *memory, size_t head, Matrix *keys, Matrix *values) {
    *keys = (Matrix){0, memory->score_bias, memory->frames, memory->dim, memory->format, 1, 1};
    *values = (Matrix){0, 0, memory->dim, memory->frames, memory->format, 1, 1};
    keys->weights = memory->packed + head * (matrix_bytes(keys) + matrix_bytes(values));
    values->weights = keys->weights + matrix_bytes(keys);
}

size_t memory_bytes(const Memory *memory) {
    Matrix keys, values;
    matrices_of(memory, 0, &keys, &values);
    return memory->heads * (matrix_bytes(&keys) + matrix_bytes(&values));
}

typedef struct {
    const Memory *memory;
    const float *keys, *values;
    size_t stride;
} PackMemoryArguments;

static void pack_memory_task(Team *team, const void *arguments) {
    const PackMemoryArguments *m = arguments;
    EACH(head, m->memory->heads) {
        const size_t offset = head * m->memory->dim;
        Matrix keys, values;
        matrices_of(m->memory, head, &keys, &values);
        for (int frame = 0; frame < keys.outputs; frame += PANEL)
            pack_panel(&keys, frame / PANEL, (Source){m->keys + frame * m->stride + offset, m->stride, 1});
        for (int d = 0; d < values.outputs; d += PANEL)
            pack_panel(&values, d / PANEL, (Source){m->values + offset + d, 1, m->stride});
    }
}

// keys and values are [frames][heads][dim], with `stride` floats between frames.
void pack_memory(const Memory *memory, const float *keys, const float *values, int stride, int threads) {
    run_team(threads, pack_memory_task, &(PackMemoryArguments){memory, keys, values, stride});
}

// Exponentiates the scores in place, and returns their sum.
static float exponentiate_any(float *scores, int count) {
    const int whole = count / LANES * LANES;
    float top = whole ? largest(scores, whole) : -INFINITY;
    for (int i = whole; i < count; i++) top = MAX(top, scores[i]);
    float sum = exponentiate(scores, whole, top);
    for (int i = whole; i < count; i++) sum += scores[i] = expf(MAX(MIN_EXPONENT, scores[i] - top));
    return sum;
}

typedef struct {
    const Memory *memory;
    const float *q;
    size_t stride;
    int queries;
    float *out;
} AttendMemoryArguments;

// One head of the block of queries that starts at `first`.
static void attend_memory_block(const AttendMemoryArguments *a, size_t head, size_t first) {
    const size_t frames = a->memory->frames, heads = a->memory->heads, dim = a->memory->dim;
    const size_t rows = MIN(MEMORY_BLOCK_QUERIES, a->queries - first);
    float *scores = scratch(SCORES, sizeof(float) * rows * frames);
    float *x = scratch(MIXED_VALUES, sizeof(float) * rows * dim);
    float totals[MEMORY_BLOCK_QUERIES];
    const float scale = 1 / sqrtf(dim);
    Matrix keys, values;
    matrices_of(a->memory, head, &keys, &values);
    for (size_t r = 0; r < rows; r++)
        for (size_t d = 0; d < dim; d++) x[r * dim + d] = a->q[(first + r) * a->stride + head * dim + d] * scale;
    multiply(ALONE, &keys, x, 0, rows, (Output){scores});
    for (size_t r = 0; r < rows; r++) totals[r] = exponentiate_any(scores + r * frames, frames);
    multiply(ALONE, &values, scores, 0, rows, (Output){x});
    for (size_t r = 0; r < rows; r++)
        for (size_t d = 0; d < dim; d++) a->out[((first + r) * heads + head) * dim + d] = x[r * dim + d] / totals[r];
}

static void attend_memory_task(Team *team, const void *arguments) {
    const AttendMemoryArguments *a = arguments;
    const int blocks = CEIL_DIV(a->queries, MEMORY_BLOCK_QUERIES);
    EACH_SHARED(item, a->memory->heads * blocks) attend_memory_block(a, item / blocks, item % blocks * MEMORY_BLOCK_QUERIES);
}

// q is [queries][heads][dim] with `stride` floats between queries, and out the same without gaps.
void attend_memory(const Memory *memory, const float *q, int stride, int queries, float *out, int threads) {
    run_team(threads, attend_memory_task, &(AttendMemoryArguments){memory, q, stride, queries, out});
}
