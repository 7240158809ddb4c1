// A packed matrix is cut into panels of PANEL outputs, each stored in the order in which a product reads it:
//
//   FLOAT16    [inputs][PANEL]
//   BFLOAT16   [inputs / 2][PANEL][2]
//   INT16      [PANEL] float32 scales, then [inputs / 2][PANEL][2]
//   INT8       for each GROUP inputs, [PANEL] float16 scales, then [GROUP / 2][PANEL][2]
//   INT4       for each GROUP inputs, [PANEL] float16 scales, then [GROUP / 8][PANEL][4] bytes. Of 8 inputs, the low
//              nibbles hold the first four and the high ones the rest, each plus NIBBLE_ZERO.
//   W8A8       [PANEL] float32 scales, then [inputs / 4][PANEL][4] bytes, each plus BYTE_ZERO, up to a whole WIDE_GROUP.
//              The rows that it multiplies are int8 too, with a scale for each WIDE_GROUP.
//
// INT16 is as precise as float16, and x86 multiplies it up to twice as fast as float32. Each output's weights are scaled
// to a Euclidean norm of at most WEIGHT_NORM, and each row of x to ROW_NORM. A dot product is at most the
// product of the norms, so its sum fits 32 bits.
enum Format { FLOAT16, BFLOAT16, INT16, INT8, INT4, W8A8 };
enum { PANEL = 2 * LANES, GROUP = 32, WIDE_GROUP = 64, NIBBLE_ZERO = 8, WEIGHT_NORM = 65000, ROW_NORM = 32000 };
#define TINY 1e-30f  // stands in for a norm of zero

typedef struct {
    char *weights;
    const float *bias;  // may be null
    int outputs, inputs, format;
    int taps, dilation;  // a convolution's inputs are `taps` rows of x, `dilation` apart; otherwise 1
} Matrix;

static size_t panel_bytes(const Matrix *m) {
    const size_t pairs = CEIL_DIV(m->inputs, 2), groups = CEIL_DIV(m->inputs, GROUP);
    switch (m->format) {
        case FLOAT16: return (size_t)PANEL * 2 * m->inputs;
        case BFLOAT16: return PANEL * 4 * pairs;
        case INT16: return PANEL * 4 * (1 + pairs);
        case INT8: return PANEL * groups * (2 + GROUP);
        case W8A8: return PANEL * (4 + (size_t)CEIL_DIV(m->inputs, WIDE_GROUP) * WIDE_GROUP);
        default: return PANEL * groups * (2 + GROUP / 2);
    }
}

size_t matrix_bytes(const Matrix *m) { return CEIL_DIV(m->outputs, PANEL) * panel_bytes(m); }

int panel_outputs(void) { return PANEL; }
