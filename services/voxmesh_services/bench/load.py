"""Patterns of load, their summaries, and the search for capacity."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from voxmesh_services.bench.client import Json
from voxmesh_services.bench.timing import ReplyTiming

Ask = Callable[[], Awaitable[ReplyTiming]]
# A caller asks once, or asks again when its reply has arrived, or asks again when its reply has played.
Repeat = Literal["never", "when_received", "when_played"]
MIN_GAP_FREE_FRACTION = 0.99
RETRY_SECONDS = 1


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{percent}": float(np.percentile(values, percent)) for percent in (50, 95, 99)} if values else {}


def summary(replies: list[ReplyTiming], seconds: float, **load: Any) -> Json:
    succeeded = [reply for reply in replies if not reply.error]
    return {
        **load,
        "requests": len(replies),
        "failures": len(replies) - len(succeeded),
        "errors": dict(Counter(reply.error for reply in replies if reply.error)),
        "first_token": _percentiles([reply.first_token for reply in succeeded if reply.first_token is not None]),
        "first_audio": _percentiles([reply.first_audio for reply in succeeded if reply.first_audio is not None]),
        "real_time_factor": _percentiles([reply.end / reply.audio_seconds for reply in succeeded]),
        "underruns": sum(reply.underruns for reply in replies),
        "silent_seconds": sum(reply.silent_seconds for reply in replies),
        "gap_free": sum(not reply.underruns for reply in succeeded) / max(1, len(replies)),
        "audio_seconds_per_second": sum(reply.audio_seconds for reply in succeeded) / seconds,
    }


class LoadGenerator:
    """Each run starts requests for `seconds`, and then waits for those that are under way."""

    def __init__(self, ask: Ask, seconds: float) -> None:
        self._ask = ask
        self._seconds = seconds

    async def _run(self, start_delays: list[float], repeat: Repeat, **load: Any) -> Json:
        """Run one caller for each start delay. `load` names the run in its summary."""
        replies: list[ReplyTiming] = []
        started_at = time.monotonic()

        async def call(delay: float) -> None:
            await asyncio.sleep(delay)
            while True:
                reply = await self._ask()
                replies.append(reply)
                now = time.monotonic() - started_at
                progress.set_postfix(replies=len(replies), refresh=False)
                progress.update(int(min(now, self._seconds)) - progress.n)
                wait_seconds = reply.playback.buffered_seconds(reply.end) if repeat == "when_played" else 0
                if repeat == "never" or now + wait_seconds >= self._seconds:
                    return
                await asyncio.sleep(RETRY_SECONDS if reply.error else wait_seconds)

        title = ", ".join(f"{name} {value:g}" for name, value in load.items())
        with tqdm(desc=title, total=int(self._seconds), unit="s", leave=False) as progress:
            await asyncio.gather(*map(call, start_delays))
        return summary(replies, max(self._seconds, time.monotonic() - started_at), **load)

    async def closed_loop(self, clients: int) -> Json:
        """Each client asks again as soon as its reply has arrived."""
        return await self._run([0] * clients, "when_received", clients=clients)

    async def poisson(self, rate: float) -> Json:
        rng = random.Random(0)
        arrivals = [0.0]
        while (arrival := arrivals[-1] + rng.expovariate(rate)) < self._seconds:
            arrivals.append(arrival)
        return await self._run(arrivals, "never", rate=rate)

    async def listeners(self, count: int, reply_seconds: float) -> Json:
        """Each listener asks again when its reply has played. They join evenly over the length of one reply."""
        ramp_seconds = min(reply_seconds, self._seconds / 2)
        return await self._run([ramp_seconds * index / count for index in range(count)], "when_played", listeners=count)


def meets_target(run: Json, limit_seconds: float) -> bool:
    return (
        not run["failures"] and run["gap_free"] >= MIN_GAP_FREE_FRACTION and run["first_audio"]["p95"] < limit_seconds
    )


async def find_capacity(passes: Callable[[int], Awaitable[bool]], count: int) -> int:
    """Return the largest count that passes. Double `count` until a run fails, and then bisect."""
    largest_passed = 0
    while await passes(count):
        largest_passed = count
        count *= 2
    smallest_failed = count
    while smallest_failed - largest_passed > 1:
        count = (largest_passed + smallest_failed) // 2
        if await passes(count):
            largest_passed = count
        else:
            smallest_failed = count
    return largest_passed
