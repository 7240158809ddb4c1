// Products of float32 rows with a packed matrix: rows are staged a block at a time, and multiply each panel in tiles.

enum { BLOCK_ROWS = 64, LOOKAHEAD_BYTES = 8192 };

INLINE vec leaky(vec x, float slope) { return max_lanes(x, x * slope); }  // for a slope up to 1

// Loads up to LANES floats, and pads them with zeros.
INLINE vec load_some(const float *x, int count) {
    if (count >= LANES) return *(const vec *)x;
    vec chunk = {0};
    for (int lane = 0; lane < count; lane++) chunk[lane] = x[lane];
    return chunk;
}

INLINE float sum_of_squares(const float *x, int width, float slope) {
    vec squares[2] = {0};
    int k = 0;
    for (; k + 2 * LANES <= width; k += 2 * LANES)
        UNROLL for (int i = 0; i < 2; i++) {
            const vec value = leaky(((const vec *)(x + k))[i], slope);
            squares[i] += value * value;
        }
    for (; k < width; k += LANES) {
        const vec value = leaky(load_some(x + k, width - k), slope);
        squares[0] += value * value;
    }
    return sum_of_lanes(squares[0] + squares[1]);
}

// This function writes up to LANES zeros past the end.
INLINE void scale_to_shorts(const float *x, size_t count, float slope, float gain, int16_t *shorts) {
    size_t k = 0;
    for (; k + LANES <= count; k += LANES) store_shorts(round_lanes(leaky(*(const vec *)(x + k), slope) * gain), shorts + k);
    store_shorts(round_lanes(leaky(load_some(x + k, count - k), slope) * gain), shorts + k);
}

INLINE float largest_of_group(const float *x) {
    union { int bits; float value; } top = {.value = TINY};  // magnitudes have the order of their bits
    for (int k = 0; k < GROUP; k++) top.bits = MAX(top.bits, ((const int *)x)[k] & INT32_MAX);
    return top.value;
}

INLINE void stage_short_group(const float *x, ShortGroup *group) {
    const float top = largest_of_group(x), gain = INT16_MAX / top;
    for (int k = 0; k < GROUP; k += LANES) store_shorts(round_lanes(*(const vec *)(x + k) * gain), group->pairs + k / 2);
    group->scale = top / INT16_MAX;
}

INLINE void stage_byte_group(const float *x, ByteGroup *group) {
    const float top = largest_of_group(x), gain = INT8_MAX / top;
    int16_t levels[GROUP], sum = 0;
    for (int k = 0; k < GROUP; k += LANES) store_shorts(round_lanes(*(const vec *)(x + k) * gain), levels + k);
    for (int k = 0; k < GROUP; k++) {
        ((int8_t *)group->quads)[k] = levels[k];
        sum += levels[k];
    }
    group->scale = top / INT8_MAX;
    group->correction = -NIBBLE_ZERO * sum;
}

INLINE void stage_wide_group(const float *x, WideGroup *group) {
    union { int bits; float value; } top = {.value = TINY};
    for (int k = 0; k < WIDE_GROUP; k++) top.bits = MAX(top.bits, ((const int *)x)[k] & INT32_MAX);
    const float gain = BYTE_ROW_LEVELS / top.value;
    ivec levels[WIDE_GROUP / LANES], sums = {0};
    UNROLL for (int i = 0; i < WIDE_GROUP / LANES; i++) sums += levels[i] = round_lanes(((const vec *)x)[i] * gain);
    for (int i = 0; i < WIDE_GROUP / LANES; i += 4) store_bytes(levels + i, group->quads + i * LANES / 4);
    int sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    group->scale = top.value * (1.0f / BYTE_ROW_LEVELS);
    group->correction = -BYTE_ZERO * sum;
}

static void stage_wide_groups(const float *x, int width, WideGroup *groups) {
    int k = 0;
    for (; k + WIDE_GROUP <= width; k += WIDE_GROUP) stage_wide_group(x + k, groups++);
    float last[WIDE_GROUP] = {0};
    if (k < width) stage_wide_group(memcpy(last, x + k, (width - k) * sizeof(float)), groups);
}

static size_t staged_words(const Matrix *m) {
    switch (m->format) {
        case FLOAT16: return m->inputs;
        case INT8: return CEIL_DIV(m->inputs, GROUP) * sizeof(ShortGroup) / 4;
        case INT4: return CEIL_DIV(m->inputs, GROUP) * sizeof(ByteGroup) / 4;
        case W8A8: return CEIL_DIV(m->inputs, WIDE_GROUP) * sizeof(WideGroup) / 4;
        default: return CEIL_DIV(m->inputs, 2);
    }
}

