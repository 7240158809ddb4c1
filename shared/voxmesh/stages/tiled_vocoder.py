"""The vocoder of every voice whose decoder looks a fixed number of latent frames to each side."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import choose_voice
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.stages.vocoder import FrameStream, VocoderModel

TILE_FRAMES = 32
MAX_CHUNK_FRAMES = 2**16
# The talker's output and the vocoder's input. The channels depend on the voice, so the vocoder binds them.
LATENTS = Schema(latents=Field("float32", Dim("frames", dynamic=True, max=MAX_CHUNK_FRAMES), Dim("channels")))
LATENTS_EDGE = Edge(latents=LATENTS)


class TileDecoder(ABC):
    """The network of one voice, from its latent frames. Tiles have one size, so any requests can share a batch."""

    sample_rate: int
    frame_samples: int
    channels: int
    context_frames: int

    @abstractmethod
    def decode(self, tiles: np.ndarray, extents: list[tuple[int, int]]) -> np.ndarray:
        """From [tiles, TILE_FRAMES + 2 * context_frames, channels] to [tiles, TILE_FRAMES * frame_samples].

        An extent is where the utterance starts and ends, in frames from the tile's first own frame. Outside it the
        tile is zero.
        """


@dataclass
class Row:
    """Decode `frames` frames of `latents` from `start`. The rest of `latents` is context."""

    decoder: TileDecoder
    latents: np.ndarray
    start: int
    frames: int


class LatentStream(FrameStream):
    """The worker drains a complete utterance before it pushes the next, so only one is ever held."""

    def __init__(self, decoder: TileDecoder) -> None:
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


class TiledVocoder(VocoderModel):
    inputs = LATENTS_EDGE
    first_chunk_frames = TILE_FRAMES
    max_chunk_frames = 4 * TILE_FRAMES

    def __init__(self, name: str, decoders: Mapping[str, TileDecoder], max_batch_tiles: int) -> None:
        self._decoders = decoders
        self.name = name
        self.voices = list(decoders)
        self.max_batch_frames = max_batch_tiles * TILE_FRAMES

    def warm_up(self) -> None:
        """oneDNN compiles anew for each number of tiles."""
        for decoder in self._decoders.values():
            for frames in range(TILE_FRAMES, self.max_chunk_frames + 1, TILE_FRAMES):
                self.decode([Row(decoder, np.zeros((frames, decoder.channels), np.float32), 0, frames)])

    def open(self, voice: str) -> LatentStream:
        return LatentStream(self._decoders[choose_voice(voice, self.voices)])

    def decode(self, rows: Sequence[Row]) -> list[np.ndarray]:
        decoded = {}
        for decoder in {row.decoder for row in rows}:
            decoded[decoder] = iter(_decode_tiles(decoder, [row for row in rows if row.decoder is decoder]))
        return [next(decoded[row.decoder]) for row in rows]


def _decode_tiles(decoder: TileDecoder, rows: Sequence[Row]) -> list[np.ndarray]:
    context = decoder.context_frames
    starts = [(row, at) for row in rows for at in range(row.start, row.start + row.frames, TILE_FRAMES)]
    tiles = np.zeros((len(starts), TILE_FRAMES + 2 * context, decoder.channels), np.float32)
    for tile, (row, at) in zip(tiles, starts, strict=True):
        known = row.latents[max(0, at - context) : at + TILE_FRAMES + context]
        tile[max(0, context - at) :][: len(known)] = known
    samples = decoder.decode(tiles, [(-at, len(row.latents) - at) for row, at in starts])
    num_tiles = [math.ceil(row.frames / TILE_FRAMES) for row in rows]
    per_row = np.split(samples, np.cumsum(num_tiles)[:-1])
    return [own.ravel()[: row.frames * decoder.frame_samples] for row, own in zip(rows, per_row, strict=True)]
