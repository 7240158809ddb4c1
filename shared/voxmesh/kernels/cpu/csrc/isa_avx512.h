// AVX-512 (F, BW, DQ and VL), and optionally VNNI and bf16. vector.h says what each function does.
#include <immintrin.h>

enum { LANES = 16, TILE_ROWS = 8, VALUE_VECTORS = 4 };
VECTOR_TYPES

INLINE vec widen_halves(const void *halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(halves)); }

INLINE void narrow_halves(vec x, void *halves) {
    _mm256_storeu_si256(halves, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE ivec widen_bytes(const void *bytes) { return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(bytes)); }

INLINE ivec round_lanes(vec x) { return (ivec)_mm512_cvtps_epi32(x); }

INLINE void store_shorts(ivec x, void *shorts) { _mm256_storeu_si256(shorts, _mm512_cvtsepi32_epi16((__m512i)x)); }

INLINE void store_bytes(const ivec *x, void *bytes) {
    const __m512i mixed = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]), _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]));
    const ivec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    *(ivec *)bytes = (ivec)_mm512_permutexvar_epi32((__m512i)order, mixed);
}

INLINE vec max_lanes(vec a, vec b) { return _mm512_max_ps(a, b); }

INLINE vec min_lanes(vec a, vec b) { return _mm512_min_ps(a, b); }

#ifdef __AVX512VNNI__
INLINE ivec add_pair_products(ivec sums, ivec a, ivec b) {
    return (ivec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE ivec add_quad_products(ivec sums, ivec nibbles, ivec bytes) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)nibbles, (__m512i)bytes);
}

INLINE ivec finish_quads(ivec sums) { return sums; }

enum { BYTE_ZERO = 128, BYTE_ROW_LEVELS = 127 };

INLINE ivec add_byte_products(ivec sums, ivec weights, ivec bytes) { return add_quad_products(sums, weights, bytes); }
#else
INLINE ivec add_pair_products(ivec sums, ivec a, ivec b) {
    return sums + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

// The sums are two int16 in each lane until they are finished: 8 * 2 * 15 * 127 fits.
INLINE ivec add_quad_products(ivec sums, ivec nibbles, ivec bytes) {
    return (ivec)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)nibbles, (__m512i)bytes));
}

INLINE ivec finish_quads(ivec sums) { return (ivec)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }

// Two products are summed in int16, which would saturate with more levels: 2 * 255 * 63 fits.
enum { BYTE_ZERO = 128, BYTE_ROW_LEVELS = 63 };

INLINE ivec add_byte_products(ivec sums, ivec weights, ivec bytes) {
    return add_pair_products(sums, (ivec)_mm512_maddubs_epi16((__m512i)weights, (__m512i)bytes), (ivec)_mm512_set1_epi16(1));
}
#endif

#ifdef __AVX512BF16__
#define HAS_BFLOAT16

INLINE void narrow_bfloat16(vec x, void *halves) { _mm256_storeu_si256(halves, (__m256i)_mm512_cvtneps_pbh(x)); }

INLINE vec add_bfloat16_products(vec sums, ivec a, ivec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
#endif

// Weights that are read once need not push anything else out of the caches. That hint helps on Zen 5. On Intel's
// Xeons it halves the speed.
#define PREFETCH_BYPASSES_CACHES __builtin_cpu_is("amd")
