"""How much work the gateway takes on at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from voxmesh.core.metrics import ACTIVE, CONVERSATIONS, REFUSED, SLACK_USED, SPEED
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded, Reason, Unauthenticated, Unavailable
from voxmesh_services.gateway.routing.admission import Admission
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.callers import CALLER
from voxmesh_services.gateway.routing.drain import Drain

# A call is an API's handler, counted from before it reads its input. A call makes requests, and a conversation turns.
WorkKind = Literal["calls", "requests", "conversations", "turns"]
IN_CONVERSATION: ContextVar[bool] = ContextVar("in_conversation", default=False)
MIN_COALESCED_CLIENTS = 16  # requests and conversations together
MAX_SECRET_CONVERSATIONS = 4


class ConcurrencyLimits:
    """Each kind of work has a fixed limit. A streamed spoken reply must also pass `admission`, which measures load."""

    def __init__(self, settings: Settings, drain: Drain, keys: ApiKeys) -> None:
        self._drain = drain
        self._keys = keys
        self._num_held: Counter[tuple[str, WorkKind]] = Counter()  # by key or client secret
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
        if kind == "turns" and (name := CALLER.get().name) and not self._keys.has_name(name):
            raise Unauthenticated("the API key of this conversation has been revoked")
        noun = "conversations" if is_conversation else "requests"
        holders = self._limits_of_caller(kind)
        for holder, limit in holders.items():
            if limit is not None and self._num_held[holder, kind] >= limit:
                REFUSED.labels("gateway", "key_limit").inc()
                raise Overloaded(f"the limit of {limit} {noun} at once for {holder} is reached")
        if self.num_active[kind] >= (limit := self._limits[kind]):
            REFUSED.labels("gateway", "overload").inc()
            raise Overloaded(f"the limit of {limit} {noun} at once is reached; try again shortly")
        if is_conversation:
            self.admission.refuse_if_backlogged()
            token = IN_CONVERSATION.set(True)
        self.num_active[kind] += 1
        for holder in holders:
            self._num_held[holder, kind] += 1
        try:
            yield
        finally:
            self.num_active[kind] -= 1
            for holder in holders:
                self._num_held[holder, kind] -= 1
                if not self._num_held[holder, kind]:
                    del self._num_held[holder, kind]
            if is_conversation:
                IN_CONVERSATION.reset(token)

    def _limits_of_caller(self, kind: WorkKind) -> dict[str, int | None]:
        """Return the limits of the caller's key and client secret. A key is counted even before it is given a limit."""
        caller = CALLER.get()
        if kind == "turns":
            return {}
        key_limit = caller.max_conversations if kind == "conversations" else caller.max_requests
        limits = {f"the key {caller.name}": key_limit} if caller.name else {}
        if caller.secret_id and kind == "conversations":
            # A secret takes at most half of the places that its key can use.
            num_places = min(self._limits[kind], key_limit or self._limits[kind])
            limits[f"the client secret {caller.secret_id}"] = min(MAX_SECRET_CONVERSATIONS, max(1, num_places // 2))
        return limits

    def can_coalesce_input(self) -> bool:
        """The event loop may delay input by a few milliseconds when clients are many and none awaits a first output."""
        if self.awaiting_first_output:
            return False
        return self.num_active["conversations"] + self.num_active["requests"] >= MIN_COALESCED_CLIENTS

    def _count_requests(self) -> int:
        return self.num_active["requests"] + self.num_active["turns"]
