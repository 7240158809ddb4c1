// Each channel of a signal [time][channels] is normalised over time, and may then go through a snake.
// The statistics are summed in fixed blocks, so a result does not depend on the number of threads.

enum { STATISTICS_ROWS = 256 };

typedef struct {
    const float *x, *gain, *shift, *alpha;  // alpha may be null
    float eps;
    size_t rows, width;
    float *y, *sums;  // for each block: the sums of x minus its first row, and of the squares of that
    float *scale, *offset, *inverse_alpha;
} InstanceNorm;

static void sum_block(const InstanceNorm *n, size_t block) {
    const size_t width = n->width, first = block * STATISTICS_ROWS, end = MIN(n->rows, first + STATISTICS_ROWS);
    float *restrict sums = memset(n->sums + 2 * block * width, 0, 2 * width * sizeof(float)), *restrict squares = sums + width;
    const float *restrict origin = n->x + first * width;
    for (const float *restrict x = origin; x < n->x + end * width; x += width)
        for (size_t c = 0; c < width; c++) {
            sums[c] += x[c] - origin[c];
            squares[c] += (x[c] - origin[c]) * (x[c] - origin[c]);
        }
}

static void join_blocks(const InstanceNorm *n, size_t c) {
    double sum = 0, squares = 0;
    for (size_t first = 0; first < n->rows; first += STATISTICS_ROWS) {
        const float *block_sums = n->sums + first / STATISTICS_ROWS * 2 * n->width + c;
        const double origin = n->x[first * n->width + c], count = MIN(STATISTICS_ROWS, n->rows - first);
        sum += block_sums[0] + count * origin;
        squares += block_sums[n->width] + 2 * origin * block_sums[0] + count * origin * origin;
    }
    const double mean = sum / n->rows, variance = MAX(0, squares / n->rows - mean * mean);
    n->scale[c] = n->gain[c] / sqrt(variance + n->eps);
    n->offset[c] = n->shift[c] - mean * n->scale[c];
    if (n->alpha) n->inverse_alpha[c] = 1 / n->alpha[c];
}

static void instance_norm_task(Team *team, const void *arguments) {
    const InstanceNorm n = *(const InstanceNorm *)arguments;
    EACH(block, CEIL_DIV(n.rows, STATISTICS_ROWS)) sum_block(&n, block);
    barrier(team);
    EACH(c, n.width) join_blocks(&n, c);
    barrier(team);
    EACH(r, n.rows) {
        const float *restrict x = n.x + r * n.width;
        float *restrict y = n.y + r * n.width;
        for (size_t c = 0; c < n.width; c++) y[c] = x[c] * n.scale[c] + n.offset[c];
        if (n.alpha)
            for (size_t c = 0; c < n.width; c++) y[c] += n.inverse_alpha[c] * squared_sine(y[c] * n.alpha[c]);
    }
}

// vectors is the gain, the shift and, with `snakes`, alpha. Returns 0, or 1 if memory ran out.
int instance_norm(const float *x, const float *vectors, int snakes, float eps, int rows, int width, float *y, int threads) {
    float *memory = malloc(sizeof(float) * width * (3 + 2 * (size_t)CEIL_DIV(rows, STATISTICS_ROWS)));
    if (!memory) return 1;
    const InstanceNorm n = {x, vectors, vectors + width, snakes ? vectors + 2 * width : 0, eps, rows, width,
                            y, memory + 3 * width, memory, memory + width, memory + 2 * width};
    run_team(threads, instance_norm_task, &n);
    free(memory);
    return 0;
}
