"""One admitted request. It runs as one leg, unless a subclass joins several."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.errors import Cancelled, MeshError
from voxmesh.runtime.tracing import Record
from voxmesh.v1.types_pb2 import Checkpoint, Message, Options
from voxmesh_services.gateway.routing.checkpoints import Checkpoints
from voxmesh_services.gateway.routing.journal import JOURNAL, Journal
from voxmesh_services.gateway.routing.leg import Events, Leg, Plan
from voxmesh_services.gateway.routing.script import Script
from voxmesh_services.gateway.routing.slack import Playback

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.mesh import Mesh

IN_CONVERSATION: ContextVar[bool] = ContextVar("in_conversation", default=False)


class Admitted:
    """What the legs of one request share."""

    record: Record  # once it is admitted

    def __init__(self, mesh: "Mesh", options: Options) -> None:
        self.mesh = mesh
        handler = JOURNAL.get() or Journal("the mesh")
        self._is_turn = IN_CONVERSATION.get()
        self.journal = handler
        if self._is_turn:
            handler.session_id = handler.session_id or handler.id
            self.journal = Journal(f"a turn of {handler.route}", "", handler.traceparent, handler.session_id)
        self.id = self.journal.new_mesh_id()
        self.expires_at = time.monotonic() + options.timeout_seconds if options.timeout_seconds else None
        self.epochs = itertools.count()  # one for each attempt of any leg
        self.num_resumes = 0
        self.finished = False

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Hold a place among the gateway's requests, and record how it ends."""
        self.record = Record("gateway", self.id, self.journal.traceparent)
        failure: MeshError = Cancelled()
        try:
            with self.mesh.admit("turns" if self._is_turn else "requests"):
                yield
        except MeshError as error:
            failure = error
            raise
        finally:
            self.record.end_span(None if self.finished else failure, resumes=self.num_resumes)
            if not self.finished:
                self.journal.error = self.journal.error or failure
            if self._is_turn:
                self.journal.write()


class Request(Admitted):
    def __init__(
        self,
        mesh: "Mesh",
        options: Options,
        plan: Plan,
        messages: Sequence[Message] = (),
        speaks: bool = False,
        script: Script | None = None,
    ) -> None:
        """`script` is the text to speak, if that does not come straight from the thinker."""
        super().__init__(mesh, options)
        self._has_listener = speaks and not options.batch
        self._sample_rate = options.sample_rate or OUTPUT_RATE
        self._awaits_text = lambda: script is not None and not script.ended
        self.last_leg = Leg(self, options, plan, messages)  # the one that ends in the reply's speech, if it has any
        self._checkpoints: Checkpoints | None = None

    def resume(self, checkpoint: Checkpoint) -> None:
        """Go on from where another gateway was, and give checkpoints."""
        self._checkpoints = self.last_leg.checkpoints(checkpoint)

    async def events(self) -> Events:
        """One loop does all the work for each event, since every generator that an event passes through costs time."""
        slack = self.mesh.admission.slack
        with self.admitted():
            listener = await self._wait_for_slack()
            self.mesh.starting.add(self)
            try:
                async with aclosing(self._run()) as events:
                    async for event in events:
                        if self._checkpoints and not self._checkpoints.stamp(event):
                            continue
                        kind = event.WhichOneof("event")
                        if kind == "audio":
                            now = time.monotonic()
                            seconds = len(event.audio) / 2 / self._sample_rate
                            self.journal.note_audio(now, seconds)
                            if listener:
                                slack.deliver(now, listener, seconds)
                        elif kind == "finish":
                            self.finished = True
                            self.journal.note_usage(event.finish.usage)
                        if kind == "audio" or not listener:
                            self.mesh.starting.discard(self)
                        if listener:
                            slack.hold(listener)
                        yield event
                        if listener:
                            slack.release(time.monotonic(), listener)
            finally:
                self.mesh.starting.discard(self)
                if listener:
                    slack.remove(time.monotonic(), listener, plays_on=self.finished)

    async def _wait_for_slack(self) -> Playback | None:
        """Only a streamed spoken reply has a listener, and waits."""
        started_at = time.monotonic()
        listener = None
        if self._has_listener:
            listener = await self.mesh.admission.admit(self._is_turn, self._awaits_text, self.expires_at)
        self.journal.totals["admission_seconds"] += time.monotonic() - started_at
        return listener

    def _run(self) -> Events:
        return self.last_leg.events()
