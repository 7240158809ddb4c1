"""The cascade's capacity for text prompts, and what it does at several times that."""

import argparse
import asyncio
import math
import random
import sys
import time
from contextlib import ExitStack

import aiohttp
import numpy as np

from common import REPLY_TOKENS, print_head, print_machine, print_row, serve
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh_services.bench.listener import Asker, Heard
from voxmesh_services.bench.load import Load, served
from voxmesh_services.bench.report import HEAD, table_row

MAX_FIRST_AUDIO_SECONDS = 1.0


async def find_capacity(
    askers: dict[str, Asker], counts: dict[str, list[int]], replies: int, reply_seconds: float
) -> None:
    """The installs take turns. Each listener asks again when its reply has played."""
    print(HEAD)
    while any(counts.values()):
        for name, asker in askers.items():
            if counts[name]:
                count = counts[name].pop(0)
                seconds = reply_seconds * (math.ceil(replies / count) + 0.5)
                run = await Load(asker.ask, seconds).listeners(count, reply_seconds)
                print(table_row(run), name, "served" if served(run, MAX_FIRST_AUDIO_SECONDS) else "failed", flush=True)


async def overload(asker: Asker, capacity: int, times: float, seconds: float, reply_seconds: float) -> None:
    """Callers arrive at random, and one who is refused goes away."""
    rng = random.Random(0)
    started_at = time.monotonic()
    calls: list[asyncio.Task[Heard]] = []
    while time.monotonic() < started_at + seconds:
        calls.append(asyncio.create_task(asker.ask()))
        await asyncio.sleep(rng.expovariate(times * capacity / reply_seconds))
    replies = await asyncio.gather(*calls)
    elapsed = time.monotonic() - started_at
    refused = [reply for reply in replies if reply.error.startswith("status 429")]
    admitted = [reply for reply in replies if reply not in refused]
    good = [reply for reply in admitted if not reply.error and not reply.underruns]
    print_row(
        f"{times:g} x {capacity}",
        len(replies),
        len(admitted),
        f"{len(good) / len(admitted):.1%}",
        f"{sum(reply.audio_seconds for reply in good) / elapsed / capacity:.0%}",
        "{:.1f}, {:.1f}".format(*np.percentile([reply.first_audio for reply in good], [50, 95])),
        f"{np.median([reply.end for reply in refused]):.3f}" if refused else "",
    )


async def measure(urls: dict[str, str], arguments: argparse.Namespace) -> None:
    body = {"audio": {"format": "pcm16"}, "max_tokens": arguments.tokens, "ignore_eos": True, "seed": 0}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**24) as session:
        askers = {name: Asker(session, f"{url}/v1", body, False, OUTPUT_RATE) for name, url in urls.items()}
        lengths = [(await asker.ask()).audio_seconds for asker in askers.values() for _ in range(4)]
        reply_seconds = float(np.mean(lengths))
        print(f"a reply plays for {reply_seconds:.1f} s\n")
        if arguments.listeners:
            counts = {"this": arguments.listeners, "the other": arguments.against_listeners}
            await find_capacity(askers, {name: counts[name] for name in askers}, arguments.replies, reply_seconds)
        if arguments.overload:
            print()
            print_head("Load", "callers", "admitted", "with no gap", "of capacity served", "first audio, s", "429, s")
            for times in arguments.times:
                await overload(askers["this"], arguments.overload, times, arguments.seconds, reply_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, nargs="*", default=[], help="a row for each of these")
    parser.add_argument("--replies", type=int, default=100, help="the least in such a row")
    parser.add_argument("--against", metavar="PYTHON", help="the interpreter of another install, which takes turns")
    parser.add_argument("--against-listeners", type=int, nargs="*", default=[])
    parser.add_argument("--overload", type=int, metavar="CAPACITY", help="a row for each of --times this capacity")
    parser.add_argument("--times", type=float, nargs="+", default=[2, 5])
    parser.add_argument("--seconds", type=float, default=100, help="for which callers arrive in such a row")
    parser.add_argument("--tokens", type=int, default=REPLY_TOKENS)
    arguments = parser.parse_args()
    if not (arguments.listeners or arguments.overload):
        parser.error("give --listeners or --overload")
    print_machine()
    pythons = {"this": sys.executable} | ({"the other": arguments.against} if arguments.against else {})
    with ExitStack() as stack:
        urls = {name: stack.enter_context(serve(python)).http_url for name, python in pythons.items()}
        asyncio.run(measure(urls, arguments))


if __name__ == "__main__":
    main()
