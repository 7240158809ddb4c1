// Products of float32 rows with packed matrices.
//
// A matrix is cut into panels of PANEL outputs, each stored in reading order: float16 as [inputs][PANEL],
// bfloat16 as [inputs / 2][PANEL][2], and int8 in groups of inputs, each [PANEL] float16 scales and then
// [GROUP / 2][PANEL][2]. A row's sums have one order, so its result ignores its neighbours.
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNROLL _Pragma("GCC unroll 8")

#ifdef __AVX512F__
enum { LANES = 16, TILE_ROWS = 8 };
#define WIDEN(halves) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(halves)))
#define WIDEN_PAIRS(bytes) (ivec) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)(bytes)))
#ifdef __AVX512VNNI__
#define ADD_PRODUCTS(sums, a, b) (ivec) _mm512_dpwssd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
#else
#define ADD_PRODUCTS(sums, a, b) (sums) + (ivec)_mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#endif
#else
enum { LANES = 8, TILE_ROWS = 6 };
#define WIDEN(halves) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves)))
#define WIDEN_PAIRS(bytes) (ivec) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(bytes)))
#define ADD_PRODUCTS(sums, a, b) (sums) + (ivec)_mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#endif
enum { FLOAT16, BFLOAT16, INT8 };
enum { GROUP = 32, GROUP_HALVES = LANES * (2 + GROUP), GROUP_WORDS = GROUP / 2 + 1 };
enum { PANEL = 2 * LANES, BLOCK_ROWS = 8 * TILE_ROWS, PREFETCH_HALVES = 4096 };

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ivec __attribute__((vector_size(4 * LANES)));

typedef struct {
    const uint16_t *weights;
    const float *bias;  // may be null
    int outputs, inputs, format;
    int taps, dilation;  // a convolution's inputs are `taps` rows of x, `dilation` apart; otherwise 1
} Matrix;

INLINE void narrow(const float *eight, uint16_t *halves) {
    _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(_mm256_loadu_ps(eight), _MM_FROUND_TO_NEAREST_INT));
}

// A buffer of this thread's own, valid until its next call.
static void *scratch(size_t bytes) {
    static _Thread_local void *buffer;
    static _Thread_local size_t size;
    if (bytes > size) {
        free(buffer);
        size = 2 * bytes;
        if (!(buffer = malloc(size))) abort();
    }
    return buffer;
}

static __attribute__((noinline)) void store_part(vec left, vec right, const float *bias, int width, float *y, int add) {
    for (int c = 0; c < width; c++) y[c] = (c < LANES ? left[c] : right[c - LANES]) + (bias ? bias[c] : 0) + (add ? y[c] : 0);
}

// A lone row reads each weight once, so they need not push anything else out of the caches. That hint helps on Zen 5.
// On Intel's Xeons it halves the speed.
INLINE void read_ahead(const uint16_t *w, const int rows) {
    if (rows == 1 && LANES == 16 && __builtin_cpu_is("amd")) __builtin_prefetch(w + PREFETCH_HALVES, 0, 0);
    else __builtin_prefetch(w + PREFETCH_HALVES, 0, 2);
}

// Inlined with a constant `rows`, so that the sums stay in registers. y is the first row of this panel's outputs.
INLINE void tile(const Matrix *m, const uint16_t *w, const void *x, size_t stride, const int rows, int column, float *y,
                 int add) {
    vec sums[8][2] = {0};
    if (m->format == INT8) {
        for (const int *group = x; group < (const int *)x + stride; group += GROUP_WORDS) {
            const uint16_t *scales = w;
            ivec part[8][2] = {0};
            read_ahead(w, rows);
            w += PANEL;
            for (int k = 0; k < GROUP / 2; k++, w += PANEL) {
                read_ahead(w, rows);
                const ivec left = WIDEN_PAIRS(w), right = WIDEN_PAIRS(w + LANES);
                UNROLL for (int r = 0; r < rows; r++) {
                    const ivec pair = (ivec){0} + group[r * stride + k];
                    part[r][0] = ADD_PRODUCTS(part[r][0], pair, left);
                    part[r][1] = ADD_PRODUCTS(part[r][1], pair, right);
                }
            }
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int side = 0; side < 2; side++)
                    sums[r][side] += __builtin_convertvector(part[r][side], vec) * WIDEN(scales + side * LANES) *
                                     ((const float *)group)[r * stride + GROUP / 2];
        }
    } else if (m->format == FLOAT16) {
        for (size_t k = 0; k < stride; k++, w += PANEL) {
            read_ahead(w, rows);
            vec left = WIDEN(w), right = WIDEN(w + LANES);
            UNROLL for (int r = 0; r < rows; r++) {
                float value = ((const float *)x)[r * stride + k];
                sums[r][0] += value * left;
                sums[r][1] += value * right;
            }
        }
    }
