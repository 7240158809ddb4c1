"""Callers for a mesh with random weights, spread over several processes. `host.py` and `gpu.py` use them."""

import asyncio
import random
import string
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from voxmesh import AsyncClient
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.formats import make_encoder
from voxmesh.scheduling.playback import PlaybackClock
from voxmesh.v1.types_pb2 import Event

AUDIBLE_AMPLITUDE = 328  # 40 dB under full scale
START_DELAY_SECONDS = 0.3  # Every process connects and makes its first prompt in this time.
WARM_UP_SECONDS = 3  # The figures of a load that keeps its streams busy leave out its first seconds.
# A caller asks once; again as soon as its reply has arrived; or again when that has played in real time.
Pattern = Literal["burst", "busy", "listen"]
WORDS = (Path(__file__).parents[1] / "speech/sentences.txt").read_text().replace(".", "").split()


@dataclass(frozen=True)
class Workload:
    tokens_in: int
    tokens_out: int
    frames: int  # 0 for a reply in text alone
    spoken_seconds: float = 0  # of a clip that takes the place of the text

    def arguments(self) -> dict[str, Any]:
        """Without a tokenizer a letter is a token. No two prompts share a prefix, or a clip, that could be reused."""
        options = {"max_tokens": self.tokens_out, "ignore_eos": True, "temperature": 1}
        options |= {"max_frames": self.frames} if self.frames else {"text_only": True}
        if self.spoken_seconds:
            noise = np.random.default_rng().integers(-3000, 3000, int(16_000 * self.spoken_seconds), np.int16)
            return options | {"audio": make_encoder("wav", 16_000).encode(noise.tobytes(), last=True)}
        return options | {"messages": "".join(random.choices(string.ascii_letters, k=self.tokens_in))}

    def ask(self, client: AsyncClient, arguments: dict[str, Any]) -> AsyncIterator[Event]:
        return client.chat(**arguments)


@dataclass(frozen=True)
class SpeechWorkload:
    """A whole text for a model that only speaks. No two texts share a prefix that could be reused."""

    words: int
    frames: int

    def arguments(self) -> dict[str, Any]:
        return {"text": " ".join(random.choices(WORDS, k=self.words)) + ".", "max_frames": self.frames}

    def ask(self, client: AsyncClient, arguments: dict[str, Any]) -> AsyncIterator[Event]:
        return client.speak(**arguments)


AnyWorkload = Workload | SpeechWorkload


@dataclass
class TimedReply:
    """Times are on the monotonic clock, which the processes share."""

    asked_at: float
    audible_at: float | None = None  # when a player that starts with the first sample plays one that can be heard
    playback: PlaybackClock = field(default_factory=PlaybackClock)
    underruns: int = 0
    audio_seconds: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    tokens: int = 0
    ended_at: float = 0.0

    def add_audio(self, now: float, pcm: bytes) -> None:
        self.underruns += self.playback.underrun_seconds(now) > 0
        starts_at = now + self.playback.buffered_seconds(now)
        if self.audible_at is None and len(loud := np.flatnonzero(abs(np.frombuffer(pcm, "<i2")) > AUDIBLE_AMPLITUDE)):
            self.audible_at = starts_at + loud[0] / OUTPUT_RATE
        seconds = len(pcm) / 2 / OUTPUT_RATE
        self.audio_seconds += seconds
        self.playback.add_audio(now, seconds)


def first_audio_ms(replies: list[TimedReply]) -> np.ndarray:
    """A talker with random weights may end its speech at any frame, so a reply can have none."""
    return np.array([1000 * (reply.audible_at - reply.asked_at) for reply in replies if reply.audible_at])


async def _time_reply(events: AsyncIterator[Event], asked_at: float) -> TimedReply:
    reply = TimedReply(asked_at)
    async for event in events:
        now = reply.ended_at = time.monotonic()
        if audio := event.audio:
            reply.add_audio(now, audio)
        elif tokens := len(event.tokens):
            reply.first_token_at = reply.first_token_at or now
            reply.last_token_at = now
            reply.tokens += tokens
    return reply


async def _call(
    address: str, workload: AnyWorkload, pattern: Pattern, starts: list[float], until: float
) -> list[TimedReply]:
    replies = []

    async def caller(client: AsyncClient, arguments: dict[str, Any]) -> None:
        while True:
            replies.append(reply := await _time_reply(workload.ask(client, arguments), time.monotonic()))
            next_at = reply.playback.ends_at if pattern == "listen" else reply.ended_at
            if pattern == "burst" or next_at > until:
                return
            arguments = workload.arguments()
            await asyncio.sleep(next_at - time.monotonic())

    async with AsyncClient(address) as client, asyncio.TaskGroup() as callers:
        await client.status()
        for start, arguments in [(start, workload.arguments()) for start in starts]:
            if (delay := start - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            callers.create_task(caller(client, arguments))
    return replies


def _run_callers(*arguments: Any) -> list[TimedReply]:
    return asyncio.run(_call(*arguments))


class CallerPool:
    def __init__(self, address: str, num_processes: int) -> None:
        self._address = address
        self._num_processes = num_processes
        self._pool = ProcessPoolExecutor(num_processes, get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def run(
        self, workload: AnyWorkload, count: int, pattern: Pattern = "burst", seconds: float = 0, ramp_seconds: float = 0
    ) -> list[TimedReply]:
        """The callers join evenly over `ramp_seconds`, and start no request after `seconds`."""
        start = time.monotonic() + START_DELAY_SECONDS
        starts = [start + ramp_seconds * index / count for index in range(count)]
        starts_by_process = [starts[index :: self._num_processes] for index in range(min(count, self._num_processes))]
        runs = [
            self._pool.submit(_run_callers, self._address, workload, pattern, process_starts, start + seconds)
            for process_starts in starts_by_process
        ]
        replies = [reply for run in runs for reply in run.result()]
        if pattern != "burst":
            return replies
        asked_at = min(reply.asked_at for reply in replies)  # The callers' own delays then count against the mesh.
        return [replace(reply, asked_at=asked_at) for reply in replies]


def audio_rate(
    callers: CallerPool, workload: AnyWorkload, streams: int, seconds: float
) -> tuple[float, list[TimedReply]]:
    """Keep the streams busy. Return the seconds of audio a second, and the replies that began after the warm-up.

    A reply's audio counts in proportion to the part of its duration that lies in the measured window.
    """
    start = time.monotonic() + START_DELAY_SECONDS + WARM_UP_SECONDS
    replies = callers.run(workload, streams, "busy", WARM_UP_SECONDS + seconds, ramp_seconds=WARM_UP_SECONDS / 2)
    fractions = [
        max(0, min(reply.ended_at, start + seconds) - max(reply.asked_at, start)) / (reply.ended_at - reply.asked_at)
        for reply in replies
    ]
    audio_seconds = sum(fraction * reply.audio_seconds for fraction, reply in zip(fractions, replies, strict=True))
    return audio_seconds / seconds, [reply for reply in replies if reply.asked_at > start]
