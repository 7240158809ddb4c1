"""The encoder's worker: each media item becomes one chunk, once. A prompt passes through, as do embeddings."""

import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_AUDIO_SECONDS, MAX_MEDIA_ITEMS, MAX_REQUEST_BYTES, check_size
from voxmesh.core.schema import NO_TENSORS, Dim, Edge, Field, Schema
from voxmesh.errors import InvalidInput
from voxmesh.runtime.worker import Job, Worker, fill_batch
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail

ITEMS_HELD = 4  # of one request, decoded and waiting
BATCHES_BEGUN = 3  # the pieces that are begun and unfinished fill at most this many batches
LONG_FILE_BYTES = 2 * 2**20
CACHE_BYTES = 256 * 2**20
SEGMENT_BLOAT = 4  # a message in memory, against its bytes on the wire
FILE = Schema(file=Field("uint8", Dim("bytes", dynamic=True, max=MAX_REQUEST_BYTES)))


def samples_schema(rate: int) -> Schema:
    return Schema(samples=Field("float32", Dim("samples", dynamic=True, max=MAX_AUDIO_SECONDS * rate)))


@dataclass(eq=False)
class Piece:
    """A row of a batch: a whole media item, or one window of it."""

    data: Any
    cost: int
    result: Any = None


class EncoderModel(ABC):
    name: str
    inputs: dict[str, Schema]
    outputs: dict[str, Schema]
    sample_rate: int
    max_batch_cost: int
    limits: Mapping[str, int] = {}
    languages: Sequence[str] = ()
    capabilities = Capabilities()

    def check(self, options: Options) -> None:
        """Refuse the options that it cannot honour."""
        return

    @abstractmethod
    def prepare(self, item: Chunk, options: Options) -> list[Piece]:
        """Decode an item and extract its features, on a helper thread. An item with nothing to encode has no piece."""

    @abstractmethod
    def encode(self, pieces: Sequence[Any]) -> Sequence[Any]:
        """One result for the data of each piece, or None for one that needs more steps."""

    @abstractmethod
    def assemble(self, kind: str, results: Sequence[Any]) -> Chunk:
        """An item's output, from its pieces' results in order."""

    @abstractmethod
    def warm_up(self) -> None: ...


@dataclass
class Item:
    kind: str
    digest: bytes = b""
    pieces: list[Piece] = field(default_factory=list)
    output: Chunk | None = None

    @property
    def unfinished(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.result is None]


@dataclass
class Encoding:
    items: deque[Item] = field(default_factory=deque)
    seen: int = 0


EncoderInput = tuple[Item, Piece | Chunk]  # a chunk is the item's output, which another request has made meanwhile


def _digest(chunk: Chunk, options: Options) -> bytes:
    """Of all that an item's output depends on."""
    [tensor] = chunk.tensors.values()
    seed = options.seed if options.hearing.temperature else 0
    settings = f"{chunk.kind} {chunk.detail} ".encode()
    if chunk.kind != "image":
        settings += f"{options.language} {seed} ".encode() + options.hearing.SerializeToString()
    return hashlib.sha256(settings).digest() + hashlib.sha256(tensor.data).digest()


def _size(chunk: Chunk) -> int:
    segment_bytes = sum(SEGMENT_BLOAT * segment.ByteSize() for segment in chunk.segments)
    return 4096 + len(chunk.text) + segment_bytes + sum(tensor.nbytes for tensor in chunk.tensors.values())


