"""A caller of /v1/realtime, through the openai package. Its microphone runs in real time, in a quiet room."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import numpy as np
import openai

from harness.common import REPLY_TOKENS
from harness.recordings import RATE
from voxmesh.core.limits import OUTPUT_RATE

AUDIO = "response.output_audio.delta"
CHUNK_SECONDS = 0.02
CHUNK_SAMPLES = int(CHUNK_SECONDS * RATE)
NOISE_LEVEL = 3e-4  # This is -70 dB. The noise also keeps every sound out of the mesh's caches.


def to_base64(samples: np.ndarray) -> str:
    noisy = samples + NOISE_LEVEL * np.random.standard_normal(len(samples))
    return base64.b64encode((noisy.clip(-1, 1) * 32767).astype("<i2").tobytes()).decode()


class RealtimeCaller:
    """Times are seconds since the microphone was opened, as are those of the input in events."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.events: list[tuple[float, Any]] = []
        self._unsent = np.zeros(0, np.float32)
        self._num_chunks = 0
        self._opened_at = time.perf_counter()
        self._arrived = asyncio.Event()

    @property
    def now(self) -> float:
        return time.perf_counter() - self._opened_at

    async def send(self) -> None:
        """A chunk is sent when its last sample has been recorded."""
        while True:
            chunk, self._unsent = np.split(self._unsent, [CHUNK_SAMPLES])
            self._num_chunks += 1
            await asyncio.sleep(self._num_chunks * CHUNK_SECONDS - self.now)
            await self.connection.input_audio_buffer.append(
                audio=to_base64(np.pad(chunk, (0, CHUNK_SAMPLES - len(chunk))))
            )

    async def receive(self) -> None:
        async for event in self.connection:
            self.events.append((self.now, event))
            self._arrived.set()

    def say(self, samples: np.ndarray) -> tuple[float, float]:
        """Queue a sound, and return the times at which it will start and end."""
        start = self._num_chunks * CHUNK_SECONDS + len(self._unsent) / RATE
        self._unsent = np.concatenate([self._unsent, samples])
        return start, start + len(samples) / RATE

    def all(self, kind: str) -> list[Any]:
        return [event for _, event in self.events if event.type == kind]

    def played(self) -> list[tuple[float, float]]:
        """Return the stretches of time in which a player had audio, if it played each piece as soon as it could."""
        spans: list[tuple[float, float]] = []
        for at, event in self.events:
            if event.type == AUDIO:
                start, end = spans.pop() if spans and at <= spans[-1][1] else (at, at)
                spans.append((start, end + len(base64.b64decode(event.delta)) / 2 / OUTPUT_RATE))
        return spans

    async def until(self, kind: str, after: float, latest: float) -> float | None:
        """Wait for an event of this type between these two times, and return its time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(latest - self.now):
                while True:
                    assert not self.all("error"), self.all("error")
                    if times := [at for at, event in self.events if event.type == kind and at >= after]:
                        return times[0]
                    self._arrived.clear()
                    await self._arrived.wait()
        return None


@asynccontextmanager
async def call(
    url: str, detection: dict[str, Any], transcribe: bool = True, **session: Any
) -> AsyncIterator[RealtimeCaller]:
    audio_input = {"format": {"rate": RATE}, "turn_detection": detection, "transcription": {} if transcribe else None}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none").realtime.connect(model="cascade") as connection:
        await connection.session.update(
            session={"max_output_tokens": REPLY_TOKENS, "audio": {"input": audio_input}, **session}
        )
        caller = RealtimeCaller(connection)
        tasks = [asyncio.create_task(caller.send()), asyncio.create_task(caller.receive())]
        await asyncio.sleep(0.4)
        yield caller
        for task in tasks:
            task.cancel()
