"""Whisper as the encoder stage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import WhisperConfig, WhisperFeatureExtractor

from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.kernels import Kernels
from voxmesh.models.whisper.decoder import Decoding, WhisperDecoder
from voxmesh.models.whisper.encoder import WhisperEncoder
from voxmesh.models.whisper.padding import Frames, all_frames, thin_padding
from voxmesh.runtime.cores import reshare
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder import EncoderWorker
from voxmesh.stages.listener import Transcript, WindowedListener
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights, under

TOKENS_PER_SECOND = 30  # far above any speech; it ends the loops that noise can start
DECODE_SECONDS = 0.08  # of one step
SHORT_TURN_TOKENS = 32


@dataclass
class Window:
    features: np.ndarray  # log-mel
    frames: Frames
    max_tokens: int
    language: str
    decoding: Decoding | None = None  # once it has been through the encoder


class Whisper(WindowedListener):
    """A step runs the encoder on new windows, and then decodes all that are begun. Windows join and leave at any step.

    `thins_padding` is for a CPU. It changes some words, so without it the transcript is that of transformers.
    """

    def __init__(self, name: str, kernels: Kernels, thins_padding: bool = False) -> None:
        checkpoint = Checkpoint(name)
        config = WhisperConfig.from_pretrained(checkpoint.folder)
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self._kernels = kernels
        self._thins_padding = thins_padding
        self._window_frames = config.max_source_positions
        with Weights(checkpoint) as weights:
            weights.skip("proj_out.weight")  # tied to the embeddings
            self._tower = WhisperEncoder(under(weights.take, "model.encoder."), kernels, config)
            generation = checkpoint.json("generation_config.json")
            self._decoder = WhisperDecoder(under(weights.take, "model.decoder."), kernels, config, generation)
        on_cpu = kernels.device.type == "cpu"
        self._windows_begun_per_step = 1 if on_cpu else 8
        mels = Dim("mels", config.num_mel_bins)
        frames = Dim("frames", self._features.nb_max_frames)
        self._schema = Schema(features=Field("float32", mels, frames))
        super().__init__(
            name,
            sample_rate=self._features.sampling_rate,
            window_seconds=self._features.chunk_length,
            languages=self._decoder.languages,
            max_batch_windows=4 if on_cpu else 32,
        )

    def preprocess(self, samples: np.ndarray, language: str) -> Window:
        extractor = self._features
        # Every frame of the padding is the same, so only the first few are computed.
        length = min(extractor.n_samples, len(samples) + 3 * extractor.n_fft)
        output = extractor(samples, sampling_rate=self.sample_rate, max_length=length, return_tensors="np")
        [features] = output.input_features
        features = np.pad(features, ((0, 0), (0, extractor.nb_max_frames - features.shape[1])), "edge")
        self._schema.validate({"features": features})
        frames = all_frames(self._window_frames)
        if self._thins_padding:
            frames = thin_padding(len(samples) * self._window_frames // extractor.n_samples, self._window_frames)
        return Window(features, frames, TOKENS_PER_SECOND * (1 + len(samples) // self.sample_rate), language)

    def transcribe(self, windows: Sequence[Window]) -> list[Transcript | None]:
        for window in self._choose_new(windows):
            features = torch.from_numpy(window.features).to(self._kernels.device, self._kernels.dtype)
            audio = self._tower(features, window.frames)
            window.decoding = self._decoder.begin(audio, window.frames, window.max_tokens, window.language)
        rows = [window.decoding for window in windows if window.decoding]
        stop_at = time.monotonic() + DECODE_SECONDS
        while time.monotonic() < stop_at and not any(row.done for row in rows):
            reshare()
            self._decoder.step(rows)
        return [self._transcript(window.decoding) for window in windows]

    def _choose_new(self, windows: Sequence[Window]) -> list[Window]:
        """The encoder takes as long as a short turn's whole text, so such a turn is not made to wait for it."""
        first = windows[0].decoding
        if first and first.position < SHORT_TURN_TOKENS and self._windows_begun_per_step == 1:
            return []
        return [window for window in windows if window.decoding is None][: self._windows_begun_per_step]

    def _transcript(self, row: Decoding | None) -> Transcript | None:
        if row is None or not row.done:
            return None
        return Transcript(self._tokenizer.decode(row.text), self._decoder.language_of(row))


def load(context: LoadContext) -> EncoderWorker:
    thins_padding = context.kernels.device.type == "cpu" and context.settings.dtype == "auto"
    return EncoderWorker(Whisper(context.source, context.kernels, thins_padding), context.max_batch_rows)
