"""Who goes first: earliest deadline first, within a stage and among the stages of a device.

A request's deadline is the moment at which its listener runs out of audio. `budget.py` then fills a step in that order.
The time is always given, so tests can simulate it.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeVar

BATCH_SECONDS = 2.5  # a batch job, which nobody listens to yet, is always due this long from now
STARVED_SECONDS = 30  # a batch job that has waited this long gets one step as a newcomer
PENALTY = 2  # work that yields no audio puts a request back by this many times its length
LATEST_SECONDS = 4.0  # from now, however large the penalty
LEAST_LEAD_SHARE = 0.3
TOGETHER_SECONDS = 0.15  # requests that are due this close together are equally urgent


@dataclass(frozen=True)
class Horizons:
    """Seconds until a request is due. They follow the length of a device's steps."""

    pressing: float  # a listener who is due sooner is about to run dry
    # A request with no audio yet is always due this long from now. So a listener who is nearer than this to running
    # dry goes before any newcomer, however many there are and however long they have waited.
    newcomer: float
    can_wait: float  # work that is due later leaves the device to other stages, and gathers into larger batches


CPU_HORIZONS = Horizons(pressing=0.4, newcomer=0.6, can_wait=1.0)
GPU_HORIZONS = Horizons(pressing=0.04, newcomer=0.06, can_wait=0.2)


class Priority(IntEnum):
    """Of a step. A stage waits while another stage on its device has a higher one, and equals run side by side."""

    CAN_WAIT = 1
    URGENT = 2
    FIRST_AUDIO = 3  # a talker's or a vocoder's step for a reply that has no audio yet
    PRESSING = 4


class Deadline:
    """Of one request in one stage.

    The stage's output is needed `lead_seconds` before it plays. Most of that lead only brings it level with the
    newcomers: if it put it before them, replies would be written one by one and never share a step.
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
        self.dry_at = now + slack_seconds  # when the listener runs out of audio
        self.served_at = now
        self.awaits_first_audio = slack_seconds <= 0 and not is_batch
        self._newcomer_seconds = horizons.newcomer
        self._is_batch = is_batch
        self._is_spoken = is_spoken
        self._lead_seconds = lead_seconds
        self._penalized_until = 0.0

    def due(self, now: float) -> float:
        as_newcomer = now + self._newcomer_seconds
        if self._is_batch:
            is_starved = now - self.served_at > STARVED_SECONDS
            return as_newcomer if is_starved else max(now + BATCH_SECONDS, self._penalized_until)
        if self.awaits_first_audio:
            return max(as_newcomer, self._penalized_until)
        with_whole_lead = self.dry_at - self._lead_seconds
        with_least_lead = self.dry_at - LEAST_LEAD_SHARE * self._lead_seconds
        return max(with_whole_lead, min(as_newcomer, with_least_lead), now, self._penalized_until)

    def charge(self, now: float, seconds: float) -> None:
        """It has just had `seconds` of a step. That is free while its listener has audio in hand."""
        self.served_at = now
        if self._is_batch or self.dry_at <= now:
            due = max(self.due(now), now + self._newcomer_seconds)
            self._penalized_until = min(due + PENALTY * seconds, now + LATEST_SECONDS)

    def extend(self, now: float, seconds: float) -> None:
        """The listener gets this much more audio. A text-only reply never outranks a new request."""
        dry_at = max(self.dry_at, now) + seconds
        self.postpone(dry_at if self._is_spoken else max(dry_at, now + self._newcomer_seconds))

    def postpone(self, dry_at: float) -> None:
        self.dry_at = max(self.dry_at, dry_at)
        if self.awaits_first_audio:
            self.awaits_first_audio = False
            self._penalized_until = 0


class Request(Protocol):
    deadline: Deadline
    due_in_seconds: float
    is_urgent: bool


R = TypeVar("R", bound=Request)


def rank(requests: list[R], now: float, horizons: Horizons) -> list[R]:
    """Sort them, earliest deadline first, and return the urgent ones, for which the next step is made.

    Those are about as soon due as the first, or as a newcomer.
    """
    if not requests:
        return []
    for request in requests:
        request.due_in_seconds = request.deadline.due(now) - now
    requests.sort(key=lambda request: (request.due_in_seconds, request.deadline.served_at))
    limit = max(requests[0].due_in_seconds, horizons.newcomer) + TOGETHER_SECONDS
    for request in requests:
        request.is_urgent = request.due_in_seconds <= limit
    return [request for request in requests if request.is_urgent]


def priority_of(requests: list[R], horizons: Horizons, makes_speech: bool) -> Priority:
    """Of a step for these requests, which `rank` has ordered."""
    if requests[0].due_in_seconds < horizons.pressing:
        return Priority.PRESSING
    if requests[0].due_in_seconds >= horizons.can_wait:
        return Priority.CAN_WAIT
    due_soon = (request for request in requests if request.due_in_seconds < horizons.can_wait)
    is_first_audio = makes_speech and any(request.deadline.awaits_first_audio for request in due_soon)
    return Priority.FIRST_AUDIO if is_first_audio else Priority.URGENT
