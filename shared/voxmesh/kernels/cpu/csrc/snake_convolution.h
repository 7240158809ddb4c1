// An instance norm, a snake and a convolution that keeps the length of a signal [time][channels], for INT16 and FLOAT16.
//
// The convolution is by overlap-save. A window of `size` rows, `dilation` apart, gives size - taps + 1 output rows. Its
// spectrum has two real bins, which take one matrix product each, and size / 2 - 1 complex ones, which take three:
//
//   (a + bi)(c + di) = ((a + b) c - b (c + d)) + ((a + b) c + a (d - c)) i
//
// So an output row of 11 taps costs 2.1 products and not 11. Two vectors of channels share one complex transform, as its
// real and imaginary parts. The matrix has the outputs [panel][product][PANEL], in the order in which they are read.

enum { MAX_BLOCK_WINDOWS = 24 };

typedef struct {
    const Matrix *m;
    InstanceNorm norm;
    const float *bias;
    int size, taps, dilation;
    int hop, phase_windows;  // a window's output rows, and the windows that cover every dilation-th row
    Output out;
} SnakeConvolution;

INLINE int count_products(const int size) { return size / 2 * 3 - 1; }

INLINE int first_output_row(const SnakeConvolution *c, int window) {
    return window / c->phase_windows + window % c->phase_windows * c->hop * c->dilation;
}

// Writes a row after its norm and snake, or zeros outside the signal, and returns the sum of its squares over all lanes.
INLINE vec activate_row(const InstanceNorm *n, int row, float *y) {
    vec squares = {0};
    if (row < 0 || row >= n->rows) memset(y, 0, n->width * sizeof(float));
    else normalize_row(n, row, y);
    for (size_t k = 0; k < n->width; k += LANES) squares += *(vec *)(y + k) * *(vec *)(y + k);
    return squares;
}

// Writes `gain` times the spectrum of PANEL channels, as [product][2]. The complex bins come out doubled.
INLINE void transform(const float *x, size_t width, float gain, vec *spectrum, const int size) {
    vec re[MAX_FFT_SIZE], im[MAX_FFT_SIZE];
    UNROLL_FFT for (int i = 0; i < size; i++) {
        re[i] = ((const vec *)(x + i * width))[0] * gain;
        im[i] = ((const vec *)(x + i * width))[1] * gain;
    }
    fft(re, im, size);
    spectrum[0] = re[0], spectrum[1] = im[0];
    spectrum[2] = re[1], spectrum[3] = im[1];
    UNROLL_FFT for (int bin = 1; bin < size / 2; bin++) {
        const int at = bin_position(bin, size), mirror = bin_position(size - bin, size);
        const vec left_a = re[at] + re[mirror], left_b = im[at] - im[mirror];
        const vec right_a = im[at] + im[mirror], right_b = re[mirror] - re[at];
        vec *row = spectrum + 2 * (3 * bin - 1);
        row[0] = left_a + left_b, row[1] = right_a + right_b;
        row[2] = left_a, row[3] = right_a;
        row[4] = left_b, row[5] = right_b;
    }
}

// From a window's products for one panel, `stride` vectors apart, to its output rows [size][2].
INLINE void invert(const vec *products, size_t stride, vec *rows, const int size) {
    vec re[MAX_FFT_SIZE], im[MAX_FFT_SIZE];
    re[0] = products[0], im[0] = products[1];
    re[size / 2] = products[stride], im[size / 2] = products[stride + 1];
    UNROLL_FFT for (int bin = 1; bin < size / 2; bin++) {
        const vec *both = products + (3 * bin - 1) * stride, *of_a = both + stride, *of_b = of_a + stride;
        const vec left_re = both[0] - of_b[0], left_im = both[0] + of_a[0];
        const vec right_re = both[1] - of_b[1], right_im = both[1] + of_a[1];
        re[bin] = left_re - right_im, im[bin] = left_im + right_re;
        re[size - bin] = left_re + right_im, im[size - bin] = right_re - left_im;
    }
    fft(im, re, size);
    UNROLL_FFT for (int i = 0; i < size; i++) {
        rows[2 * i] = re[bin_position(i, size)];
        rows[2 * i + 1] = im[bin_position(i, size)];
    }
}

#define WITH_CONSTANT_SIZE(size, function, ...) \
    (size == 8 ? function(__VA_ARGS__, 8) : size == 16 ? function(__VA_ARGS__, 16) : function(__VA_ARGS__, 32))

static __attribute__((noinline)) void stage_panel(const SnakeConvolution *c, const float *x, float gain, int *staged, size_t stride) {
    vec spectrum[3 * MAX_FFT_SIZE];
    WITH_CONSTANT_SIZE(c->size, transform, x, c->norm.width, gain, spectrum);
    const int is_int16 = c->m->format == INT16, num_products = count_products(c->size);
    for (int p = 0; p < num_products; p++, staged += stride)
        UNROLL for (int side = 0; side < 2; side++) {
            if (is_int16) store_shorts(round_lanes(spectrum[2 * p + side]), staged + side * LANES / 2);
            else ((vec *)staged)[side] = spectrum[2 * p + side];
        }
}

