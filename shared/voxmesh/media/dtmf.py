"""Finding the tones of a telephone's keypad (DTMF) in a stream of audio."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

KEYS = ("123A", "456B", "789C", "*0#D")
ROW_HERTZ = np.array([697, 770, 852, 941])
COLUMN_HERTZ = np.array([1209, 1336, 1477, 1633])
BIN_HERTZ = 10
ROW_BINS = slice(62, 105)
COLUMN_BINS = slice(110, 175)
LOBE_BINS = np.arange(-7, 8)  # the window spreads a tone over these bins around its peak
MIN_PEAK = 300  # of 16-bit samples, which is -40 dB
MAX_DETUNING = 0.025
MAX_TWIST = 10  # the ratio of the two tones' powers
MIN_PURITY = 0.9  # the fraction of all the power that is in the two tones
# Windows are 20 ms long, and start every 10 ms. A press, and the gap between two, last 40 ms or more.
PRESS_WINDOWS = 3
RELEASE_WINDOWS = 3


class DtmfDetector:
    def __init__(self, rate: int) -> None:
        self._hop_samples = rate // 100
        self._fft_samples = rate // BIN_HERTZ
        self._window = np.hanning(2 * self._hop_samples).astype(np.float32)
        self._unread = np.zeros(0, np.int16)
        self._last_key = ""  # that of the last window, and for how many in a row
        self._num_windows = 0
        self._pressed = ""
        self._num_missing_windows = 0

    def push(self, samples: np.ndarray) -> list[str]:
        """Take the next 16-bit samples, and return the keys whose press they confirm."""
        if not (self._pressed or self._last_key) and len(samples) >= self._hop_samples and samples.max() < MIN_PEAK:
            self._unread = samples[:0]
            return []
        samples = np.concatenate([self._unread, samples])
        if len(samples) < len(self._window):
            self._unread = samples
            return []
        windows = sliding_window_view(samples, len(self._window))[:: self._hop_samples]
        self._unread = samples[len(windows) * self._hop_samples :]
        return [key for key in self._keys_in(windows) if self._is_new_press(key)]

    def _keys_in(self, windows: np.ndarray) -> list[str]:
        """Return each window's key, or an empty string."""
        centred = windows - windows.mean(1, np.float32, keepdims=True)
        power = np.square(np.abs(np.fft.rfft(centred * self._window, self._fft_samples)))
        rows, row_power = _strongest_tone(power, ROW_BINS, ROW_HERTZ)
        columns, column_power = _strongest_tone(power, COLUMN_BINS, COLUMN_HERTZ)
        is_key = (
            (windows.max(1) >= MIN_PEAK)
            & (row_power + column_power > MIN_PURITY * power.sum(1))
            & (np.maximum(row_power, column_power) < MAX_TWIST * np.minimum(row_power, column_power))
        )
        return [KEYS[row][column] if found else "" for row, column, found in zip(rows, columns, is_key, strict=True)]

    def _is_new_press(self, key: str) -> bool:
        self._num_windows = self._num_windows + 1 if key == self._last_key else 1
        self._last_key = key
        self._num_missing_windows = 0 if key == self._pressed else self._num_missing_windows + 1
        if self._num_missing_windows >= RELEASE_WINDOWS:
            self._pressed = ""
        if not key or key == self._pressed or self._num_windows < PRESS_WINDOWS:
            return False
        self._pressed = key
        self._num_missing_windows = 0
        return True


def _strongest_tone(power: np.ndarray, bins: slice, hertz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each window, which of `hertz` the peak in `bins` is, and its power. That is 0 if it is none."""
    peaks = bins.start + power[:, bins].argmax(1)
    detuning = np.abs(BIN_HERTZ * peaks[:, None] / hertz - 1)
    tone_power = np.take_along_axis(power, peaks[:, None] + LOBE_BINS, 1).sum(1)
    return detuning.argmin(1), tone_power * (detuning.min(1) < MAX_DETUNING)
