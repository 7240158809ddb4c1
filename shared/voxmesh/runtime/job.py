"""One request inside one stage."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, Protocol, TypeVar

from voxmesh.core.chunk import Chunk
from voxmesh.errors import InvalidInput, MeshError
from voxmesh.runtime.tracing import Record
from voxmesh.runtime.worker import Worker
from voxmesh.scheduling.deadline import Deadline, Horizons
from voxmesh.transport.stage import StageTransport
from voxmesh.transport.stream import Key, Outcome, StreamReceiver, StreamSender
from voxmesh.v1.stream_pb2 import Open, Timing
from voxmesh.v1.types_pb2 import Finish, Signal, Trail, Work

T = TypeVar("T")
HINT_SECONDS = 0.25  # the stage before is told when the deadline has moved this far, and its slack has doubled
TEXT_HOLD_SECONDS = 0.05
EASY_SECONDS = 0.45  # with this much audio in hand beyond the hold, text for the talker may be held
SENTENCE_ENDS = (*".!?\n。！？",)
HELD_KINDS = ("text", "tokens")


class JobHost(Protocol):
    """What a job needs of its actor."""

    stage: str
    worker: Worker[Any, Any]
    transport: StageTransport
    horizons: Horizons
    helpers: Executor
    background: Executor
    clock: Callable[[], float]

    def attend(self, job: "LiveJob", change: Callable[..., None], *arguments: Any) -> None: ...

    def end(self, job: "LiveJob", outcome: Outcome) -> None: ...

    def send_text_soon(self, job: "LiveJob") -> None: ...


class LiveJob:
    """A request's streams and state in this stage. It implements `worker.Job`."""

    def __init__(self, actor: JobHost, key: Key, owner: bytes, opening: Open) -> None:
        self._actor = actor
        self.key = key
        self.owner = owner
        self.options = opening.options
        self.next_endpoint = opening.next_endpoint
        self.state: Any = None
        now = actor.clock()
        self.is_last_stage = not self.next_endpoint
        self.released = False
        worker = actor.worker
        self.deadline = Deadline(
            now,
            actor.horizons,
            opening.slack_seconds,
            is_batch=self.options.batch,
            is_spoken=worker.makes_speech or not self.is_last_stage,
            lead_seconds=0 if self.is_last_stage else worker.lead_seconds,
        )
        self.due_in_seconds = 0.0
        self.is_urgent = True
        self._wants_timeline = self.options.timeline
        self._hinted = self.deadline.dry_at
        self.expires_at = now + (self.options.timeout_seconds or math.inf)
        self._replayed_seconds = opening.replayed_seconds
        self.steps = 0
        self.compute_seconds = 0.0
        self.queue_seconds = 0.0
        self.queued_at: float | None = None  # since when it has had work, and no step
        self.answered = not self.next_endpoint  # the next stage wants no more: it has the end, or has ended itself
        self.input_ended = False
        self.waits_for_credit = True
        self.text_hold_seconds = TEXT_HOLD_SECONDS
        self.replay = opening.replay
        self._unsent: dict[StreamSender, Trail] = {}
        self._held: dict[StreamSender, Chunk] = {}
        self._began_text: set[StreamSender] = set()
        self.outcome: Outcome | None = None
        self.inbox: deque[Chunk | Finish] = deque()  # bounded by the credit window
        self.inlet = StreamReceiver(key, opening.window)
        self._to_caller = actor.transport.to_peer(owner)
        self.reports = self.output = StreamSender(key, self._to_caller, opening.window)
        if self.next_endpoint:
            is_in_process = actor.transport.is_in_process(self.next_endpoint)
            self.output = StreamSender(key, actor.transport.to_next(self.next_endpoint), opening.window, is_in_process)
        self._deferred: set[asyncio.Future[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.record = Record(actor.stage, key.request_id, opening.traceparent)

    @property
    def can_wait(self) -> bool:
        return self.due_in_seconds >= self._actor.horizons.can_wait

    @property
    def slack_seconds(self) -> float:
        return self.deadline.dry_at - self._actor.clock()

    @property
    def runnable(self) -> bool:
        return not (self.released or (self.waits_for_credit and self.output.blocked) or self.reports.blocked)

    def report_timing(self) -> None:
        timing = Timing(queue_seconds=self.queue_seconds, work_seconds=self.compute_seconds)
        self._to_caller(self.key.frame(opened=Signal(), timing=timing), ())

    def count_step(self, seconds: float, batch_rows: int) -> None:
        self.steps += 1
        self.compute_seconds += seconds
        if self.compute_seconds % 1 < seconds:  # or the caller would take long, silent work for a stall
            self.report_timing()
        if self._wants_timeline:
            self.report(Chunk("work", work=Work(stage=self._actor.stage, seconds=seconds, batch_rows=batch_rows)))

    def extend_deadline(self, seconds: float) -> None:
        now = self._actor.clock()
        fresh = max(0, seconds - self._replayed_seconds)
        self._replayed_seconds -= seconds - fresh
        self.deadline.extend(now, fresh)
        hint_seconds = max(HINT_SECONDS, self._hinted - now)
        if self.deadline.dry_at > self._hinted + hint_seconds and not (self.is_last_stage or self.inlet.closed):
            self._hinted = self.deadline.dry_at
            self.inlet.needed_in(self._hinted - now)

    def emit(self, chunk: Chunk) -> None:
        if self.is_last_stage:  # any other edge is checked by the stage that receives it
            try:
                self._actor.worker.outputs.validate(chunk.kind, chunk.tensors)
            except InvalidInput as error:
                raise MeshError(f"the {self._actor.stage} made bad output: {error}") from None
        may_wait = chunk.kind in HELD_KINDS and self.slack_seconds > EASY_SECONDS + self.text_hold_seconds
        self._put(self.output, chunk, may_wait)

    def report(self, chunk: Chunk) -> None:
        self._put(self.reports, chunk, not chunk.text.rstrip(" ").endswith(SENTENCE_ENDS))

    def _put(self, outlet: StreamSender, chunk: Chunk, may_wait: bool) -> None:
        """A message wakes three processes, which on few cores costs a good part of a decode step.

        So text after the first is held until the actor sends that of all its jobs together.
        """
        held = self._held.pop(outlet, None)
        if held and held.kind == chunk.kind:
            held.text += chunk.text
            held.tokens = [*held.tokens, *chunk.tokens]
            held.logprobs = [*held.logprobs, *chunk.logprobs]
            chunk = held
        else:
            if held:
                self._send(outlet, held)
            chunk = Chunk(**vars(chunk))  # the worker's own may be cached, and this one gets a trail
        if may_wait and (chunk.kind == "reasoning" or (chunk.kind in HELD_KINDS and outlet in self._began_text)):
            self._held[outlet] = chunk
            self._actor.send_text_soon(self)
        else:
            self._send(outlet, chunk)

    def _send(self, outlet: StreamSender, chunk: Chunk) -> None:
        if chunk.kind in HELD_KINDS:
            self._began_text.add(outlet)
        chunk.trail = self._unsent.pop(outlet, None)
        outlet.put(chunk)

    def send_held_text(self) -> None:
        while self._held:
            self._send(*self._held.popitem())

    def record_for_replay(self, trail: Trail) -> None:
        for outlet in (self.output,) if self.is_last_stage else (self.output, self.reports):
            if outlet not in self._unsent:
                self._unsent[outlet] = Trail()
            self._unsent[outlet].MergeFrom(trail)

    def finish(self, finish: Finish) -> None:
        self.send_held_text()
        self._actor.end(self, finish)

    def defer(self, work: Callable[[], T], then: Callable[[T], None], is_long: bool = False) -> None:
        threads = self._actor.background if is_long else self._actor.helpers
        self._watch(asyncio.get_running_loop().run_in_executor(threads, work), then)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._actor.attend, self, callback)

    def cancel_pending_work(self) -> None:
        if self._timer:
            self._timer.cancel()
        for future in self._deferred:
            future.cancel()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._watch(asyncio.create_task(work), lambda _: None)

    def _watch(self, future: asyncio.Future[T], then: Callable[[T], None]) -> None:
        def take_result() -> None:
            result = future.result()
            if not self.released:
                then(result)

        def done(_: object) -> None:
            self._deferred.discard(future)
            if not future.cancelled():
                self._actor.attend(self, take_result)

        self._deferred.add(future)
        future.add_done_callback(done)
