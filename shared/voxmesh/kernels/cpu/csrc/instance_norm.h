// Each channel of a signal [time][channels] is normalised over time, and may then go through a snake.
// The statistics are summed in fixed blocks, so a result does not depend on the number of threads.

enum { STATISTICS_ROWS = 256, PREFETCH_ROWS = 8 };

typedef struct {
    const float *x, *gain, *shift, *alpha;  // alpha may be null
    const float *weights;                   // how many times each row counts; may be null
    float eps;
    size_t rows, width;
    float *scale, *offset, *inverse_alpha;
    float *sums;  // for each block: the sums of x minus its first row, and of the squares of that, and the total weight
    float *y;
} InstanceNorm;

// A signal is larger than the caches. An address outside the signal does no harm.
INLINE void prefetch_floats(const float *x, size_t count) {
    for (size_t k = 0; k < count; k += LINE_BYTES / sizeof(float)) __builtin_prefetch(x + k, 0, 2);
}

INLINE float *block_sums(const InstanceNorm *n, size_t block) { return n->sums + block * (2 * n->width + LANES); }

static void sum_block(const InstanceNorm *n, size_t block) {
    const size_t width = n->width, first = block * STATISTICS_ROWS, end = MIN(n->rows, first + STATISTICS_ROWS);
    float *restrict sums = memset(block_sums(n, block), 0, 2 * width * sizeof(float)), *restrict squares = sums + width;
    const float *restrict origin = n->x + first * width;
    float count = 0;
    for (size_t r = first; r < end; r++) {
        const float *restrict x = n->x + r * width, weight = n->weights ? n->weights[r] : 1;
        prefetch_floats(x + PREFETCH_ROWS * width, width);
        count += weight;
        for (size_t c = 0; c < width; c++) {
            sums[c] += weight * (x[c] - origin[c]);
            squares[c] += weight * (x[c] - origin[c]) * (x[c] - origin[c]);
        }
    }
    squares[width] = count;
}

static void join_blocks(const InstanceNorm *n, size_t c) {
    double sum = 0, squares = 0, total = 0;
    for (size_t first = 0; first < n->rows; first += STATISTICS_ROWS) {
        const float *sums = block_sums(n, first / STATISTICS_ROWS);
        const double origin = n->x[first * n->width + c], count = sums[2 * n->width];
        sum += sums[c] + count * origin;
        squares += sums[n->width + c] + 2 * origin * sums[c] + count * origin * origin;
        total += count;
    }
    const double mean = sum / total, variance = MAX(0, squares / total - mean * mean);
    n->scale[c] = n->gain[c] / sqrt(variance + n->eps);
    n->offset[c] = n->shift[c] - mean * n->scale[c];
    if (n->alpha) n->inverse_alpha[c] = 1 / n->alpha[c];
}

// Every thread of the team calls it, and may then call `normalize_row`.
static void measure_channels(Team *team, const InstanceNorm *n) {
    EACH(block, CEIL_DIV(n->rows, STATISTICS_ROWS)) sum_block(n, block);
    barrier(team);
    EACH(c, n->width) join_blocks(n, c);
    barrier(team);
}

INLINE void normalize_row(const InstanceNorm *norm, size_t row, float *restrict y) {
    const InstanceNorm n = *norm;
    const float *restrict x = n.x + row * n.width;
    for (size_t c = 0; c < n.width; c++) y[c] = x[c] * n.scale[c] + n.offset[c];
    if (n.alpha)
        for (size_t c = 0; c < n.width; c++) y[c] += n.inverse_alpha[c] * squared_sine(y[c] * n.alpha[c]);
}

static void instance_norm_task(Team *team, const void *arguments) {
    const InstanceNorm *n = arguments;
    measure_channels(team, n);
    EACH(r, n->rows) normalize_row(n, r, n->y + r * n->width);
}

// vectors is the gain, the shift and, with `snakes`, alpha. The caller frees `scale`, which is null if memory ran out.
static InstanceNorm new_instance_norm(const float *x, const float *vectors, int snakes, const float *weights, float eps,
                                      size_t rows, size_t width) {
    float *memory = malloc(sizeof(float) * (3 * width + (2 * width + LANES) * CEIL_DIV(rows, STATISTICS_ROWS)));
    if (!memory) return (InstanceNorm){0};
    return (InstanceNorm){x, vectors, vectors + width, snakes ? vectors + 2 * width : 0, weights, eps, rows, width,
                          memory, memory + width, memory + 2 * width, memory + 3 * width};
}

// Returns 0, or 1 if memory ran out.
int instance_norm(const float *x, const float *vectors, int snakes, float eps, int rows, int width, float *y, int threads) {
    InstanceNorm n = new_instance_norm(x, vectors, snakes, 0, eps, rows, width);
    if (!n.scale) return 1;
    n.y = y;
    run_team(threads, instance_norm_task, &n);
    free(n.scale);
    return 0;
}
