"""A request's way along one route of stages, through as many attempts as it takes to outlive its replicas."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TypeVar

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.metrics import RESUMES
from voxmesh.core.settings import Stage
from voxmesh.errors import MeshError, NotFound, Reason, TimedOut, Unavailable
from voxmesh.media.audio import PcmStream
from voxmesh.transport.call import Call, Hop, Input
from voxmesh.transport.stream import Key
from voxmesh.v1.types_pb2 import Checkpoint, Event, Finish, Message, Options, Trail
from voxmesh_services.gateway.routing.checkpoints import Checkpoints
from voxmesh_services.gateway.routing.progress import Progress
from voxmesh_services.gateway.routing.prompts import ChatPlan

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.request import Admitted

log = logging.getLogger(__name__)
T = TypeVar("T")
Events = AsyncGenerator[Event, None]
Plan = Callable[[Trail], tuple[Sequence[Stage], Input]]  # an attempt's stages and input
SPEECH: tuple[Stage, ...] = ("talker", "vocoder")
MAX_DEATHS = 4  # of replicas, in attempts that got no further. The request may be what kills them
MAX_FRUITLESS_ATTEMPTS = 8  # also those that lost only a link
PROBATION_SECONDS = 5.0


async def each(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item


def final_event(thinker: Finish, finishes: Iterable[Finish]) -> Event:
    """The thinker's finish, unless one of the stages cut the reply short."""
    cut_short = thinker.reason != "tool_calls" and any(finish.reason == "length" for finish in finishes)
    reason = "length" if cut_short else thinker.reason or "stop"
    return Event(finish=Finish(reason=reason, usage=thinker.usage, tool_call_cut_off=thinker.tool_call_cut_off))


class Leg:
    def __init__(self, request: "Admitted", options: Options, plan: Plan, messages: Sequence[Message] = ()) -> None:
        self._request = request
        self._mesh = request.mesh
        self._plan = plan
        self._options = Options()
        self._options.CopyFrom(options)
        self._options.ClearField("resume")
        self._pcm = PcmStream(options.sample_rate or OUTPUT_RATE)
        self.progress = Progress(options, self._pcm)
        # A conversation is known by its messages up to its first question.
        opening = next((index + 1 for index, m in enumerate(messages) if m.role == "user"), len(messages))
        self._returning = len(messages) > opening
        serialized = (message.SerializeToString(deterministic=True) for message in messages[:opening])
        self._topic = hashlib.sha256(b"".join(serialized)).digest()

    def checkpoints(self, resume: Checkpoint) -> Checkpoints:
        """Go on from there."""
        return Checkpoints(resume, self._options, self.progress)

    async def events(self) -> Events:
        losses: list[str] = []  # the instances that were lost since it last got further
        suspects: set[Hop] = set()
        has_failed = False
        chat = self._plan if isinstance(self._plan, ChatPlan) else None
        if chat:
            await chat.prepare()
        while True:
            amount = self.progress.amount
            stages, chunks = self._plan(self.progress.trail)
            replayable = all(self._mesh.replicas.describe(stage).capabilities.replayable for stage in stages)
            if replayable and not self._options.HasField("seed"):  # every attempt must draw alike
                self._options.seed = secrets.randbits(63)
            with ExitStack() as probation:
                call = await self._open(stages, suspects, probation if losses else None)
                instances = self._mesh.replicas.instances()
                try:
                    with call:
                        call.start(chunks)
                        while report := await call.next_report(joins_text=True):
                            stage, chunk = report
                            if chat and stage == "thinker" and not chunk.work:
                                chat.note_arrival()
                            for event in self.progress.events(stage, chunk):
                                if losses and self.progress.amount > amount:
                                    probation.close()
                                yield event
                    break
                except NotFound as error:
                    if not (error.reason == Reason.MEDIA_LOST and chat and chat.resend()):
                        raise
                except Unavailable as error:
                    losses = [] if self.progress.amount > amount else [*losses, instances.get(error.endpoint, "")]
                    self._note_resume_or_raise(error, replayable, losses)
                    # The replica at fault may look well from here, as when only a link to it is cut.
                    suspects = {hop for hop in call.route if hop.endpoint == error.endpoint}
                except MeshError as error:
                    # The fault may be the replica's or the request's, so one other replica is tried.
                    suspects = {hop for hop in call.route if hop.stage == error.stage}
                    self._mesh.replicas.note_outcome(suspects, failed=True)
                    has_other = any(self._mesh.replicas.count(stage) > 1 for stage in stages if stage == error.stage)
                    if has_failed or not has_other or (self.progress.reply_has_begun and not replayable):
                        raise
                    has_failed = True
                    self._note_resume(error)
                finally:
                    self._request.journal.note_timings(call.timings)
        self._mesh.replicas.note_outcome(call.route, failed=False)
        if audio := self._pcm.flush():
            yield Event(audio=audio)
        yield final_event(call.finishes.get("thinker", Finish()), call.finishes.values())

    def _note_resume_or_raise(self, error: Unavailable, replayable: bool, losses: list[str]) -> None:
        if self._mesh.closed:
            raise error
        if self.progress.reply_has_begun and not replayable:
            message = f"{error}; the reply cannot resume, since its model would not say the same again"
            raise Unavailable(message, reason=error.reason) from None
        alive = self._mesh.replicas.instances().values()
        num_deaths = 1 + sum(instance not in alive for instance in losses[:-1])  # the last may not be known yet
        if num_deaths >= MAX_DEATHS or len(losses) >= MAX_FRUITLESS_ATTEMPTS:
            message = f"{error}; the request is given up after {len(losses)} such tries"
            raise Unavailable(message, reason=error.reason) from None
        self._note_resume(error)

    def _note_resume(self, error: MeshError) -> None:
        request = self._request
        cause = f"the {error.stage} failed" if error.stage else error  # an exception's text may quote a user's
        log.warning("request %r resumes: %s", request.id, cause, extra={"request_id": request.id})
        RESUMES.labels("gateway").inc()
        request.record.span.add_event("resume")
        request.num_resumes += 1
        request.journal.totals["resumes"] += 1

    async def _wait_for_route(
        self, stages: Sequence[Stage], suspects: set[Hop], probation: ExitStack | None
    ) -> list[Hop]:
        """A request that has lost a replica and got no further may be what kills them. Those go one at a time."""
        replicas = self._mesh.replicas
        expires_at = self._request.expires_at
        try:
            async with asyncio.timeout(expires_at and expires_at - time.monotonic()):
                if probation:
                    await replicas.route(stages)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(PROBATION_SECONDS):
                            await self._mesh.probation.acquire()
                        probation.callback(self._mesh.probation.release)
                return await replicas.route(stages, suspects, self._topic, self._returning)
        except TimeoutError:
            raise TimedOut("the request's deadline passed while it waited for a stage") from None

    async def _open(self, stages: Sequence[Stage], suspects: set[Hop], probation: ExitStack | None) -> Call:
        request = self._request
        route = None if probation else self._mesh.replicas.route_now(stages, suspects, self._topic, self._returning)
        route = route or await self._wait_for_route(stages, suspects, probation)
        if request.expires_at:
            self._options.timeout_seconds = max(request.expires_at - time.monotonic(), 1e-3)
        key = Key(request.id, next(request.epochs))
        return self._mesh.caller.open(
            route, self._options, key, traceparent=request.record.traceparent, **self.progress.restart()
        )
