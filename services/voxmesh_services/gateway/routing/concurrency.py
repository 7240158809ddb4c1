"""How much work the gateway takes on at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from voxmesh.core.metrics import ACTIVE, CONVERSATIONS, REFUSED, SLACK_USED, SPEED
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded, Reason, Unavailable
from voxmesh_services.gateway.routing.admission import Admission
from voxmesh_services.gateway.routing.drain import Drain

# A call is an API's handler, counted from before it reads its input. A call makes requests, and a conversation turns.
WorkKind = Literal["calls", "requests", "conversations", "turns"]
IN_CONVERSATION: ContextVar[bool] = ContextVar("in_conversation", default=False)
MIN_COALESCED_CLIENTS = 16  # requests and conversations together


class ConcurrencyLimits:
    """Each kind of work has a fixed limit. A streamed spoken reply must also pass `admission`, which measures load."""

    def __init__(self, settings: Settings, drain: Drain) -> None:
        self._drain = drain
        self.num_active = dict.fromkeys(get_args(WorkKind), 0)
        self.awaiting_first_output: set[object] = set()  # requests; a spoken reply's first output is its first audio
        self.admission = Admission(settings.admission == "slack", self._count_requests, settings.expected_listeners)
        self._expected_listeners: int | None = None
        self.configure(settings)
        ACTIVE.labels("gateway").set_function(self._count_requests)
        SLACK_USED.labels("gateway").set_function(self.admission.utilization)
        SPEED.labels("gateway").set_function(lambda: self.admission.estimator.speed)
        CONVERSATIONS.labels("gateway").set_function(lambda: self.num_active["conversations"])

    def configure(self, settings: Settings) -> None:
        self._limits = {
            "calls": settings.max_requests,
            "requests": settings.max_requests,
            "conversations": settings.max_conversations,
            "turns": settings.max_requests_with_turns - settings.max_requests,
        }
        if settings.expected_listeners != self._expected_listeners:
            self._expected_listeners = settings.expected_listeners
            # The default suits a CPU. Only a mesh that batches well serves more listeners than that.
            batches_well = settings.expected_listeners > Settings.model_fields["expected_listeners"].default
            self.admission.estimator.reset(settings.expected_listeners, batches_well)

    @contextmanager
    def admit(self, kind: WorkKind) -> Iterator[None]:
        """Take a slot for the block, or raise. Inside a conversation's block, each request counts as a turn."""
        is_conversation = kind == "conversations"
        if self._drain.has_begun and (is_conversation or kind == "calls"):
            raise Unavailable("the gateway is shutting down", reason=Reason.DRAINING)
        if self.num_active[kind] >= (limit := self._limits[kind]):
            REFUSED.labels("gateway", "overload").inc()
            noun = "conversations" if is_conversation else "requests"
            raise Overloaded(f"the limit of {limit} {noun} at once is reached; try again shortly")
        if is_conversation:
            self.admission.refuse_if_backlogged()
            token = IN_CONVERSATION.set(True)
        self.num_active[kind] += 1
        try:
            yield
        finally:
            self.num_active[kind] -= 1
            if is_conversation:
                IN_CONVERSATION.reset(token)

    def can_coalesce_input(self) -> bool:
        """The event loop may delay input by a few milliseconds when clients are many and none awaits a first output."""
        if self.awaiting_first_output:
            return False
        return self.num_active["conversations"] + self.num_active["requests"] >= MIN_COALESCED_CLIENTS

    def _count_requests(self) -> int:
        return self.num_active["requests"] + self.num_active["turns"]