// Stages the spectra of `count` windows as [product][window][words], with `stride` words between products.
static void stage_windows(const SnakeConvolution *c, int first, int count, int *staged, size_t stride, float *scales) {
    const int is_int16 = c->m->format == INT16, overlap = c->taps - 1;
    const size_t width = c->norm.width, words = staged_words(c->m);
    float *x = scratch(GATHERED_ROW, c->size * width * sizeof(float));
    vec squares[MAX_FFT_SIZE], total;
    for (int w = 0; w < count; w++) {
        const int top = first_output_row(c, first + w) - overlap / 2 * c->dilation;
        const int reused = w && (first + w) % c->phase_windows ? overlap : 0;
        memmove(x, x + c->hop * width, reused * width * sizeof(float));
        memmove(squares, squares + c->hop, reused * sizeof(vec));
        for (int i = reused, row = top + i * c->dilation; i < c->size; i++, row += c->dilation) {
            prefetch_floats(c->norm.x + (row + PREFETCH_ROWS * c->dilation) * (int64_t)width, width);
            squares[i] = activate_row(&c->norm, row, x + i * width);
        }
        total = splat(0);
        for (int i = 0; i < c->size; i++) total += squares[i];
        // By Parseval's theorem no staged row has a larger norm than this.
        scales[w] = is_int16 ? (2 * sqrtf(sum_of_lanes(total) * c->size) + TINY) / ROW_NORM : 1;
        for (size_t k = 0; k < width; k += PANEL)
            stage_panel(c, x + k, 1 / scales[w], staged + w * words + (is_int16 ? k / 2 : k), stride);
    }
}

static __attribute__((noinline)) void store_window(const SnakeConvolution *c, const vec *products, size_t stride, int window, int column) {
    vec rows[2 * MAX_FFT_SIZE];
    WITH_CONSTANT_SIZE(c->size, invert, products, stride, rows);
    const vec *bias = (const vec *)(c->bias + column);
    for (size_t i = 0, row = first_output_row(c, window); i < c->hop && row < c->norm.rows; i++, row += c->dilation) {
        const Output out = advanced(c->out, row * c->norm.width + column);
        UNROLL for (int side = 0; side < 2; side++) {
            vec sum = rows[2 * i + side] + bias[side];
            UNROLL for (int a = 0; a < 2; a++)
                if (out.addends[a]) sum += ((const vec *)out.addends[a])[side];
            ((vec *)out.y)[side] = sum;
        }
    }
}

INLINE void prefetch_output(const SnakeConvolution *c, int window, int column) {
    for (size_t i = 0, row = first_output_row(c, window); i < c->hop; i++, row += c->dilation) {
        const Output out = advanced(c->out, row * c->norm.width + column);
        prefetch_floats(out.y, PANEL);
        UNROLL for (int a = 0; a < 2; a++)
            if (out.addends[a]) prefetch_floats(out.addends[a], PANEL);
    }
}

static void convolve_windows(const SnakeConvolution *c, int first, int count) {
    // A spare cache line after each product keeps the rows of one window out of each other's cache sets.
    const size_t staged_stride = count * staged_words(c->m) + LINE_BYTES / 4, product_stride = count * PANEL + LINE_BYTES / 4;
    const int num_products = count_products(c->size);
    int *staged = scratch(STAGED_ROWS, num_products * staged_stride * 4);
    float *products = scratch(PREPARED_ROWS, num_products * product_stride * sizeof(float)), scales[MAX_BLOCK_WINDOWS];
    stage_windows(c, first, count, staged, staged_stride, scales);
    Matrix panel = *c->m;
    panel.outputs = PANEL;
    for (int column = 0; column < c->norm.width; column += PANEL) {
        for (int p = 0; p < num_products; p++, panel.weights += panel_bytes(&panel)) {
            const Staged source = {staged + p * staged_stride, scales, staged_words(&panel), 0, 1, staged_words(&panel)};
            multiply_staged(ALONE, &panel, source, count, (Output){products + p * product_stride});
            for (int w = count * p / num_products; w < count * (p + 1) / num_products; w++) prefetch_output(c, first + w, column);
        }
        for (int w = 0; w < count; w++)
            store_window(c, (const vec *)(products + w * PANEL), product_stride / LANES, first + w, column);
    }
}

// Each window has its own scale, so a result does not depend on the blocks or on the number of threads.
static void snake_convolution_task(Team *team, const void *arguments) {
    const SnakeConvolution *c = arguments;
    measure_channels(team, &c->norm);
    const size_t windows = c->phase_windows * c->dilation;
    const size_t blocks = MIN(CEIL_DIV(windows, MAX_BLOCK_WINDOWS * team->threads) * team->threads, CEIL_DIV(windows, TILE_ROWS));
    EACH_SHARED(block, blocks) {
        const int first = windows * block / blocks;
        convolve_windows(c, first, windows * (block + 1) / blocks - first);
    }
}

// vectors is the gain, the shift, alpha and the bias. The channels are a multiple of PANEL. Returns 0, or 1 if memory ran out.
int snake_convolution(const Matrix *m, int size, int taps, int dilation, const float *x, const float *vectors,
                      const float *weights, float eps, int rows, const float *addend, const float *second_addend, float *y,
                      int threads) {
    const InstanceNorm norm = new_instance_norm(x, vectors, 1, weights, eps, rows, m->inputs);
    if (!norm.scale) return 1;
    const int hop = size - taps + 1;
    const SnakeConvolution c = {m, norm, vectors + 3 * m->inputs, size, taps, dilation,
                                hop, CEIL_DIV(rows, hop * dilation), {y, {addend, second_addend}}};
    run_team(threads, snake_convolution_task, &c);
    free(norm.scale);
    return 0;
}
