"""The encoder's worker turns each media item into one chunk, and caches it. Prompts and embeddings pass through."""

import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any
from weakref import WeakSet

from cachetools import LRUCache

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_AUDIO_SECONDS, MAX_MEDIA_ITEMS, MAX_REQUEST_BYTES, check_size
from voxmesh.core.schema import NO_TENSORS, Dim, Edge, Field, Schema
from voxmesh.errors import InvalidInput
from voxmesh.runtime.worker import Job, Worker, fill_batch
from voxmesh.stages.encoder.streamed_clip import StreamedClip, resampled
from voxmesh.v1.types_pb2 import Capabilities, Finish, Options, Trail

MAX_PENDING_ITEMS = 4  # a request holds at most this many items that are not yet emitted
MAX_STARTED_BATCHES = 3  # tasks that are started and unfinished hold model state, so they fill at most this many
LONG_FILE_BYTES = 2 * 2**20  # a larger file is decoded at a low priority
CACHE_BYTES = 256 * 2**20
SEGMENT_MEMORY_FACTOR = 4  # a parsed `Segment` takes about this many times its serialized size
FILE = Schema(file=Field("uint8", Dim("bytes", dynamic=True, max=MAX_REQUEST_BYTES)))


def samples_schema(rate: int) -> Schema:
    return Schema(samples=Field("float32", Dim("samples", dynamic=True, max=MAX_AUDIO_SECONDS * rate)))


@dataclass(eq=False)
class EncoderTask:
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
        """Refuse the options that the model cannot honour."""
        return

    @abstractmethod
    def prepare(self, item: Chunk, options: Options) -> list[EncoderTask]:
        """Decode an item and extract its features, on a helper thread. An item with nothing to encode has no task."""

    @abstractmethod
    def encode(self, batch: Sequence[Any]) -> Sequence[Any]:
        """Run one step on the tasks' `data`. Return each one's result, or None if it needs more steps."""

    @abstractmethod
    def assemble(self, kind: str, results: Sequence[Any]) -> Chunk:
        """Build an item's output from its tasks' results, which are in order."""

    @abstractmethod
    def warm_up(self) -> None: ...


@dataclass
class PendingItem:
    """A request's input chunk, until its output is emitted."""

    kind: str
    cache_key: bytes = b""
    tasks: list[EncoderTask] = field(default_factory=list)
    output: Chunk | None = None

    @property
    def unfinished(self) -> list[EncoderTask]:
        return [task for task in self.tasks if task.result is None]


@dataclass
class EncoderState:
    items: deque[PendingItem] = field(default_factory=deque)
    num_accepted: int = 0
    has_prompt: bool = False
    open_clip: StreamedClip | None = None


# A row holds a task to run, or the item's whole output if another request has cached that in the meantime.
EncoderInput = tuple[PendingItem, EncoderTask | Chunk]


def _cache_key(chunk: Chunk, options: Options, salt: str) -> bytes:
    """Hash everything that an item's output depends on."""
    [tensor] = chunk.tensors.values()
    seed = options.seed if options.hearing.temperature else 0
    settings = f"{salt!r} {chunk.kind} {chunk.detail} {chunk.sample_rate} ".encode()
    if chunk.kind != "image":
        settings += f"{options.language} {seed} ".encode() + options.hearing.SerializeToString()
    return hashlib.sha256(settings).digest() + hashlib.sha256(tensor.data).digest()


def _size_bytes(chunk: Chunk) -> int:
    segment_bytes = sum(SEGMENT_MEMORY_FACTOR * segment.ByteSize() for segment in chunk.segments)
    return 4096 + len(chunk.text) + segment_bytes + sum(tensor.nbytes for tensor in chunk.tensors.values())


