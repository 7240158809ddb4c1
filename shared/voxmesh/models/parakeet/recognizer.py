"""Parakeet as the encoder stage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import AutoConfig

from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.models.parakeet.conformer import Subsampling, load_blocks
from voxmesh.models.parakeet.features import LogMel
from voxmesh.models.parakeet.heads import CtcHead, TdtHead
from voxmesh.models.parakeet.keywords import KeywordTrie, TokenLetters, keywords_of
from voxmesh.models.parakeet.lattice import Emission
from voxmesh.models.parakeet.search import decode
from voxmesh.runtime.cores import rebalance_threads
from voxmesh.runtime.time_slicing import SlicedWork
from voxmesh.runtime.worker import fill_batch
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder.recognizer import Clip, Transcript, WindowedListener
from voxmesh.stages.encoder.worker import EncoderWorker
from voxmesh.transcripts.segments import Token
from voxmesh.v1.types_pb2 import Capabilities
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights, under

WINDOW_SECONDS = 30
STEP_SECONDS = 0.08
CPU_BATCH_FRAMES = 128  # a larger batch is compute-bound, and only delays its first window
GPU_BATCH_FRAMES = 8192
# These are the languages of parakeet-tdt-0.6b-v3, which detects the language but does not report it.
V3_LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk".split()  # noqa: SIM905


@dataclass(eq=False)
class ParakeetWindow:
    hidden: Tensor  # the input of the next layer, which at first is the log-mel features
    language: str
    keywords: KeywordTrie
    next_block: int = -1  # -1 is the subsampling, which comes before block 0
    head: SlicedWork[list[Emission]] | None = None


class Parakeet(WindowedListener):
    """A step runs some blocks for the most urgent window, batched with the windows that are at the same block."""

    def __init__(self, name: str, kernels: Kernels) -> None:
        checkpoint = Checkpoint(name)
        config = AutoConfig.from_pretrained(checkpoint.folder)
        encoder = config.encoder_config
        is_ctc = config.model_type == "parakeet_ctc"
        if encoder.hidden_act != "silu" or not (is_ctc or config.hidden_act == "relu"):
            raise StartupError(f"{name} has other activations than the published Parakeet models")
        self._kernels = kernels
        with checkpoint.reading("preprocessor_config.json"):
            self._log_mel = LogMel(checkpoint.folder)
        with checkpoint.reading("tokenizer.json"):
            self._tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self._token_letters = TokenLetters(self._tokenizer)
        self._schema = Schema(features=Field("float32", Dim("frames", dynamic=True), Dim("mels", encoder.num_mel_bins)))
        rate = self._log_mel.sample_rate
        self._frame_seconds = self._log_mel.hop_samples * encoder.subsampling_factor / rate
        max_frames = int(WINDOW_SECONDS / self._frame_seconds) + 1
        with Weights(checkpoint) as weights:
            weights.skip("*.num_batches_tracked")
            self._subsampling = Subsampling(under(weights.take, "encoder.subsampling."), kernels, encoder)
            self._blocks = load_blocks(under(weights.take, "encoder."), kernels.eight_bit(), encoder, max_frames)
            self._head = (CtcHead if is_ctc else TdtHead)(weights.take, kernels, config)
        self._batch_frames = CPU_BATCH_FRAMES if kernels.device.type == "cpu" else GPU_BATCH_FRAMES
        self.capabilities = Capabilities(takes_prompt=True, gives_tokens=True)
        languages = ["en"] if self._tokenizer.token_to_id("<|de|>") is None else V3_LANGUAGES
        self._only_language = languages[0] if len(languages) == 1 else ""
        super().__init__(name, rate, WINDOW_SECONDS, languages, 8 if kernels.device.type == "cpu" else 32)

    def open_window(self, samples: np.ndarray, clip: Clip) -> ParakeetWindow:
        features = self._log_mel(samples)
        self._schema.validate({"features": features.numpy()})
        keywords = KeywordTrie(keywords_of(clip.hearing), self._token_letters)
        return ParakeetWindow(features, clip.language or self._only_language, keywords)

    def transcribe(self, windows: Sequence[ParakeetWindow]) -> list[Transcript | None]:
        stop_at = time.monotonic() + STEP_SECONDS
        most_urgent = windows[0]
        at_same_block = [window for window in windows if window.next_block == most_urgent.next_block]
        candidates = ((window, self._num_frames(window)) for window in at_same_block)
        batch = fill_batch(candidates, len(windows), self._batch_frames)
        while most_urgent.next_block < len(self._blocks):
            rebalance_threads()
            self._run_block(batch)
            if time.monotonic() > stop_at:
                return [None] * len(windows)
        for window in batch:
            window.head = window.head or SlicedWork(decode(self._head(window.hidden), window.keywords))
            window.head.advance(stop_at - time.monotonic())
        return [self._transcript(window) for window in windows]

    def _num_frames(self, window: ParakeetWindow) -> int:
        """Return the window's length in frames after subsampling."""
        if window.next_block >= 0:
            return len(window.hidden)
        feature_seconds = self._log_mel.hop_samples / self.sample_rate
        return int(len(window.hidden) * feature_seconds / self._frame_seconds)

    def _run_block(self, batch: Sequence[ParakeetWindow]) -> None:
        next_block = batch[0].next_block
        if next_block < 0:
            device, dtype = self._kernels.device, self._kernels.dtype
            outputs = [self._subsampling(window.hidden.to(device, dtype)) for window in batch]
        else:
            lengths = [len(window.hidden) for window in batch]
            packed = torch.cat([window.hidden for window in batch])
            outputs = list(self._blocks[next_block](packed, lengths).split(lengths))
        for window, output in zip(batch, outputs, strict=True):
            window.hidden = output
            window.next_block += 1

    def _transcript(self, window: ParakeetWindow) -> Transcript | None:
        if window.head is None or not window.head.done:
            return None
        stream = DecodeStream(skip_special_tokens=True)
        emissions = window.head.result
        texts = [stream.step(self._tokenizer, emission.token) or "" for emission in emissions]
        if texts:  # the tokenizer drops the space before the first word
            texts[0] = " " + texts[0]
        tokens = [
            Token(
                emission.token,
                text if emission.text is None else emission.text,
                emission.logprob,
                emission.start_frame * self._frame_seconds,
                emission.end_frame * self._frame_seconds,
            )
            for emission, text in zip(emissions, texts, strict=True)
        ]
        return Transcript("".join(token.text for token in tokens), window.language, tokens)


def load(context: LoadContext) -> EncoderWorker:
    return EncoderWorker(Parakeet(context.source, context.kernels), context.max_batch_rows)
