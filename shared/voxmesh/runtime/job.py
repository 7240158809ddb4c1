"""One request inside one stage."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, Protocol, TypeVar

from voxmesh.core.chunk import Chunk
from voxmesh.errors import InvalidInput, MeshError
from voxmesh.runtime.output import TEXT_KINDS, JobOutput, TextFlusher
from voxmesh.runtime.tracing import RequestTrace
from voxmesh.runtime.worker import Worker
from voxmesh.scheduling.deadline import Deadline, Horizons
from voxmesh.transport.stage import StageTransport
from voxmesh.transport.stream import Key, Outcome, StreamReceiver, StreamSender
from voxmesh.v1.stream_pb2 import Open, Timing
from voxmesh.v1.types_pb2 import Finish, Signal, Trail, Work

T = TypeVar("T")
# The previous stage is sent the new deadline once that has moved this far, and the slack that it knows of has doubled.
MIN_DEADLINE_UPDATE_SECONDS = 0.25
TEXT_HOLD_SECONDS = 0.05
MIN_SLACK_TO_HOLD_SECONDS = 0.45  # text for the talker is held only if the client still has this much audio afterwards
SENTENCE_ENDS = (*".!?\n。！？",)


class JobHost(Protocol):
    """What a job needs of its actor."""

    stage: str
    worker: Worker[Any, Any]
    transport: StageTransport
    horizons: Horizons
    text_flusher: TextFlusher
    prepare_threads: Executor
    background_threads: Executor
    clock: Callable[[], float]

    def apply(self, job: "LiveJob", change: Callable[..., None], *arguments: Any) -> None: ...

    def end(self, job: "LiveJob", outcome: Outcome) -> None: ...


class LiveJob:
    """A request's streams and state in this stage. It implements `worker.Job`, which documents the public members."""

    def __init__(self, actor: JobHost, key: Key, caller: bytes, opening: Open) -> None:
        now = actor.clock()
        self._actor = actor
        self.key = key
        self.caller = caller  # the ZeroMQ identity of the process that opened the request
        self.options = opening.options
        self.replay = opening.replay
        self.cache_salt = opening.cache_salt
        self.next_endpoint = opening.next_endpoint
        self.is_last_stage = not self.next_endpoint
        self.state: Any = None
        self.released = False
        self.outcome: Outcome | None = None
        self._pending_work: set[asyncio.Future[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None

        self.deadline = Deadline(
            now,
            actor.horizons,
            opening.slack_seconds,
            is_batch=self.options.batch,
            is_spoken=actor.worker.makes_speech or not self.is_last_stage,
            lead_seconds=0 if self.is_last_stage else actor.worker.lead_seconds,
        )
        self.due_in_seconds = 0.0
        self.is_urgent = True
        self.expires_at = now + (self.options.timeout_seconds or math.inf)
        self._last_sent_deadline = self.deadline.playback.ends_at
        self._replayed_seconds = opening.replayed_seconds

        self.input = StreamReceiver(key, opening.window)
        self.inbox: deque[Chunk | Finish] = deque()  # bounded by the credit window
        self.input_ended = False
        self.waits_for_credit = True
        self.text_hold_seconds = TEXT_HOLD_SECONDS
        self._send_to_caller = actor.transport.to_peer(caller)
        self.reports = JobOutput(StreamSender(key, self._send_to_caller, opening.window), actor.text_flusher)
        self.output = self.reports
        self.next_is_in_process = actor.transport.is_in_process(self.next_endpoint)
        if self.next_endpoint:
            send = actor.transport.to_next(self.next_endpoint)
            stream = StreamSender(key, send, opening.window, by_reference=self.next_is_in_process)
            self.output = JobOutput(stream, actor.text_flusher)
        self.next_stage_is_done = self.is_last_stage  # it has received the end of the output, or has ended itself

        self.num_steps = 0
        self.compute_seconds = 0.0
        self.queue_seconds = 0.0
        self.queued_at: float | None = None  # since when the job has had work without being in a step
        self._wants_timeline = self.options.timeline
        self.trace = RequestTrace(actor.stage, key.request_id, opening.traceparent)

    @property
    def can_wait(self) -> bool:
        return self.due_in_seconds >= self._actor.horizons.can_wait

    @property
    def slack_seconds(self) -> float:
        return self.deadline.playback.ends_at - self._actor.clock()

    @property
    def runnable(self) -> bool:
        is_blocked = self.reports.stream.blocked or (self.waits_for_credit and self.output.stream.blocked)
        return not (self.released or is_blocked)

    def confirm_open(self) -> None:
        self._send_to_caller(self.key.frame(opened=Signal()), ())

    def report_timing(self) -> None:
        timing = Timing(queue_seconds=self.queue_seconds, work_seconds=self.compute_seconds)
        self._send_to_caller(self.key.frame(opened=Signal(), timing=timing), ())

    def count_step(self, seconds: float, batch_rows: int) -> None:
        self.num_steps += 1
        self.compute_seconds += seconds
        # A report after each second of work keeps the caller from taking long work without output for a stall.
        if self.compute_seconds % 1 < seconds:
            self.report_timing()
        if self._wants_timeline:
            self.report(Chunk("work", work=Work(stage=self._actor.stage, seconds=seconds, batch_rows=batch_rows)))

    def extend_deadline(self, seconds: float) -> None:
        now = self._actor.clock()
        new_seconds = max(0, seconds - self._replayed_seconds)  # the client already has the audio that is replayed
        self._replayed_seconds -= seconds - new_seconds
        self.deadline.extend(now, new_seconds)
        if self.is_last_stage or self.input.closed:
            return
        ends_at = self.deadline.playback.ends_at
        if ends_at > self._last_sent_deadline + max(MIN_DEADLINE_UPDATE_SECONDS, self._last_sent_deadline - now):
            self._last_sent_deadline = ends_at
            self.input.send_slack(ends_at - now)

    def emit(self, chunk: Chunk) -> None:
        if self.is_last_stage:  # any other edge is checked by the stage that receives it
            try:
                self._actor.worker.outputs.validate(chunk.kind, chunk.tensors)
            except InvalidInput as error:
                raise MeshError(f"the {self._actor.stage} made bad output: {error}") from None
        may_hold = chunk.kind in TEXT_KINDS and self.slack_seconds > MIN_SLACK_TO_HOLD_SECONDS + self.text_hold_seconds
        self.output.put(chunk, self.text_hold_seconds if may_hold else None)

    def report(self, chunk: Chunk) -> None:
        ends_sentence = chunk.text.rstrip(" ").endswith(SENTENCE_ENDS)
        self.reports.put(chunk, None if ends_sentence else self.text_hold_seconds)

    def record_for_replay(self, trail: Trail) -> None:
        self.output.add_trail(trail)
        if not self.is_last_stage:
            self.reports.add_trail(trail)

    def finish(self, finish: Finish) -> None:
        self.output.flush()
        self.reports.flush()
        self._actor.end(self, finish)

    def defer(self, work: Callable[[], T], then: Callable[[T], None], is_long: bool = False) -> None:
        threads = self._actor.background_threads if is_long else self._actor.prepare_threads
        self._when_done(asyncio.get_running_loop().run_in_executor(threads, work), then)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._actor.apply, self, callback)

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._when_done(asyncio.create_task(asyncio.sleep(0)), lambda _: callback())

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._when_done(asyncio.create_task(work), lambda _: None)

    def cancel_pending_work(self) -> None:
        if self._timer:
            self._timer.cancel()
        for future in self._pending_work:
            future.cancel()

    def _when_done(self, future: asyncio.Future[T], then: Callable[[T], None]) -> None:
        def take_result() -> None:
            result = future.result()
            if not self.released:
                then(result)

        def on_done(_: object) -> None:
            self._pending_work.discard(future)
            if not future.cancelled():
                self._actor.apply(self, take_result)

        self._pending_work.add(future)
        future.add_done_callback(on_done)
