"""The cascade's capacity for text prompts, by playback deadline and first come, first served, in alternating runs."""

import argparse
import asyncio
from contextlib import ExitStack

import aiohttp

from common import REPLY_TOKENS, print_machine
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings
from voxmesh_services.bench.listener import Asker
from voxmesh_services.bench.load import Load, served
from voxmesh_services.bench.report import HEAD, table_row
from voxmesh_services.launch.launcher import Launcher


async def measure(urls: dict[str, str], counts: list[int], seconds: float, tokens: int) -> None:
    """Each mesh takes the counts in order, until it has failed two in a row."""
    body = {"audio": {"format": "pcm16"}, "max_tokens": tokens, "ignore_eos": True, "seed": 0}
    passed: dict[str, dict[int, bool]] = {name: {} for name in urls}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**24) as session:
        askers = {name: Asker(session, f"{url}/v1", body, False, OUTPUT_RATE) for name, url in urls.items()}
        reply_seconds = [(await asker.ask()).audio_seconds for asker in [*askers.values()] * 2][0]  # noqa: RUF015
        print(HEAD)
        for count in counts:
            for name, asker in askers.items():
                if list(passed[name].values())[-2:] != [False, False]:
                    run = await Load(asker.ask, seconds).listeners(count, reply_seconds)
                    passed[name][count] = served(run, 1.0)
                    print(table_row(run), name, flush=True)
    for name, own in passed.items():
        print(f"{name}: {max((count for count, good in own.items() if good), default=0)} listeners")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, nargs="+", default=list(range(8, 41, 2)))
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--tokens", type=int, default=REPLY_TOKENS)
    arguments = parser.parse_args()
    print_machine()
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(
                Launcher(Settings(http_port=0, grpc_port=0, log_level="warning", scheduling=name))
            ).http_url
            for name in ("deadline", "fcfs")
        }
        asyncio.run(measure(urls, arguments.listeners, arguments.seconds, arguments.tokens))


if __name__ == "__main__":
    main()
