"""When a request's next step is due. Pure policy: the time is given, so tests can simulate it."""

from collections.abc import Callable

URGENT_SECONDS = 1.0  # a step that is due later than this can wait
# Whoever has no audio in hand is always due this long from now. So a listener who is nearer than START_SECONDS to
# running dry goes before any newcomer, however many there are and however long they have waited.
START_SECONDS = 0.6
BATCH_SECONDS = 2.5
LATEST_SECONDS = 4.0  # the same, for one that is charged to the full
CHARGE = 2  # work that yields no audio puts a request back by this many times its length
STARVED_SECONDS = 30  # a batch job that has waited this long gets one step as a newcomer
STAND_ASIDE_SECONDS = 0.25  # the longest at a time, since the stage that is waited for may be stuck


class Deadline:
    """Of one request in one stage. A batch job is one that nobody listens to yet."""

    def __init__(self, now: float, slack_seconds: float = 0, is_batch: bool = False) -> None:
        self.dry_at = now + slack_seconds  # when the listener runs out of audio
        self.served_at = now
        self._is_batch = is_batch
        self._playing = slack_seconds > 0
        self._charged_until = 0.0

    def due(self, now: float) -> float:
        if self._is_batch and now - self.served_at > STARVED_SECONDS:
            return now + START_SECONDS
        if self._is_batch:
            return max(now + BATCH_SECONDS, self._charged_until)
        return max(self.dry_at, now + (0 if self._playing else START_SECONDS), self._charged_until)

    def charge(self, now: float, seconds: float) -> None:
        """It has just had `seconds` of a step. That is free while its listener has audio in hand."""
        self.served_at = now
        if self._is_batch or self.dry_at <= now:
            self._charged_until = min(self.due(now) + CHARGE * seconds, now + LATEST_SECONDS)

    def extend(self, now: float, seconds: float) -> None:
        """The listener gets this much more audio."""
        self.postpone(max(self.dry_at, now) + seconds)

    def postpone(self, dry_at: float) -> None:
        self.dry_at = max(self.dry_at, dry_at)
        if not (self._playing or self._is_batch):
            self._playing = True
            self._charged_until = 0


class StandAside:
    """Whether a stage whose work can wait leaves the cores to another stage's urgent work."""

    def __init__(self, others_are_urgent: Callable[[float], bool]) -> None:
        self._others_are_urgent = others_are_urgent
        self.since: float | None = None

    def should(self, now: float) -> bool:
        if self.since is None:
            self.since = now
        if now - self.since >= STAND_ASIDE_SECONDS or not self._others_are_urgent(now):
            self.since = None
        return self.since is not None
