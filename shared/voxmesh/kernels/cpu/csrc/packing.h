// From float32 weights to the formats of matrix.h. A lane is an output, so each function packs half of a panel: it
// reads every other vector of `columns`, and writes every other part of `packed`.

INLINE ivec join_halves(ivec low, ivec high) { return (low & 0xffff) | high * 0x10000; }

INLINE ivec round_to_bfloat16(vec x) { return ((ivec)x + 0x7fff + ((ivec)x >> 16 & 1)) >> 16; }

static void pack_float16(const vec *columns, int inputs, uint16_t *packed) {
    for (int k = 0; k < inputs; k++) narrow_halves(columns[2 * k], packed + k * PANEL);
}

static void pack_bfloat16(const vec *columns, int inputs, ivec *packed) {
    for (int k = 0; k < inputs; k += 2)
        packed[k] = join_halves(round_to_bfloat16(columns[2 * k]), round_to_bfloat16(columns[2 * k + 2]));
}

static void pack_int16(const vec *columns, int inputs, ivec *packed) {
    vec squares = {0}, top = splat(TINY), scale;
    for (int k = 0; k < inputs; k++) {
        squares += columns[2 * k] * columns[2 * k];
        top = max_lanes(top, abs_lanes(columns[2 * k]));
    }
    for (int lane = 0; lane < LANES; lane++) scale[lane] = MAX(top[lane] / INT16_MAX, sqrtf(squares[lane]) / WEIGHT_NORM);
    packed[0] = (ivec)scale;
    const vec gain = 1 / scale;
    for (int k = 0; k < inputs; k += 2)
        packed[2 + k] = join_halves(round_lanes(columns[2 * k] * gain), round_lanes(columns[2 * k + 2] * gain));
}

INLINE ivec round_within(vec x, float lowest, float highest) {
    return round_lanes(min_lanes(splat(highest), max_lanes(splat(lowest), x)));
}

static void pack_int8_group(const vec *columns, uint16_t *packed) {
    vec top = {0};
    for (int k = 0; k < GROUP; k++) top = max_lanes(top, abs_lanes(columns[2 * k]));
    narrow_halves(max_lanes(top / 127, splat(0x1p-24f)), packed);
    const vec gain = 1 / widen_halves(packed);
    for (int k = 0; k < GROUP; k += 2) {
        const ivec first = round_within(columns[2 * k] * gain, -127, 127);
        const ivec second = round_within(columns[2 * k + 2] * gain, -127, 127);
        store_shorts((first & 0xff) | second * 0x100, packed + (1 + k / 2) * PANEL);
    }
}

static void pack_w8a8(const vec *columns, int inputs, ivec *packed) {
    vec top = splat(TINY);
    for (int k = 0; k < inputs; k++) top = max_lanes(top, abs_lanes(columns[2 * k]));
    packed[0] = (ivec)(top / INT8_MAX);
    const vec gain = INT8_MAX / top;
    for (int k = 0; k < inputs; k += 4) {
        ivec word = {0};
        UNROLL for (int i = 0; i < 4; i++) word |= ((round_lanes(columns[2 * (k + i)] * gain) + BYTE_ZERO) & 0xff) << 8 * i;
        packed[2 + k / 2] = word;
    }
}

// Tries several levels for the group's largest weight, and keeps the one with the least squared error.
// The whole numbers among them recover the grid of a 4-bit checkpoint.
static void pack_int4_group(const vec *columns, uint16_t *scales, ivec *nibbles) {
    vec extreme = splat(TINY), best_fit = {0}, best_gain = {0}, best_scale = {0};
    for (int k = 0; k < GROUP; k++)
        extreme = select_lanes(abs_lanes(columns[2 * k]) > abs_lanes(extreme), columns[2 * k], extreme);
    for (float peak_level = -1; peak_level >= -9.5f; peak_level -= peak_level > -6 ? 1 : 0.25f) {
        const vec gain = peak_level / extreme;
        vec products = {0}, squares = splat(TINY);
        for (int k = 0; k < GROUP; k++) {
            const vec level = to_floats(round_within(columns[2 * k] * gain, -8, 7));
            products += level * columns[2 * k];
            squares += level * level;
        }
        const vec scale = products / squares;
        const ivec is_better = scale * products > best_fit * 1.00001f;  // of equal fits, float16 holds the first one's scale exactly
        best_fit = select_lanes(is_better, scale * products, best_fit);
        best_gain = select_lanes(is_better, gain, best_gain);
        best_scale = select_lanes(is_better, scale, best_scale);
    }
    narrow_halves(best_scale, scales);
    for (int first = 0; first < GROUP; first += 8) {
        ivec word = {0};
        for (int k = 0; k < 8; k++)
            word |= (round_within(columns[2 * (first + k)] * best_gain, -8, 7) + NIBBLE_ZERO) << (k % 4 * 8 + k / 4 * 4);
        nibbles[first / 4] = word;
    }
}

