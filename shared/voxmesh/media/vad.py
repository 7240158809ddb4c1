"""Voice activity detection, with Silero's model."""

import importlib.metadata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE = 16_000
FRAME_SAMPLES = 512
FRAME_MS = 32
CONTEXT_SAMPLES = 64  # the model also reads this many samples before each frame
STATE_WIDTH = 128
SEQUENCE_MODEL = "silero_vad_16k_sequence.onnx"  # takes many frames of one stream
BATCH_MODEL = "silero_vad_16k_op15.onnx"  # takes one frame each of many streams


def onnx_session(path: Path) -> Any:
    """Load an ONNX model that runs on its caller's thread alone."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


@cache
def silero(name: str = SEQUENCE_MODEL) -> Any:
    """Load a model from the silero-vad package's files. Importing the package would load torch."""
    return onnx_session(Path(str(importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}"))))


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
        inputs = {"input": np.ascontiguousarray(frames), "h": self.state[:1], "c": self.state[1:]}
        probs, *state = silero().run(None, inputs)
        self.state = np.concatenate(state)
        return probs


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
        batch, states = silero(BATCH_MODEL).run(None, {"input": frames, "state": states, "sr": np.array(RATE)})
        for row, (index, [prob]) in enumerate(zip(active, batch.tolist(), strict=True)):
            streams[index][0].state = states[:, row : row + 1]
            probs[index].append(prob)
        start += FRAME_SAMPLES
    for index in active:  # the longest stream finishes alone, in one call
        vad, samples = streams[index]
        probs[index] += vad.speech_probs(samples[start:]).tolist()
    return probs
