"""What all tower-and-decoder models share. The towers run in the encoder stage, and the decoder in the thinker."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from transformers import AutoConfig

from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Field, Schema
from voxmesh.engine.chat_model import with_decoder_at
from voxmesh.engine.mtp import no_mtp_head
from voxmesh.engine.tower_chat import TowerChatModel
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.layers.decoder import MODEL_TYPES
from voxmesh.runtime.resumable import Parts, Resumable, advance_in_order
from voxmesh.runtime.worker import Worker
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.encoder import FILE, EncoderModel, EncoderWorker, Piece, samples_schema
from voxmesh.stages.thinker import ThinkerWorker
from voxmesh.text.template import ChatTemplate
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Take, Weights

STEP_SECONDS = 0.08
BATCH_PIECES = 8


class TowerModel(ABC):
    """A model says where its tensors are, runs its towers, and lays their rows out in a prompt."""

    kind: ClassVar[str]  # of the files that it takes: audio or image
    tower_prefixes: ClassVar[Sequence[str]]
    decoder_prefix: ClassVar[str]  # of `layers.0` and its siblings
    head: ClassVar[str]  # the tensor's name
    sample_rate = 0  # if it hears

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = AutoConfig.from_pretrained(checkpoint.folder)
        self.placeholder: int = getattr(self.config, f"{self.kind}_token_id")
        self.width = Dim("width", self.config.text_config.hidden_size)

    def processor_config(self, part: str) -> dict[str, Any]:
        """Of its feature_extractor or image_processor. Newer checkpoints keep that inside the processor's own."""
        whole = self.checkpoint.json("processor_config.json") if self.checkpoint.has("processor_config.json") else {}
        return whole.get(part) or self.checkpoint.json("preprocessor_config.json")

    def schema(self) -> Schema:
        """Of an item on its way from the towers to the decoder. Clients may send the same."""
        tokens = Dim("tokens", dynamic=True, max=self.config.text_config.max_position_embeddings)
        return Schema(embeddings=Field("float32", tokens, self.width))

    @abstractmethod
    def load_towers(self, take: Take, kernels: Kernels) -> None: ...

    @abstractmethod
    def split(self, item: Chunk) -> list[Parts[Any]]:
        """Decode an item, on a helper thread. Returns the work on each window or tile, which is not yet begun."""

    def assemble(self, results: Sequence[Any]) -> dict[str, np.ndarray]:
        """The tensors of `schema`."""
        return {"embeddings": np.concatenate(results)}

    def lay_out(self, chunk: Chunk, template: ChatTemplate) -> tuple[list[int], np.ndarray]:
        """An item's tokens, with a placeholder for each of its rows, and those rows."""
        rows = chunk.tensors["embeddings"]
        return [self.placeholder] * len(rows), rows

    @classmethod
    def load(cls, context: LoadContext) -> Worker[Any, Any]:
        checkpoint = Checkpoint(context.source)
        checkpoint.refuse_quantized()
        model = cls(checkpoint)
        if context.stage == "thinker":
            return ThinkerWorker(model._load_decoder(context), context.settings)
        with Weights(checkpoint, *cls.tower_prefixes) as weights:
            model.load_towers(weights.take, context.kernels)
        return EncoderWorker(Towers(model), context.max_batch_rows)

    def _load_decoder(self, context: LoadContext) -> TowerChatModel:
        checkpoint = self.checkpoint
        settings = context.settings
        config = self.config.text_config
        if config.model_type not in MODEL_TYPES:
            raise StartupError(f"{checkpoint.name}: our decoder lacks the architecture {config.model_type!r}")
        if settings.speculate == "mtp":
            raise no_mtp_head(checkpoint.name)
        template = ChatTemplate(checkpoint, settings.chat_template, enable_thinking=False)
        with Weights(checkpoint, self.decoder_prefix, self.head) as weights:
            weights.refuse_outside(self.decoder_prefix, self.head, *self.tower_prefixes)
            config.tie_word_embeddings = self.head not in weights
            take = with_decoder_at(weights.take, self.decoder_prefix, self.head)
            model = TowerChatModel(checkpoint, template, config, take, context.kernels, settings.kv_cache_tokens)
        model.inputs[f"{self.kind}_embeddings"] = self.schema()
        model.placeholder = self.placeholder
        model.lay_out = lambda chunk: self.lay_out(chunk, template)
        return model


class Towers(EncoderModel):
    """Windows and tiles attend only within themselves, so they are the rows of a batch, whoever they come from."""

    max_batch_cost = BATCH_PIECES

    def __init__(self, model: TowerModel) -> None:
        self._model = model
        self.name = model.checkpoint.name
        self.sample_rate = model.sample_rate
        self.inputs = {model.kind: FILE}
        if model.sample_rate:
            self.inputs["audio_samples"] = samples_schema(model.sample_rate)
        self.outputs = {f"{model.kind}_embeddings": model.schema()}

    def warm_up(self) -> None:
        """One window or tile takes seconds on a CPU, and a first one no longer than any other."""

    def prepare(self, item: Chunk, options: Options) -> list[Piece]:
        return [Piece(Resumable(parts), cost=1) for parts in self._model.split(item)]

    def encode(self, pieces: Sequence[Resumable[Any]]) -> list[Any]:
        advance_in_order(pieces, STEP_SECONDS)
        return [piece.result if piece.done else None for piece in pieces]

    def assemble(self, kind: str, results: Sequence[Any]) -> Chunk:
        return Chunk(f"{self._model.kind}_embeddings", tensors=self._model.assemble(results))
