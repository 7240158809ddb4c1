"""One request inside one stage."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from voxmesh.core.chunk import Chunk
from voxmesh.errors import InvalidInput, MeshError
from voxmesh.runtime.deadline import Deadline
from voxmesh.runtime.tracing import Record
from voxmesh.transport.stream import Inlet, Key, Outcome, Outlet
from voxmesh.v1.stream_pb2 import Open, Timing
from voxmesh.v1.types_pb2 import Finish, Signal, Trail

if TYPE_CHECKING:
    from voxmesh.runtime.actor import Actor

T = TypeVar("T")
HINT_SECONDS = 0.25  # the stage before is told when the deadline has moved this far
EASY_SECONDS = 0.5  # with this much audio in hand, text for the talker may be held


class LiveJob:
    """A request's streams and state in this stage. It implements `worker.Job`."""

    def __init__(self, actor: "Actor", key: Key, owner: bytes, opening: Open) -> None:
        self._actor = actor
        self.key = key
        self.owner = owner
        self.options = opening.options
        self.next_endpoint = opening.next_endpoint
        self.state: Any = None
        now = actor.clock()
        lead_seconds = 0 if self.last else actor.worker.lead_seconds
        self.deadline = Deadline(now, opening.slack_seconds, self.options.batch, lead_seconds)
        self.due_in_seconds = 0.0
        self._hinted = self.deadline.dry_at
        self.expires_at = now + (self.options.timeout_seconds or math.inf)
        self._replayed_seconds = opening.replayed_seconds
        self.steps = 0
        self.compute_seconds = 0.0
        self.queue_seconds = 0.0
        self.queued_at: float | None = None  # since when it has had work, and no step
        self.answered = not self.next_endpoint  # the next stage wants no more: it has the end, or has ended itself
        self.input_ended = False
        self.paced = True
        self.replay = opening.replay
        self._unsent: dict[Outlet, Trail] = {}
        self._held: dict[Outlet, Chunk] = {}
        self._began_text: set[Outlet] = set()
        self.outcome: Outcome | None = None
        self.inbox: deque[Chunk | Finish] = deque()  # bounded by the credit window
        self.inlet = Inlet(key, opening.window)
        self.reports = self.output = Outlet(key, actor.listener.sender(owner), opening.window)
        if self.next_endpoint:
            self.output = Outlet(key, actor.links[self.next_endpoint].send, opening.window)
        self.deferred: set[asyncio.Future[Any]] = set()
        self.record = Record(actor.stage, key.request_id, opening.traceparent)

    @property
    def released(self) -> bool:
        return self.outcome is not None

    @property
    def last(self) -> bool:
        return not self.next_endpoint

    @property
    def slack_seconds(self) -> float:
        return self.deadline.dry_at - self._actor.clock()

    @property
    def runnable(self) -> bool:
        return not (self.released or (self.paced and self.output.blocked) or self.reports.blocked)

    def report_timing(self) -> None:
        timing = Timing(queue_seconds=self.queue_seconds, work_seconds=self.compute_seconds)
        self._actor.listener.sender(self.owner)(self.key.frame(opened=Signal(), timing=timing), ())

    def gained(self, seconds: float) -> None:
        now = self._actor.clock()
        fresh = max(0, seconds - self._replayed_seconds)
        self._replayed_seconds -= seconds - fresh
        self.deadline.extend(now, fresh)
        if self.deadline.dry_at > self._hinted + HINT_SECONDS and not self.last:
            self._hinted = self.deadline.dry_at
            self.inlet.needed_in(self._hinted - now)

    def emit(self, chunk: Chunk) -> None:
        if self.last:  # any other edge is checked by the stage that receives it
            try:
                self._actor.worker.outputs.validate(chunk.kind, chunk.tensors)
            except InvalidInput as error:
                raise MeshError(f"the {self._actor.stage} made bad output: {error}") from None
        self._put(self.output, chunk, self.slack_seconds > EASY_SECONDS)

    def report(self, chunk: Chunk) -> None:
        self._put(self.reports, chunk, not chunk.text.rstrip(" ").endswith((*".!?\n。！？",)))

    def _put(self, outlet: Outlet, chunk: Chunk, may_wait: bool) -> None:
        """A message wakes three processes, which on few cores costs a good part of a decode step.

        So text after the first is held until the actor sends that of all its jobs together.
        """
        if held := self._held.pop(outlet, None):
            if chunk.kind == held.kind:
                logprobs = [*held.logprobs, *chunk.logprobs]
                chunk = Chunk(chunk.kind, held.text + chunk.text, [*held.tokens, *chunk.tokens], logprobs=logprobs)
            else:
                self._send(outlet, held)
        if may_wait and (chunk.kind == "reasoning" or (chunk.kind == "text" and outlet in self._began_text)):
            self._held[outlet] = chunk
        else:
            self._send(outlet, chunk)

    def _send(self, outlet: Outlet, chunk: Chunk) -> None:
        if chunk.kind == "text":
            self._began_text.add(outlet)
        outlet.put(replace(chunk, trail=self._unsent.pop(outlet, None)))

    def send_held_text(self) -> None:
        while self._held:
            self._send(*self._held.popitem())

    def chose(self, trail: Trail) -> None:
        for outlet in {self.output, self.reports}:
            self._unsent.setdefault(outlet, Trail()).MergeFrom(trail)

    def finish(self, finish: Finish) -> None:
        self.send_held_text()
        self._actor.end(self, finish)

    def defer(self, work: Callable[[], T], then: Callable[[T], None], is_long: bool = False) -> None:
        threads = self._actor.background if is_long else self._actor.helpers
        self._own(asyncio.get_running_loop().run_in_executor(threads, work), then)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._own(asyncio.create_task(work), lambda _: None)

    def _own(self, future: asyncio.Future[T], then: Callable[[T], None]) -> None:
        def done(_: object) -> None:
            self.deferred.discard(future)
            if not future.cancelled():
                with self._actor.attending(self):
                    result = future.result()
                    if not self.released:
                        then(result)

        self.deferred.add(future)
        future.add_done_callback(done)
