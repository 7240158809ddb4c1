// The recurrence of an LSTM, for up to MAX_LSTM_WIDTH units in whole vectors. It runs on one thread, whose cache holds
// the matrix: a step is too short to share.

enum { MAX_LSTM_WIDTH = 1024 };

INLINE vec tanh_lanes(vec x) { return 2 * sigmoid(2 * x) - 1; }

// gates is [rows][input, forget, cell, output][width]. It holds the inputs' part of them, and is overwritten.
void lstm(const Matrix *m, float *gates, int rows, float *y) {
    const size_t width = m->inputs, vectors = width / LANES;
    vec cells[MAX_LSTM_WIDTH / LANES] = {0};
    for (int r = 0; r < rows; r++, gates += 4 * width, y += width) {
        if (r) multiply(ALONE, m, y - width, 0, 1, (Output){gates, {gates}});
        const vec *input = (const vec *)gates, *forget = input + vectors, *cell = forget + vectors, *output = cell + vectors;
        for (size_t i = 0; i < vectors; i++) {
            cells[i] = sigmoid(forget[i]) * cells[i] + sigmoid(input[i]) * tanh_lanes(cell[i]);
            ((vec *)y)[i] = sigmoid(output[i]) * tanh_lanes(cells[i]);
        }
    }
}
