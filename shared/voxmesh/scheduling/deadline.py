"""Earliest deadline first, within a stage and among the stages of a device.

A request's deadline is the moment at which its client runs out of audio. `budget.py` fills a step in that order.
The current time is always an argument, so tests can simulate it.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeVar

from voxmesh.scheduling.playback import PlaybackClock

BATCH_SECONDS = 2.5  # a batch job, whose audio nobody is playing, is always due this long from now
STARVED_SECONDS = 30  # a batch job that has waited this long gets one step at a new request's priority
PENALTY = 2  # compute that yields no audio delays a request's deadline by this many times its duration
MAX_PENALTY_SECONDS = 4.0  # from now
MIN_LEAD_SHARE = 0.3  # see `Deadline`
URGENT_WINDOW_SECONDS = 0.15  # requests that are due this close together are equally urgent


@dataclass(frozen=True)
class Horizons:
    """Thresholds on the seconds until a request is due. They scale with the length of a device's steps."""

    near_underrun: float  # a request that is due sooner than this is about to have a gap in its audio
    # A request with no audio yet is always due this long from now. So a playing request with less audio than this
    # goes before every new request, however many there are and however long they have waited.
    new_request: float
    can_wait: float  # work that is due later than this leaves the device to other stages, and forms larger batches


CPU_HORIZONS = Horizons(near_underrun=0.4, new_request=0.6, can_wait=1.0)
GPU_HORIZONS = Horizons(near_underrun=0.04, new_request=0.06, can_wait=0.2)


class Priority(IntEnum):
    """A step's priority. A stage waits while another on its device has a higher one, and equals run side by side."""

    CAN_WAIT = 1
    URGENT = 2
    FIRST_AUDIO = 3  # a talker's or a vocoder's step for a reply that has no audio yet
    NEAR_UNDERRUN = 4


class Deadline:
    """The deadline of one request in one stage.

    The stage's output is needed `lead_seconds` before it plays. Only `MIN_LEAD_SHARE` of that lead can put the request
    ahead of new requests. If all of it could, replies would be written one after another and never share a step.
    """

    def __init__(
        self,
        now: float,
        horizons: Horizons = CPU_HORIZONS,
        slack_seconds: float = 0,
        is_batch: bool = False,
        is_spoken: bool = True,
        lead_seconds: float = 0,
    ) -> None:
        self.playback = PlaybackClock(ends_at=now + slack_seconds)
        self.last_step_at = now
        self.awaits_first_audio = slack_seconds <= 0 and not is_batch
        self._new_request_seconds = horizons.new_request
        self._is_batch = is_batch
        self._is_spoken = is_spoken
        self._lead_seconds = lead_seconds
        self._penalized_until = 0.0

    def due_at(self, now: float) -> float:
        as_new_request = now + self._new_request_seconds
        if self._is_batch:
            is_starved = now - self.last_step_at > STARVED_SECONDS
            return as_new_request if is_starved else max(now + BATCH_SECONDS, self._penalized_until)
        if self.awaits_first_audio:
            return max(as_new_request, self._penalized_until)
        with_whole_lead = self.playback.ends_at - self._lead_seconds
        with_min_lead = self.playback.ends_at - MIN_LEAD_SHARE * self._lead_seconds
        return max(with_whole_lead, min(as_new_request, with_min_lead), now, self._penalized_until)

    def charge(self, now: float, seconds: float) -> None:
        """Count the request's share of a step. There is no penalty while its client has audio to play."""
        self.last_step_at = now
        if self._is_batch or self.playback.ends_at <= now:
            due_at = max(self.due_at(now), now + self._new_request_seconds)
            self._penalized_until = min(due_at + PENALTY * seconds, now + MAX_PENALTY_SECONDS)

    def extend(self, now: float, seconds: float) -> None:
        """The client gets this much more audio. A text-only reply never outranks a new request."""
        self.playback.add_audio(now, seconds)
        self.postpone(now if self._is_spoken else now + self._new_request_seconds)

    def postpone(self, until: float) -> None:
        """The client has audio that lasts at least until this moment."""
        self.playback.ends_at = max(self.playback.ends_at, until)
        if self.awaits_first_audio:
            self.awaits_first_audio = False
            self._penalized_until = 0


class HasDeadline(Protocol):
    deadline: Deadline
    due_in_seconds: float
    is_urgent: bool


R = TypeVar("R", bound=HasDeadline)


def rank(requests: list[R], now: float, horizons: Horizons) -> list[R]:
    """Sort the requests in place, earliest deadline first, and return the urgent ones, which the next step is for.

    A request is urgent if it is due about as soon as the first one, or as a new request would be.
    """
    if not requests:
        return []
    for request in requests:
        request.due_in_seconds = request.deadline.due_at(now) - now
    requests.sort(key=lambda request: (request.due_in_seconds, request.deadline.last_step_at))
    limit = max(requests[0].due_in_seconds, horizons.new_request) + URGENT_WINDOW_SECONDS
    for request in requests:
        request.is_urgent = request.due_in_seconds <= limit
    return [request for request in requests if request.is_urgent]


def priority_of(requests: list[R], horizons: Horizons, makes_speech: bool) -> Priority:
    """The priority of a step for these requests, which `rank` has sorted."""
    if requests[0].due_in_seconds < horizons.near_underrun:
        return Priority.NEAR_UNDERRUN
    if requests[0].due_in_seconds >= horizons.can_wait:
        return Priority.CAN_WAIT
    due_soon = (request for request in requests if request.due_in_seconds < horizons.can_wait)
    is_first_audio = makes_speech and any(request.deadline.awaits_first_audio for request in due_soon)
    return Priority.FIRST_AUDIO if is_first_audio else Priority.URGENT
