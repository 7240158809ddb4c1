"""Sending a reply's audio just ahead of the client's player, so that it falls silent soon after the sending stops."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from voxmesh.v1.types_pb2 import Event
from voxmesh_services.gateway.live.tasks import Spawn

TICK_SECONDS = 0.04
MAX_QUEUED_SECONDS = 60  # past this the reply's stages wait
MAX_HOLD_SECONDS = 3.0  # a sound that is still not judged by then, or never ends, no longer holds the reply
CUT_SEARCH_SECONDS = 0.005


class AudioPacer:
    """Passes on one reply's audio, and then its finish."""

    def __init__(
        self,
        rate: int,
        send: Callable[[Event], None],
        room_seconds: Callable[[], float],
        should_hold: Callable[[], bool],
        spawn: Spawn,
    ) -> None:
        """`room_seconds` says how much more audio the client may be sent now."""
        self._rate = rate
        self._send = send
        self._room_seconds = room_seconds
        self._should_hold = should_hold
        self._spawn = spawn
        self._events: deque[Event] = deque()
        self._num_bytes = 0
        self._held_since = 0.0
        self._task: asyncio.Task[None] | None = None

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._num_bytes += len(event.audio)
        self._send_due()
        if self._events and (not self._task or self._task.done()):
            self._task = self._spawn(self._run())

    async def wait_for_room(self) -> None:
        while self._num_bytes > 2 * self._rate * MAX_QUEUED_SECONDS:
            await asyncio.sleep(TICK_SECONDS)

    def flush(self) -> None:
        while self._events:
            self._send(self._pop())

    def clear(self) -> None:
        self._events.clear()
        self._num_bytes = 0

    async def _run(self) -> None:
        while self._events:
            await asyncio.sleep(TICK_SECONDS)
            self._send_due()

    def _is_held(self) -> bool:
        now = time.monotonic()
        self._held_since = (self._held_since or now) if self._should_hold() else 0
        return bool(self._held_since) and now - self._held_since < MAX_HOLD_SECONDS

    def _send_due(self) -> None:
        is_held = self._is_held()
        while self._events:
            audio = self._events[0].audio
            room_samples = 0 if is_held else self._room_seconds() * self._rate
            if audio and len(audio) / 2 > room_samples:
                if room_samples >= TICK_SECONDS / 2 * self._rate:
                    self._send_start(int(room_samples))
                return
            self._send(self._pop())

    def _pop(self) -> Event:
        event = self._events.popleft()
        self._num_bytes -= len(event.audio)
        return event

    def _send_start(self, max_samples: int) -> None:
        """The cut is near a zero crossing, so that the player does not click if it runs dry there."""
        audio = self._events[0].audio
        earliest = max_samples - int(CUT_SEARCH_SECONDS * self._rate)
        candidates = np.frombuffer(audio, "<i2")[earliest:max_samples].astype(np.int32)
        cut = 2 * (earliest + int(np.abs(candidates).argmin()))
        self._events[0] = Event(audio=audio[cut:])
        self._num_bytes -= cut
        self._send(Event(audio=audio[:cut]))