// Weights in memory. `start` is that of the first output that is to be packed.
typedef struct {
    const float *start;
    size_t output_stride, input_stride;
} Source;

static void pack_panel(const Matrix *m, size_t panel, Source source) {
    const int width = MIN(PANEL, m->outputs - panel * PANEL), groups = CEIL_DIV(m->inputs, GROUP);
    const int padded = CEIL_DIV(m->inputs, WIDE_GROUP) * WIDE_GROUP;
    const size_t bytes = sizeof(float) * padded * PANEL;
    float *transposed = memset(scratch(STAGED_ROWS, bytes), 0, bytes);
    for (int k = 0; k < m->inputs; k++)
        for (int c = 0; c < width; c++)
            transposed[k * PANEL + c] = source.start[c * source.output_stride + k * source.input_stride];
    char *packed = m->weights + panel * panel_bytes(m);
    for (int side = 0; side < 2; side++) {
        const vec *columns = (const vec *)transposed + side;
        if (m->format == FLOAT16) pack_float16(columns, m->inputs, (uint16_t *)packed + side * LANES);
        if (m->format == BFLOAT16) pack_bfloat16(columns, m->inputs, (ivec *)packed + side);
        if (m->format == INT16) pack_int16(columns, m->inputs, (ivec *)packed + side);
        if (m->format == W8A8) pack_w8a8(columns, padded, (ivec *)packed + side);
        for (int g = 0; g < groups && (m->format == INT8 || m->format == INT4); g++) {
            uint16_t *group = (uint16_t *)(packed + g * (panel_bytes(m) / groups));
            if (m->format == INT8) pack_int8_group(columns + 2 * g * GROUP, group + side * LANES);
            else pack_int4_group(columns + 2 * g * GROUP, group + side * LANES, (ivec *)(group + PANEL) + side);
        }
    }
}

typedef struct {
    const Matrix *m;
    const float *weights;
    int first_output, outputs;
} Packing;

static void pack_task(Team *team, const void *arguments) {
    const Packing *p = arguments;
    const size_t inputs = p->m->inputs;
    EACH(panel, CEIL_DIV(p->outputs, PANEL))
        pack_panel(p->m, p->first_output / PANEL + panel, (Source){p->weights + panel * PANEL * inputs, inputs, 1});
}

// weights is [outputs][inputs], for whole panels from `first_output` on, or up to the matrix's end.
void pack(const Matrix *m, const float *weights, int first_output, int outputs, int threads) {
    run_team(threads, pack_task, &(Packing){m, weights, first_output, outputs});
}

// The weights of some outputs of a 16-bit matrix, as y [count][inputs].
void unpack(const Matrix *m, const int64_t *outputs, int count, float *y) {
    for (int i = 0; i < count; i++, y += m->inputs) {
        const char *panel = m->weights + outputs[i] / PANEL * panel_bytes(m);
        const int column = outputs[i] % PANEL;
        for (int k = 0; k < m->inputs; k++) {
            const size_t in_pairs = (k / 2 * PANEL + column) * 2 + k % 2;
            if (m->format == FLOAT16)
                y[k] = widen_halves((const uint16_t *)panel + k * PANEL + column / LANES * LANES)[column % LANES];
            else if (m->format == BFLOAT16)
                ((uint32_t *)y)[k] = (uint32_t)((const uint16_t *)panel)[in_pairs] << 16;
            else
                y[k] = ((const int16_t *)(panel + 4 * PANEL))[in_pairs] * ((const float *)panel)[column];
        }
    }
}
