// Stands in for the compiler's header, so that isa_avx512.h runs on any CPU. SIMDe has most of the instructions.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#ifdef EMULATE_VNNI
#define __AVX512VNNI__
#endif

#undef _mm512_madd_epi16  // SIMDe 0.7 gives its alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

typedef union { simde__m512 whole; simde__m256 halves[2]; } Floats;
typedef union { simde__m256i whole; simde__m128i halves[2]; } Shorts;

#ifndef _mm512_cvtph_ps
static inline simde__m512 _mm512_cvtph_ps(simde__m256i x) {
    const Shorts in = {x};
    return (Floats){.halves = {_mm256_cvtph_ps(in.halves[0]), _mm256_cvtph_ps(in.halves[1])}}.whole;
}
#endif

#ifndef _mm512_cvtps_ph
static inline simde__m256i _mm512_cvtps_ph(simde__m512 x, int rounding) {
    const Floats in = {x};
    return (Shorts){.halves = {_mm256_cvtps_ph(in.halves[0], 0), _mm256_cvtps_ph(in.halves[1], 0)}}.whole;
}
#endif

#ifndef _mm512_cvtps_epi32
static inline simde__m512i _mm512_cvtps_epi32(simde__m512 x) {
    const Floats in = {x};
    const union { simde__m256i halves[2]; simde__m512i whole; } out = {
        {_mm256_cvtps_epi32(in.halves[0]), _mm256_cvtps_epi32(in.halves[1])}};
    return out.whole;
}
#endif
