// The inner loops: up to TILE_ROWS staged rows times one panel. Each is inlined with a constant number of rows, so
// that its sums stay in registers. A row's sums have one order, so its result does not depend on the batch.

// Rows in the form that a format multiplies, as 4-byte words: floats, or pairs of bfloat16 or int16. For the other
// formats they are the groups below. A row is `taps` runs of `tap_words`.
typedef struct {
    const int *words;
    const float *scales;  // one for each row, in INT16
    size_t row_stride, tap_stride;
    int taps, tap_words;
} Staged;

typedef struct {
    int pairs[GROUP / 2];
    float scale;
} ShortGroup;

typedef struct {
    int quads[GROUP / 4];
    float scale;
    int correction;  // for the weights' NIBBLE_ZERO
} ByteGroup;

typedef struct {
    int quads[WIDE_GROUP / 4];
    float scale;
    int correction;  // for the weights' BYTE_ZERO
} WideGroup;

// The weights to prefetch. `step` is in bytes for each cache line that a tile reads.
typedef struct {
    const char *next;
    size_t step;
} Lookahead;

enum { LINE_BYTES = 64 };

INLINE void read_ahead(Lookahead *ahead, const int bytes_read, const int rows) {
    for (int done = 0; done < bytes_read; done += LINE_BYTES) {
#ifdef PREFETCH_BYPASSES_CACHES
        if (rows == 1 && PREFETCH_BYPASSES_CACHES) __builtin_prefetch(ahead->next, 0, 0);
        else
#endif
            __builtin_prefetch(ahead->next, 0, 2);
        ahead->next += ahead->step * MIN(bytes_read - done, LINE_BYTES) / LINE_BYTES;
    }
}

typedef vec Sums[8][2];
#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_WORD(word)                  \
    for (int tap = 0; tap < x.taps; tap++) \
        for (const int *word = x.words + tap * x.tap_stride, *end = word + x.tap_words; word < end; word++)

INLINE void float16_tile(const char *w, Staged x, const int rows, Lookahead ahead, Sums sums) {
    EACH_WORD(word) {
        read_ahead(&ahead, 2 * PANEL, rows);
        const vec left = widen_halves(w), right = widen_halves(w + PANEL);
        w += 2 * PANEL;
        EACH_ROW {
            const float value = ((const float *)word)[r * x.row_stride];
            sums[r][0] += value * left;
            sums[r][1] += value * right;
        }
    }
}

#ifdef HAS_BFLOAT16
INLINE void bfloat16_tile(const char *panel, Staged x, const int rows, Lookahead ahead, Sums sums) {
    const ivec *w = (const ivec *)panel;
    EACH_WORD(word) {
        read_ahead(&ahead, 4 * PANEL, rows);
        const ivec left = w[0], right = w[1];
        w += 2;
        EACH_ROW {
            const ivec pair = splat_int(word[r * x.row_stride]);
            sums[r][0] = add_bfloat16_products(sums[r][0], pair, left);
            sums[r][1] = add_bfloat16_products(sums[r][1], pair, right);
        }
    }
}
#endif

INLINE void int16_tile(const char *panel, Staged x, const int rows, Lookahead ahead, Sums sums) {
    const vec *scales = (const vec *)panel;
    const ivec *w = (const ivec *)panel + 2;
    ivec totals[8][2] = {0};
    EACH_WORD(word) {
        read_ahead(&ahead, 4 * PANEL, rows);
        const ivec left = w[0], right = w[1];
        w += 2;
        EACH_ROW {
            const ivec pair = splat_int(word[r * x.row_stride]);
            totals[r][0] = add_pair_products(totals[r][0], pair, left);
            totals[r][1] = add_pair_products(totals[r][1], pair, right);
        }
    }
    EACH_ROW {
        sums[r][0] = to_floats(totals[r][0]) * scales[0] * x.scales[r];
        sums[r][1] = to_floats(totals[r][1]) * scales[1] * x.scales[r];
    }
}

INLINE void int8_tile(const char *w, Staged x, const int rows, Lookahead ahead, Sums sums) {
    const ShortGroup *first = (const ShortGroup *)x.words;
    const size_t groups = x.row_stride * 4 / sizeof(ShortGroup);
    for (const ShortGroup *group = first; group < first + groups; group++) {
        const char *scales = w;
        ivec totals[8][2] = {0};
        w += 2 * PANEL;
        read_ahead(&ahead, 2 * PANEL, rows);
        for (int k = 0; k < GROUP / 2; k++, w += 2 * PANEL) {
            read_ahead(&ahead, 2 * PANEL, rows);
            const ivec left = widen_bytes(w), right = widen_bytes(w + PANEL);
            EACH_ROW {
                const ivec pair = splat_int(group[r * groups].pairs[k]);
                totals[r][0] = add_pair_products(totals[r][0], pair, left);
                totals[r][1] = add_pair_products(totals[r][1], pair, right);
            }
        }
        EACH_ROW {
            sums[r][0] += to_floats(totals[r][0]) * widen_halves(scales) * group[r * groups].scale;
            sums[r][1] += to_floats(totals[r][1]) * widen_halves(scales + PANEL) * group[r * groups].scale;
        }
    }
}

