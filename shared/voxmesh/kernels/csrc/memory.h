// Attention over a fixed memory, such as a clip, in which every query sees every frame. For each head its keys
// and its values are packed as two float16 matrices, so both products are `multiply`. dim is a multiple of PANEL.

static size_t padded(int frames) { return (frames + PANEL - 1) / PANEL * PANEL; }

// keys and values are [frames][heads][dim], with `stride` floats between frames. packed starts as zeros.
void pack_memory(const float *keys, const float *values, int stride, int frames, int heads, int dim, uint16_t *packed,
                 int threads) {
#pragma omp parallel for num_threads(threads)
    for (int h = 0; h < heads; h++) {
        uint16_t *k = packed + 2 * h * padded(frames) * dim, *v = k + padded(frames) * dim, some[8];
        for (size_t f = 0; f < (size_t)frames; f++)
            for (int d = 0; d < dim; d += 8) {
                narrow(keys + f * stride + h * dim + d, some);
                for (int i = 0; i < 8; i++) k[(f / PANEL * dim + d + i) * PANEL + f % PANEL] = some[i];
                narrow(values + f * stride + h * dim + d, v + (d / PANEL * padded(frames) + f) * PANEL + d % PANEL);
            }
    }
}

// q is [queries][heads][dim] with `stride` floats between queries, and out the same without gaps.
// Returns 0, or 1 if memory ran out.
int attend_memory(const uint16_t *packed, int frames, int heads, int dim, const float *q, int stride, int queries,
                  float *out, int threads) {
    const int width = padded(frames), most = MIN(BLOCK_ROWS, queries), blocks = (queries + most - 1) / most;
    const size_t own_floats = (size_t)most * (width + dim);
    float *buffers = malloc(sizeof(float) * threads * own_floats);
    if (!buffers) return 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int item = 0; item < heads * blocks; item++) {
        const size_t h = item / blocks, first = item % blocks * most, rows = MIN(most, queries - first);
        const uint16_t *own = packed + 2 * h * width * dim;
        const Matrix keys = {own, 0, width, dim, FLOAT16, 1, 1}, values = {own + width * dim, 0, dim, width, FLOAT16, 1, 1};
        float *scores = buffers + omp_get_thread_num() * own_floats, *x = scores + most * width, totals[BLOCK_ROWS];
        for (size_t r = 0; r < rows; r++)
            for (int d = 0; d < dim; d++) x[r * dim + d] = q[(first + r) * stride + h * dim + d] * (1 / sqrtf(dim));
#pragma omp parallel num_threads(1)
        {
            multiply(&keys, x, 0, rows, scores, 0);
            for (size_t r = 0; r < rows; r++) {
                for (int f = frames; f < width; f++) scores[r * width + f] = -INFINITY;
                totals[r] = exponentiate(scores + r * width, width);
            }
            multiply(&values, scores, 0, rows, x, 0);
        }
        for (size_t r = 0; r < rows; r++)
            for (int d = 0; d < dim; d++) out[((first + r) * heads + h) * dim + d] = x[r * dim + d] / totals[r];
    }
    free(buffers);
    return 0;
}
