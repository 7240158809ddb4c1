"""One admitted request. It runs as one leg, unless a subclass joins several."""

import itertools
import time
import uuid
from collections.abc import Sequence
from contextlib import aclosing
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


class Request:
    record: Record  # once it is admitted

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
        self.mesh = mesh
        self._has_listener = speaks and not options.batch
        self._sample_rate = options.sample_rate or OUTPUT_RATE
        self._awaits_text = lambda: script is not None and not script.ended
        self.id = REQUEST_ID.get() or uuid.uuid4().hex
        self.expires_at = time.monotonic() + options.timeout_seconds if options.timeout_seconds else None
        self.epochs = itertools.count()  # one for each attempt of any leg
        self.num_resumes = 0
        self.last_leg = Leg(self, options, plan, messages)  # the one that ends in the reply's speech, if it has any

    async def events(self) -> Events:
        is_turn = IN_CONVERSATION.get()
        with self.mesh.admit("turns" if is_turn else "requests"):
            self.record = Record("gateway", self.id, TRACEPARENT.get())
            outcome: MeshError | None = Cancelled()
            events = self._run()
            if self._has_listener:
                admission = self.mesh.admission
                events = admission.listen(events, self._sample_rate, is_turn, self._awaits_text, self.expires_at)
            try:
                async with aclosing(events):
                    async for event in events:
                        if event.HasField("finish"):
                            outcome = None
                        yield event
            except MeshError as error:
                outcome = error
                raise
            finally:
                self.record.close(outcome, resumes=self.num_resumes)

    def _run(self) -> Events:
        return self.last_leg.events()
