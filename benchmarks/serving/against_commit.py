"""A spoken question's first audio with one configuration file, beside an earlier commit's with its own, in turns."""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from harness.common import REPLY_TOKENS, StreamTiming, print_head, print_machine, print_row, serve, time_stream
from voxmesh import AsyncClient, Client
from voxmesh.media.formats import encode_file
from voxmesh_services.bench.prompts import QUESTIONS

ROOT = Path(__file__).parents[2]
SETTLE_SECONDS = 0.3


def install(commit: str, source: Path, packages: Path) -> None:
    """Write the commit's files to `source`, and build its two packages, with their kernels, into `packages`."""
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", packages, source], check=True
    )


async def ask(address: str, clip: bytes, seed: int) -> StreamTiming:
    async with AsyncClient(address) as client:
        await client.status()
        return await time_stream(client.chat(audio=clip, max_tokens=REPLY_TOKENS, seed=seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other options go to both runs of `voxmesh serve`.")
    parser.add_argument("commit")
    parser.add_argument("--config", default="deploy/cpu.yaml", help="a path within the repository")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--cpu-isa", choices=["avx2", "avx512"])
    arguments, options = parser.parse_known_args()
    options += [f"--cpu-isa={arguments.cpu_isa}"] if arguments.cpu_isa else []
    print_machine(arguments.cpu_isa)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        install(arguments.commit, folder / "source", folder / "packages")
        servers = {"this tree": stack.enter_context(serve(f"--config={ROOT / arguments.config}", *options))}
        with patch.dict(os.environ, PYTHONPATH=str(folder / "packages")):
            earlier = serve(f"--config={folder / 'source' / arguments.config}", *options)
            servers[arguments.commit] = stack.enter_context(earlier)
        with Client(servers["this tree"].grpc_address) as client:
            texts = QUESTIONS[::9][: arguments.rounds + 1]  # The first is for warming up.
            clips = [encode_file("wav", b"".join(event.audio for event in client.speak(text))) for text in texts]
        timings: dict[str, list[StreamTiming]] = {name: [] for name in servers}
        for seed, clip in enumerate(clips):
            for name, server in servers.items():
                time.sleep(SETTLE_SECONDS)
                timings[name].append(asyncio.run(ask(server.grpc_address, clip, seed)))
    print_head("Seconds", "first token, median", "first audio, median", "worst", "replies with a gap")
    medians = []
    for name, (_, *replies) in timings.items():
        delays = [reply.first_audio for reply in replies]
        medians.append(statistics.median(delays))
        first_token = statistics.median(reply.token_times[0] for reply in replies)
        gaps = sum(reply.underruns > 0 for reply in replies)
        print_row(name, first_token, medians[-1], max(delays), f"{gaps} of {len(replies)}")
    print(f"\nfirst audio takes {medians[0] / medians[1]:.2f} of {arguments.commit}'s time")


if __name__ == "__main__":
    main()