#ifdef __AVX512BF16__
    else {
        for (size_t k = 0; k < stride; k++, w += 2 * PANEL) {
            read_ahead(w, rows);
            read_ahead(w + PANEL, rows);
            __m512bh left = (__m512bh)_mm512_loadu_si512(w), right = (__m512bh)_mm512_loadu_si512(w + PANEL);
            UNROLL for (int r = 0; r < rows; r++) {
                __m512bh pair = (__m512bh)_mm512_set1_epi32(((const int *)x)[r * stride + k]);
                sums[r][0] = _mm512_dpbf16_ps(sums[r][0], pair, left);
                sums[r][1] = _mm512_dpbf16_ps(sums[r][1], pair, right);
            }
        }
    }
#endif
    const int width = MIN(PANEL, m->outputs - column);
    vec bias[2] = {0};
    if (m->bias && width == PANEL) bias[0] = *(const vec *)(m->bias + column), bias[1] = *(const vec *)(m->bias + column + LANES);
    UNROLL for (int r = 0; r < rows; r++, y += m->outputs) {
        vec left = sums[r][0] + bias[0], right = sums[r][1] + bias[1], *out = (vec *)y;
        if (width < PANEL) store_part(left, right, m->bias ? m->bias + column : 0, width, y, add);
        else if (add) out[0] += left, out[1] += right;
        else out[0] = left, out[1] = right;
    }
}

// Int8 weights meet a row as groups of 16-bit integers, each followed by its float32 scale.
static void quantize_row(const float *x, int width, float *staged) {
    for (int first = 0; first < width; first += GROUP, staged += GROUP_WORDS) {
        float last[GROUP];
        const float *group = x + first;
        if (width - first < GROUP) group = memcpy(memset(last, 0, sizeof last), group, (width - first) * sizeof(float));
        union { int bits; float value; } top = {.value = 1e-30f};  // magnitudes have the order of their bits
        for (int k = 0; k < GROUP; k++) top.bits = MAX(top.bits, ((const int *)group)[k] & INT32_MAX);
        const float gain = INT16_MAX / top.value;
        for (int k = 0; k < GROUP; k++) ((int16_t *)staged)[k] = (int)(group[k] * gain + copysignf(0.5f, group[k]));
        staged[GROUP / 2] = top.value / INT16_MAX;
    }
}

static void stage_row(const Matrix *m, const float *x, size_t row, void *staged) {
    const int width = m->inputs / m->taps;
    if (m->format == INT8) return quantize_row(x + row * width, width, staged);  // never a convolution
    for (int tap = 0; tap < m->taps; tap++) {
        const float *source = x + (row + tap * m->dilation) * width;
        if (m->format != BFLOAT16) memcpy((float *)staged + tap * width, source, width * sizeof(float));
#ifdef __AVX512BF16__
        for (int k = 0; m->format == BFLOAT16 && k < width; k += 16) {  // it spills up to 15 zeros, later overwritten
            __m512 values = _mm512_maskz_loadu_ps((1u << MIN(16, width - k)) - 1, source + k);
            _mm256_storeu_si256((void *)((uint16_t *)staged + tap * width + k), (__m256i)_mm512_cvtneps_pbh(values));
        }
#endif
    }
}

// y[r] = (or +=) m x[index ? index[r] : r]. Every thread of the team calls it, and no barrier follows.
static void multiply(const Matrix *m, const float *x, const int *index, int rows, float *y, int add) {
    const int groups = (m->inputs + GROUP - 1) / GROUP;
    // Of a staged row, in 4-byte words.
    const int stride = m->format == INT8 ? groups * GROUP_WORDS : m->format == BFLOAT16 ? (m->inputs + 1) / 2 : m->inputs;
    const size_t panel_halves = m->format == INT8 ? groups * GROUP_HALVES : stride * PANEL * (m->format == BFLOAT16 ? 2 : 1);
    const int in_place = m->format == FLOAT16 && !index;  // the rows need no rounding or gathering
    int *staged = in_place ? 0 : scratch(((size_t)MIN(rows, BLOCK_ROWS) * stride + 16) * 4);
    for (int first = 0; first < rows; first += BLOCK_ROWS) {
        const int block = MIN(BLOCK_ROWS, rows - first);
        const int *source = in_place ? (const int *)x + (size_t)first * stride : staged;
        for (int r = 0; r < block && !in_place; r++) {
            staged[r * stride + stride - 1] = 0;  // the pad of an odd width
            stage_row(m, x, index ? index[first + r] : first + r, staged + r * stride);
        }
#pragma omp for schedule(static) nowait
        for (int column = 0; column < m->outputs; column += PANEL) {
            const uint16_t *w = m->weights + column / PANEL * panel_halves;
            for (int top = 0; top < block; top += TILE_ROWS) {
                float *out = y + (size_t)(first + top) * m->outputs + column;
#define TILE(n) case n: tile(m, w, source + top * stride, stride, n, column, out, add); break;
                switch (MIN(TILE_ROWS, block - top)) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) }
            }
        }
    }
}
