"""An estimate of how many listeners the mesh can serve, from the audio that it delivers. Callers pass in the time.

Stages never idle while there is work. So the seconds of audio that they deliver each second, while someone is waiting
for it, are their `speed`: the number of listeners that they can keep playing.

No event loops over the listeners. Each listener is kept in sets that describe its state. It is reclassified when an
event changes that state, and at a scheduled recheck when time alone changes it.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from voxmesh.scheduling.playback import PlaybackClock

LOW_BUFFER_SECONDS = 1.5  # a listener with less audio buffered needs more, faster than it plays
MAX_UTILIZATION = 0.95  # all listeners together may take this fraction of the speed
LOW_BUFFER_FRACTION = 0.3  # listeners with a low buffer may take this fraction of the speed
BATCHED_LOW_BUFFER_FRACTION = 0.5  # a mesh that batches well allows more, since one step serves all of them
# A listener whose underrun or wait for first audio lasts this long is held up by something other than load.
STALLED_SECONDS = 2.0
LATE_START_SECONDS = 5.0
TEXT_POLL_SECONDS = 0.1
STEADY_DECAY_SECONDS = 20.0  # only measured time counts
# Batching makes a mesh faster with more listeners, on a GPU many times. So a part of the latest rate counts at once.
RECENT_DECAY_SECONDS = 1.0
RECENT_WEIGHT = 0.5
PRIOR_SECONDS = 2.0  # the initial guess of the speed weighs as much as this much measured time
# A mesh that batches well is saturated once this many listeners have each got audio this slowly, for this long.
SATURATED_LISTENERS = 8
SATURATED_REAL_TIME_FACTOR = 1.25
SATURATED_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Playback:
    """A listener: the client of one reply that streams audio."""

    admitted_at: float
    awaits_text: Callable[[], bool]  # whether its text is still arriving from outside the mesh
    clock: PlaybackClock = field(default_factory=PlaybackClock)
    is_writing: bool = False  # its client has yet to take the last event
    recheck_at: float = math.inf


class DecayingRate:
    """An exponentially weighted average of the seconds of audio delivered each second."""

    def __init__(self, decay_seconds: float, prior: float) -> None:
        self._decay_seconds = decay_seconds
        self.audio_seconds = prior * PRIOR_SECONDS
        self.seconds = PRIOR_SECONDS
        self.listener_seconds = 0.0  # the time, counted once for each listener who waited in it

    @property
    def value(self) -> float:
        return self.audio_seconds / self.seconds

    def add(self, seconds: float, audio_seconds: float, num_listeners: int) -> None:
        decay = math.exp(-seconds / self._decay_seconds)
        self.audio_seconds = self.audio_seconds * decay + audio_seconds
        self.seconds = self.seconds * decay + seconds
        self.listener_seconds = self.listener_seconds * decay + seconds * num_listeners


class CapacityEstimator:
    """`count_requests` gives the number of all the requests under way, listeners or not."""

    def __init__(self, now: float, count_requests: Callable[[], int], expected_listeners: int) -> None:
        self._count_requests = count_requests
        self._starting: set[Playback] = set()  # with no audio yet
        self._playing: set[Playback] = set()
        self._awaiting_audio: set[Playback] = set()  # playing, and nothing but the mesh keeps them from getting more
        self._low_buffer: set[Playback] = set()  # those awaiting audio whose buffer is low
        self._rechecks: list[tuple[float, int, Playback]] = []  # a heap, in which a removed listener's entries expire
        self._tie_breakers = itertools.count()
        self._finished_ends_at: list[float] = []  # a heap of the times at which finished replies stop playing
        self._measured_at = now
        self.reset(expected_listeners, batches_well=False)

    def reset(self, num_listeners: int, batches_well: bool) -> None:
        """Start again from a guess of the speed.

        On a mesh that `batches_well`, a few listeners say nothing of what a full batch can do. There a lower speed is
        believed only if it was measured while the mesh was saturated.
        """
        self._steady = DecayingRate(STEADY_DECAY_SECONDS, num_listeners)
        self._recent = DecayingRate(RECENT_DECAY_SECONDS, num_listeners)
        self._full_batch = DecayingRate(STEADY_DECAY_SECONDS, num_listeners) if batches_well else None
        self._low_buffer_fraction = BATCHED_LOW_BUFFER_FRACTION if batches_well else LOW_BUFFER_FRACTION
        self._slow_seconds = 0.0

    @property
    def speed(self) -> float:
        full_batch_speed = self._full_batch.value if self._full_batch else 0
        return max(self._steady.value, RECENT_WEIGHT * self._recent.value, full_batch_speed)

    @property
    def capacity(self) -> int:
        return max(1, int(MAX_UTILIZATION * self.speed))

    def add(self, now: float, awaits_text: Callable[[], bool] = lambda: False) -> Playback:
        self.measure(now)
        listener = Playback(now, awaits_text)
        self._starting.add(listener)
        self._schedule_recheck(now + LATE_START_SECONDS, listener)
        return listener

    def deliver(self, now: float, listener: Playback, seconds: float) -> None:
        self.measure(now, seconds)
        listener.clock.add_audio(now, seconds)
        self._starting.discard(listener)
        self._classify(now, listener)

    def begin_write(self, listener: Playback) -> None:
        """An event is being written to the client. Until `end_write`, the listener is not waiting for the mesh."""
        listener.is_writing = True
        self._awaiting_audio.discard(listener)
        self._low_buffer.discard(listener)

    def end_write(self, now: float, listener: Playback) -> None:
        if not self._awaiting_audio:  # so that the client's time is not taken for the mesh's
            self.measure(now)
        listener.is_writing = False
        self._classify(now, listener)

    def remove(self, now: float, listener: Playback, keeps_playing: bool) -> None:
        self.measure(now)
        self._untrack(listener)
        if keeps_playing and listener.clock.ends_at:
            heapq.heappush(self._finished_ends_at, listener.clock.ends_at)
        self._forget_played(now)

    def measure(self, now: float, audio_seconds: float = 0) -> None:
        """Count the time since the last call and the audio made in it, if the stages spent it on listeners.

        Batch jobs and long prompts take the time that listeners can spare. So while those run, time counts only if
        a listener's buffer is low.
        """
        seconds = now - self._measured_at
        self._measured_at = now
        self._run_rechecks(now)
        num_listeners = len(self._awaiting_audio)
        if not num_listeners or (not self._low_buffer and self._count_requests() > self._num_listeners):
            return
        recent = self._recent
        recent.add(seconds, audio_seconds, num_listeners)
        self._steady.add(seconds, audio_seconds, num_listeners)
        if self._full_batch:
            has_full_batch = len(self._playing) >= SATURATED_LISTENERS
            is_slow = has_full_batch and recent.audio_seconds < SATURATED_REAL_TIME_FACTOR * recent.listener_seconds
            self._slow_seconds = self._slow_seconds + seconds if is_slow else 0
            if self._slow_seconds > SATURATED_SECONDS or self._steady.value > self._full_batch.value:
                self._full_batch.add(seconds, audio_seconds, num_listeners)

    def can_admit(self, now: float) -> bool:
        speed = self.speed
        if speed < 1:  # even a lone listener hears gaps, so refusing one would help nobody
            return True
        self._run_rechecks(now)
        num_low_buffer = len(self._starting) + len(self._low_buffer)
        return self._num_listeners < self.capacity and num_low_buffer < self._low_buffer_fraction * speed

    def utilization(self, now: float, num_waiting: int) -> float:
        """The ratio of listeners to capacity. Queued listeners count, and so do finished replies that still play.

        This changes no state, since the metrics are read on another thread.
        """
        num_playing = sum(listener.clock.ends_at > now - STALLED_SECONDS for listener in self._playing.copy())
        num_starting = sum(listener.admitted_at > now - LATE_START_SECONDS for listener in self._starting.copy())
        num_finished = sum(ends_at >= now for ends_at in self._finished_ends_at.copy())
        return (num_playing + num_starting + num_finished + num_waiting) / self.capacity

    @property
    def _num_listeners(self) -> int:
        return len(self._starting) + len(self._playing)

    def _classify(self, now: float, listener: Playback) -> None:
        """Put a listener who has had audio into the sets that describe it now."""
        if not listener.clock.ends_at:
            return
        recheck_at = listener.clock.ends_at + STALLED_SECONDS
        if now >= recheck_at:
            return self._untrack(listener)
        self._playing.add(listener)
        if listener.awaits_text():
            recheck_at = min(recheck_at, now + TEXT_POLL_SECONDS)
        elif not listener.is_writing:
            self._awaiting_audio.add(listener)
            if now >= listener.clock.ends_at - LOW_BUFFER_SECONDS:
                self._low_buffer.add(listener)
            else:
                self._low_buffer.discard(listener)
                recheck_at = listener.clock.ends_at - LOW_BUFFER_SECONDS
        if recheck_at < listener.recheck_at:
            self._schedule_recheck(recheck_at, listener)

    def _untrack(self, listener: Playback) -> None:
        listener.recheck_at = math.inf
        for listeners in (self._starting, self._playing, self._awaiting_audio, self._low_buffer):
            listeners.discard(listener)

    def _schedule_recheck(self, moment: float, listener: Playback) -> None:
        listener.recheck_at = moment
        heapq.heappush(self._rechecks, (moment, next(self._tie_breakers), listener))

    def _run_rechecks(self, now: float) -> None:
        while self._rechecks and self._rechecks[0][0] <= now:
            moment, _, listener = heapq.heappop(self._rechecks)
            if moment == listener.recheck_at:
                listener.recheck_at = math.inf
                self._starting.discard(listener)
                self._classify(now, listener)

    def _forget_played(self, now: float) -> None:
        while self._finished_ends_at and self._finished_ends_at[0] < now:
            heapq.heappop(self._finished_ends_at)
