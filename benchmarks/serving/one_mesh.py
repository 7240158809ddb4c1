"""The delay and memory of one set-up, for a caller alone. Takes the options of `voxmesh serve`."""

import argparse
import asyncio
import statistics

import psutil

from harness.common import REPLY_TOKENS, print_head, print_machine, print_row, serve, time_stream
from voxmesh import AsyncClient, Client
from voxmesh.media.formats import encode_file
from voxmesh_services.bench.prompts import QUESTIONS

ROUNDS = 10


async def ask_each(address: str, clips: list[bytes]) -> list[tuple[float, int]]:
    async with AsyncClient(address) as client:
        timings = [await time_stream(client.chat(audio=clip, max_tokens=REPLY_TOKENS)) for clip in clips]
    return [(timing.first_audio, timing.underruns) for timing in timings[1:]]


def main() -> None:
    _, options = argparse.ArgumentParser(description=__doc__).parse_known_args()
    print_machine()
    with serve(*options) as server, Client(server.grpc_address) as client:
        texts = QUESTIONS[::9][: ROUNDS + 1]
        clips = [encode_file("wav", b"".join(event.audio for event in client.speak(text))) for text in texts]
        delays, gaps = zip(*asyncio.run(ask_each(server.grpc_address, clips)), strict=True)
        launcher = psutil.Process(server.pid)
        pss = sum(process.memory_full_info().pss for process in [launcher, *launcher.children(recursive=True)])
    print_head("First audio, p50, s", "Worst", "Replies with a gap", "Memory (PSS), MiB")
    print_row(statistics.median(delays), max(delays), f"{sum(map(bool, gaps))} of {len(gaps)}", pss >> 20)


if __name__ == "__main__":
    main()
