// Runs every native kernel on fixed pseudo-random inputs, and prints a line of results for each. It needs no Python,
// so a build for another CPU can run under an emulator.
#include <stdio.h>

#include "library.c"

enum { THREADS = 3 };
static const char *const FORMAT_NAMES[] = {"float16", "bfloat16", "int16", "int8", "int4", "w8a8"};

static float *randoms(size_t count, float scale) {
    static uint32_t state = 1;
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        values[i] = ((int)(state >> 24) - 128) / 128.0f * scale;  // exact in every 16-bit format
    }
    return values;
}

static void show(const char *kernel, int format, const float *values, size_t count) {
    printf("%s-%s", kernel, FORMAT_NAMES[format]);
    for (size_t i = 0; i < count; i++) printf(" %.7g", values[i]);
    printf("\n");
}

static Matrix random_matrix(int outputs, int inputs, int format, int taps, int dilation) {
    Matrix m = {0, randoms(outputs, 0.125f), outputs, inputs, format, taps, dilation};
    m.weights = malloc(matrix_bytes(&m));
    pack(&m, randoms((size_t)outputs * inputs, 0.25f), 0, outputs, THREADS);
    return m;
}

static void products(int format) {
    for (int rows = 1; rows < 900; rows = 3 * rows + 1) {
        const Matrix m = random_matrix(37, 75, format, 1, 1);
        float *y = randoms(rows * 37, 1);
        linear(&m, randoms(rows * 75, 1), 0, rows, y, THREADS);
        show("linear", format, y, rows * 37);
    }
}

static void signals(int format) {
    enum { ROWS = 1200, FRAMES = 45, QUERIES = 31, HEADS = 2, DIM = 20 };
    const Matrix m = random_matrix(33, 3 * 10, format, 3, 4);
    float *y = randoms(ROWS * 33, 1);
    convolve(&m, randoms(ROWS * 10, 1), ROWS, -4, ROWS, 0.1f, y, 0, y, THREADS);
    show("convolve", format, y, ROWS * 33);
    unpack(&m, (int64_t[]){32, 5}, 2, y);
    show("unpack", format, y, 2 * 30);
    Memory memory = {0, randoms(FRAMES, 1), FRAMES, HEADS, DIM, format};
    memory.packed = malloc(memory_bytes(&memory));
    const float *keys = randoms(FRAMES * HEADS * DIM, 2), *values = randoms(FRAMES * HEADS * DIM, 1);
    pack_memory(&memory, keys, values, HEADS * DIM, THREADS);
    attend_memory(&memory, randoms(QUERIES * HEADS * DIM, 2), HEADS * DIM, QUERIES, y, THREADS);
    show("attend_memory", format, y, QUERIES * HEADS * DIM);
}

// With one tap that is not zero, every bin's matrix is known without a transform: this convolution is a delayed product.
static void snake_convolutions(int format) {
    enum { ROWS = 700, WIDTH = 64 };
    for (int size = 8; size <= MAX_FFT_SIZE; size *= 2) {
        const int products = count_products(size), taps = size / 4 + 1;
        const float *first_tap = randoms(WIDTH * WIDTH, 0.25f);
        float *weights = malloc(sizeof(float) * products * WIDTH * WIDTH), *vectors = randoms(4 * WIDTH, 0.5f);
        for (int output = 0; output < WIDTH; output++)
            for (int p = 0; p < products; p++) {
                const float factor = (p < 2 ? 1 : p % 3 ? 0.5f : -0.5f) / size;
                float *row = weights + ((output / PANEL * products + p) * PANEL + output % PANEL) * WIDTH;
                for (int k = 0; k < WIDTH; k++) row[k] = factor * first_tap[output * WIDTH + k];
            }
        Matrix m = {0, 0, products * WIDTH, WIDTH, format, 1, 1};
        m.weights = malloc(matrix_bytes(&m));
        pack(&m, weights, 0, m.outputs, THREADS);
        for (int c = 0; c < WIDTH; c++) vectors[2 * WIDTH + c] += 1;  // alpha divides
        float *y = randoms(ROWS * WIDTH, 1);
        if (snake_convolution(&m, size, taps, 3, randoms(ROWS * WIDTH, 4), vectors, 0, 1e-5f, ROWS, y, 0, y, THREADS)) abort();
        show("snake_convolution", format, y, ROWS * WIDTH);
    }
}

