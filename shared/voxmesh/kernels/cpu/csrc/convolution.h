// A leaky ReLU and a convolution over a signal [time][channels], for FLOAT16, and for INT16 with even channels.
//
// Unlike a product with an index, this kernel stages each row of the signal once for all taps. So in INT16 a block of rows
// shares one scale, and a result depends, within its rounding, on where the blocks start.

enum { SIGNAL_BLOCK_ROWS = 96 };

typedef struct {
    const Matrix *m;
    const float *x;
    int x_rows;  // the signal is zero before and after these rows
    int first;   // the row of x that the first tap of the first output row reads; it may be negative
    int rows;
    float slope;
    Output out;
} Convolution;

static void convolve_block(Team *team, const Convolution *c, int block) {
    const Matrix *m = c->m;
    const int top = block * SIGNAL_BLOCK_ROWS, rows = MIN(SIGNAL_BLOCK_ROWS, c->rows - top);
    const size_t width = m->inputs / m->taps, words = m->format == INT16 ? width / 2 : width;
    const int first = c->first + top, span = rows + (m->taps - 1) * m->dilation;
    const int begin = MIN(MAX(0, -first), span), end = MAX(begin, MIN(span, c->x_rows - first));  // the rest is padding
    const float *x = c->x + (first + begin) * (int64_t)width;
    int *staged = scratch(STAGED_ROWS, (span * words + LANES) * 4);
    float scales[SIGNAL_BLOCK_ROWS];
    memset(staged, 0, begin * words * 4);
    memset(staged + end * words, 0, (span - end) * words * 4);
    if (m->format == INT16) {
        float squares = 0;
        for (int r = 0; r < end - begin; r++) {
            const float row_squares = sum_of_squares(x + r * width, width, c->slope);
            squares = MAX(squares, row_squares);
        }
        const float scale = (sqrtf(squares * m->taps) + TINY) / ROW_NORM;
        scale_to_shorts(x, (end - begin) * width, c->slope, 1 / scale, (int16_t *)(staged + begin * words));
        for (int r = 0; r < rows; r++) scales[r] = scale;
    } else {
        for (size_t i = 0; i < (end - begin) * width; i++) ((float *)staged)[begin * words + i] = MAX(x[i], x[i] * c->slope);
    }
    const Staged source = {staged, scales, words, m->dilation * words, m->taps, words};
    multiply_staged(team, m, source, rows, advanced(c->out, (size_t)top * m->outputs));
}

// With many blocks the threads divide the blocks among them. With few, they divide each block's panels.
static void convolve_task(Team *team, const void *arguments) {
    const Convolution *c = arguments;
    const int blocks = CEIL_DIV(c->rows, SIGNAL_BLOCK_ROWS);
    if (blocks >= 4 * team->threads) EACH_SHARED(block, blocks) convolve_block(ALONE, c, block);
    else for (int block = 0; block < blocks; block++) convolve_block(team, c, block);
}

void convolve(const Matrix *m, const float *x, int x_rows, int first, int rows, float slope, const float *addend,
              const float *second_addend, float *y, int threads) {
    run_team(threads, convolve_task, &(Convolution){m, x, x_rows, first, rows, slope, {y, {addend, second_addend}}});
}
