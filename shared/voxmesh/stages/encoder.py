"""The encoder's worker: each media item becomes one chunk, and a prompt passes through."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from voxmesh.chunk import Chunk
from voxmesh.limits import MAX_AUDIO_SECONDS, MAX_MEDIA_ITEMS, MAX_REQUEST_BYTES, check_size
from voxmesh.schema import NO_TENSORS, Dim, Edge, Field, Schema
from voxmesh.v1.types_pb2 import Finish, Options
from voxmesh.worker import Job, Worker, fill_batch

ITEMS_HELD = 4  # of one request, decoded and waiting
FILE = Schema(file=Field("uint8", Dim("bytes", dynamic=True, max=MAX_REQUEST_BYTES)))


def samples_schema(rate: int) -> Schema:
    return Schema(samples=Field("float32", Dim("samples", dynamic=True, max=MAX_AUDIO_SECONDS * rate)))


@dataclass
class Piece:
    """A row of a batch: a whole media item, or one window of it."""

    data: Any
    cost: int


class EncoderModel(ABC):
    name: str
    inputs: dict[str, Schema]
    outputs: dict[str, Schema]
    sample_rate: int
    max_batch_cost: int

    @abstractmethod
    def prepare(self, item: Chunk) -> list[Piece]:
        """Decode an item and extract its features. Called on a helper thread."""

    @abstractmethod
    def encode(self, pieces: Sequence[Any]) -> Sequence[Any]:
        """One result for the data of each piece."""

    @abstractmethod
    def assemble(self, results: Sequence[Any]) -> Chunk:
        """An item's output, from its pieces' results in order."""

    @abstractmethod
    def warm_up(self) -> None: ...


@dataclass
class Item:
    pieces: deque[Piece] = field(default_factory=deque)
    results: list[Any] = field(default_factory=list)
    output: Chunk | None = None


@dataclass
class Encoding:
    items: deque[Item] = field(default_factory=deque)
    seen: int = 0


class EncoderWorker(Worker[Encoding, tuple[Item, Piece]]):
    def __init__(self, model: EncoderModel, max_rows: int) -> None:
        self._model, self._max_rows = model, max_rows
        self.model_name = model.name
        self.inputs = Edge(prompt=NO_TENSORS, **model.inputs)
        self.outputs = Edge(prompt=NO_TENSORS, **model.outputs)
        self.limits = {"sample_rate": model.sample_rate, "max_audio_seconds": MAX_AUDIO_SECONDS}

    def warm_up(self) -> None:
        self._model.warm_up()

    def open(self, options: Options) -> Encoding:
        return Encoding()

    def has_room(self, job: Job[Encoding]) -> bool:
        return len(job.state.items) < ITEMS_HELD

    def accept(self, job: Job[Encoding], chunk: Chunk) -> None:
        check_size("the prompt", job.state.seen, MAX_MEDIA_ITEMS, "media items")
        job.state.seen += 1
        item = Item(output=chunk if chunk.kind == "prompt" else None)
        job.state.items.append(item)
        if item.output is None:
            job.defer(lambda: self._model.prepare(chunk), item.pieces.extend)
        self._deliver(job)

    def end_input(self, job: Job[Encoding]) -> None:
        self._deliver(job)

    def choose(self, jobs: Sequence[Job[Encoding]]) -> list[tuple[Job[Encoding], tuple[Item, Piece]]]:
        # Every job's first piece goes before any job's second, so a long clip cannot hold up a short one.
        turns = [
            (turn, job, row)
            for job in jobs
            for turn, row in enumerate((item, piece) for item in job.state.items for piece in item.pieces)
        ]
        turns.sort(key=lambda entry: entry[0])
        candidates = (((job, row), row[1].cost) for _, job, row in turns)
        return fill_batch(candidates, self._max_rows, self._model.max_batch_cost)

    def run(self, rows: Sequence[tuple[Item, Piece]]) -> Sequence[Any]:
        return self._model.encode([piece.data for _, piece in rows])

    def record(self, job: Job[Encoding], row: tuple[Item, Piece], result: Any) -> None:
        item, _ = row
        item.pieces.popleft()
        item.results.append(result)
        if not item.pieces:
            item.output = self._model.assemble(item.results)
            self._deliver(job)

    def _deliver(self, job: Job[Encoding]) -> None:
        items = job.state.items
        while items and (chunk := items[0].output) is not None:
            items.popleft()
            job.emit(chunk)
            if chunk.kind == "transcript" and not job.last:
                job.report(chunk)
        if job.input_ended and not items:
            job.finish(Finish(reason="stop"))
