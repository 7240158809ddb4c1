// Discrete Fourier transforms of up to MAX_FFT_SIZE vectors, with one signal in each lane.

enum { MAX_FFT_SIZE = 32 };
#define UNROLL_FFT _Pragma("GCC unroll 32")

// cos(2 pi i / MAX_FFT_SIZE), over a quarter of a turn.
static const float COSINES[] = {1, 0.98078528f, 0.92387953f, 0.83146961f, 0.70710678f, 0.55557023f, 0.38268343f, 0.19509032f, 0};

// Where `fft` leaves a bin: at its number with the bits reversed.
INLINE int bin_position(const int bin, const int size) {
    const int reversed = (bin & 1) << 4 | (bin & 2) << 2 | (bin & 4) | (bin & 8) >> 2 | (bin & 16) >> 4;
    return reversed / (MAX_FFT_SIZE / size);
}

INLINE void fft_pass(vec *re, vec *im, const int size, const int half) {
    enum { QUARTER = MAX_FFT_SIZE / 4 };
    UNROLL_FFT for (int pair = 0; pair < size / 2; pair++) {
        const int low = pair / half * 2 * half + pair % half, high = low + half, angle = pair % half * (2 * QUARTER / half);
        const vec a = re[low] - re[high], b = im[low] - im[high];
        const float cosine = angle <= QUARTER ? COSINES[angle] : -COSINES[2 * QUARTER - angle];
        const float sine = COSINES[angle <= QUARTER ? QUARTER - angle : angle - QUARTER];
        re[low] += re[high];
        im[low] += im[high];
        if (angle == 0) re[high] = a, im[high] = b;
        else if (angle == QUARTER) re[high] = b, im[high] = -a;
        else re[high] = a * cosine + b * sine, im[high] = b * cosine - a * sine;
    }
}

// In place, by decimation in frequency. `size` is a constant 8, 16 or 32, so every index and factor is a constant too.
// With `re` and `im` swapped, it is the inverse transform times `size`.
INLINE void fft(vec *re, vec *im, const int size) {
    if (size > 16) fft_pass(re, im, size, 16);
    if (size > 8) fft_pass(re, im, size, 8);
    fft_pass(re, im, size, 4);
    fft_pass(re, im, size, 2);
    fft_pass(re, im, size, 1);
}
