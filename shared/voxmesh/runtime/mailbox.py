"""A stage's incoming frames, each turned into a change to its job."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Protocol

from google.protobuf.message import DecodeError
from zmq import ZMQError

from voxmesh.core.chunk import Chunk
from voxmesh.errors import Cancelled, Reason, Unavailable
from voxmesh.runtime.job import JobHost, LiveJob
from voxmesh.transport.stage import Handlers
from voxmesh.transport.stream import Key, Payload
from voxmesh.v1.stream_pb2 import Frame
from voxmesh.v1.types_pb2 import Signal


class MailboxOwner(JobHost, Protocol):
    @property
    def jobs(self) -> Mapping[tuple[str, int], LiveJob]: ...

    def add(self, job: LiveJob) -> None: ...


class Mailbox:
    """A caller renews its lease with each `open` or `ping`. Its jobs end once it has sent none for `lease_seconds`."""

    def __init__(self, actor: MailboxOwner, lease_seconds: float) -> None:
        self._actor = actor
        self._lease_seconds = lease_seconds
        self._lease_renewed_at: dict[bytes, float] = {}  # by caller
        actor.transport.start(Handlers(self._receive, self._receive_from_next_stage, self._on_next_stage_lost))

    def _receive(self, peer: bytes, frame: Frame, payload: Payload) -> None:
        """Handle a frame from a caller or from the previous stage. A late frame for a finished job is dropped."""
        actor = self._actor
        body = frame.WhichOneof("body")
        job = actor.jobs.get((frame.request_id, frame.epoch))
        if body in ("open", "ping"):
            self._lease_renewed_at[peer] = time.monotonic()
        elif body == "end":  # the sender waits for this acknowledgement, even if the job is gone
            actor.transport.to_peer(peer)(Key.of(frame).frame(decline=Signal()), ())
        if job is None:
            if body == "open":
                self._open(peer, frame)
        elif body in ("data", "end"):
            actor.apply(job, self._receive_input, job, peer, frame, payload)
        elif body == "credit":
            actor.apply(job, job.reports.stream.receive, frame)
        elif body == "cancel":
            actor.end(job, Cancelled("the request was cancelled"))

    def _open(self, caller: bytes, frame: Frame) -> None:
        """The transport counts and drops a frame for which this raises `DecodeError`."""
        opening = frame.open
        if not (opening.window and math.isfinite(opening.slack_seconds + opening.replayed_seconds)):
            raise DecodeError
        try:
            job = LiveJob(self._actor, Key.of(frame), caller, opening)
        except ZMQError:  # `next_endpoint` is not an address
            raise DecodeError from None
        self._actor.add(job)

    def _receive_input(self, job: LiveJob, peer: bytes, frame: Frame, payload: Payload) -> None:
        event = job.input.receive(frame, payload, self._actor.transport.to_peer(peer))
        if isinstance(event, Chunk):
            self._actor.worker.inputs.validate(event.kind, event.tensors)
        if event is not None:
            job.inbox.append(event)

    def _receive_from_next_stage(self, _endpoint: str, frame: Frame, _payload: Payload) -> None:
        actor = self._actor
        if (job := actor.jobs.get((frame.request_id, frame.epoch))) is None:
            return
        if frame.HasField("slack_seconds"):
            actor.apply(job, job.deadline.postpone, actor.clock() + frame.slack_seconds)
        else:
            job.next_stage_is_done |= frame.HasField("decline")
            actor.apply(job, job.output.stream.receive, frame)

    def _on_next_stage_lost(self, endpoint: str) -> None:
        message = f"the {self._actor.stage} cannot reach {endpoint.removeprefix('tcp://')}, its next stage"
        for job in list(self._actor.jobs.values()):
            if job.next_endpoint == endpoint and not job.next_stage_is_done:
                self._actor.end(job, Unavailable(message, reason=Reason.REPLICA_LOST, endpoint=endpoint))

    async def expire_leases(self) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / 5)
            expired_before = time.monotonic() - self._lease_seconds
            self._lease_renewed_at = {peer: at for peer, at in self._lease_renewed_at.items() if at > expired_before}
            for job in list(self._actor.jobs.values()):
                if job.caller not in self._lease_renewed_at:
                    self._actor.end(job, Unavailable(f"the {self._actor.stage} lost touch with the caller"))
