"""The gateway's log line and count for each request. Neither holds what a user sent or heard."""

import itertools
import logging
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from voxmesh.core.metrics import AUDIO_SECONDS, REQUESTS, TOKENS
from voxmesh.errors import Cancelled, ClientTimedOut, MeshError
from voxmesh.scheduling.playback import PlaybackClock
from voxmesh.v1.stream_pb2 import Timing
from voxmesh.v1.types_pb2 import Usage
from voxmesh_services.gateway.routing.callers import CALLER

log = logging.getLogger("voxmesh.requests")
CLIENT_ID_PATTERN = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
HANDLER_LOG: ContextVar["RequestLog | None"] = ContextVar("handler_log", default=None)
USAGE_METRICS = {  # by a request's total: its counter, and the label after the key's name
    "prompt_tokens": (TOKENS, "prompt"),
    "cached_tokens": (TOKENS, "cached"),
    "completion_tokens": (TOKENS, "completion"),
    "input_audio_seconds": (AUDIO_SECONDS, "in"),
    "output_audio_seconds": (AUDIO_SECONDS, "out"),
}


class RequestLog:
    """`client_id` is the request id that the client sent. It is used if it is safe in a header and in a log."""

    def __init__(self, route: str, client_id: str = "", traceparent: str = "", session_id: str = "") -> None:
        self.route = route
        self.traceparent = traceparent
        self.id = self._mesh_id = secrets.token_hex(16)
        if CLIENT_ID_PATTERN.fullmatch(client_id):  # clients may repeat an id, and the stages need unique ones
            self.id = client_id
            self._mesh_id = f"{client_id}-{self._mesh_id[:12]}"
        self.session_id = session_id
        self.error: MeshError | None = None
        self.http_status = 0
        self.totals: defaultdict[str, float] = defaultdict(int)
        self._numbers = itertools.count()
        self._started_at = time.monotonic()
        self._first_audio_seconds: float | None = None
        self._worst_gap_seconds = 0.0
        self._clock = PlaybackClock()

    def new_mesh_id(self) -> str:
        """Return a unique id for the next request that the handler sends to the stages."""
        number = next(self._numbers)
        return f"{self._mesh_id}-{number}" if number else self._mesh_id

    def record_timings(self, timings: Mapping[str, Timing]) -> None:
        """Add the timings of one attempt, which are keyed by stage."""
        for stage, timing in timings.items():
            self.totals[f"{stage}_queue_seconds"] += timing.queue_seconds
            self.totals[f"{stage}_work_seconds"] += timing.work_seconds

    def record_audio(self, now: float, seconds: float) -> None:
        if self._first_audio_seconds is None:
            self._first_audio_seconds = now - self._started_at
        else:
            self._worst_gap_seconds = max(self._worst_gap_seconds, self._clock.underrun_seconds(now))
        self._clock.add_audio(now, seconds)
        self.totals["output_audio_seconds"] += seconds

    def record_usage(self, usage: Usage) -> None:
        if usage.prompt_tokens:
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                self.totals[name] += getattr(usage, name)

    def write(self) -> None:
        code = self.error.code if self.error else "OK"
        # A silent client counts as one that hung up, so that it does not fire the failure alert.
        REQUESTS.labels("gateway", Cancelled.code if isinstance(self.error, ClientTimedOut) else code).inc()
        key_name = CALLER.get().name
        for name, (counter, label) in USAGE_METRICS.items():
            if (amount := self.totals.get(name, 0)) > 0:
                counter.labels(key_name, label).inc(amount)
        if not log.isEnabledFor(logging.INFO):
            return
        stats: dict[str, str | float] = {"status": self.http_status} if self.http_status else {}
        stats["seconds"] = time.monotonic() - self._started_at
        if key_name:
            stats["key"] = key_name
        if self.session_id:
            stats["session_id"] = self.session_id
        stats |= self.totals
        if self._first_audio_seconds is not None:
            stats |= {"first_audio_seconds": self._first_audio_seconds, "worst_gap_seconds": self._worst_gap_seconds}
        stats = {name: round(value, 3) if isinstance(value, float) else value for name, value in stats.items()}
        fields = {"request_id": self.id, "route": self.route, "code": code, **stats}
        text = " ".join(f"{name}={value}" for name, value in stats.items())
        log.info("request %r to %s ended with %s: %s", self.id, self.route, code, text, extra=fields)


@contextmanager
def recording_errors(request_log: RequestLog) -> Iterator[None]:
    """Record an error that leaves the block, unless the log already has one."""
    try:
        yield
    except MeshError as error:
        request_log.error = request_log.error or error
        raise
    except BaseException as error:
        request_log.error = request_log.error or (MeshError() if isinstance(error, Exception) else Cancelled())
        raise


@contextmanager
def logging_request(request_log: RequestLog) -> Iterator[RequestLog]:
    """Wrap an API's handler. The requests that its task makes from here on add to this log."""
    HANDLER_LOG.set(request_log)
    try:
        with recording_errors(request_log):
            yield request_log
    finally:
        request_log.write()
