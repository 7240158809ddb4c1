"""Parakeet's log-mel features. transformers 5.17 makes them only with librosa installed."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import SequenceFeatureExtractor
from transformers.audio_utils import mel_filter_bank

MIN_FRAMES = 8  # the features are normalised over time
MIN_POWER = 2**-24
MIN_DEVIATION = 1e-5


class LogMel:
    def __init__(self, folder: Path) -> None:
        config, _ = SequenceFeatureExtractor.get_feature_extractor_dict(folder)
        self.sample_rate: int = config.get("sampling_rate", 16_000)
        self.hop_samples: int = config.get("hop_length", 160)
        self._fft_samples = config.get("n_fft", 512)
        self._preemphasis = config.get("preemphasis", 0.97) or 0.0
        self._window = torch.hann_window(config.get("win_length", 400), periodic=False)
        filters = mel_filter_bank(
            num_frequency_bins=self._fft_samples // 2 + 1,
            num_mel_filters=config.get("feature_size", 80),
            min_frequency=0,
            max_frequency=self.sample_rate / 2,
            sampling_rate=self.sample_rate,
            norm="slaney",
            mel_scale="slaney",
        )
        self._filters = torch.from_numpy(filters).float()

    def __call__(self, samples: np.ndarray) -> Tensor:
        """Return [frames, mels], each mel with a mean of 0 and a deviation of 1."""
        samples = np.pad(samples, (0, max(0, MIN_FRAMES * self.hop_samples - len(samples))))
        signal = torch.tensor(samples, dtype=torch.float32)
        signal[1:] -= self._preemphasis * signal[:-1]
        spectrum = signal.stft(
            self._fft_samples,
            self.hop_samples,
            len(self._window),
            self._window,
            pad_mode="constant",
            return_complex=True,
        )
        power = spectrum.T[: len(samples) // self.hop_samples].abs().square()
        features = (power @ self._filters + MIN_POWER).log()
        return (features - features.mean(0)) / (features.std(0) + MIN_DEVIATION)
