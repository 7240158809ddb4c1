"""What every speech recogniser shares: a clip is decoded, cut into windows, and joined into one transcript."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import NO_TENSORS
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import decode_audio
from voxmesh.stages.encoder import FILE, EncoderModel, Piece, samples_schema

PAUSE_SECONDS = 0.3


class Transcript(NamedTuple):
    text: str  # the texts of a clip's windows are joined as they are, so start with a space between words
    language: str


def cut_at_pauses(samples: np.ndarray, window_samples: int, pause_samples: int) -> list[np.ndarray]:
    """Windows that fit the model, each ending at the quietest moment of its second half."""
    windows = []
    while len(samples) > window_samples:
        start = window_samples // 2
        energy = np.cumsum(np.square(samples[start:window_samples], dtype=np.float64))
        quietest = int(np.argmin(energy[pause_samples:] - energy[:-pause_samples]))
        window, samples = np.split(samples, [start + quietest + pause_samples // 2])
        windows.append(window)
    return [*windows, samples]


class WindowedListener(EncoderModel):
    """A recogniser writes `transcribe`, and `preprocess` if it takes features. Windows are batched across requests."""

    def __init__(
        self, name: str, sample_rate: int, window_seconds: float, languages: Collection[str], max_batch_windows: int
    ) -> None:
        self.name = name
        self.sample_rate = sample_rate
        self.max_batch_cost = max_batch_windows
        self.inputs = {"audio": FILE, "audio_samples": samples_schema(sample_rate)}
        self.outputs = {"transcript": NO_TENSORS}
        self._window_samples = int(window_seconds * sample_rate)
        self._languages = languages

    def preprocess(self, samples: np.ndarray, language: str) -> Any:
        """What `transcribe` gets for one window, of at least one sample. Called on a helper thread."""
        return samples

    @abstractmethod
    def transcribe(self, windows: Sequence[Any]) -> Sequence[Transcript | None]:
        """One transcript for each window, given most urgent first.

        A step should be short. Give None for a window that is not finished, and it comes again in a later step.
        """

    def warm_up(self) -> None:
        window = self.preprocess(np.zeros(1, np.float32), "")
        while self.transcribe([window])[0] is None:
            pass

    def prepare(self, item: Chunk) -> list[Piece]:
        if item.language and item.language not in self._languages:
            raise InvalidInput(f"language: {self.name} does not know {item.language!r}")
        if item.kind == "audio":
            samples = decode_audio(item.tensors["file"].tobytes(), self.sample_rate)
        else:
            samples = item.tensors["samples"]
        windows = cut_at_pauses(samples, self._window_samples, int(PAUSE_SECONDS * self.sample_rate))
        return [Piece(self.preprocess(window, item.language), cost=1) for window in windows]

    def encode(self, pieces: Sequence[Any]) -> Sequence[Transcript | None]:
        return self.transcribe(pieces)

    def assemble(self, kind: str, results: Sequence[Transcript]) -> Chunk:
        text = "".join(result.text for result in results).strip()
        return Chunk("transcript", text, language=results[0].language)
