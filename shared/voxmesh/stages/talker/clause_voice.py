"""A voice that speaks a clause at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from voxmesh.core import draws
from voxmesh.core.chunk import Chunk
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.stages.talker.word_times import FrameSpan, is_phoneme


class SpeechSegment(NamedTuple):
    """A segment is one utterance for the vocoder. It plays for `num_frames`, and then for its chunk's pause."""

    chunk: Chunk
    num_frames: int


def total_frames(segments: Sequence[SpeechSegment]) -> int:
    """Return how long the segments play, pauses included."""
    return sum(segment.num_frames + segment.chunk.pause_frames for segment in segments)


class TalkerVoice(ABC):
    """This is what `ClauseTalker` needs of a voice, whatever kind of chunk its vocoder takes."""

    language: str  # This is a code such as en or en-us. English gets its numbers and abbreviations spelled out.
    sample_rate: int  # This is the rate of the vocoder's audio, in Hz.
    frame_samples: int  # The vocoder makes this many samples of each frame.
    takes_phonemes = False  # A voice that sets this accepts [[IPA]] within its text.

    @abstractmethod
    def synthesize(self, text: str, clause: "Clause") -> Sliceable[list[SpeechSegment]]:
        """Return the segments that speak `text`, or none if it has nothing to pronounce."""

    def count_phonemes(self, text: str) -> int:
        """Word timestamps need this count. Only a voice that fills `Clause.phonemes` is asked for it."""
        return sum(map(is_phoneme, text))

    @abstractmethod
    def empty_chunk(self) -> Chunk:
        """Return a chunk with no frames, which can carry a pause."""

    @abstractmethod
    def truncate(self, segment: SpeechSegment, frames: int) -> Chunk:
        """Return the segment's chunk with only its first `frames` frames, and no pause."""


class ClauseVoice(TalkerVoice):
    """A `ClauseVoice` is the half of one voice's network that turns text into latent frames."""

    @abstractmethod
    def speak(self, text: str, clause: "Clause") -> Sliceable[np.ndarray | None]:
        """Return float32 [frames, channels], or None for nothing to pronounce. `text` is already normalised.

        The method is a generator. Yield between layers, so that other requests can preempt a long clause.
        """

    def synthesize(self, text: str, clause: "Clause") -> Sliceable[list[SpeechSegment]]:
        latents = yield from self.speak(text, clause)
        if latents is None or not len(latents):
            return []
        return [SpeechSegment(Chunk("latents", tensors={"latents": latents}, boundary=True), len(latents))]

    def empty_chunk(self) -> Chunk:
        return Chunk("latents", tensors={"latents": np.zeros((0, 1), np.float32)}, boundary=True)

    def truncate(self, segment: SpeechSegment, frames: int) -> Chunk:
        return replace(segment.chunk, tensors={"latents": segment.chunk.tensors["latents"][:frames]}, pause_frames=0)


@dataclass
class Clause:
    voice: TalkerVoice
    text: str
    seed: int
    index: int  # This is the clause's position in its reply.
    speed: float = 1.0
    phonemes: list[FrameSpan] = field(default_factory=list)  # A voice that knows its durations appends them here.

    def noise(self, stream: draws.Stream, *shape: int) -> np.ndarray:
        """Return standard normal draws that depend only on the seed and `index`, so that a reply can resume."""
        return draws.normal(self.seed, stream, self.index, *shape)
