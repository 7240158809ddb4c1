"""A call through a route of stages, which is retried on other replicas from where it stopped."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Final

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Stage
from voxmesh.errors import MeshError, NotFound, Reason, TimedOut, Unavailable
from voxmesh.media.audio import PcmStream
from voxmesh.transport.call import Call, Hop, Input
from voxmesh.transport.stream import Key
from voxmesh.v1.types_pb2 import Checkpoint, Event, Finish, Message, Options, Trail
from voxmesh_services.gateway.routing.callers import CALLER
from voxmesh_services.gateway.routing.chat_plan import ChatPlan
from voxmesh_services.gateway.routing.checkpoints import ReplyCheckpoints
from voxmesh_services.gateway.routing.context import RequestContext
from voxmesh_services.gateway.routing.events import Events, final_event
from voxmesh_services.gateway.routing.progress import CallProgress

# A plan returns an attempt's stages and input, given the trail of the attempts before it.
Plan = Callable[[Trail], tuple[Sequence[Stage], Input]]
SPEECH_STAGES: tuple[Stage, ...] = ("talker", "vocoder")
# These limits count attempts in a row that made no progress. The request itself may be what crashes the replicas.
MAX_REPLICA_DEATHS = 4
MAX_FAILED_ATTEMPTS = 8  # this also counts attempts that lost only a link
RETRY_LOCK_SECONDS = 5.0
# Stages never get a client's values for these. The gateway sets the last three through `add_options`.
WITHHELD_OPTIONS: Final = ("resume", "clone", "encoded_voice", "speech_language", "is_whole_text")


class ResumableCall:
    def __init__(self, context: RequestContext, options: Options, plan: Plan, messages: Sequence[Message] = ()) -> None:
        """`messages` steer the call to the thinker that has their prefix in its cache."""
        self._context = context
        self._replicas = context.backend.replicas
        self._plan = plan
        self._options = Options()
        self._options.CopyFrom(options)
        for name in WITHHELD_OPTIONS:
            self._options.ClearField(name)
        self._pcm = PcmStream(options.sample_rate or OUTPUT_RATE)
        self.progress = CallProgress(options, self._pcm)
        # A conversation is identified by its messages up to and including the first from the user.
        num_opening = next((index + 1 for index, m in enumerate(messages) if m.role == "user"), len(messages))
        opening = b"".join(message.SerializeToString(deterministic=True) for message in messages[:num_opening])
        self._affinity_key = hashlib.sha256(opening).digest()
        self._is_follow_up = len(messages) > num_opening

    def add_options(self, options: Options) -> None:
        """Every attempt sends the stages these too."""
        self._options.MergeFrom(options)

    def restore(self, checkpoint: Checkpoint) -> ReplyCheckpoints:
        return ReplyCheckpoints(checkpoint, self._options, self.progress)

    async def events(self) -> Events:
        replicas = self._replicas
        progress = self.progress
        lost_instances: list[str] = []  # one for each attempt since the last progress
        avoid: set[Hop] = set()
        has_retried_stage_error = False
        chat = self._plan if isinstance(self._plan, ChatPlan) else None
        if chat:
            await chat.hash_media()
        while True:
            delivered_before = progress.total_delivered
            stages, chunks = self._plan(progress.trail)
            replayable = all(replicas.describe(stage).capabilities.replayable for stage in stages)
            if replayable and not self._options.HasField("seed"):  # every attempt must sample the same tokens
                self._options.seed = secrets.randbits(63)
            with ExitStack() as lock_holder:
                call = await self._open(stages, avoid, lock_holder if lost_instances else None)
                instances = replicas.instances()
                try:
                    with call:
                        call.start(chunks)
                        while report := await call.next_report(joins_text=True):
                            stage, chunk = report
                            if chat and stage == "thinker" and not chunk.work:
                                chat.mark_media_sent()
                            for event in progress.events(stage, chunk):
                                if lost_instances and progress.total_delivered > delivered_before:
                                    lock_holder.close()
                                yield event
                    break
                except NotFound as error:
                    if not (error.reason == Reason.MEDIA_LOST and chat and not chat.sends_all_media):
                        raise
                    chat.sends_all_media = True
                except Unavailable as error:
                    if progress.total_delivered > delivered_before:
                        lost_instances.clear()
                    else:
                        lost_instances.append(instances.get(error.endpoint, ""))
                    self._check_can_resume(error, replayable, lost_instances)
                    self._context.record_resume(error)
                    # The faulty replica may look healthy from here, as when only another stage's link to it is cut.
                    avoid = {hop for hop in call.route if hop.endpoint == error.endpoint}
                except MeshError as error:
                    # The fault may be the replica's or the request's, so one other replica is tried.
                    avoid = {hop for hop in call.route if hop.stage == error.stage}
                    replicas.note_outcome(avoid, failed=True)
                    has_other = any(replicas.count(stage) > 1 for stage in stages if stage == error.stage)
                    if has_retried_stage_error or not has_other or (progress.reply_has_begun and not replayable):
                        raise
                    has_retried_stage_error = True
                    self._context.record_resume(error)
                finally:
                    self._context.log.record_timings(call.timings)
        replicas.note_outcome(call.route, failed=False)
        if audio := self._pcm.flush():
            yield Event(audio=audio)
        yield final_event(call.finishes.get("thinker", Finish()), call.finishes.values())

    def _check_can_resume(self, error: Unavailable, replayable: bool, lost_instances: list[str]) -> None:
        if self._context.backend.is_closed:
            raise error
        if self.progress.reply_has_begun and not replayable:
            message = f"{error}; the reply cannot resume, since its model would not say the same again"
            raise Unavailable(message, reason=error.reason) from None
        alive = self._replicas.instances().values()
        # The latest loss always counts as a death, since polling may not have found it yet.
        num_deaths = 1 + sum(instance not in alive for instance in lost_instances[:-1])
        if num_deaths >= MAX_REPLICA_DEATHS or len(lost_instances) >= MAX_FAILED_ATTEMPTS:
            message = f"{error}; the request is given up after {len(lost_instances)} such tries"
            raise Unavailable(message, reason=error.reason) from None

    async def _open(self, stages: Sequence[Stage], avoid: set[Hop], lock_holder: ExitStack | None) -> Call:
        """With a `lock_holder`, the attempt first takes the retry lock, which is released when that closes."""
        context = self._context
        route = None if lock_holder else self._replicas.route_now(stages, avoid, self._affinity_key, self._is_follow_up)
        route = route or await self._wait_for_route(stages, avoid, lock_holder)
        if context.expires_at:
            self._options.timeout_seconds = max(context.expires_at - time.monotonic(), 1e-3)
        key = Key(context.id, next(context.epochs))
        opening = {"traceparent": context.trace.traceparent, "cache_salt": CALLER.get().name}
        return context.backend.caller.open(route, self._options, key, **opening, **self.progress.begin_attempt())

    async def _wait_for_route(
        self, stages: Sequence[Stage], avoid: set[Hop], lock_holder: ExitStack | None
    ) -> list[Hop]:
        expires_at = self._context.expires_at
        try:
            async with asyncio.timeout(expires_at and expires_at - time.monotonic()):
                if lock_holder:
                    await self._replicas.route(stages)  # so that the lock is not held while a stage restarts
                    await self._take_retry_lock(lock_holder)
                return await self._replicas.route(stages, avoid, self._affinity_key, self._is_follow_up)
        except TimeoutError:
            raise TimedOut("the request's deadline passed while it waited for a stage") from None

    async def _take_retry_lock(self, lock_holder: ExitStack) -> None:
        """A request that lost a replica without progress may have crashed it, so such requests retry one at a time.

        The wait is bounded, and after it the attempt goes on without the lock.
        """
        lock = self._context.backend.retry_lock
        with suppress(TimeoutError):
            async with asyncio.timeout(RETRY_LOCK_SECONDS):
                await lock.acquire()
            lock_holder.callback(lock.release)
