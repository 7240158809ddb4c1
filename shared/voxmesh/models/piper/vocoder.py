"""The cascade's vocoder: Piper's latent frames to samples, batched across requests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import choose_voice
from voxmesh.kernels import Kernels
from voxmesh.models.piper.hifigan import TILE_FRAMES, HifiGan
from voxmesh.models.piper.voice import LATENTS, LATENTS_EDGE, load_voices
from voxmesh.stages.vocoder import FrameStream, VocoderModel


@dataclass
class Row:
    """Decode `frames` frames of `latents` from `start`. The rest of `latents` is context."""

    model: HifiGan
    latents: np.ndarray
    start: int
    frames: int


class LatentStream(FrameStream):
    """The worker drains a complete utterance before it pushes the next, so only one is ever held."""

    def __init__(self, model: HifiGan) -> None:
        self._model, self.sample_rate = model, model.sample_rate
        self._latents = np.zeros((0, model.channels), np.float32)
        self._start = 0  # the frames before it are decoded
        self._complete = False

    def push(self, chunk: Chunk) -> None:
        LATENTS.validate(chunk.tensors, {"channels": self._model.channels})
        if self._complete:
            self._latents, self._start = self._latents[:0], 0
        self._latents = np.concatenate([self._latents, chunk.tensors["latents"]])
        self._complete = chunk.boundary

    def end(self) -> None:
        self._complete = True

    def ready(self) -> tuple[int, bool]:
        withheld = 0 if self._complete else self._model.context_frames
        return max(0, len(self._latents) - self._start - withheld), self._complete

    def take(self, frames: int) -> Row:
        row = Row(self._model, self._latents, self._start, frames)
        spent = max(0, self._start + frames - self._model.context_frames)
        self._latents, self._start = self._latents[spent:], self._start + frames - spent
        return row


class PiperVocoder(VocoderModel):
    inputs = LATENTS_EDGE
    first_chunk_frames = TILE_FRAMES
    max_chunk_frames = 4 * TILE_FRAMES

    def __init__(self, sources: Sequence[str], kernels: Kernels) -> None:
        self._models = load_voices(sources, lambda voice: HifiGan(voice, kernels))
        self.name, self.voices = "piper", list(self._models)
        self.max_batch_frames = TILE_FRAMES * (4 if kernels.device.type == "cpu" else 256)

    def warm_up(self) -> None:
        """oneDNN compiles anew for each number of tiles."""
        for model in self._models.values():
            for frames in range(TILE_FRAMES, self.max_chunk_frames + 1, TILE_FRAMES):
                self.decode([Row(model, np.zeros((frames, model.channels), np.float32), 0, frames)])

    def open(self, voice: str) -> LatentStream:
        return LatentStream(self._models[choose_voice(voice, self.voices)])

    def decode(self, rows: Sequence[Row]) -> list[np.ndarray]:
        decoded = {}
        for model in {row.model for row in rows}:
            decoded[model] = iter(_decode_tiles(model, [row for row in rows if row.model is model]))
        return [next(decoded[row.model]) for row in rows]


def _decode_tiles(model: HifiGan, rows: Sequence[Row]) -> list[np.ndarray]:
    context = model.context_frames
    starts = [(row, at) for row in rows for at in range(row.start, row.start + row.frames, TILE_FRAMES)]
    tiles = np.zeros((len(starts), TILE_FRAMES + 2 * context, model.channels), np.float32)
    for tile, (row, at) in zip(tiles, starts, strict=True):
        known = row.latents[max(0, at - context) : at + TILE_FRAMES + context]
        tile[max(0, context - at) :][: len(known)] = known
    samples = model(torch.from_numpy(tiles), [(-at, len(row.latents) - at) for row, at in starts]).cpu().numpy()
    per_row = np.split(samples, np.cumsum([-(-row.frames // TILE_FRAMES) for row in rows[:-1]], dtype=int))
    return [own.ravel()[: row.frames * model.frame_samples] for row, own in zip(rows, per_row, strict=True)]
