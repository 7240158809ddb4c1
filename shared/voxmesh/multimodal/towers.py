"""The base class of tower-and-decoder models. The towers run in the encoder stage, and the decoder in the thinker."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from transformers import AutoConfig

from voxmesh.chat.template import ChatTemplate
from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.engine.chat_model import with_decoder_at
from voxmesh.engine.mtp import no_mtp_head
from voxmesh.engine.tower_chat import MediaChat, TowerChatModel
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import MODEL_TYPES
from voxmesh.media.audio import decode_audio
from voxmesh.runtime.time_slicing import Sliceable, SlicedWork, advance_in_order
from voxmesh.runtime.worker import Worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder.worker import FILE, EncoderModel, EncoderTask, EncoderWorker, samples_schema
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Take, Weights

STEP_SECONDS = 0.08
MAX_BATCH_ROWS = 8


class TowerModel(ABC):
    """A subclass names its tensors, runs its towers, and lays out their embeddings in a prompt."""

    kinds: ClassVar[Sequence[str]]  # the kinds of file that the model takes: audio, image or both
    tower_prefixes: ClassVar[Sequence[str]]
    decoder_prefix: ClassVar[str]  # what comes before `layers.0` in the decoder's tensor names
    head: ClassVar[str]  # the name of the LM head's weight
    sample_rate = 0  # stays 0 for a model that takes no audio
    is_exact = True  # False under --dtype auto, which lets the towers differ a little from those of transformers
    is_quantized = False  # True under --quantize, which lets a tower take 8 bits where 16 are its default

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = AutoConfig.from_pretrained(checkpoint.folder)
        self.placeholders = {f"{kind}_embeddings": getattr(self.config, f"{kind}_token_id") for kind in self.kinds}
        self.width = Dim("width", self.config.text_config.hidden_size)

    def schema(self) -> Schema:
        """Describe the tensors that the towers send to the decoder for one item. Clients may send these too."""
        tokens = Dim("tokens", dynamic=True, max=self.config.text_config.max_position_embeddings)
        return Schema(embeddings=Field("float32", tokens, self.width))

    def edge(self) -> dict[str, Schema]:
        return dict.fromkeys(self.placeholders, self.schema())

    @staticmethod
    def process(processor: Callable[..., Any], media: Any, **options: Any) -> Any:
        """Run one of transformers' processors, which refuses what it cannot use with a ValueError."""
        try:
            return processor(media, **options)
        except (ValueError, ZeroDivisionError) as error:
            raise InvalidInput(f"the model cannot use this media: {error}") from None

    def windows_of(self, item: Chunk, max_samples: int, min_samples: int) -> list[np.ndarray]:
        """Cut an item's audio into windows of `max_samples`. A last window under `min_samples` is dropped."""
        samples = item.tensors.get("samples")
        if samples is None:
            samples = decode_audio(item.tensors["file"].tobytes(), self.sample_rate)
        if len(samples) < min_samples:
            raise InvalidInput(f"the audio is shorter than {math.ceil(1000 * min_samples / self.sample_rate)} ms")
        return [samples[start : start + max_samples] for start in range(0, len(samples) - min_samples + 1, max_samples)]

    @staticmethod
    def check_finite(features: Any) -> Any:
        if not np.isfinite(np.asarray(features)).all():
            raise InvalidInput("the audio holds samples that are far out of range")
        return features

    @abstractmethod
    def load_towers(self, take: Take, kernels: Kernels) -> None: ...

    @abstractmethod
    def split(self, item: Chunk) -> list[Sliceable[Any]]:
        """Decode an item, on a helper thread. Return an unstarted generator for each window or tile."""

    def assemble(self, results: Sequence[Any]) -> dict[str, np.ndarray]:
        """Build the tensors of `schema` from the results of an item's windows or tiles."""
        return {"embeddings": np.concatenate(results)}

    def lay_out(self, chunk: Chunk, index: int, template: ChatTemplate) -> tuple[list[int], np.ndarray]:
        """Return the tokens and the embedding rows of the prompt's item `index`. Each row has a placeholder token."""
        rows = chunk.tensors["embeddings"]
        return [self.placeholders[chunk.kind]] * len(rows), rows

    @classmethod
    def load(cls, context: LoadContext) -> Worker[Any, Any]:
        checkpoint = Checkpoint(context.source)
        model = cls(checkpoint)
        model.is_exact = context.settings.dtype != "auto"
        model.is_quantized = context.settings.quantize is not None
        if context.stage == "thinker":
            return model._load_thinker(context)
        with Weights(checkpoint, *cls.tower_prefixes) as weights:
            model.load_towers(weights.take, context.kernels)
        return EncoderWorker(TowerEncoder(model), context.max_batch_rows)

    def _load_thinker(self, context: LoadContext) -> ThinkerWorker:
        settings = context.settings
        if settings.speculate == "mtp":
            raise no_mtp_head(self.checkpoint.name)
        template = ChatTemplate(self.checkpoint, settings.chat_template, enable_thinking=False)
        model = self.load_decoder(context, template)
        model.inputs |= self.edge()
        model.placeholders = list(self.placeholders.values())
        model.lay_out = lambda chunk, index: self.lay_out(chunk, index, template)
        return ThinkerWorker(model, settings)

    def load_decoder(self, context: LoadContext, template: ChatTemplate) -> MediaChat:
        """Load the decoder on the engine's layers."""
        checkpoint = self.checkpoint
        config = self.config.text_config
        if config.model_type not in MODEL_TYPES:
            raise StartupError(f"{checkpoint.name}: our decoder lacks the architecture {config.model_type!r}")
        with Weights(checkpoint, self.decoder_prefix, self.head) as weights:
            weights.refuse_outside(self.decoder_prefix, self.head, *self.tower_prefixes)
            config.tie_word_embeddings = self.head not in weights
            prefix = self.decoder_prefix
            if f"{prefix}model.norm.weight" in weights:  # as transformers 5.17 saves the audio models
                prefix += "model."
            take = with_decoder_at(weights.take, prefix, self.head)
            return TowerChatModel(
                checkpoint,
                template,
                config,
                take,
                context.kernels,
                context.settings.kv_cache_tokens,
                cache_budget=context.cache_budget,
            )


class TowerEncoder(EncoderModel):
    """Windows and tiles attend only within themselves, so each is a row of a batch, across requests."""

    max_batch_cost = MAX_BATCH_ROWS

    def __init__(self, model: TowerModel) -> None:
        self._model = model
        self.name = model.checkpoint.name
        self.sample_rate = model.sample_rate
        self.inputs = dict.fromkeys(model.kinds, FILE)
        if model.sample_rate:
            self.inputs["audio_samples"] = samples_schema(model.sample_rate)
        self.outputs = model.edge()

    def warm_up(self) -> None:
        """There is no warm-up: a window or tile takes seconds on a CPU, and the first is no slower than the rest."""

    def prepare(self, item: Chunk, options: Options) -> list[EncoderTask]:
        return [EncoderTask(SlicedWork(parts), cost=1) for parts in self._model.split(item)]

    def encode(self, batch: Sequence[SlicedWork[Any]]) -> list[Any]:
        advance_in_order(batch, STEP_SECONDS)
        return [work.result if work.done else None for work in batch]

    def assemble(self, kind: str, results: Sequence[Any]) -> Chunk:
        return Chunk(f"{kind.removesuffix('_samples')}_embeddings", tensors=self._model.assemble(results))
