"""Whisper as the encoder stage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import WhisperConfig, WhisperFeatureExtractor

from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.kernels import Kernels
from voxmesh.models.whisper.decoder import WhisperDecoder
from voxmesh.models.whisper.encoder import WhisperEncoder
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder import EncoderWorker
from voxmesh.stages.listener import Transcript, WindowedListener
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights, under

TOKENS_PER_SECOND = 30  # far above any speech; it ends the loops that noise can start


class Window(NamedTuple):
    features: np.ndarray  # log-mel
    max_tokens: int
    language: str


class Whisper(WindowedListener):
    """Two ways to go faster cost words: a shorter window makes it repeat itself, and bfloat16 mishears in noise."""

    def __init__(self, name: str, kernels: Kernels) -> None:
        checkpoint = Checkpoint(name)
        config = WhisperConfig.from_pretrained(checkpoint.folder)
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self._kernels = kernels
        with Weights(checkpoint) as weights:
            weights.skip("proj_out.weight")  # tied to the embeddings
            self._tower = WhisperEncoder(under(weights.take, "model.encoder."), kernels, config)
            generation = checkpoint.json("generation_config.json")
            self._decoder = WhisperDecoder(under(weights.take, "model.decoder."), kernels, config, generation)
        on_cpu = kernels.device.type == "cpu"
        self._tower_rows = 1 if on_cpu else 32  # a second window would push the first out of a CPU's cache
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
        return Window(features, TOKENS_PER_SECOND * (1 + len(samples) // self.sample_rate), language)

    def transcribe(self, windows: Sequence[Window]) -> list[Transcript]:
        batch, _ = self._schema.collate([{"features": window.features} for window in windows])
        features = torch.from_numpy(batch["features"]).to(self._kernels.device, self._kernels.dtype)
        audio = torch.cat([self._tower(rows) for rows in features.split(self._tower_rows)])
        tokens, languages = self._decoder.transcribe(
            audio, [window.max_tokens for window in windows], [window.language for window in windows]
        )
        texts = map(self._tokenizer.decode, tokens)
        return [Transcript(text, language) for text, language in zip(texts, languages, strict=True)]


def load(context: LoadContext) -> EncoderWorker:
    return EncoderWorker(Whisper(context.source, context.kernels), context.max_batch_rows)