static void lstm_steps(int format) {
    enum { ROWS = 9, WIDTH = 32 };
    Matrix m = random_matrix(4 * WIDTH, WIDTH, format, 1, 1);
    float y[ROWS * WIDTH];
    lstm(&m, randoms(ROWS * 4 * WIDTH, 2), ROWS, y);
    show("lstm", format, y, ROWS * WIDTH);
}

static void activations(void) {
    float y[5 * 19];
    gated_tanh(randoms(2 * 5 * 19, 4), 5, 19, y, THREADS);
    show("gated_tanh", FLOAT16, y, 5 * 19);
    const float *x = randoms(5 * 19, 4), *frequency = randoms(19, 4), *gain = randoms(19, 1);
    snake(x, frequency, gain, 5, 19, y, THREADS);
    show("snake", FLOAT16, y, 5 * 19);
    float *vectors = randoms(3 * 19, 0.5f);
    for (int c = 0; c < 19; c++) vectors[2 * 19 + c] += 1;  // alpha divides
    if (instance_norm(x, vectors, 1, 1e-5f, 5, 19, y, THREADS)) abort();
    show("instance_norm", FLOAT16, y, 5 * 19);
}

static Mlp random_mlp(int hidden, int inner) {
    const Matrix gate_up = random_matrix(2 * inner, hidden, FLOAT16, 1, 1);
    return (Mlp){gate_up, random_matrix(hidden, inner, FLOAT16, 1, 1)};
}

static void layers(void) {
    enum { ROWS = 37, HIDDEN = 40, HEADS = 6, KV_HEADS = 2, DIM = 80, EXPERTS = 3 };
    Layer stack[2];
    Mlp experts[EXPERTS];
    for (int e = 0; e < EXPERTS; e++) experts[e] = random_mlp(HIDDEN, 11);
    for (int i = 0; i < 2; i++) {
        Layer *l = memset(stack + i, 0, sizeof(Layer));
        l->attention_norm = randoms(HIDDEN, 1);
        l->mlp_norm = randoms(HIDDEN, 1);
        l->cache = calloc(3 * KV_HEADS * 2 * BLOCK * DIM, 2);
        l->qkv = random_matrix((HEADS + 2 * KV_HEADS) * DIM, HIDDEN, FLOAT16, 1, 1);
        l->out = random_matrix(HIDDEN, HEADS * DIM, FLOAT16, 1, 1);
        l->dense = random_mlp(HIDDEN, 21);
        l->heads = HEADS, l->kv_heads = KV_HEADS, l->dim = DIM, l->eps = 1e-5f;
    }
    stack[1].experts = experts;
    stack[1].top_k = 2;
    stack[1].router = random_matrix(EXPERTS, HIDDEN, FLOAT16, 1, 1);
    stack[1].dense_gate = random_matrix(1, HIDDEN, FLOAT16, 1, 1);
    int positions[ROWS], tables[ROWS] = {0};
    for (int r = 0; r < ROWS; r++) positions[r] = r;
    float *x = randoms(ROWS * HIDDEN, 1), *cos = randoms(ROWS * DIM, 1), *sin = randoms(ROWS * DIM, 1);
    if (run_layers(stack, 2, &(Step){x, cos, sin, positions, tables, (int[]){2, 0, 1}, ROWS, 0}, THREADS)) abort();
    show("run_layers", FLOAT16, x, ROWS * HIDDEN);
}

