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

from voxmesh.core.metrics import REQUESTS
from voxmesh.errors import Cancelled, MeshError
from voxmesh.v1.stream_pb2 import Timing
from voxmesh.v1.types_pb2 import Usage

log = logging.getLogger("voxmesh.requests")
CALLERS_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
JOURNAL: ContextVar["Journal | None"] = ContextVar("journal", default=None)  # of the API's handler


class Journal:
    """`callers_id` is kept if it is fit for a header and a log."""

    def __init__(self, route: str, callers_id: str = "", traceparent: str = "", session_id: str = "") -> None:
        self.route = route
        self.traceparent = traceparent
        self.id = self._mesh_id = secrets.token_hex(16)
        if CALLERS_ID.fullmatch(callers_id):  # callers may repeat theirs, and the stages tell requests apart by it
            self.id = callers_id
            self._mesh_id = f"{callers_id}-{self._mesh_id[:12]}"
        self.session_id = session_id
        self.error: MeshError | None = None
        self.http_status = 0
        self.totals: defaultdict[str, float] = defaultdict(int)
        self._numbers = itertools.count()
        self._started_at = time.monotonic()
        self._first_audio_seconds: float | None = None
        self._worst_gap_seconds = 0.0
        self._dry_at = 0.0

    def new_mesh_id(self) -> str:
        """For each request that it makes of the stages."""
        number = next(self._numbers)
        return f"{self._mesh_id}-{number}" if number else self._mesh_id

    def note_timings(self, timings: Mapping[str, Timing]) -> None:
        """Of one attempt, by stage."""
        for stage, timing in timings.items():
            self.totals[f"{stage}_queue_seconds"] += timing.queue_seconds
            self.totals[f"{stage}_work_seconds"] += timing.work_seconds

    def note_audio(self, now: float, seconds: float) -> None:
        if self._first_audio_seconds is None:
            self._first_audio_seconds = now - self._started_at
        else:
            self._worst_gap_seconds = max(self._worst_gap_seconds, now - self._dry_at)
        self._dry_at = max(self._dry_at, now) + seconds

    def note_usage(self, usage: Usage) -> None:
        if usage.prompt_tokens:
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                self.totals[name] += getattr(usage, name)

    def write(self) -> None:
        code = self.error.code if self.error else "OK"
        REQUESTS.labels("gateway", code).inc()
        if not log.isEnabledFor(logging.INFO):
            return
        facts: dict[str, str | float] = {"status": self.http_status} if self.http_status else {}
        facts["seconds"] = time.monotonic() - self._started_at
        if self.session_id:
            facts["session_id"] = self.session_id
        facts |= self.totals
        if self._first_audio_seconds is not None:
            facts |= {"first_audio_seconds": self._first_audio_seconds, "worst_gap_seconds": self._worst_gap_seconds}
        facts = {name: round(value, 3) if isinstance(value, float) else value for name, value in facts.items()}
        fields = {"request_id": self.id, "route": self.route, "code": code, **facts}
        text = " ".join(f"{name}={value}" for name, value in facts.items())
        log.info("request %r to %s ended with %s: %s", self.id, self.route, code, text, extra=fields)


@contextmanager
def recording_errors(journal: Journal) -> Iterator[None]:
    """The first error stands."""
    try:
        yield
    except MeshError as error:
        journal.error = journal.error or error
        raise
    except BaseException as error:
        journal.error = journal.error or (MeshError() if isinstance(error, Exception) else Cancelled())
        raise


@contextmanager
def journaled(journal: Journal) -> Iterator[Journal]:
    """For an API's handler. The requests that its task makes from here on add to the journal."""
    JOURNAL.set(journal)
    try:
        with recording_errors(journal):
            yield journal
    finally:
        journal.write()
