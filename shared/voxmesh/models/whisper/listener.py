"""Whisper as the cascade's encoder: a clip in, its transcript out."""

from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import WhisperConfig, WhisperFeatureExtractor

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import NO_TENSORS, Dim, Field, Schema
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import Kernels
from voxmesh.media.audio import decode_audio
from voxmesh.models.whisper.decoder import WhisperDecoder
from voxmesh.models.whisper.encoder import WhisperEncoder
from voxmesh.stages.encoder import FILE, EncoderModel, Piece, samples_schema
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights, under

TOKENS_PER_SECOND = 30  # far above any speech; it ends the loops that noise can start
PAUSE_SECONDS = 0.3
Window = tuple[np.ndarray, int, str]  # log-mel features, the most tokens that they can hold, and their language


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


class Whisper(EncoderModel):
    """Two ways to go faster cost words: a shorter window makes it repeat itself, and bfloat16 mishears in noise."""

    def __init__(self, name: str, kernels: Kernels) -> None:
        checkpoint = Checkpoint(name)
        if checkpoint.model_type != "whisper":
            raise StartupError(f"--ears needs a Whisper model, but {name} is of type {checkpoint.model_type!r}")
        on_cpu = kernels.device.type == "cpu"
        config = WhisperConfig.from_pretrained(checkpoint.folder)
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self._kernels = kernels
        with Weights(checkpoint) as weights:
            weights.skip("proj_out.weight")  # tied to the embeddings
            self._tower = WhisperEncoder(under(weights.take, "model.encoder."), kernels, config)
            generation = checkpoint.json("generation_config.json")
            self._decoder = WhisperDecoder(under(weights.take, "model.decoder."), kernels, config, generation)
        self.name, self.sample_rate = name, self._features.sampling_rate
        self.max_batch_cost = 4 if on_cpu else 32  # windows
        self._tower_rows = 1 if on_cpu else 32  # a second window would push the first out of a CPU's cache
        self.inputs = {"audio": FILE, "audio_samples": samples_schema(self.sample_rate)}
        self.outputs = {"transcript": NO_TENSORS}
        mels, frames = Dim("mels", config.num_mel_bins), Dim("frames", self._features.nb_max_frames)
        self._window = Schema(features=Field("float32", mels, frames))

    def warm_up(self) -> None:
        [piece] = self.prepare(Chunk("audio_samples", tensors={"samples": np.zeros(1, np.float32)}))
        self.encode([piece.data])

    def prepare(self, item: Chunk) -> list[Piece]:
        rate = self.sample_rate
        samples = (
            decode_audio(item.tensors["file"].tobytes(), rate) if item.kind == "audio" else item.tensors["samples"]
        )
        if item.language and item.language not in self._decoder.languages:
            raise InvalidInput(f"language: {self.name} does not know {item.language!r}")
        pieces = []
        for window in cut_at_pauses(samples, self._features.n_samples, int(PAUSE_SECONDS * rate)):
            # Every frame of the padding is the same, so only the first few are computed.
            length = min(self._features.n_samples, len(window) + 3 * self._features.n_fft)
            [features] = self._features(
                window, sampling_rate=rate, max_length=length, return_tensors="np"
            ).input_features
            features = np.pad(features, ((0, 0), (0, self._features.nb_max_frames - features.shape[1])), "edge")
            self._window.validate({"features": features})
            pieces.append(Piece((features, TOKENS_PER_SECOND * (1 + len(window) // rate), item.language), cost=1))
        return pieces

    def encode(self, pieces: Sequence[Window]) -> list[tuple[str, str]]:
        """Each window's text and language."""
        windows, max_tokens, languages = zip(*pieces, strict=True)
        batch, _ = self._window.collate([{"features": features} for features in windows])
        features = torch.from_numpy(batch["features"]).to(self._kernels.device, self._kernels.dtype)
        audio = torch.cat([self._tower(rows) for rows in features.split(self._tower_rows)])
        tokens, spoken_in = self._decoder.transcribe(audio, max_tokens, languages)
        return list(zip(map(self._tokenizer.decode, tokens), spoken_in, strict=True))

    def assemble(self, kind: str, results: Sequence[tuple[str, str]]) -> Chunk:
        return Chunk("transcript", "".join(text for text, _ in results).strip(), language=results[0][1])
