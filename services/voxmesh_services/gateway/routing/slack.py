"""How many more listeners the mesh can take, from the audio that it delivers. Pure policy: the time is given.

Stages never idle while there is work, so the audio that they deliver each second, while someone is waiting for it, is
their `speed`: the number of listeners that they can keep playing.

No event walks the listeners. Each is filed under its state when that changes, and again when time alone changes it.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

COMFORT_SECONDS = 1.5  # a listener with less audio in hand is short of it
USABLE_SHARE = 0.95  # of the speed, for all the listeners
SHORT_SHARE = 0.3  # for those who are short, and so need their audio faster than it plays
BATCHED_SHORT_SHARE = 0.5  # the same on a mesh that batches well, where one step serves all of them
# One that has been dry for this long, or has waited this long to start, is held up by something other than load.
LOST_SECONDS = 2.0
LATE_START_SECONDS = 5.0
TEXT_POLL_SECONDS = 0.1
MEMORY_SECONDS = 20.0  # of measured time
# Batching makes a mesh faster with more listeners, on a GPU many times. So a part of the latest rate counts at once.
RECENT_SECONDS = 1.0
RECENT_SHARE = 0.5
FIRST_GUESS_SECONDS = 2.0  # what the guess before any audio is worth in measured time
# A mesh that batches well is saturated once this many listeners have each got audio this slowly, for this long.
SATURATED_LISTENERS = 8
SATURATED_PACE = 1.25  # times real time
SATURATED_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Playback:
    admitted_at: float
    awaits_text: Callable[[], bool]  # its text is still arriving from outside the mesh
    dry_at: float | None = None  # from its first audio on
    holding: bool = False  # its client has yet to take the last event
    review_at: float = math.inf  # when it is next filed anew


class Rate:
    """Seconds of audio a second, with the past fading over `memory_seconds`."""

    def __init__(self, memory_seconds: float, first_guess: float) -> None:
        self._memory_seconds = memory_seconds
        self.audio_seconds = first_guess * FIRST_GUESS_SECONDS
        self.seconds = FIRST_GUESS_SECONDS
        self.listener_seconds = 0.0  # the time, counted once for each listener who waited in it

    @property
    def value(self) -> float:
        return self.audio_seconds / self.seconds

    def add(self, seconds: float, audio_seconds: float, num_listeners: int) -> None:
        kept = math.exp(-seconds / self._memory_seconds)
        self.audio_seconds = self.audio_seconds * kept + audio_seconds
        self.seconds = self.seconds * kept + seconds
        self.listener_seconds = self.listener_seconds * kept + seconds * num_listeners


class Slack:
    """`count_requests` gives the number of all the requests under way, listeners or not."""

    def __init__(self, now: float, count_requests: Callable[[], int], expected_listeners: int) -> None:
        self._count_requests = count_requests
        self._starting: set[Playback] = set()  # with no audio yet
        self._playing: set[Playback] = set()
        self._awaiting_audio: set[Playback] = set()  # playing, and nothing but the mesh keeps them from getting more
        self._running_low: set[Playback] = set()  # those of them who are short
        self._reviews: list[tuple[float, int, Playback]] = []  # a heap, in which a removed listener's entries expire
        self._tie_breakers = itertools.count()
        self._finished: list[float] = []  # a heap of the moments at which whole replies will have played
        self._measured_at = now
        self.expect(expected_listeners, batches_well=False)

    def expect(self, num_listeners: int, batches_well: bool) -> None:
        """Start again from a guess of the speed.

        On a mesh that `batches_well`, a few listeners say nothing of what a full batch can do. There a lower speed is
        believed only if it was measured while the mesh was saturated.
        """
        self._steady = Rate(MEMORY_SECONDS, num_listeners)
        self._recent = Rate(RECENT_SECONDS, num_listeners)
        self._full_batch = Rate(MEMORY_SECONDS, num_listeners) if batches_well else None
        self._short_share = BATCHED_SHORT_SHARE if batches_well else SHORT_SHARE
        self._slow_seconds = 0.0

    @property
    def speed(self) -> float:
        full_batch_speed = self._full_batch.value if self._full_batch else 0
        return max(self._steady.value, RECENT_SHARE * self._recent.value, full_batch_speed)

    @property
    def capacity(self) -> int:
        return max(1, int(USABLE_SHARE * self.speed))

    def add(self, now: float, awaits_text: Callable[[], bool] = lambda: False) -> Playback:
        self.measure(now)
        listener = Playback(now, awaits_text)
        self._starting.add(listener)
        self._review_at(now + LATE_START_SECONDS, listener)
        return listener

    def deliver(self, now: float, listener: Playback, seconds: float) -> None:
        self.measure(now, seconds)
        listener.dry_at = max(listener.dry_at or now, now) + seconds
        self._starting.discard(listener)
        self._file(now, listener)

    def hold(self, listener: Playback) -> None:
        """Its client has been offered an event. Until `release`, the mesh is not what it waits for."""
        listener.holding = True
        self._awaiting_audio.discard(listener)
        self._running_low.discard(listener)

    def release(self, now: float, listener: Playback) -> None:
        if not self._awaiting_audio:  # so that the client's time is not taken for the mesh's
            self.measure(now)
        listener.holding = False
        self._file(now, listener)

    def remove(self, now: float, listener: Playback, plays_on: bool) -> None:
        self.measure(now)
        self._unfile(listener)
        if plays_on and listener.dry_at:
            heapq.heappush(self._finished, listener.dry_at)
        self._forget_played(now)

    def measure(self, now: float, audio_seconds: float = 0) -> None:
        """Count the time since the last call and the audio made in it, if the stages spent it on listeners.

        Batch jobs and long prompts take the time that listeners can spare. So beside those, it counts only while a
        listener is short.
        """
        seconds = now - self._measured_at
        self._measured_at = now
        self._review(now)
        num_listeners = len(self._awaiting_audio)
        if not num_listeners or (not self._running_low and self._count_requests() > self._num_listeners):
            return
        recent = self._recent
        recent.add(seconds, audio_seconds, num_listeners)
        self._steady.add(seconds, audio_seconds, num_listeners)
        if self._full_batch:
            is_crowded = len(self._playing) >= SATURATED_LISTENERS
            is_slow = is_crowded and recent.audio_seconds < SATURATED_PACE * recent.listener_seconds
            self._slow_seconds = self._slow_seconds + seconds if is_slow else 0
            if self._slow_seconds > SATURATED_SECONDS or self._steady.value > self._full_batch.value:
                self._full_batch.add(seconds, audio_seconds, num_listeners)

    def has_room(self, now: float) -> bool:
        speed = self.speed
        if speed < 1:  # even a lone listener hears gaps, so refusing one would help nobody
            return True
        self._review(now)
        num_short = len(self._starting) + len(self._running_low)
        return self._num_listeners < self.capacity and num_short < self._short_share * speed

    def used_share(self, now: float, num_waiting: int) -> float:
        """The listeners, with those whose replies are whole and still playing, against the most that can be served.

        It changes nothing, since the metrics are read on another thread.
        """
        num_playing = sum((listener.dry_at or 0) > now - LOST_SECONDS for listener in self._playing.copy())
        num_starting = sum(listener.admitted_at > now - LATE_START_SECONDS for listener in self._starting.copy())
        num_finished = sum(dry_at >= now for dry_at in self._finished.copy())
        return (num_playing + num_starting + num_finished + num_waiting) / self.capacity

    @property
    def _num_listeners(self) -> int:
        return len(self._starting) + len(self._playing)

    def _file(self, now: float, listener: Playback) -> None:
        """Put a listener who has had audio into the sets that describe it now."""
        if listener.dry_at is None:
            return
        review_at = listener.dry_at + LOST_SECONDS
        if now >= review_at:
            return self._unfile(listener)
        self._playing.add(listener)
        if listener.awaits_text():
            review_at = min(review_at, now + TEXT_POLL_SECONDS)
        elif not listener.holding:
            self._awaiting_audio.add(listener)
            if now >= listener.dry_at - COMFORT_SECONDS:
                self._running_low.add(listener)
            else:
                self._running_low.discard(listener)
                review_at = listener.dry_at - COMFORT_SECONDS
        if review_at < listener.review_at:
            self._review_at(review_at, listener)

    def _unfile(self, listener: Playback) -> None:
        listener.review_at = math.inf
        for listeners in (self._starting, self._playing, self._awaiting_audio, self._running_low):
            listeners.discard(listener)

    def _review_at(self, moment: float, listener: Playback) -> None:
        listener.review_at = moment
        heapq.heappush(self._reviews, (moment, next(self._tie_breakers), listener))

    def _review(self, now: float) -> None:
        while self._reviews and self._reviews[0][0] <= now:
            moment, _, listener = heapq.heappop(self._reviews)
            if moment == listener.review_at:
                listener.review_at = math.inf
                self._starting.discard(listener)
                self._file(now, listener)

    def _forget_played(self, now: float) -> None:
        while self._finished and self._finished[0] < now:
            heapq.heappop(self._finished)
