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
CONTEXT_SAMPLES = 64  # the model also reads this many before each frame
STATE_WIDTH = 128
SEQUENCE_MODEL = "silero_vad_16k_sequence.onnx"  # many frames of one stream
BATCH_MODEL = "silero_vad_16k_op15.onnx"  # one frame of many streams


def onnx_session(path: Path) -> Any:
    """It runs on the thread that calls it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


@cache
def silero(name: str = SEQUENCE_MODEL) -> Any:
    """Its package is not imported, since that would load torch."""
    return onnx_session(Path(str(importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}"))))


class Vad:
    """The state of one stream."""

    def __init__(self) -> None:
        self._context = np.zeros(CONTEXT_SAMPLES, np.float32)
        self.state = np.zeros((2, 1, STATE_WIDTH), np.float32)  # the LSTM's hidden state and cell

    def with_context(self, samples: np.ndarray) -> np.ndarray:
        """The stream's next samples, after those that the model reads before them."""
        samples = np.concatenate([self._context, samples])
        self._context = samples[-CONTEXT_SAMPLES:]
        return samples

    def speech_probs(self, samples: np.ndarray) -> np.ndarray:
        """One for each frame of the stream's next samples, which are whole frames at `RATE`."""
        if not len(samples):
            return np.zeros(0, np.float32)
        frames = sliding_window_view(self.with_context(samples), CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        inputs = {"input": np.ascontiguousarray(frames), "h": self.state[:1], "c": self.state[1:]}
        probs, *state = silero().run(None, inputs)
        self.state = np.concatenate(state)
        return probs


def speech_probs_together(streams: Sequence[tuple[Vad, np.ndarray]]) -> list[list[float]]:
    """`speech_probs` for each. Their first frames are one batch, then their second frames, and so on."""
    probs: list[list[float]] = [[] for _ in streams]
    start = 0
    while len(active := [index for index, (_, samples) in enumerate(streams) if len(samples) > start]) > 1:
        rows = [streams[index] for index in active]
        frames = np.stack([vad.with_context(samples[start : start + FRAME_SAMPLES]) for vad, samples in rows])
        states = np.concatenate([vad.state for vad, _ in rows], 1)
        batch, states = silero(BATCH_MODEL).run(None, {"input": frames, "state": states, "sr": np.array(RATE)})
        for row, (index, [prob]) in enumerate(zip(active, batch.tolist(), strict=True)):
            streams[index][0].state = states[:, row : row + 1]
            probs[index].append(prob)
        start += FRAME_SAMPLES
    for index in active:
        vad, samples = streams[index]
        probs[index] += vad.speech_probs(samples[start:]).tolist()
    return probs
