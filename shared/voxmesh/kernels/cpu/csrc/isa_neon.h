// Arm's NEON, and optionally its dot products. vector.h says what each function does.
#include <arm_neon.h>

enum { LANES = 4, TILE_ROWS = 8, VALUE_VECTORS = 4 };
VECTOR_TYPES

INLINE vec widen_halves(const void *halves) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves))); }

INLINE void narrow_halves(vec x, void *halves) { vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x))); }

INLINE ivec widen_bytes(const void *bytes) { return (ivec)vmovl_s8(vld1_s8(bytes)); }

INLINE ivec round_lanes(vec x) { return (ivec)vcvtnq_s32_f32((float32x4_t)x); }

INLINE void store_shorts(ivec x, void *shorts) { vst1_s16(shorts, vqmovn_s32((int32x4_t)x)); }

INLINE void store_bytes(const ivec *x, void *bytes) {
    const int16x8_t low = vcombine_s16(vqmovn_s32((int32x4_t)x[0]), vqmovn_s32((int32x4_t)x[1]));
    const int16x8_t high = vcombine_s16(vqmovn_s32((int32x4_t)x[2]), vqmovn_s32((int32x4_t)x[3]));
    vst1q_s8(bytes, vcombine_s8(vqmovn_s16(low), vqmovn_s16(high)));
}

INLINE vec max_lanes(vec a, vec b) { return (vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }

INLINE vec min_lanes(vec a, vec b) { return (vec)vminq_f32((float32x4_t)a, (float32x4_t)b); }

INLINE ivec add_pair_products(ivec sums, ivec a, ivec b) {
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    const int32x4_t high = vmull_high_s16((int16x8_t)a, (int16x8_t)b);
    return sums + (ivec)vpaddq_s32(low, high);
}

INLINE ivec add_quad_products(ivec sums, ivec nibbles, ivec bytes) {
#ifdef __ARM_FEATURE_DOTPROD
    return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)nibbles, (int8x16_t)bytes);
#else
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)nibbles), vget_low_s8((int8x16_t)bytes));
    const int16x8_t high = vmull_high_s8((int8x16_t)nibbles, (int8x16_t)bytes);
    return (ivec)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
#endif
}

INLINE ivec finish_quads(ivec sums) { return sums; }

enum { BYTE_ZERO = 0, BYTE_ROW_LEVELS = 127 };

INLINE ivec add_byte_products(ivec sums, ivec weights, ivec bytes) { return add_quad_products(sums, weights, bytes); }
