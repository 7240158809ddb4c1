"""Voice activity detection, with Silero's model."""

import importlib.metadata
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE = 16_000
FRAME_SAMPLES = 512
FRAME_MS = 32
CONTEXT_SAMPLES = 64  # the model also reads this many before each frame
MODEL_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"


@cache
def silero() -> Any:
    """Its package is not imported, since that would load torch."""
    import onnxruntime

    path = importlib.metadata.distribution("silero-vad").locate_file(MODEL_FILE)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class Vad:
    """The state of one stream."""

    def __init__(self) -> None:
        self._context = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._hidden = np.zeros((1, 1, 128), np.float32)
        self._cell = np.zeros((1, 1, 128), np.float32)

    def speech_probs(self, samples: np.ndarray) -> np.ndarray:
        """One for each frame of the stream's next samples, which are whole frames at `RATE`."""
        if not len(samples):
            return np.zeros(0, np.float32)
        samples = np.concatenate([self._context, samples])
        self._context = samples[-CONTEXT_SAMPLES:]
        frames = sliding_window_view(samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        inputs = {"input": np.ascontiguousarray(frames), "h": self._hidden, "c": self._cell}
        probs, self._hidden, self._cell = silero().run(None, inputs)
        return probs
