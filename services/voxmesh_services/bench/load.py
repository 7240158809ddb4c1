"""Patterns of load, their summaries, and the search for capacity."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from voxmesh_services.bench.listener import Heard, Json, listen_out

Ask = Callable[[], Awaitable[Heard]]
GAP_FREE_SHARE = 0.99


def summary(replies: list[Heard], seconds: float, **load: Any) -> Json:
    good = [reply for reply in replies if not reply.error]
    figures = {
        "first_token": [reply.first_token for reply in good if reply.first_token is not None],
        "first_audio": [reply.first_audio for reply in good if reply.first_audio is not None],
        "real_time_factor": [reply.end / reply.audio_seconds for reply in good],
    }
    return {
        **load,
        "requests": len(replies),
        "failures": len(replies) - len(good),
        "errors": dict(Counter(reply.error for reply in replies if reply.error)),
        **{name: {f"p{p}": float(np.percentile(own, p)) for p in (50, 95, 99) if own} for name, own in figures.items()},
        "underruns": sum(reply.underruns for reply in replies),
        "silent_seconds": sum(reply.silent_seconds for reply in replies),
        "gap_free": sum(not reply.underruns for reply in good) / max(1, len(replies)),
        "audio_seconds_per_second": sum(reply.audio_seconds for reply in good) / seconds,
    }


class Load:
    """Each run starts requests for `seconds`, and then waits for those that are under way."""

    def __init__(self, ask: Ask, seconds: float) -> None:
        self._ask = ask
        self._seconds = seconds

    async def _run(self, callers: list[tuple[float, Callable[[Heard], Awaitable[None]] | None]], **load: Any) -> Json:
        """A caller is its first moment, and what it does before it asks again. With None it asks once."""
        replies: list[Heard] = []
        started_at = time.monotonic()

        async def call(delay: float, between: Callable[[Heard], Awaitable[None]] | None) -> None:
            await asyncio.sleep(delay)
            while True:
                replies.append(heard := await self._ask())
                now = time.monotonic() - started_at
                progress.set_postfix(replies=len(replies), refresh=False)
                progress.update(int(min(now, self._seconds)) - progress.n)
                if between is None or now + (heard.played_at - heard.end) * (between is listen_out) >= self._seconds:
                    return
                await (asyncio.sleep(1) if heard.error else between(heard))

        title = ", ".join(f"{name} {value:g}" for name, value in load.items())
        with tqdm(desc=title, total=int(self._seconds), unit="s", leave=False) as progress:
            await asyncio.gather(*(call(*caller) for caller in callers))
        return summary(replies, max(self._seconds, time.monotonic() - started_at), **load)

    async def closed_loop(self, clients: int) -> Json:
        """Each asks again as soon as its reply has arrived."""
        return await self._run([(0, lambda _: asyncio.sleep(0))] * clients, clients=clients)

    async def poisson(self, rate: float) -> Json:
        rng = random.Random(0)
        moments = [0.0]
        while (moment := moments[-1] + rng.expovariate(rate)) < self._seconds:
            moments.append(moment)
        return await self._run([(moment, None) for moment in moments], rate=rate)

    async def listeners(self, count: int, reply_seconds: float) -> Json:
        """Each asks again when its reply has played. They join evenly over the length of one reply."""
        ramp = min(reply_seconds, self._seconds / 2)
        return await self._run([(ramp * index / count, listen_out) for index in range(count)], listeners=count)


def served(run: Json, limit_seconds: float) -> bool:
    return not run["failures"] and run["gap_free"] >= GAP_FREE_SHARE and run["first_audio"]["p95"] < limit_seconds


async def find_capacity(passes: Callable[[int], Awaitable[bool]], count: int) -> int:
    """Double from `count` until a run fails, and then halve the gap."""
    good = 0
    bad = 0
    while not bad or bad - good > 1:
        good, bad = (count, bad) if await passes(count) else (good, count)
        count = (good + bad) // 2 if bad else 2 * count
    return good
