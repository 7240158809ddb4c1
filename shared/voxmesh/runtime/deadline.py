"""When a request's next step is due. Pure policy: the time is given, so tests can simulate it."""

from typing import Protocol

URGENT_SECONDS = 1.0  # a step that is due later than this can wait
PRESSING_SECONDS = 0.4  # one that is due sooner is for a listener who is about to run dry
# Whoever has no audio in hand is always due this long from now. So a listener who is nearer than START_SECONDS to
# running dry goes before any newcomer, however many there are and however long they have waited.
START_SECONDS = 0.6
BATCH_SECONDS = 2.5
LATEST_SECONDS = 4.0  # the same, for one that is charged to the full
CHARGE = 2  # work that yields no audio puts a request back by this many times its length
STARVED_SECONDS = 30  # a batch job that has waited this long gets one step as a newcomer
STAND_ASIDE_SECONDS = 0.25  # the longest at a time, since the stage that is waited for may be stuck
LEAST_LEAD_SHARE = 0.3
FIRST_AUDIO_DUE = -1.0  # in place of a time, for a step that makes a reply's first audio


class Deadline:
    """Of one request in one stage. A batch job is one that nobody listens to yet.

    The stage's output is needed `lead_seconds` before it plays. Most of that lead only brings it level with the
    newcomers: if it put it before them, replies would be written one by one and never share a step.
    """

    def __init__(self, now: float, slack_seconds: float = 0, is_batch: bool = False, lead_seconds: float = 0) -> None:
        self.dry_at = now + slack_seconds  # when the listener runs out of audio
        self.served_at = now
        self._is_batch = is_batch
        self._lead_seconds = lead_seconds
        self._playing = slack_seconds > 0
        self._charged_until = 0.0

    @property
    def awaits_first_audio(self) -> bool:
        return not (self._playing or self._is_batch)

    def due(self, now: float) -> float:
        if self._is_batch and now - self.served_at > STARVED_SECONDS:
            return now + START_SECONDS
        if self._is_batch:
            return max(now + BATCH_SECONDS, self._charged_until)
        if not self._playing:
            return max(now + START_SECONDS, self._charged_until)
        with_whole_lead = self.dry_at - self._lead_seconds
        with_least_lead = self.dry_at - LEAST_LEAD_SHARE * self._lead_seconds
        as_newcomer = min(now + START_SECONDS, with_least_lead)
        return max(with_whole_lead, as_newcomer, now, self._charged_until)

    def charge(self, now: float, seconds: float) -> None:
        """It has just had `seconds` of a step. That is free while its listener has audio in hand."""
        self.served_at = now
        if self._is_batch or self.dry_at <= now:
            due = max(self.due(now), now + START_SECONDS)
            self._charged_until = min(due + CHARGE * seconds, now + LATEST_SECONDS)

    def extend(self, now: float, seconds: float) -> None:
        """The listener gets this much more audio."""
        self.postpone(max(self.dry_at, now) + seconds)

    def postpone(self, dry_at: float) -> None:
        self.dry_at = max(self.dry_at, dry_at)
        if self.awaits_first_audio:
            self._playing = True
            self._charged_until = 0


class Neighbours(Protocol):
    def earliest_due(self) -> float:
        """Of the steps that the other stages on these cores are running. It is infinite if they all rest."""


class StandAside:
    """Whether a stage leaves the cores to its neighbours.

    Work that can wait stands aside for urgent work, and that for pressing work. The stages before the speech also
    stand aside for a reply's first audio, which then has every core.
    """

    def __init__(self, neighbours: Neighbours, makes_speech: bool) -> None:
        self._neighbours = neighbours
        self._makes_speech = makes_speech
        self._since: float | None = None

    @property
    def is_waiting(self) -> bool:
        return self._since is not None

    def stop_waiting(self) -> None:
        self._since = None

    def should(self, now: float, due_in_seconds: float) -> bool:
        if self._since is None:
            self._since = now
        if now - self._since >= STAND_ASIDE_SECONDS or not self._is_outranked(now, due_in_seconds):
            self.stop_waiting()
        return self.is_waiting

    def _is_outranked(self, now: float, due_in_seconds: float) -> bool:
        if due_in_seconds < PRESSING_SECONDS:
            return False
        their_due = self._neighbours.earliest_due()
        if due_in_seconds >= URGENT_SECONDS:
            return their_due < now + URGENT_SECONDS
        if their_due == FIRST_AUDIO_DUE:
            return not self._makes_speech
        return their_due < now + PRESSING_SECONDS
