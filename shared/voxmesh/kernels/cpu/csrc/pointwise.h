// Norms and activations.

static void rms_norm(const float *x, const float *weight, float eps, int width, float *y) {
    const float scale = 1 / sqrtf(sum_of_squares(x, width, 1) / width + eps);
    for (int i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

void normalize(const float *x, const float *weight, float eps, int rows, int width, float *y) {
    for (size_t r = 0; r < (size_t)rows; r++) rms_norm(x + r * width, weight, eps, width, y + r * width);
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exp_lanes(min_lanes(splat(-MIN_EXPONENT), -x))); }

typedef struct {
    const float *weight, *bias;
    float eps;
} LayerNorm;

static void layer_norm(const LayerNorm *norm, const float *x, int width, float *y) {
    vec sums = {0};
    for (int i = 0; i < width; i += LANES) sums += load_some(x + i, width - i);
    const float mean = sum_of_lanes(sums) / width;
    for (int i = 0; i < width; i++) y[i] = x[i] - mean;
    const float scale = 1 / sqrtf(sum_of_squares(y, width, 1) / width + norm->eps);
    for (int i = 0; i < width; i++) y[i] = y[i] * scale * norm->weight[i] + norm->bias[i];
}

// The normal distribution's tail beyond |x| is Abramowitz and Stegun's 26.2.16, to about 1e-5.
INLINE vec gelu(vec x) {
    const vec size = abs_lanes(x), t = 1 / (1 + 0.33267f * size);
    const vec tail = exp_lanes(-0.5f * x * x) * t * (0.17401208f + t * (-0.04793993f + t * 0.37392780f));
    return max_lanes(splat(0), x) - size * tail;
}

enum Activation { NO_ACTIVATION, GELU, SILU };

static void activate(int activation, const float *x, size_t count, float *y) {
    for (size_t i = 0; i < count; i += LANES) {
        vec out = load_some(x + i, MIN(count - i, LANES));
        if (activation == GELU) out = gelu(out);
        else out *= sigmoid(out);
        if (count - i >= LANES) *(vec *)(y + i) = out;
        else for (size_t lane = 0; lane < count - i; lane++) y[i + lane] = out[lane];
    }
}

// y = silu(gate) * up
static void gate(const float *gate_up, int inner, float *y) {
    int i = 0;
    for (; i + LANES <= inner; i += LANES) {
        const vec g = *(const vec *)(gate_up + i);
        *(vec *)(y + i) = g * sigmoid(g) * *(const vec *)(gate_up + inner + i);
    }
    for (; i < inner; i++) y[i] = gate_up[i] / (1 + expf(-gate_up[i])) * gate_up[inner + i];
}

static float largest(const float *x, int count) {  // count is a multiple of LANES
    vec tops[2] = {*(const vec *)x, *(const vec *)(x + count - LANES)};
    for (int i = 0; i + 2 * LANES <= count; i += 2 * LANES)
        UNROLL for (int half = 0; half < 2; half++) tops[half] = max_lanes(tops[half], ((const vec *)(x + i))[half]);
    return max_of_lanes(max_lanes(tops[0], tops[1]));
}

// e^(score - top) in place, over a multiple of LANES. Returns the sum, by which the caller divides.
static float exponentiate(float *scores, int count, float top) {
    vec sums = {0};
    for (int i = 0; i < count; i += LANES) sums += *(vec *)(scores + i) = exp_lanes(*(vec *)(scores + i) - top);
    return sum_of_lanes(sums);
}

typedef struct {
    const float *x, *frequency, *gain;
    int rows, width;
    float *y;
} Snake;

// The squared sine has period pi, so the angle reduces to [-pi/2, pi/2].
INLINE float squared_sine(float angle) {
    const float turns = (angle * 0.318309886f + 12582912.0f) - 12582912.0f;
    const float a = angle - turns * 3.140625f - turns * 9.67653590e-4f, q = a * a;
    const float sine = a * (1 - q * (1 / 6.f - q * (1 / 120.f - q * (1 / 5040.f - q * (1 / 362880.f - q * (1 / 39916800.f))))));
    return sine * sine;
}

// y = x + gain * sin(frequency * x)^2
static void snake_task(Team *team, const void *arguments) {
    const Snake s = *(const Snake *)arguments;
    EACH(r, s.rows) {
        const float *restrict x = s.x + r * s.width;
        float *restrict y = s.y + r * s.width;
        for (int c = 0; c < s.width; c++) y[c] = x[c] + s.gain[c] * squared_sine(x[c] * s.frequency[c]);
    }
}

void snake(const float *x, const float *frequency, const float *gain, int rows, int width, float *y, int threads) {
    run_team(threads, snake_task, &(Snake){x, frequency, gain, rows, width, y});
}

typedef struct {
    const float *x;
    int rows, width;  // of y
    float *y;
} GatedTanh;

// A row of x is a signal and then its gate. y = tanh(signal) * sigmoid(gate)
static void gated_tanh_task(Team *team, const void *arguments) {
    const GatedTanh g = *(const GatedTanh *)arguments;
    EACH(r, g.rows)
        for (int c = 0; c < g.width; c += LANES) {
            const float *signal = g.x + 2 * r * g.width + c;
            const int count = g.width - c;
            const vec y = (2 * sigmoid(2 * load_some(signal, count)) - 1) * sigmoid(load_some(signal + g.width, count));
            if (count >= LANES) *(vec *)(g.y + r * g.width + c) = y;
            else memcpy(g.y + r * g.width + c, &y, count * sizeof(float));
        }
}

void gated_tanh(const float *x, int rows, int width, float *y, int threads) {
    run_team(threads, gated_tanh_task, &(GatedTanh){x, rows, width, y});
}
