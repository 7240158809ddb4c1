"""How many more listeners the mesh can take, from the audio that it delivers. Pure policy: the time is given.

Stages never idle while there is work, so the audio that they deliver each second, while someone is waiting for it, is
their `speed`: the number of listeners that they can keep playing.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass

COMFORT_SECONDS = 1.5  # a listener with less audio in hand is short of it
USABLE_SHARE = 0.95  # of the speed, for all the listeners
SHORT_SHARE = 0.3  # for those who are short, and so need their audio faster than it plays
# One that has been dry for this long, or has waited this long to start, is held up by something other than load.
LOST_SECONDS = 2.0
LATE_START_SECONDS = 5.0
MEMORY_SECONDS = 20.0  # of measured time
# Batching makes a mesh faster with more listeners, on a GPU many times. So a part of the latest rate counts at once.
RECENT_SECONDS = 1.0
RECENT_SHARE = 0.5
FIRST_SPEED = 16.0  # the guess before any audio
FIRST_GUESS_SECONDS = 2.0  # what it is worth in measured time


@dataclass(eq=False)
class Listener:
    admitted_at: float
    awaits_text: Callable[[], bool]  # its text is still arriving from outside the mesh
    dry_at: float | None = None  # from its first audio on
    holding: bool = False  # its client has yet to take the last event

    def is_playing(self, now: float) -> bool:
        return self.dry_at is not None and self.dry_at > now - LOST_SECONDS

    def awaits_audio(self, now: float) -> bool:
        """It is playing, and nothing but the mesh keeps it from getting more."""
        return self.is_playing(now) and not (self.holding or self.awaits_text())

    def is_short(self, now: float) -> bool:
        if self.dry_at is None:
            return now - self.admitted_at < LATE_START_SECONDS
        return self.dry_at < now + COMFORT_SECONDS and self.awaits_audio(now)

    def counts(self, now: float) -> bool:
        return self.is_short(now) or self.is_playing(now)


@dataclass
class Rate:
    """Seconds of audio a second, with the past fading over `memory_seconds`."""

    memory_seconds: float
    audio_seconds: float = FIRST_SPEED * FIRST_GUESS_SECONDS
    seconds: float = FIRST_GUESS_SECONDS

    @property
    def value(self) -> float:
        return self.audio_seconds / self.seconds

    def pass_time(self, seconds: float) -> None:
        kept = math.exp(-seconds / self.memory_seconds)
        self.audio_seconds *= kept
        self.seconds = self.seconds * kept + seconds


class Slack:
    """`count_requests` gives the number of all the requests under way, listeners or not."""

    def __init__(self, now: float, count_requests: Callable[[], int]) -> None:
        self._count_requests = count_requests
        self._listeners: set[Listener] = set()
        self._finished: list[float] = []  # a heap of the moments at which whole replies will have played
        self._steady = Rate(MEMORY_SECONDS)
        self._recent = Rate(RECENT_SECONDS)
        self._measured_at = now

    @property
    def speed(self) -> float:
        return max(self._steady.value, RECENT_SHARE * self._recent.value)

    @property
    def capacity(self) -> int:
        return max(1, int(USABLE_SHARE * self.speed))

    def add(self, now: float, awaits_text: Callable[[], bool] = lambda: False) -> Listener:
        self.measure(now)
        listener = Listener(now, awaits_text)
        self._listeners.add(listener)
        return listener

    def deliver(self, now: float, listener: Listener, seconds: float) -> None:
        if self.measure(now):
            self._steady.audio_seconds += seconds
            self._recent.audio_seconds += seconds
        listener.dry_at = max(listener.dry_at or now, now) + seconds

    def remove(self, now: float, listener: Listener, plays_on: bool) -> None:
        self.measure(now)
        self._listeners.remove(listener)
        if plays_on and listener.dry_at:
            heapq.heappush(self._finished, listener.dry_at)
        self._forget_played(now)

    def measure(self, now: float) -> bool:
        """Count the time since the last call, if the stages spent it on listeners. Returns whether they did.

        Batch jobs and long prompts take the time that listeners can spare. So beside those, it counts only while a
        listener is short.
        """
        seconds = now - self._measured_at
        self._measured_at = now
        waiting = [listener for listener in self._listeners if listener.awaits_audio(now)]
        if not waiting:
            return False
        is_shared = self._count_requests() > self._count(now)
        if is_shared and not any(listener.is_short(now) for listener in waiting):
            return False
        self._steady.pass_time(seconds)
        self._recent.pass_time(seconds)
        return True

    def has_room(self, now: float) -> bool:
        if self.speed < 1:  # even a lone listener hears gaps, so refusing one would help nobody
            return True
        num_short = sum(listener.is_short(now) for listener in self._listeners)
        return self._count(now) < self.capacity and num_short < SHORT_SHARE * self.speed

    def used_share(self, now: float, num_waiting: int) -> float:
        """The listeners, with those whose replies are whole and still playing, against the most that can be served."""
        self._forget_played(now)
        count = self._count(now) + len(self._finished) + num_waiting
        return count / self.capacity

    def _count(self, now: float) -> int:
        return sum(listener.counts(now) for listener in self._listeners)

    def _forget_played(self, now: float) -> None:
        while self._finished and self._finished[0] < now:
            heapq.heappop(self._finished)