class EncoderWorker(Worker[EncoderState, EncoderInput]):
    def __init__(self, model: EncoderModel, max_rows: int) -> None:
        self._model = model
        self._max_rows = max_rows
        self._cache: LRUCache[bytes, Chunk] = LRUCache(CACHE_BYTES, _size_bytes)
        self._num_items_encoded = 0
        self._started_tasks: WeakSet[EncoderTask] = WeakSet()  # weak, so that a cancelled request's tasks drop out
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
        return {"items_encoded": self._num_items_encoded}

    def open(self, options: Options) -> EncoderState:
        self._model.check(options)
        return EncoderState()

    def has_room(self, job: Job[EncoderState]) -> bool:
        return len(job.state.items) < MAX_PENDING_ITEMS

    def accept(self, job: Job[EncoderState], chunk: Chunk) -> None:
        """Chunks of samples are one clip until a `boundary`. After a prompt, each is one of its media parts."""
        state = job.state
        state.has_prompt |= chunk.kind == "prompt"
        if chunk.kind != "audio_samples":
            self._close_clip(job)
            return self._add_item(job, chunk)
        state.open_clip = state.open_clip or StreamedClip(chunk.sample_rate or self._model.sample_rate)
        state.open_clip.append(chunk)
        if chunk.boundary or state.has_prompt:
            self._close_clip(job)

    def _close_clip(self, job: Job[EncoderState]) -> None:
        if clip := job.state.open_clip:
            job.state.open_clip = None
            self._add_item(job, clip.whole())

    def _add_item(self, job: Job[EncoderState], chunk: Chunk) -> None:
        check_size("the prompt", job.state.num_accepted, MAX_MEDIA_ITEMS, "media items")
        if chunk.kind == "image" and chunk.text:
            raise InvalidInput("an image's chunk takes no `text`; give its resolution in `detail`")
        job.state.num_accepted += 1
        item = PendingItem(chunk.kind, output=chunk if chunk.kind in self.outputs.kinds else None)
        job.state.items.append(item)

        def look_up(cache_key: bytes) -> None:
            item.cache_key = cache_key
            item.output = self._cache.get(cache_key)
            if item.output is None:
                is_large = "file" in chunk.tensors and chunk.tensors["file"].nbytes > LONG_FILE_BYTES
                is_long = is_large or chunk.kind.startswith("video")  # a small video may hold many frames
                job.defer(prepare, store_tasks, is_long)
            self._emit_finished(job)

        def prepare() -> list[EncoderTask]:
            return self._model.prepare(resampled(chunk, self._model.sample_rate), job.options)

        def store_tasks(tasks: list[EncoderTask]) -> None:
            item.tasks = tasks
            if not tasks:
                self._assemble(item)
                self._emit_finished(job)

        if item.output is None:
            job.defer(lambda: _cache_key(chunk, job.options, job.cache_salt), look_up)
        self._emit_finished(job)

    def end_input(self, job: Job[EncoderState]) -> None:
        self._close_clip(job)
        self._emit_finished(job)

    def choose(self, jobs: Sequence[Job[EncoderState]]) -> list[tuple[Job[EncoderState], EncoderInput]]:
        waiting = [(job, item) for job in jobs for item in job.state.items if item.tasks]
        cached = [(job, item) for job, item in waiting if item.cache_key in self._cache]
        if cached:
            return [(job, (item, self._cache[item.cache_key])) for job, item in cached[: self._max_rows]]
        # Among identical items, only the one with the fewest tasks left runs. The others get its output from the cache.
        furthest: dict[bytes, PendingItem] = {}
        for _, item in sorted(waiting, key=lambda pair: len(pair[1].unfinished)):
            furthest.setdefault(item.cache_key, item)
        # Items take turns, one task each, so that a long clip cannot hold up a short one.
        queues = [
            [(job, item, task) for task in item.unfinished] for job, item in waiting if furthest[item.cache_key] is item
        ]
        candidates = [candidate for one_of_each in zip_longest(*queues) for candidate in one_of_each if candidate]
        max_cost = self._model.max_batch_cost
        if sum(min(task.cost, max_cost) for task in self._started_tasks) >= MAX_STARTED_BATCHES * max_cost:
            started = [(job, item, task) for job, item, task in candidates if task in self._started_tasks]
            candidates = started or candidates
        rows = (((job, (item, task)), task.cost) for job, item, task in candidates)
        return fill_batch(rows, self._max_rows, max_cost)

    def run(self, rows: Sequence[EncoderInput]) -> Sequence[Any]:
        """A step's rows are either all tasks or all cached outputs."""
        batch = [work.data for _, work in rows if isinstance(work, EncoderTask)]
        return self._model.encode(batch) if batch else [output for _, output in rows]

    def record(self, job: Job[EncoderState], row: EncoderInput, result: Any) -> None:
        item, work = row
        if isinstance(work, Chunk):
            item.tasks.clear()
            item.output = work
        elif result is None:
            self._started_tasks.add(work)
        else:
            self._started_tasks.discard(work)
            work.data = None
            work.result = result
            if not item.unfinished:
                self._assemble(item)
        self._emit_finished(job)

    def _assemble(self, item: PendingItem) -> None:
        item.output = self._model.assemble(item.kind, [task.result for task in item.tasks])
        item.tasks.clear()
        self._num_items_encoded += 1
        if _size_bytes(item.output) <= CACHE_BYTES:
            self._cache[item.cache_key] = item.output

    def _emit_finished(self, job: Job[EncoderState]) -> None:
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
