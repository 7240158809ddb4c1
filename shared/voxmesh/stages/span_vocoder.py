"""The vocoder of every voice whose decoder looks a fixed number of latent frames to each side."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import choose_voice
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.stages.vocoder import FrameStream, VocoderModel

MAX_CHUNK_FRAMES = 2**16
# The talker's output and the vocoder's input. The channels depend on the voice, so the vocoder binds them.
LATENTS = Schema(latents=Field("float32", Dim("frames", dynamic=True, max=MAX_CHUNK_FRAMES), Dim("channels")))
LATENTS_EDGE = Edge(latents=LATENTS)


class SpanDecoder(ABC):
    """The network of one voice, from its latent frames."""

    sample_rate: int
    frame_samples: int
    channels: int
    context_frames: int

    @abstractmethod
    def decode(self, latents: np.ndarray, wanted: range) -> np.ndarray:
        """The float32 samples of the `wanted` frames of latents [frames, channels].

        On each side of those are at least `context_frames` more, or all that the utterance has.
        """


@dataclass
class Row:
    """Decode `frames` frames of `latents` from `start`. The rest of `latents` is context."""

    decoder: SpanDecoder
    latents: np.ndarray
    start: int
    frames: int


class LatentStream(FrameStream):
    """The worker drains a complete utterance before it pushes the next, so only one is ever held."""

    def __init__(self, decoder: SpanDecoder) -> None:
        self.sample_rate = decoder.sample_rate
        self._decoder = decoder
        self._latents = np.zeros((0, decoder.channels), np.float32)
        self._start = 0  # the frames before it are decoded
        self._complete = False

    def push(self, chunk: Chunk) -> None:
        LATENTS.validate(chunk.tensors, {"channels": self._decoder.channels})
        if self._complete:
            self._latents = self._latents[:0]
            self._start = 0
        self._latents = np.concatenate([self._latents, chunk.tensors["latents"]])
        self._complete = chunk.boundary

    def end(self) -> None:
        self._complete = True

    def ready(self) -> tuple[int, bool]:
        withheld = 0 if self._complete else self._decoder.context_frames
        return max(0, len(self._latents) - self._start - withheld), self._complete

    def take(self, frames: int) -> Row:
        row = Row(self._decoder, self._latents, self._start, frames)
        spent = max(0, self._start + frames - self._decoder.context_frames)
        self._latents = self._latents[spent:]
        self._start += frames - spent
        return row


class SpanVocoder(VocoderModel):
    """A step decodes its rows one by one: each is thousands of samples, which fill the cores without padding."""

    inputs = LATENTS_EDGE
    first_chunk_frames = 32
    max_chunk_frames = 128
    fixed_chunks = True

    def __init__(self, name: str, decoders: Mapping[str, SpanDecoder], max_batch_frames: int) -> None:
        self._decoders = decoders
        self.name = name
        self.voices = list(decoders)
        self.max_batch_frames = max_batch_frames

    def warm_up(self) -> None:
        frames = self.first_chunk_frames
        for decoder in self._decoders.values():
            decoder.decode(np.zeros((frames, decoder.channels), np.float32), range(frames))

    def open(self, voice: str) -> LatentStream:
        return LatentStream(self._decoders[choose_voice(voice, self.voices)])

    def decode(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return [row.decoder.decode(row.latents, range(row.start, row.start + row.frames)) for row in rows]
