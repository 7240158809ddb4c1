// The native CPU kernels, as one translation unit. ../library.py mirrors its structs and exported functions.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define UNROLL _Pragma("GCC unroll 8")

// Each header uses only those before it.
#include "vector.h"
#include "team.h"
#include "matrix.h"
#include "packing.h"
#include "tiles.h"
#include "product.h"
#include "convolution.h"
#include "pointwise.h"
#include "instance_norm.h"
#include "fourier.h"
#include "snake_convolution.h"
#include "lstm.h"
#include "fused_linear.h"
#include "attention.h"
#include "memory.h"
#include "delta_net.h"
#include "decoder.h"
#include "cross_decoder.h"
#include "sampling.h"

// Whether this CPU has the instructions that the library was built with. This function uses none of them.
#ifdef __x86_64__
__attribute__((target("no-avx"))) int runs_here(void) {
    int runs = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef __AVXVNNI__
    runs = runs && __builtin_cpu_supports("avxvnni");
#endif
#ifdef __AVX512F__
    runs = runs && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#ifdef __AVX512VNNI__
    runs = runs && __builtin_cpu_supports("avx512vnni");
#endif
#ifdef __AVX512BF16__
    runs = runs && __builtin_cpu_supports("avx512bf16");
#endif
    return runs;
}
#else
int runs_here(void) { return 1; }
#endif
