"""The actor: the one owner of a stage's requests. A step is choose, run, record."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from voxmesh.chunk import Chunk
from voxmesh.errors import Cancelled, InvalidInput, MeshError, Overloaded, Unavailable
from voxmesh.limits import check_options
from voxmesh.transport.call import SWEEP_SECONDS
from voxmesh.transport.socket import Links, Listener
from voxmesh.transport.stream import Inlet, Key, Outcome, Outlet
from voxmesh.v1.stream_pb2 import Frame, Open
from voxmesh.v1.types_pb2 import Finish, Signal, Trail
from voxmesh.worker import Worker

log = logging.getLogger(__name__)
T = TypeVar("T")
PLAN_AFTER_SECONDS = 0.001  # by then the step is inside its kernels, and no longer wants the GIL


class LiveJob:
    """A request's streams and state in this stage. It implements `worker.Job`."""

    def __init__(self, actor: "Actor", key: Key, owner: bytes, opening: Open) -> None:
        self._actor, self.key, self.owner = actor, key, owner
        self.options, self.next_endpoint = opening.options, opening.next_endpoint
        self.state: Any = None
        self.deadline = time.monotonic() + opening.slack_seconds
        self.input_ended, self.paced, self.replay = False, True, opening.replay
        self._unsent: dict[Outlet, Trail] = {}
        self.outcome: Outcome | None = None
        self.inbox: deque[Chunk | Finish] = deque()  # bounded by the credit window
        self.inlet = Inlet(key, opening.window)
        self.reports = self.output = Outlet(key, actor.listener.sender(owner), opening.window)
        if self.next_endpoint:
            self.output = Outlet(key, actor.links[self.next_endpoint].send, opening.window)
        self.deferred: set[asyncio.Future[Any]] = set()

    @property
    def released(self) -> bool:
        return self.outcome is not None

    @property
    def last(self) -> bool:
        return not self.next_endpoint

    def emit(self, chunk: Chunk) -> None:
        if self.last:  # any other edge is checked by the stage that receives it
            try:
                self._actor.worker.outputs.validate(chunk.kind, chunk.tensors)
            except InvalidInput as error:
                raise MeshError(f"the {self._actor.stage} made bad output: {error}") from None
        self.output.put(replace(chunk, trail=self._unsent.pop(self.output, None)))

    def report(self, chunk: Chunk) -> None:
        self.reports.put(replace(chunk, trail=self._unsent.pop(self.reports, None)))

    def chose(self, trail: Trail) -> None:
        for outlet in {self.output, self.reports}:
            self._unsent.setdefault(outlet, Trail()).MergeFrom(trail)

    def finish(self, finish: Finish) -> None:
        self._actor.end(self, finish)

    def defer(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        def done(future: asyncio.Future[T]) -> None:
            self.deferred.discard(future)
            if not future.cancelled():
                with self._actor.attending(self):
                    result = future.result()
                    if not self.released:
                        then(result)

        future = asyncio.get_running_loop().run_in_executor(self._actor.helpers, work)
        self.deferred.add(future)
        future.add_done_callback(done)


class Actor:
    """Runs one worker behind one ZeroMQ socket, which is its mailbox.

    `compute` has one thread, and each step runs there inside `step_context`. A job whose caller has been
    silent for `lease_seconds` is cancelled.
    """

    def __init__(
        self,
        stage: str,
        worker: Worker[Any, Any],
        compute: Executor,
        host: str = "127.0.0.1",
        port: int = 0,
        max_jobs: int = 256,
        lease_seconds: float = 10.0,
        step_context: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self.stage, self.worker, self._compute = stage, worker, compute
        self._max_jobs, self._lease_seconds, self._step_context = max_jobs, lease_seconds, step_context
        self._on_idle = on_idle
        self.jobs: dict[Key, LiveJob] = {}
        self.listener = Listener(host, port, self._receive)
        self.links = Links(self._receive_from_next)
        self.helpers = ThreadPoolExecutor(4, "prepare")
        self.largest_batch = 0
        self.step_started_at: float | None = None
        self._heard_from: dict[bytes, float] = {}
        self._wake = asyncio.Event()

    async def serve(self) -> None:
        keeper = asyncio.create_task(self._keep())
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                await self._step()
        finally:
            keeper.cancel()
            for job in list(self.jobs.values()):
                self.end(job, Unavailable(f"the {self.stage} is shutting down"))
            self.listener.close()
            self.links.close()
            self.helpers.shutdown(wait=False, cancel_futures=True)

    def _ready(self) -> list[LiveJob]:
        jobs = (
            job
            for job in self.jobs.values()
            if not (job.released or (job.paced and job.output.blocked) or job.reports.blocked)
        )
        return sorted(jobs, key=lambda job: job.deadline)

    async def _step(self) -> None:
        batch = self.worker.choose(self._ready())
        if not batch:
            return self._on_idle()
        self.largest_batch = max(self.largest_batch, len(batch))
        self.step_started_at = time.monotonic()
        rows = [row for _, row in batch]
        loop = asyncio.get_running_loop()
        planning = loop.call_later(PLAN_AFTER_SECONDS, lambda: self.worker.plan_ahead(self._ready()))
        results = await loop.run_in_executor(self._compute, self._run, rows)
        planning.cancel()
        self.step_started_at = None
        for (job, row), result in zip(batch, results, strict=True):
            assert isinstance(job, LiveJob)
            if not job.released:
                with self.attending(job):
                    if isinstance(result, MeshError):
                        raise result
                    self.worker.record(job, row, result)
        self._wake.set()

    def _run(self, rows: Sequence[Any]) -> Sequence[Any]:
        try:
            with self._step_context():
                results = self.worker.run(rows)
            assert len(results) == len(rows), f"{len(results)} results for {len(rows)} rows"
            return results
        except Exception as error:
            return [self._internal(error)] * len(rows)

    def _internal(self, error: Exception) -> MeshError:
        log.error("the %s failed", self.stage, exc_info=error)
        return MeshError(f"the {self.stage} failed: {type(error).__name__}: {error}")

    @contextmanager
    def attending(self, job: LiveJob) -> Iterator[None]:
        """Wrap anything that changes a job: take the input that now fits, and let an error end it alone."""
        try:
            yield
            while job.inbox and not job.released:
                if isinstance(job.inbox[0], Finish):
                    job.inbox.clear()
                    job.input_ended = True
                    self.worker.end_input(job)
                elif self.worker.has_room(job):
                    if trail := job.inbox[0].trail:
                        job.chose(trail)
                    self.worker.accept(job, job.inbox[0])
                    job.inbox.popleft()
                    job.inlet.consumed()
                else:
                    break
            self._settle(job)
        except MeshError as error:
            self.end(job, error)
        except Exception as error:
            self.end(job, self._internal(error))
        self._wake.set()

    def end(self, job: LiveJob, outcome: Outcome) -> None:
        """The one release path."""
        first, job.outcome = not job.released, outcome
        if first:
            job.inlet.decline()
            for future in job.deferred:
                future.cancel()
            if job.state is not None:
                self.worker.release(job)
                job.state = None
        job.output.end(outcome)
        self._settle(job)
        self._wake.set()

    def _settle(self, job: LiveJob) -> None:
        """Forget a released job once its backlog has left. The caller hears last, so it hears the truth."""
        if job.outcome is not None and job.output.closed:
            job.reports.end(job.outcome)
            if job.reports.closed and self.jobs.get(job.key) is job:
                del self.jobs[job.key]

    def _receive(self, peer: bytes, frame: Frame, buffers: list[bytes]) -> None:
        body, key = frame.WhichOneof("body"), Key.of(frame)
        job = self.jobs.get(key)
        if body in ("open", "ping"):
            self._heard_from[peer] = time.monotonic()
        if body == "open" and job is None:
            self._open(key, peer, frame.open)
        elif job is not None:
            with self.attending(job):
                if body == "cancel":
                    raise Cancelled("the request was cancelled")
                elif body == "credit":
                    job.reports.receive(frame)
                elif body in ("data", "end"):
                    event = job.inlet.receive(frame, buffers, self.listener.sender(peer))
                    if isinstance(event, Chunk):
                        self.worker.inputs.validate(event.kind, event.tensors)
                    if event is not None:
                        job.inbox.append(event)

    def _open(self, key: Key, owner: bytes, opening: Open) -> None:
        job = self.jobs[key] = LiveJob(self, key, owner, opening)
        with self.attending(job):
            if len(self.jobs) > self._max_jobs:
                raise Overloaded(f"the {self.stage} holds its limit of {self._max_jobs} requests")
            check_options(opening.options)
            job.state = self.worker.open(opening.options)
            self.listener.sender(owner)(key.frame(opened=Signal()), ())

    def _receive_from_next(self, _: str, frame: Frame, __: list[bytes]) -> None:
        if job := self.jobs.get(Key.of(frame)):
            with self.attending(job):
                job.output.receive(frame)

    async def _keep(self) -> None:
        swept_at = time.monotonic()
        while True:
            await asyncio.sleep(self._lease_seconds / 5)
            now = time.monotonic()
            self._heard_from = {
                peer: at for peer, at in self._heard_from.items() if now - at < self._lease_seconds
            }
            for job in list(self.jobs.values()):
                if job.owner not in self._heard_from:
                    self.end(job, Unavailable(f"the {self.stage} lost touch with the caller"))
            if now - swept_at > SWEEP_SECONDS:
                self.links.sweep({job.next_endpoint for job in self.jobs.values()})
                swept_at = now