INLINE void int4_tile(const char *w, Staged x, const int rows, Lookahead ahead, Sums sums) {
    const ByteGroup *first = (const ByteGroup *)x.words;
    const size_t groups = x.row_stride * 4 / sizeof(ByteGroup);
    for (const ByteGroup *group = first; group < first + groups; group++) {
        const char *scales = w;
        ivec totals[8][2] = {0};
        w += 2 * PANEL;
        read_ahead(&ahead, 2 * PANEL, rows);
        for (int k = 0; k < GROUP / 8; k++, w += 4 * PANEL) {
            read_ahead(&ahead, 4 * PANEL, rows);
            UNROLL for (int high = 0; high < 2; high++) {
                const ivec left = ((const ivec *)w)[0] >> 4 * high & 0x0f0f0f0f;
                const ivec right = ((const ivec *)w)[1] >> 4 * high & 0x0f0f0f0f;
                EACH_ROW {
                    const ivec quad = splat_int(group[r * groups].quads[2 * k + high]);
                    totals[r][0] = add_quad_products(totals[r][0], left, quad);
                    totals[r][1] = add_quad_products(totals[r][1], right, quad);
                }
            }
        }
        EACH_ROW {
            const ByteGroup *row_group = group + r * groups;
            sums[r][0] += to_floats(finish_quads(totals[r][0]) + row_group->correction) * widen_halves(scales) * row_group->scale;
            sums[r][1] += to_floats(finish_quads(totals[r][1]) + row_group->correction) * widen_halves(scales + PANEL) * row_group->scale;
        }
    }
}

INLINE void w8a8_tile(const char *panel, Staged x, const int rows, Lookahead ahead, Sums sums) {
    const vec *scales = (const vec *)panel;
    const ivec *w = (const ivec *)panel + 2;
    const WideGroup *first = (const WideGroup *)x.words;
    const size_t groups = x.row_stride * 4 / sizeof(WideGroup);
    for (const WideGroup *group = first; group < first + groups; group++) {
        ivec totals[8][2];
        EACH_ROW totals[r][0] = totals[r][1] = splat_int(group[r * groups].correction);
        _Pragma("GCC unroll 16") for (int k = 0; k < WIDE_GROUP / 4; k++, w += 2) {
            read_ahead(&ahead, 4 * PANEL, rows);
            const ivec left = w[0], right = w[1];
            EACH_ROW {
                const ivec quad = splat_int(group[r * groups].quads[k]);
                totals[r][0] = add_byte_products(totals[r][0], left, quad);
                totals[r][1] = add_byte_products(totals[r][1], right, quad);
            }
        }
        EACH_ROW {
            sums[r][0] += to_floats(totals[r][0]) * group[r * groups].scale;
            sums[r][1] += to_floats(totals[r][1]) * group[r * groups].scale;
        }
    }
    EACH_ROW sums[r][0] *= scales[0], sums[r][1] *= scales[1];
}

// y = the product + the bias + the addends, which are laid out as y is, and may be y itself or null.
typedef struct {
    float *y;
    const float *addends[2];
} Output;

INLINE Output advanced(Output out, size_t floats) {
    out.y += floats;
    for (int i = 0; i < 2; i++) out.addends[i] = out.addends[i] ? out.addends[i] + floats : 0;
    return out;
}

static __attribute__((noinline)) void store_part(vec left, vec right, const float *bias, int width, Output out) {
    for (int c = 0; c < width; c++) {
        float sum = (c < LANES ? left[c] : right[c - LANES]) + (bias ? bias[c] : 0);
        for (int i = 0; i < 2; i++) sum += out.addends[i] ? out.addends[i][c] : 0;
        out.y[c] = sum;
    }
}

INLINE void store_tile(const Matrix *m, Sums sums, const int rows, int column, Output out) {
    const float *bias = m->bias ? m->bias + column : 0;
    const size_t stride = m->outputs;
    if (m->outputs - column < PANEL) {
        EACH_ROW store_part(sums[r][0], sums[r][1], bias, m->outputs - column, advanced(out, r * stride));
        return;
    }
    UNROLL for (int side = 0; side < 2; side++) {
        if (bias) EACH_ROW sums[r][side] += ((const vec *)bias)[side];
        UNROLL for (int i = 0; i < 2; i++)
            if (out.addends[i]) EACH_ROW sums[r][side] += ((const vec *)(out.addends[i] + r * stride))[side];
        EACH_ROW ((vec *)(out.y + r * stride))[side] = sums[r][side];
    }
}

// One function for each format, so that none competes with another for registers.
#define TILE_CASE(format, rows)                               \
    case rows:                                                \
        if (rows > TILE_ROWS) __builtin_unreachable();        \
        format##_tile(w, *x, rows, ahead, sums);              \
        store_tile(m, sums, rows, column, *out);              \
        break;
#define DEFINE_RUN_TILE(format)                                                                                       \
    static void run_##format##_tile(const Matrix *m, const char *w, const Staged *x, int rows, Lookahead ahead,      \
                                    int column, const Output *out) {                                                  \
        Sums sums = {0};                                                                                              \
        switch (rows) {                                                                                               \
            TILE_CASE(format, 1) TILE_CASE(format, 2) TILE_CASE(format, 3) TILE_CASE(format, 4)                       \
            TILE_CASE(format, 5) TILE_CASE(format, 6) TILE_CASE(format, 7) TILE_CASE(format, 8)                       \
        }                                                                                                             \
    }

DEFINE_RUN_TILE(float16)
DEFINE_RUN_TILE(int16)
DEFINE_RUN_TILE(int8)
DEFINE_RUN_TILE(int4)
#ifdef HAS_BFLOAT16
DEFINE_RUN_TILE(bfloat16)
#endif
DEFINE_RUN_TILE(w8a8)

static void (*const RUN_TILE[])(const Matrix *, const char *, const Staged *, int, Lookahead, int, const Output *) = {
    [FLOAT16] = run_float16_tile,
    [INT16] = run_int16_tile,
    [INT8] = run_int8_tile,
    [INT4] = run_int4_tile,
#ifdef HAS_BFLOAT16
    [BFLOAT16] = run_bfloat16_tile,
#endif
    [W8A8] = run_w8a8_tile,
};
