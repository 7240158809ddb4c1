"""The cascade's capacity for text prompts, and what it does at several times that."""

import argparse
import asyncio
import math
import random
import time

import aiohttp
import numpy as np

from harness.common import REPLY_TOKENS, print_head, print_machine, print_row, serve
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh_services.bench.client import LoadClient
from voxmesh_services.bench.load import LoadGenerator, meets_target
from voxmesh_services.bench.timing import ReplyTiming

MAX_FIRST_AUDIO_SECONDS = 1.0


async def run_listeners(client: LoadClient, counts: list[int], min_replies: int, reply_seconds: float) -> None:
    """Each listener asks again when its reply has played."""
    print_head("Listeners", "Requests", "Failed", "Gaps", "First audio, p50, s", "First audio, p95, s", "Served")
    for count in counts:
        seconds = reply_seconds * (math.ceil(min_replies / count) + 0.5)
        run = await LoadGenerator(client.ask, seconds).listeners(count, reply_seconds)
        delays = (run["first_audio"].get(name, math.nan) for name in ("p50", "p95"))
        served = "yes" if meets_target(run, MAX_FIRST_AUDIO_SECONDS) else "no"
        print_row(count, run["requests"], run["failures"], run["underruns"], *delays, served)


async def overload(client: LoadClient, capacity: int, times: float, seconds: float, reply_seconds: float) -> None:
    """Callers arrive at random, and one who is refused goes away."""
    rng = random.Random(0)
    started_at = time.monotonic()
    calls: list[asyncio.Task[ReplyTiming]] = []
    while time.monotonic() < started_at + seconds:
        calls.append(asyncio.create_task(client.ask()))
        await asyncio.sleep(rng.expovariate(times * capacity / reply_seconds))
    replies = await asyncio.gather(*calls)
    elapsed = time.monotonic() - started_at
    refused = [reply for reply in replies if reply.http_status == 429]
    admitted = [reply for reply in replies if reply.http_status != 429]
    gap_free = [reply for reply in admitted if not reply.error and not reply.underruns]
    print_row(
        f"{times:g} × {capacity}",
        len(replies),
        len(admitted),
        f"{len(gap_free) / len(admitted):.1%}",
        f"{sum(reply.audio_seconds for reply in gap_free) / elapsed / capacity:.0%}",
        "{:.1f}, {:.1f}".format(*np.percentile([reply.first_audio for reply in gap_free], [50, 95])),
        f"{np.median([reply.end for reply in refused]):.3f}" if refused else "",
    )


async def measure(url: str, arguments: argparse.Namespace) -> None:
    body = {"audio": {"format": "pcm16"}, "max_tokens": arguments.tokens, "ignore_eos": True, "seed": 0}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**24) as session:
        client = LoadClient(session, f"{url}/v1", body, False, OUTPUT_RATE)
        lengths = [(await client.ask()).audio_seconds for _ in range(4)]
        reply_seconds = float(np.mean(lengths))
        print(f"a reply plays for {reply_seconds:.1f} s\n")
        if arguments.listeners:
            await run_listeners(client, arguments.listeners, arguments.replies, reply_seconds)
        if arguments.overload:
            print()
            print_head(
                *("Load", "Callers", "Admitted", "With no gap", "Audio served, of capacity"),
                *("First audio, p50 and p95, s", "Time to a 429, p50, s"),
            )
            for times in arguments.times:
                await overload(client, arguments.overload, times, arguments.seconds, reply_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, nargs="*", default=[], help="a row for each of these")
    parser.add_argument("--replies", type=int, default=100, help="the least in such a row")
    parser.add_argument("--overload", type=int, metavar="CAPACITY", help="a row for each of --times this capacity")
    parser.add_argument("--times", type=float, nargs="+", default=[2, 5])
    parser.add_argument("--seconds", type=float, default=100, help="for which callers arrive in such a row")
    parser.add_argument("--tokens", type=int, default=REPLY_TOKENS)
    arguments = parser.parse_args()
    if not (arguments.listeners or arguments.overload):
        parser.error("give --listeners or --overload")
    print_machine()
    with serve() as server:
        asyncio.run(measure(server.http_url, arguments))


if __name__ == "__main__":
    main()
