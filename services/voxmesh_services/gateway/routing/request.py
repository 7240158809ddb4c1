"""One admitted request. It runs as one leg, unless a subclass joins several."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.errors import Cancelled, MeshError
from voxmesh.runtime.tracing import Record
from voxmesh.v1.types_pb2 import Message, Options
from voxmesh_services.gateway.routing.leg import Events, Leg, Plan
from voxmesh_services.gateway.routing.script import Script

if TYPE_CHECKING:
    from voxmesh_services.gateway.routing.mesh import Mesh

# What the API's handler knows of the request that it serves.
REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")
TRACEPARENT: ContextVar[str] = ContextVar("traceparent", default="")
IN_CONVERSATION: ContextVar[bool] = ContextVar("in_conversation", default=False)


class Admitted:
    """What the legs of one request share."""

    record: Record  # once it is admitted

    def __init__(self, mesh: "Mesh", options: Options) -> None:
        self.mesh = mesh
        self.id = REQUEST_ID.get() or uuid.uuid4().hex
        self.expires_at = time.monotonic() + options.timeout_seconds if options.timeout_seconds else None
        self.epochs = itertools.count()  # one for each attempt of any leg
        self.num_resumes = 0
        self.finished = False

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Hold a place among the gateway's requests, and record how it ends."""
        with self.mesh.admit("turns" if IN_CONVERSATION.get() else "requests"):
            self.record = Record("gateway", self.id, TRACEPARENT.get())
            failure: MeshError = Cancelled()
            try:
                yield
            except MeshError as error:
                failure = error
                raise
            finally:
                self.record.close(None if self.finished else failure, resumes=self.num_resumes)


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

    async def events(self) -> Events:
        with self.admitted():
            events = self._run()
            if self._has_listener:
                is_turn = IN_CONVERSATION.get()
                admission = self.mesh.admission
                events = admission.listen(events, self._sample_rate, is_turn, self._awaits_text, self.expires_at)
            async with aclosing(events):
                async for event in events:
                    self.finished = event.HasField("finish")
                    yield event

    def _run(self) -> Events:
        return self.last_leg.events()