// This function may write up to LANES words past the row's end.
static void stage_row(const Matrix *m, const float *x, void *staged, float *scale) {
    const int width = m->inputs;
    if (m->format == FLOAT16) memcpy(staged, x, width * sizeof(float));
#ifdef HAS_BFLOAT16
    for (int k = 0; m->format == BFLOAT16 && k < width; k += LANES)
        narrow_bfloat16(load_some(x + k, width - k), (uint16_t *)staged + k);
#endif
    if (m->format == W8A8) stage_wide_groups(x, width, staged);
    if (m->format == INT16) {
        *scale = (sqrtf(sum_of_squares(x, width, 1)) + TINY) / ROW_NORM;
        scale_to_shorts(x, width, 1, 1 / *scale, staged);
    }
    for (int k = 0; (m->format == INT8 || m->format == INT4) && k < width; k += GROUP) {
        float last[GROUP];
        const float *group = x + k;
        if (width - k < GROUP) group = memcpy(memset(last, 0, sizeof last), group, (width - k) * sizeof(float));
        if (m->format == INT8) stage_short_group(group, (ShortGroup *)staged + k / GROUP);
        else stage_byte_group(group, (ByteGroup *)staged + k / GROUP);
    }
}

// The inputs of the output row that starts at `row` of x, end to end.
static const float *gather_row(const Matrix *m, const float *x, size_t row) {
    const size_t width = m->inputs / m->taps;
    if (m->taps == 1 || m->dilation == 1) return x + row * width;
    float *gathered = scratch(GATHERED_ROW, m->inputs * sizeof(float));
    for (int tap = 0; tap < m->taps; tap++)
        memcpy(gathered + tap * width, x + (row + tap * m->dilation) * width, width * sizeof(float));
    return gathered;
}

// The threads share the panels. While several tiles read one panel, each fetches its part of the next, so that memory
// is never idle.
static void multiply_staged(Team *team, const Matrix *m, Staged x, int rows, Output out) {
    const size_t bytes = panel_bytes(m);
    const int tiles = CEIL_DIV(rows, TILE_ROWS), least = rows / tiles, taller = rows % tiles;
    const size_t step = CEIL_DIV(LINE_BYTES, tiles), distance = tiles == 1 ? LOOKAHEAD_BYTES : bytes, part = bytes / tiles;
    EACH_SHARED(panel, CEIL_DIV(m->outputs, PANEL)) {
        const char *w = m->weights + panel * bytes;
        Staged chunk = x;
        Output tile_out = advanced(out, panel * PANEL);
        for (int tile = 0; tile < tiles; tile++) {
            const int count = least + (tile < taller);
            RUN_TILE[m->format](m, w, &chunk, count, (Lookahead){w + distance + tile * part, step}, panel * PANEL, &tile_out);
            chunk.words += count * x.row_stride;
            chunk.scales += count;
            tile_out = advanced(tile_out, (size_t)count * m->outputs);
        }
    }
}

// Row r of the output is m x[index ? index[r] : r]. Every thread of the team calls it, and no barrier follows.
static void multiply(Team *team, const Matrix *m, const float *x, const int *index, int rows, Output out) {
    const size_t words = staged_words(m);
    const int in_place = m->format == FLOAT16 && !index;  // the rows need no rounding or gathering
    int *staged = in_place ? 0 : scratch(STAGED_ROWS, (MIN(rows, BLOCK_ROWS) * words + LANES) * 4);
    float scales[BLOCK_ROWS];
    for (size_t first = 0; first < (size_t)rows; first += BLOCK_ROWS) {
        const int block = MIN(BLOCK_ROWS, rows - first);
        for (int r = 0; r < block && !in_place; r++)
            stage_row(m, gather_row(m, x, index ? index[first + r] : first + r), staged + r * words, scales + r);
        const Staged source = {in_place ? (const int *)x + first * words : staged, scales, words, 0, 1, words};
        multiply_staged(team, m, source, block, advanced(out, first * m->outputs));
    }
}

// Waits at a barrier, and meanwhile prefetches the start of this thread's part of the matrix that comes next.
static void barrier_before(Team *team, const Matrix *m) {
    const char *start = m->weights + CEIL_DIV(m->outputs, PANEL) * team->thread / team->threads * panel_bytes(m);
    for (int offset = 0; offset < LOOKAHEAD_BYTES; offset += LINE_BYTES) __builtin_prefetch(start + offset, 0, 2);
    barrier(team);
}

typedef struct {
    const Matrix *m;
    const float *x;
    const int *index;
    int rows;
    Output out;
} Product;

// With many rows, each thread takes whole blocks of them, and stages only its own.
static void linear_task(Team *team, const void *arguments) {
    const Product *p = arguments;
    const int blocks = CEIL_DIV(p->rows, BLOCK_ROWS);
    if (blocks < 4 * team->threads) return multiply(team, p->m, p->x, p->index, p->rows, p->out);
    EACH_SHARED(block, blocks) {
        const size_t first = block * BLOCK_ROWS;
        multiply(ALONE, p->m, p->index ? p->x : p->x + first * p->m->inputs, p->index ? p->index + first : 0,
                 MIN(BLOCK_ROWS, p->rows - first), advanced(p->out, first * p->m->outputs));
    }
}

void linear(const Matrix *m, const float *x, const int *index, int rows, float *y, int threads) {
    run_team(threads, linear_task, &(Product){m, x, index, rows, {y}});
}