static void recurrent_layer(void) {
    enum { ROWS = 9, HEADS = 4, KEY_HEADS = 2, KEY_DIM = 10, VALUE_DIM = 64, TAPS = 4, VALUES = HEADS * VALUE_DIM };
    enum { INPUTS = 2 * KEY_HEADS * KEY_DIM + VALUES + 2 * HEADS, SLOT = VALUES * KEY_DIM + 6 * INPUTS };
    const float *taps = randoms(TAPS * INPUTS, 1), *bias = randoms(HEADS, 1), *norm = randoms(VALUE_DIM, 1);
    const DeltaNet net = {taps, (float[]){0.1f, 1, 0.01f, 9}, bias, norm, calloc(2 * SLOT, 4), SLOT, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM, TAPS};
    const StateRun runs[] = {{EMPTY_STATE, 1, 0, 2, 0, 0}, {1, 0, 2, 6, 0, 3}, {0, 0, 8, 1, 2, 0}};
    float prepared[(ROWS + 2) * INPUTS], y[ROWS * VALUES];
    delta_net(ALONE, &(DeltaStep){&net, runs, 3, randoms(ROWS * (INPUTS + VALUES), 1), INPUTS + VALUES, prepared, y}, ROWS, 1e-6f);
    show("delta_net", FLOAT16, y, ROWS * VALUES);
}

static LayerNorm random_norm(int width) {
    const float *weight = randoms(width, 1);
    return (LayerNorm){weight, randoms(width, 0.25f), 1e-5f};
}

static void cross_layers(void) {
    enum { ROWS = 27, HEADS = 2, DIM = 16, WIDTH = HEADS * DIM, INNER = 21, FRAMES = 19, POSITIONS = 32 };
    CrossLayer l;
    l.self_norm = random_norm(WIDTH);
    l.cross_norm = random_norm(WIDTH);
    l.mlp_norm = random_norm(WIDTH);
    l.qkv = random_matrix(3 * WIDTH, WIDTH, FLOAT16, 1, 1);
    l.out = l.cross_q = l.cross_out = random_matrix(WIDTH, WIDTH, FLOAT16, 1, 1);
    l.up = random_matrix(INNER, WIDTH, FLOAT16, 1, 1);
    l.down = random_matrix(WIDTH, INNER, FLOAT16, 1, 1);
    Memory memory = {0, 0, FRAMES, HEADS, DIM, FLOAT16};
    memory.packed = malloc(memory_bytes(&memory));
    const float *keys = randoms(FRAMES * WIDTH, 2);
    pack_memory(&memory, keys, randoms(FRAMES * WIDTH, 1), WIDTH, THREADS);
    const Feed feed = {&memory, calloc(2 * POSITIONS * WIDTH, 2), calloc(POSITIONS * WIDTH, 4), 0, ROWS};
    float *x = randoms(ROWS * WIDTH, 1), y[ROWS * INNER];
    fused_linear(&l.up, &l.mlp_norm, SILU, x, ROWS, 0, y, THREADS);
    show("fused_linear", FLOAT16, y, ROWS * INNER);
    if (run_cross_layers(&l, 1, &feed, 1, POSITIONS, x, THREADS)) abort();
    show("run_cross_layers", FLOAT16, x, ROWS * WIDTH);
}

static void draws(void) {
    enum { ROWS = 40, VOCABULARY = 1001 };
    SamplingParams params[ROWS];
    uint64_t keys[ROWS];
    int64_t tokens[ROWS];
    float shown[ROWS];
    for (int r = 0; r < ROWS; r++) {
        params[r] = (SamplingParams){r % 4 * 0.5f, r % 3 * 20, r % 5 ? 1 : 0.8f};
        keys[r] = r;
    }
    sample(randoms(ROWS * VOCABULARY, 4), ROWS, VOCABULARY, params, keys, tokens, THREADS);
    for (int r = 0; r < ROWS; r++) shown[r] = tokens[r];
    show("sample", FLOAT16, shown, ROWS);
}

int main(void) {
    products(FLOAT16);
    products(INT16);
    products(INT8);
    products(INT4);
    products(W8A8);
    signals(FLOAT16);
    signals(INT16);
    activations();
    layers();
    recurrent_layer();
    cross_layers();
    draws();
    snake_convolutions(FLOAT16);
    snake_convolutions(INT16);
    lstm_steps(FLOAT16);
    lstm_steps(INT16);
}
