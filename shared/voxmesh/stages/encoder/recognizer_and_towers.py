"""The encoder for a model that takes images but no audio: its vision towers, and a speech recogniser beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from voxmesh.core.chunk import Chunk
from voxmesh.stages.encoder.worker import EncoderModel, EncoderTask
from voxmesh.v1.types_pb2 import Options


class ModelAndData(NamedTuple):
    model: EncoderModel
    data: Any


class RecognizerAndTowers(EncoderModel):
    def __init__(self, recognizer: EncoderModel, towers: EncoderModel) -> None:
        self._recognizer = recognizer
        self._towers = towers
        self.name = recognizer.name
        self.inputs = recognizer.inputs | towers.inputs
        self.outputs = recognizer.outputs | towers.outputs
        self.sample_rate = recognizer.sample_rate
        self.max_batch_cost = recognizer.max_batch_cost
        self.limits = recognizer.limits
        self.languages = recognizer.languages
        self.capabilities = recognizer.capabilities

    def _model_for(self, kind: str) -> EncoderModel:
        return self._towers if kind in self._towers.inputs else self._recognizer

    def warm_up(self) -> None:
        self._recognizer.warm_up()
        self._towers.warm_up()

    def check(self, options: Options) -> None:
        self._recognizer.check(options)

    def prepare(self, item: Chunk, options: Options) -> list[EncoderTask]:
        model = self._model_for(item.kind)
        return [EncoderTask(ModelAndData(model, task.data), task.cost) for task in model.prepare(item, options)]

    def encode(self, batch: Sequence[ModelAndData]) -> list[Any]:
        """Each step runs one model, that of the most urgent row. The other model's rows wait."""
        model = batch[0].model
        results = iter(model.encode([row.data for row in batch if row.model is model]))
        return [next(results) if row.model is model else None for row in batch]

    def assemble(self, kind: str, results: Sequence[Any]) -> Chunk:
        return self._model_for(kind).assemble(kind, results)
