// y = m activation(norm(x)) + residual. A block of rows stays in the cache from its norm to its product.

typedef struct {
    const Matrix *m;
    const LayerNorm *norm;  // may be null
    int activation;
    const float *x;
    int rows;
    Output out;
} FusedLinear;

static void fused_block(Team *team, const FusedLinear *f, size_t first, int rows) {
    const size_t width = f->m->inputs;
    float *prepared = scratch(PREPARED_ROWS, sizeof(float) * rows * width);
    const float *x = f->x + first * width;
    for (int r = 0; r < rows && f->norm; r++) layer_norm(f->norm, x + r * width, width, prepared + r * width);
    if (f->norm) x = prepared;
    if (f->activation) activate(f->activation, x, rows * width, prepared), x = prepared;
    multiply(team, f->m, x, 0, rows, advanced(f->out, first * f->m->outputs));
}

// With many rows the threads divide the blocks among them. With few, they divide each block's panels.
static void fused_linear_task(Team *team, const void *arguments) {
    const FusedLinear *f = arguments;
    const int blocks = CEIL_DIV(f->rows, BLOCK_ROWS);
    if (blocks >= 4 * team->threads)
        EACH_SHARED(block, blocks) fused_block(ALONE, f, block * BLOCK_ROWS, MIN(BLOCK_ROWS, f->rows - block * BLOCK_ROWS));
    else
        for (int first = 0; first < f->rows; first += BLOCK_ROWS) fused_block(team, f, first, MIN(BLOCK_ROWS, f->rows - first));
}

void fused_linear(const Matrix *m, const LayerNorm *norm, int activation, const float *x, int rows, const float *residual,
                  float *y, int threads) {
    run_team(threads, fused_linear_task, &(FusedLinear){m, norm, activation, x, rows, {y, {residual}}});
}
