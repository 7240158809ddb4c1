"""Voice activity detection, with Silero's model."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmesh.media.silero import run_silero

RATE = 16_000
FRAME_SAMPLES = 512
FRAME_MS = 32
CONTEXT_SAMPLES = 64  # the model also reads this many samples before each frame
STATE_WIDTH = 128


class Vad:
    """The detector's state for one audio stream."""

    def __init__(self) -> None:
        self._context = np.zeros(CONTEXT_SAMPLES, np.float32)
        self.state = np.zeros((2, 1, STATE_WIDTH), np.float32)  # the LSTM's hidden state and cell

    def with_context(self, samples: np.ndarray) -> np.ndarray:
        """Prepend the last CONTEXT_SAMPLES of the stream to its next samples, and keep the new end."""
        samples = np.concatenate([self._context, samples])
        self._context = samples[-CONTEXT_SAMPLES:]
        return samples

    def speech_probs(self, samples: np.ndarray) -> np.ndarray:
        """Return a probability for each frame of the stream's next samples, which are whole frames at `RATE`."""
        if not len(samples):
            return np.zeros(0, np.float32)
        frames = sliding_window_view(self.with_context(samples), CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        probs, self.state = run_silero(frames[:, None], self.state)
        return probs[:, 0]


def speech_probs_together(streams: Sequence[tuple[Vad, np.ndarray]]) -> list[list[float]]:
    """Batch `speech_probs` over streams: their first frames are one batch, then their second frames, and so on."""
    probs: list[list[float]] = [[] for _ in streams]
    start = 0
    while True:
        active = [index for index, (_, samples) in enumerate(streams) if len(samples) > start]
        if len(active) < 2:
            break
        rows = [streams[index] for index in active]
        frames = np.stack([vad.with_context(samples[start : start + FRAME_SAMPLES]) for vad, samples in rows])
        states = np.concatenate([vad.state for vad, _ in rows], 1)
        [batch], states = run_silero(frames[None], states)
        for row, (index, prob) in enumerate(zip(active, batch.tolist(), strict=True)):
            streams[index][0].state = states[:, row : row + 1]
            probs[index].append(prob)
        start += FRAME_SAMPLES
    for index in active:  # the longest stream finishes alone, in one call
        vad, samples = streams[index]
        probs[index] += vad.speech_probs(samples[start:]).tolist()
    return probs
