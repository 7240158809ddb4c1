"""One request, through as many attempts as it takes to outlive its replicas."""

import asyncio
import hashlib
import logging
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Sequence
from contextlib import ExitStack, aclosing, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.metrics import RESUMES
from voxmesh.core.settings import Stage
from voxmesh.errors import Cancelled, MeshError, TimedOut, Unavailable
from voxmesh.media.audio import PcmStream
from voxmesh.runtime.tracing import Record
from voxmesh.transport.call import Call, Hop
from voxmesh.transport.stream import Key
from voxmesh.v1.types_pb2 import Event, Finish, Message, Options, Trail
from voxmesh_services.gateway.routing.progress import Progress

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.mesh import Mesh

log = logging.getLogger(__name__)
Events = AsyncGenerator[Event, None]
Plan = Callable[[Trail], tuple[Sequence[Stage], AsyncIterable[Chunk]]]  # an attempt's stages and input
MAX_FRUITLESS_ATTEMPTS = 4
PROBATION_SECONDS = 5.0

# What the API's handler knows of the request that it serves.
REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")
TRACEPARENT: ContextVar[str] = ContextVar("traceparent", default="")


class Request:
    def __init__(self, mesh: "Mesh", options: Options, plan: Plan, messages: Sequence[Message] = ()) -> None:
        self._mesh, self._plan, self._options = mesh, plan, Options()
        self._options.CopyFrom(options)
        if not options.HasField("seed"):  # every attempt must draw alike
            self._options.seed = secrets.randbits(63)
        self._id = REQUEST_ID.get() or uuid.uuid4().hex
        self._pcm = PcmStream(options.sample_rate or OUTPUT_RATE)
        self.progress = Progress(options, self._pcm)
        self._expires_at = self.progress.started_at + options.timeout_seconds if options.timeout_seconds else None
        # A conversation is known by its messages up to its first question.
        opening = next((index + 1 for index, m in enumerate(messages) if m.role == "user"), len(messages))
        self._returning = len(messages) > opening
        self._topic = hashlib.sha256(
            b"".join(m.SerializeToString(deterministic=True) for m in messages[:opening])
        ).digest()
        self._epoch = 0

    async def events(self) -> Events:
        with self._mesh.admit("requests"):
            record = Record("gateway", self._id, TRACEPARENT.get())
            outcome: MeshError | None = Cancelled()
            try:
                async with aclosing(self._attempts(record)) as events:
                    async for event in events:
                        outcome = None if event.HasField("finish") else outcome
                        yield event
            except MeshError as error:
                outcome = error
                raise
            finally:
                record.close(outcome, resumes=self._epoch)

    async def _attempts(self, record: Record) -> Events:
        fruitless, suspects = 0, set[Hop]()
        while True:
            amount = self.progress.amount
            with ExitStack() as probation:
                call = await self._open(record, suspects, probation if fruitless else None)
                try:
                    with call:
                        async for stage, chunk in call.exchange(self._chunks):
                            for event in self.progress.events(stage, chunk):
                                if self.progress.amount > amount:
                                    probation.close()
                                yield event
                    break
                except Unavailable as error:
                    fruitless = 0 if self.progress.amount > amount else fruitless + 1
                    if self._mesh.closed:
                        raise
                    if fruitless == MAX_FRUITLESS_ATTEMPTS:
                        raise Unavailable(f"{error}; the request is given up after {fruitless} such tries") from None
                    # The replica at fault may look well from here, as when only a link to it is cut.
                    suspects = {hop for hop in call.route if hop.endpoint.removeprefix("tcp://") in str(error)}
                    log.warning("request %r resumes: %s", self._id, error, extra={"request_id": self._id})
                    RESUMES.labels("gateway").inc()
                    record.span.add_event("resume")
                    self._epoch += 1
        if audio := self._pcm.flush():
            yield Event(audio=audio)
        thinker = call.finishes.get("thinker", Finish())
        cut_short = thinker.reason != "tool_calls" and any(f.reason == "length" for f in call.finishes.values())
        yield Event(finish=Finish(reason="length" if cut_short else thinker.reason or "stop", usage=thinker.usage))

    async def _open(self, record: Record, suspects: set[Hop], probation: ExitStack | None) -> Call:
        """A request that has lost a replica and got no further may be what kills them. Those go one at a time."""
        stages, self._chunks = self._plan(self.progress.trail)
        replicas = self._mesh.replicas
        try:
            async with asyncio.timeout_at(self._expires_at):
                if probation:
                    await replicas.route(stages)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._mesh.probation.acquire(), PROBATION_SECONDS)
                        probation.callback(self._mesh.probation.release)
                route = await replicas.route(stages, suspects, self._topic, self._returning)
        except TimeoutError:
            raise TimedOut("the request's deadline passed while it waited for a stage") from None
        if self._expires_at:
            self._options.timeout_seconds = max(self._expires_at - time.monotonic(), 1e-3)
        key = Key(self._id, self._epoch)
        return self._mesh.caller.open(
            route, self._options, key, traceparent=record.traceparent, **self.progress.restart()
        )
