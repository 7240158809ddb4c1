"""A voice that speaks a clause at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from voxmesh.core import draws
from voxmesh.core.chunk import Chunk
from voxmesh.runtime.resumable import Parts
from voxmesh.stages.talker.word_times import Span, is_phoneme


class Piece(NamedTuple):
    """One utterance for the vocoder. It plays for `frames`, and then its chunk's pause."""

    chunk: Chunk
    frames: int


def played_frames(pieces: Sequence[Piece]) -> int:
    """With their pauses."""
    return sum(piece.frames + piece.chunk.pause_frames for piece in pieces)


class Voice(ABC):
    language: str  # such as en or en-us; English gets its numbers and abbreviations spelled out
    sample_rate: int
    frame_samples: int
    takes_phonemes = False  # as [[IPA]] within its text

    @abstractmethod
    def pieces(self, text: str, clause: "Clause") -> Parts[list[Piece]]:
        """Empty for nothing to pronounce."""

    def count_phonemes(self, text: str) -> int:
        """For a voice that fills `Clause.phonemes`."""
        return sum(map(is_phoneme, text))

    @abstractmethod
    def silence(self) -> Chunk:
        """One that holds no sound, to carry a pause."""

    @abstractmethod
    def shortened(self, piece: Piece, frames: int) -> Chunk:
        """Its first frames."""


class ClauseVoice(Voice):
    """The network of one voice, up to its latent frames."""

    @abstractmethod
    def speak(self, text: str, clause: "Clause") -> Parts[np.ndarray | None]:
        """Return float32 [frames, channels], or None for nothing to pronounce. `text` is the clause as it is read.

        It is a generator. Yield between layers, so that a long clause can give way to other requests.
        """

    def pieces(self, text: str, clause: "Clause") -> Parts[list[Piece]]:
        latents = yield from self.speak(text, clause)
        if latents is None or not len(latents):
            return []
        return [Piece(Chunk("latents", tensors={"latents": latents}, boundary=True), len(latents))]

    def silence(self) -> Chunk:
        return Chunk("latents", tensors={"latents": np.zeros((0, 1), np.float32)}, boundary=True)

    def shortened(self, piece: Piece, frames: int) -> Chunk:
        return replace(piece.chunk, tensors={"latents": piece.chunk.tensors["latents"][:frames]}, pause_frames=0)


@dataclass
class Clause:
    voice: Voice
    text: str
    seed: int
    index: int  # in its reply
    speed: float = 1.0
    phonemes: list[Span] = field(default_factory=list)  # a voice that has their durations puts them here

    def noise(self, stream: draws.Stream, *shape: int) -> np.ndarray:
        """Standard normal draws that depend on the seed and the clause's place alone, so that a reply can resume."""
        return draws.normal(self.seed, stream, self.index, *shape)
