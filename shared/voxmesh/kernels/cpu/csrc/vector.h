// Vectors of LANES floats or 32-bit integers. Arithmetic on them is the compiler's; all else is in one header for each
// instruction set, which defines:
//
//   LANES, TILE_ROWS, VALUE_VECTORS   the width, and how many sums the registers hold in a product and in attention
//   widen_halves, narrow_halves       LANES float16 to floats, and back
//   widen_bytes                       2 * LANES int8 to int16, a pair in each lane
//   round_lanes, store_shorts         floats to the nearest integers; integers to LANES int16
//   max_lanes, min_lanes
//   add_pair_products                 in each lane, sums += the dot product of two int16 pairs
//   add_quad_products, finish_quads   the same for four nibbles and four int8, up to 8 times before finishing
//   add_byte_products                 the same for four int8 plus BYTE_ZERO, and four int8 up to BYTE_ROW_LEVELS
//   store_bytes                       four vectors of integers to 4 * LANES int8
#define VECTOR_TYPES                                                          \
    typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias)); \
    typedef int ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if defined(ISA_HEADER)
#include ISA_HEADER
#elif defined(__AVX512F__)
#include "isa_avx512.h"
#elif defined(__AVX2__)
#include "isa_avx2.h"
#elif defined(__ARM_NEON)
#include "isa_neon.h"
#else
#error "the native kernels need AVX2 or NEON"
#endif

INLINE vec splat(float value) { return value - (vec){0}; }  // unlike adding zero, this needs no instruction

INLINE ivec splat_int(int value) { return value - (ivec){0}; }

INLINE vec to_floats(ivec values) { return __builtin_convertvector(values, vec); }

INLINE vec abs_lanes(vec x) { return (vec)((ivec)x & INT32_MAX); }

INLINE vec select_lanes(ivec take_first, vec first, vec second) {
    return (vec)((take_first & (ivec)first) | (~take_first & (ivec)second));
}

INLINE float sum_of_lanes(vec x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE float max_of_lanes(vec x) {
    float top = x[0];
    for (int lane = 1; lane < LANES; lane++) top = MAX(top, x[lane]);
    return top;
}

// Below this, e^x counts as e^MIN_EXPONENT: too small to matter, and large enough that no product is denormal.
#define MIN_EXPONENT -60.0f

// For x up to 88. e^x = 2^n e^r with |r| <= ln(2) / 2, to about 3e-7. NaN stays NaN.
INLINE vec exp_lanes(vec x) {
    x = max_lanes(splat(MIN_EXPONENT), x);
    const vec shifted = x * 1.44269504f + 12582912.0f;  // adding 1.5 * 2^23 leaves n in the low bits
    const vec n = shifted - 12582912.0f;
    const vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const vec e = 1 + r * (0.99999971f + r * (0.49999150f + r * (0.16667636f + r * (0.04189793f + r * 0.00829031f))));
    return (vec)((ivec)e + ((ivec)shifted << 23));
}

// Each thread has a buffer for each use, which is valid until it next asks for that one.
enum Scratch { STAGED_ROWS, GATHERED_ROW, PREPARED_ROWS, SCORES, MIXED_VALUES, SPARE_STATE, SCRATCH_USES };

static void *scratch(enum Scratch use, size_t bytes) {
    static _Thread_local struct { void *memory; size_t bytes; } buffers[SCRATCH_USES];
    if (bytes > buffers[use].bytes) {
        free(buffers[use].memory);
        buffers[use].bytes = 2 * bytes;
        if (posix_memalign(&buffers[use].memory, 64, 2 * bytes)) abort();
    }
    return buffers[use].memory;
}
