"""What the benchmarks share: timing of a stream, alternated rounds, and the table."""

import argparse
import asyncio
import platform
import re
import statistics
import subprocess
import time
import timeit
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from voxmesh import AsyncClient
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.runtime.cores import available_cores
from voxmesh.v1.types_pb2 import Event

REPLY_TOKENS = 48
FILLER = "Please answer in plain words, as you would to a friend who has never heard of it, and give an example."


@dataclass
class Timing:
    """Seconds from the start of a request."""

    token_times: list[float] = field(default_factory=list)
    first_audio: float = 0
    end: float = 0
    audio_seconds: float = 0
    gaps: int = 0  # times that a player which starts at the first sample runs dry


async def time_stream(events: AsyncIterator[Event]) -> Timing:
    timing, started_at, dry_at = Timing(), time.perf_counter(), 0.0
    async for event in events:
        now = timing.end = time.perf_counter() - started_at
        timing.token_times += [now] * len(event.tokens)
        if event.audio:
            timing.gaps += bool(timing.first_audio) and now > dry_at
            timing.first_audio = timing.first_audio or now
            timing.audio_seconds += len(event.audio) / 2 / OUTPUT_RATE
            dry_at = max(dry_at, now) + len(event.audio) / 2 / OUTPUT_RATE
    return timing


def decode_rate(timings: list[Timing]) -> float:
    """Total tokens a second, from the moment that every stream has its first token: prefill is left out."""
    start, times = max(t.token_times[0] for t in timings), [at for t in timings for at in t.token_times]
    return sum(at > start for at in times) / (max(times) - start)


def alternate(rounds: int, *contestants: Callable[[], float]) -> list[float]:
    """Each one's median over rounds in which they take turns, after a round to warm up."""
    results = [[run() for run in contestants] for _ in range(rounds + 1)][1:]
    return [statistics.median(own) for own in zip(*results, strict=True)]


def add_cpu_isa(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-isa",
        choices=["avx2", "avx512"],
        help="caps the mesh and faster-whisper; build llama.cpp alike with `make peers CPU_ISA=avx2`",
    )


def print_machine(cpu_isa: str | None = None) -> None:
    from voxmesh.kernels.cpu.library import usable_builds

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {name.strip(): value for name, _, value in (line.partition(": ") for line in lines)}
    cpu = platform.processor()
    if "model name" in facts:
        cpu = f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
    kernels = next((build.stem.removeprefix("lib") for build in usable_builds(cpu_isa)), "PyTorch's")
    print(f"{cpu}, {available_cores()} cores, {kernels} kernels")
    print(f"torch {version('torch')}, transformers {version('transformers')}\n")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")


class Server(NamedTuple):
    pid: int
    http_url: str
    grpc_address: str


@contextmanager
def serve(python: str, *options: str) -> Iterator[Server]:
    """`voxmesh serve` from any install."""
    command = [python, "-P", "-m", "voxmesh_services", "serve", "--http-port=0", "--grpc-port=0", "--log-level=warning"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process.pid, *re.search(r"(http\S+), gRPC (\S+)", process.stdout.readline()).groups())
        finally:
            process.terminate()


def ask(address: str, requests: list[dict[str, Any]], max_tokens: int = REPLY_TOKENS) -> list[Timing]:
    async def run() -> list[Timing]:
        async with AsyncClient(address) as client:
            await client.status()
            streams = (client.chat(**r, max_tokens=max_tokens, ignore_eos=True) for r in requests)
            return await asyncio.gather(*map(time_stream, streams))

    return asyncio.run(run())


def bandwidth_meter() -> Callable[[], float]:
    """Measures bytes a second: the best of several ways to read 1 GiB on every core.

    On a shared host that changes from minute to minute, so it takes its turn among the contestants.
    """
    import torch

    from voxmesh.kernels import choose_kernels

    data, row = torch.ones(2**16, 2**13, dtype=torch.bfloat16), torch.ones(1, 2**13)
    reads = data.view(torch.float32).sum, partial(choose_kernels("cpu", "auto").linear(data), row)
    return lambda: data.nbytes / min(timeit.timeit(read, number=3) / 3 for read in reads)
