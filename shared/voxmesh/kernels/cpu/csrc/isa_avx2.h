// AVX2 with FMA and F16C, and optionally AVX-VNNI. vector.h says what each function does.
#include <immintrin.h>

enum { LANES = 8, TILE_ROWS = 6, VALUE_VECTORS = 2 };
VECTOR_TYPES

INLINE vec widen_halves(const void *halves) { return _mm256_cvtph_ps(_mm_loadu_si128(halves)); }

INLINE void narrow_halves(vec x, void *halves) {
    _mm_storeu_si128(halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE ivec widen_bytes(const void *bytes) { return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes)); }

INLINE ivec round_lanes(vec x) { return (ivec)_mm256_cvtps_epi32(x); }

INLINE void store_shorts(ivec x, void *shorts) {
    _mm_storeu_si128(shorts, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}

INLINE void store_bytes(const ivec *x, void *bytes) {
    const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    *(ivec *)bytes = (ivec)_mm256_permutevar8x32_epi32(mixed, (__m256i)(ivec){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE vec max_lanes(vec a, vec b) { return _mm256_max_ps(a, b); }

INLINE vec min_lanes(vec a, vec b) { return _mm256_min_ps(a, b); }

#ifdef __AVXVNNI__
INLINE ivec add_pair_products(ivec sums, ivec a, ivec b) {
    return (ivec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

INLINE ivec add_quad_products(ivec sums, ivec nibbles, ivec bytes) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)nibbles, (__m256i)bytes);
}

INLINE ivec finish_quads(ivec sums) { return sums; }

enum { BYTE_ZERO = 128, BYTE_ROW_LEVELS = 127 };

INLINE ivec add_byte_products(ivec sums, ivec weights, ivec bytes) { return add_quad_products(sums, weights, bytes); }
#else
// The empty asm keeps the compiler from putting off the additions, for which there are too few registers.
INLINE ivec add_pair_products(ivec sums, ivec a, ivec b) {
    sums += (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums));
    return sums;
}

// The sums are two int16 in each lane until they are finished: 8 * 2 * 15 * 127 fits.
INLINE ivec add_quad_products(ivec sums, ivec nibbles, ivec bytes) {
    sums = (ivec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)nibbles, (__m256i)bytes));
    __asm__("" : "+x"(sums));
    return sums;
}

INLINE ivec finish_quads(ivec sums) { return (ivec)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

// Two products are summed in int16, which would saturate with more levels: 2 * 255 * 63 fits.
enum { BYTE_ZERO = 128, BYTE_ROW_LEVELS = 63 };

INLINE ivec add_byte_products(ivec sums, ivec weights, ivec bytes) {
    return add_pair_products(sums, (ivec)_mm256_maddubs_epi16((__m256i)weights, (__m256i)bytes), (ivec)_mm256_set1_epi16(1));
}
#endif
