"""The encoder of a model that sees but cannot hear: its towers, beside a recogniser."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from voxmesh.core.chunk import Chunk
from voxmesh.stages.encoder.worker import EncoderModel, Piece
from voxmesh.v1.types_pb2 import Options


class Owned(NamedTuple):
    model: EncoderModel
    data: Any


class RecognizerAndTowers(EncoderModel):
    def __init__(self, ears: EncoderModel, towers: EncoderModel) -> None:
        self._ears = ears
        self._towers = towers
        self.name = ears.name
        self.inputs = ears.inputs | towers.inputs
        self.outputs = ears.outputs | towers.outputs
        self.sample_rate = ears.sample_rate
        self.max_batch_cost = ears.max_batch_cost
        self.limits = ears.limits
        self.languages = ears.languages
        self.capabilities = ears.capabilities

    def _model_for(self, kind: str) -> EncoderModel:
        return self._towers if kind in self._towers.inputs else self._ears

    def warm_up(self) -> None:
        self._ears.warm_up()
        self._towers.warm_up()

    def check(self, options: Options) -> None:
        self._ears.check(options)

    def prepare(self, item: Chunk, options: Options) -> list[Piece]:
        model = self._model_for(item.kind)
        return [Piece(Owned(model, piece.data), piece.cost) for piece in model.prepare(item, options)]

    def encode(self, pieces: Sequence[Owned]) -> list[Any]:
        """A step goes to the model that has the most urgent piece."""
        model = pieces[0].model
        results = iter(model.encode([piece.data for piece in pieces if piece.model is model]))
        return [next(results) if piece.model is model else None for piece in pieces]

    def assemble(self, kind: str, results: Sequence[Any]) -> Chunk:
        return self._model_for(kind).assemble(kind, results)
