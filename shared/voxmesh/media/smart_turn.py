"""Smart Turn v3, which predicts from the audio whether a speaker has finished their turn."""

from pathlib import Path

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from voxmesh.media.silero import onnx_session
from voxmesh.media.vad import RATE

WINDOW_SECONDS = 8
# The model takes Whisper's features. The extractor in transformers would import torch into the gateway.
FFT_SAMPLES = 400
HOP_SAMPLES = 160
NUM_MELS = 80


def _mel_filters() -> np.ndarray:
    """Return [mels, bins] on Slaney's scale, which is linear up to 1 kHz (mel 15) and then logarithmic."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / log_step, NUM_MELS + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(log_step * (mels - 15)))
    hertz = np.fft.rfftfreq(FFT_SAMPLES, 1 / RATE)
    triangles = [
        np.interp(hertz, [low, peak, high], [0, 2 / (high - low), 0])
        for low, peak, high in sliding_window_view(corners, 3)
    ]
    return np.array(triangles, np.float32)


class SmartTurn:
    def __init__(self, path: Path) -> None:
        self._session = onnx_session(path)
        self._filters = _mel_filters()
        self._window = np.hanning(FFT_SAMPLES + 1)[:-1].astype(np.float32)

    def features(self, samples: np.ndarray) -> np.ndarray:
        """Return [mels, frames] for the last WINDOW_SECONDS. Shorter audio is padded on the left."""
        samples = samples[-WINDOW_SECONDS * RATE :]
        samples = np.pad(samples, (WINDOW_SECONDS * RATE - len(samples), 0))
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        frames = sliding_window_view(np.pad(samples, FFT_SAMPLES // 2, "reflect"), FFT_SAMPLES)[::HOP_SAMPLES][:-1]
        power = np.square(np.abs(np.fft.rfft(frames * self._window)))
        mels = np.einsum("mb,fb->mf", self._filters, power)  # `@` would start BLAS's threads, which spin
        levels = np.log10(mels.clip(1e-10))
        return (levels.clip(levels.max() - 8) + 4) / 4

    def finished_prob(self, samples: np.ndarray, rate: int = RATE) -> float:
        """`samples` holds the turn so far, and ends a little after its last word."""
        features = self.features(soxr.resample(samples, rate, RATE))
        [probs] = self._session.run(None, {"input_features": features[None]})
        return float(probs.item())
