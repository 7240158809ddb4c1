"""Smart Turn v3, which hears whether a speaker has finished."""

from pathlib import Path

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from voxmesh.media.vad import RATE, onnx_session

WINDOW_SECONDS = 8
# Whisper's features. transformers has them too, but would bring torch into the gateway.
FFT_SAMPLES = 400
HOP_SAMPLES = 160
NUM_MELS = 80


def _mel_filters() -> np.ndarray:
    """[mels, bins], on Slaney's scale: linear up to 1 kHz, which is mel 15, and then logarithmic."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_step, NUM_MELS + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(log_step * (mels - 15)))
    hertz = np.fft.rfftfreq(FFT_SAMPLES, 1 / RATE)
    triangles = [np.interp(hertz, own, [0, 2 / (own[2] - own[0]), 0]) for own in sliding_window_view(corners, 3)]
    return np.array(triangles, np.float32)


class SmartTurn:
    def __init__(self, path: Path) -> None:
        self._session = onnx_session(path)
        self._filters = _mel_filters()
        self._window = np.hanning(FFT_SAMPLES + 1)[:-1].astype(np.float32)

    def features(self, samples: np.ndarray) -> np.ndarray:
        """[mels, frames] of the last WINDOW_SECONDS, which are padded at their start."""
        samples = samples[-WINDOW_SECONDS * RATE :]
        samples = np.pad(samples, (WINDOW_SECONDS * RATE - len(samples), 0))
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        frames = sliding_window_view(np.pad(samples, FFT_SAMPLES // 2, "reflect"), FFT_SAMPLES)[::HOP_SAMPLES][:-1]
        power = np.square(np.abs(np.fft.rfft(frames * self._window)))
        mels = np.einsum("mb,fb->mf", self._filters, power)  # `@` would start BLAS's threads, which spin
        levels = np.log10(mels.clip(1e-10))
        return (levels.clip(levels.max() - 8) + 4) / 4

    def finished_prob(self, samples: np.ndarray, rate: int = RATE) -> float:
        """For a turn so far, up to a little after its last word."""
        features = self.features(soxr.resample(samples, rate, RATE))
        [probs] = self._session.run(None, {"input_features": features[None]})
        return float(probs.item())