class EncoderWorker(Worker[Encoding, EncoderInput]):
    def __init__(self, model: EncoderModel, max_rows: int) -> None:
        self._model = model
        self._max_rows = max_rows
        self._cache: LRUCache[bytes, Chunk] = LRUCache(CACHE_BYTES, _size)
        self._encoded = 0
        self._begun: WeakSet[Piece] = WeakSet()  # their data holds a model's state
        self.model_name = model.name
        self.inputs = Edge(prompt=NO_TENSORS, **model.inputs | model.outputs)
        self.outputs = Edge(prompt=NO_TENSORS, **model.outputs)
        self.limits = {"sample_rate": model.sample_rate, "max_audio_seconds": MAX_AUDIO_SECONDS, **model.limits}
        self.languages = model.languages
        self.capabilities = Capabilities(replayable=True, takes_images="image" in model.inputs)
        self.capabilities.MergeFrom(model.capabilities)

    @property
    def model(self) -> EncoderModel:
        return self._model

    def warm_up(self) -> None:
        self._model.warm_up()

    def gauges(self) -> Mapping[str, int]:
        return {"items_encoded": self._encoded}

    def open(self, options: Options) -> Encoding:
        self._model.check(options)
        return Encoding()

    def has_room(self, job: Job[Encoding]) -> bool:
        return len(job.state.items) < ITEMS_HELD

    def accept(self, job: Job[Encoding], chunk: Chunk) -> None:
        check_size("the prompt", job.state.seen, MAX_MEDIA_ITEMS, "media items")
        if chunk.kind == "image" and chunk.text:
            raise InvalidInput("an image's chunk takes no `text`; give its resolution in `detail`")
        job.state.seen += 1
        item = Item(chunk.kind, output=chunk if chunk.kind in self.outputs.kinds else None)
        job.state.items.append(item)

        def look_up(digest: bytes) -> None:
            item.digest = digest
            item.output = self._cache.get(digest)
            if item.output is None:
                is_long = "file" in chunk.tensors and chunk.tensors["file"].nbytes > LONG_FILE_BYTES
                job.defer(lambda: self._model.prepare(chunk, job.options), take_pieces, is_long)
            self._deliver(job)

        def take_pieces(pieces: list[Piece]) -> None:
            item.pieces = pieces
            if not pieces:
                self._assemble(item)
                self._deliver(job)

        if item.output is None:
            job.defer(lambda: _digest(chunk, job.options), look_up)
        self._deliver(job)

    def end_input(self, job: Job[Encoding]) -> None:
        self._deliver(job)

    def choose(self, jobs: Sequence[Job[Encoding]]) -> list[tuple[Job[Encoding], EncoderInput]]:
        waiting = [(job, item) for job in jobs for item in job.state.items if item.pieces]
        if made := [(job, item) for job, item in waiting if item.digest in self._cache]:
            return [(job, (item, self._cache[item.digest])) for job, item in made[: self._max_rows]]
        # Of equal items, the one that has come furthest is encoded for all.
        leaders = {item.digest: item for _, item in sorted(waiting[::-1], key=lambda pair: -len(pair[1].unfinished))}
        # Every item's first piece goes before any item's second, so a long clip cannot hold up a short one.
        turns = [
            (turn, job, item, piece)
            for job, item in waiting
            if leaders[item.digest] is item
            for turn, piece in enumerate(item.unfinished)
        ]
        turns.sort(key=lambda entry: entry[0])
        held = sum(min(piece.cost, self._model.max_batch_cost) for piece in self._begun)
        resumable = [turn for turn in turns if turn[3] in self._begun]
        if resumable and held >= BATCHES_BEGUN * self._model.max_batch_cost:
            turns = resumable
        candidates = (((job, (item, piece)), piece.cost) for _, job, item, piece in turns)
        return fill_batch(candidates, self._max_rows, self._model.max_batch_cost)

    def run(self, rows: Sequence[EncoderInput]) -> Sequence[Any]:
        pieces = [piece.data for _, piece in rows if isinstance(piece, Piece)]
        return self._model.encode(pieces) if pieces else [chunk for _, chunk in rows]

    def record(self, job: Job[Encoding], row: EncoderInput, result: Any) -> None:
        item, work = row
        if isinstance(work, Chunk):
            item.pieces.clear()
            item.output = work
        elif result is None:
            self._begun.add(work)
        else:
            self._begun.discard(work)
            work.data = None
            work.result = result
            if not item.unfinished:
                self._assemble(item)
        self._deliver(job)

    def _assemble(self, item: Item) -> None:
        item.output = self._model.assemble(item.kind, [piece.result for piece in item.pieces])
        item.pieces.clear()
        self._encoded += 1
        if _size(item.output) <= CACHE_BYTES:
            self._cache[item.digest] = item.output

    def _deliver(self, job: Job[Encoding]) -> None:
        items = job.state.items
        while items and (chunk := items[0].output) is not None:
            items.popleft()
            if chunk.kind == "transcript":
                job.record_for_replay(Trail(heard=[chunk.text]))
            job.emit(chunk)
            if chunk.kind == "transcript" and not job.is_last_stage:
                job.report(chunk)
        if job.input_ended and not items:
            job.finish(Finish(reason="stop"))
