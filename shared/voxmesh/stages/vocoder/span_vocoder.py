"""The vocoder of every voice whose decoder reads a fixed number of latent frames on each side of a sample."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import check_pause
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.core.voices import choose_voice
from voxmesh.errors import InvalidInput
from voxmesh.runtime.time_slicing import Sliceable, SlicedWork, finish_together
from voxmesh.stages.declaration import check_attributes
from voxmesh.stages.vocoder.worker import FrameStream, VocoderModel

MAX_CHUNK_FRAMES = 2**16
MAX_WARMED_VOICES = 4  # One model can have hundreds of speakers.
# Latents go from the talker to the vocoder. The number of channels depends on the voice, so the vocoder checks it.
LATENTS = Schema(latents=Field("float32", Dim("frames", dynamic=True, min=0, max=MAX_CHUNK_FRAMES), Dim("channels")))
LATENTS_EDGE = Edge(latents=LATENTS)


class SpanDecoder(ABC):
    """A decoder is the half of one voice's network that turns latent frames into samples."""

    sample_rate: int
    frame_samples: int
    channels: int
    context_frames: int

    @abstractmethod
    def decode(self, latents: np.ndarray, wanted: range) -> np.ndarray:
        """Return the float32 samples of the `wanted` frames of latents [frames, channels].

        `latents` has at least `context_frames` more on each side of that range, or all that the utterance has.
        """

    def decode_batched(self, latents: np.ndarray, wanted: range) -> Sliceable[np.ndarray]:
        """A step advances this generator in turn for each of its rows, so one that overrides it can batch them."""
        yield
        return self.decode(latents, wanted)


@dataclass
class SpanInput:
    """One request's part of a step is `num_frames` frames of `latents` from `start`. The rest is context."""

    decoder: SpanDecoder
    latents: np.ndarray
    start: int
    num_frames: int
    pause_frames: int  # This much silence follows the decoded frames.


class LatentStream(FrameStream):
    """The worker drains a complete utterance before it pushes the next, so only one is ever held."""

    def __init__(self, decoders: Mapping[str, SpanDecoder], voice: str) -> None:
        self._decoders = decoders
        self._voice = voice
        self._decoder = decoders[voice]
        self.sample_rate = self._decoder.sample_rate
        self._latents = np.zeros((0, self._decoder.channels), np.float32)
        self._start = 0  # The frames before this index are decoded, and are kept as context.
        self._pause_frames = 0
        self._utterance_ended = False

    def push(self, chunk: Chunk) -> None:
        if self._utterance_ended or not len(self._latents):
            self._begin_utterance(chunk.voice or self._voice)
        check_pause(chunk.pause_frames * self._decoder.frame_samples / self.sample_rate)
        if len(latents := chunk.tensors["latents"]):
            LATENTS.validate(chunk.tensors, {"channels": self._decoder.channels})
            self._latents = np.concatenate([self._latents, latents])
        self._utterance_ended = chunk.boundary
        self._pause_frames = chunk.pause_frames if chunk.boundary else 0

    def _begin_utterance(self, voice: str) -> None:
        self._decoder = self._decoders[choose_voice(voice, list(self._decoders))]
        if self._decoder.sample_rate != self.sample_rate:
            raise InvalidInput(f"the voice {voice} has another sample rate than the request's")
        self._latents = np.zeros((0, self._decoder.channels), np.float32)
        self._start = 0

    def end(self) -> None:
        self._utterance_ended = True

    def ready(self) -> tuple[int, bool]:
        lookahead_frames = 0 if self._utterance_ended else self._decoder.context_frames
        speech_frames = max(0, len(self._latents) - self._start - lookahead_frames)
        return speech_frames + self._pause_frames, self._utterance_ended

    def take(self, frames: int) -> SpanInput:
        speech_frames = min(frames, len(self._latents) - self._start)
        row = SpanInput(self._decoder, self._latents, self._start, speech_frames, frames - speech_frames)
        dropped_frames = max(0, self._start + speech_frames - self._decoder.context_frames)
        self._latents = self._latents[dropped_frames:]
        self._start += speech_frames - dropped_frames
        self._pause_frames -= row.pause_frames
        return row


class SpanVocoder(VocoderModel):
    """A step decodes its rows one by one, which fills a CPU's cores, unless their decoders batch them."""

    inputs = LATENTS_EDGE
    first_chunk_frames = 32
    max_chunk_frames = 128
    fixed_chunks = True

    def __init__(self, name: str, decoders: Mapping[str, SpanDecoder], max_batch_frames: int) -> None:
        for decoder in decoders.values():
            check_attributes(decoder, SpanDecoder)
        self._decoders = decoders
        self.name = name
        self.voices = list(decoders)
        self.max_batch_frames = max_batch_frames

    def warm_up(self) -> None:
        frames = self.first_chunk_frames
        for decoder in islice(self._decoders.values(), MAX_WARMED_VOICES):
            decoder.decode(np.zeros((frames, decoder.channels), np.float32), range(frames))

    def open(self, voice: str) -> LatentStream:
        return LatentStream(self._decoders, choose_voice(voice, self.voices))

    def decode(self, rows: Sequence[SpanInput]) -> list[np.ndarray]:
        works = [SlicedWork(_decode_span(row)) for row in rows]
        for error in finish_together(works).values():
            raise error
        return [work.result for work in works]


def _decode_span(row: SpanInput) -> Sliceable[np.ndarray]:
    pause = np.zeros(row.pause_frames * row.decoder.frame_samples, np.float32)
    if not row.num_frames:
        return pause
    samples = yield from row.decoder.decode_batched(row.latents, range(row.start, row.start + row.num_frames))
    return np.concatenate([samples, pause])
