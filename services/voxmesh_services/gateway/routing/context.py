"""The state that requests share: `Backend` across the gateway, and `RequestContext` across one request's calls."""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cachetools import LRUCache

from voxmesh.core.metrics import RESUMES
from voxmesh.errors import Cancelled, MeshError
from voxmesh.runtime.tracing import RequestTrace
from voxmesh.transport.call import Caller
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.gateway.routing.concurrency import IN_CONVERSATION, ConcurrencyLimits
from voxmesh_services.gateway.routing.replicas import Replicas
from voxmesh_services.gateway.routing.request_log import HANDLER_LOG, RequestLog

log = logging.getLogger(__name__)
MAX_BACKGROUND_WINDOWS = 64
MAX_SENT_DIGESTS = 10_000


@dataclass
class Backend:
    """The stages as a request reaches them, and the limits on doing so."""

    replicas: Replicas
    caller: Caller
    limits: ConcurrencyLimits
    is_closed: bool = False
    # Requests that may be crashing replicas retry under this lock, one at a time.
    retry_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Each window of a recording after its first holds one of these slots while it is transcribed.
    window_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_BACKGROUND_WINDOWS))
    # These are the digests of the media that a thinker has received.
    sent_digests: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(MAX_SENT_DIGESTS))


class RequestContext:
    trace: RequestTrace  # set by `admit`

    def __init__(self, backend: Backend, options: Options) -> None:
        self.backend = backend
        self.is_turn = IN_CONVERSATION.get()
        self.log = handler_log = HANDLER_LOG.get() or RequestLog("the mesh")
        if self.is_turn:  # each turn gets a log line of its own
            handler_log.session_id = handler_log.session_id or handler_log.id
            route = f"a turn of {handler_log.route}"
            self.log = RequestLog(route, traceparent=handler_log.traceparent, session_id=handler_log.session_id)
        self.id = self.log.new_mesh_id()
        self.expires_at = time.monotonic() + options.timeout_seconds if options.timeout_seconds else None
        self.epochs = itertools.count()  # each attempt of any of its calls takes the next
        self.num_resumes = 0
        self.finished = False

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Hold a slot among the gateway's requests, and record how the request ends."""
        self.trace = RequestTrace("gateway", self.id, self.log.traceparent)
        failure: MeshError = Cancelled()
        try:
            with self.backend.limits.admit("turns" if self.is_turn else "requests"):
                yield
        except MeshError as error:
            failure = error
            raise
        finally:
            self.trace.end_span(None if self.finished else failure, resumes=self.num_resumes)
            if not self.finished:
                self.log.error = self.log.error or failure
            if self.is_turn:
                self.log.write()

    def record_resume(self, error: MeshError) -> None:
        cause = f"the {error.stage} failed" if error.stage else error  # a stage's message may quote the user's words
        log.warning("request %r resumes: %s", self.id, cause, extra={"request_id": self.id})
        RESUMES.labels("gateway").inc()
        self.trace.span.add_event("resume")
        self.num_resumes += 1
        self.log.totals["resumes"] += 1
