"""What the benchmarks share: timing of a stream, alternating rounds, starting a server, and printing tables."""

import argparse
import asyncio
import platform
import re
import statistics
import subprocess
import sys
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
from voxmesh_services.bench.timing import ReplyTiming

QUESTION_WAV = Path(__file__).parents[2] / "examples/question.wav"
REPLY_TOKENS = 48
SETTLE_SECONDS = 0.1  # The threads of the previous engine stop spinning within this time.
FILLER = "Please answer in plain words, as you would to a friend who has never heard of it, and give an example."


@dataclass
class StreamTiming(ReplyTiming):
    token_times: list[float] = field(default_factory=list)


async def time_stream(events: AsyncIterator[Event]) -> StreamTiming:
    timing = StreamTiming()
    started_at = time.perf_counter()
    async for event in events:
        now = timing.end = time.perf_counter() - started_at
        timing.token_times += [now] * len(event.tokens)
        if event.audio:
            timing.add_audio(now, len(event.audio) / 2 / OUTPUT_RATE)
    return timing


def decode_rate(timings: list[StreamTiming]) -> float:
    """Return the total tokens a second, from the moment that every stream has its first token: prefill is left out."""
    start = max(timing.token_times[0] for timing in timings)
    times = [at for timing in timings for at in timing.token_times]
    return sum(at > start for at in times) / (max(times) - start)


def alternate(rounds: int, *measurements: Callable[[], float]) -> list[float]:
    """Run the measurements in turn for a warm-up round and then `rounds` more, and return the median of each."""
    results = [[run() for run in measurements] for _ in range(rounds + 1)][1:]
    return [statistics.median(values) for values in zip(*results, strict=True)]


def alternate_on_inputs(inputs: list[Any], *measurements: Callable[[Any], float]) -> list[float]:
    """Like `alternate`, with one round for each input. The first input is for warming up."""

    def run_next(measure: Callable[[Any], float], remaining: Iterator[Any]) -> float:
        time.sleep(SETTLE_SECONDS)
        return measure(next(remaining))

    return alternate(len(inputs) - 1, *(partial(run_next, measure, iter(inputs)) for measure in measurements))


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


def target_cell(target: object, is_met: bool) -> str:
    return f"{target}" if is_met else f"{target}, **missed**"


def ratio_cells(ratio: float, target: float | None) -> tuple[float, str]:
    """Return the cells of the columns "Ratio" and "Target", for a ratio that should be at least its target."""
    if target is None:
        return ratio, ""
    return ratio, target_cell(f"{target:g}", ratio >= target)


class RunningServer(NamedTuple):
    pid: int
    http_url: str
    grpc_address: str


@contextmanager
def serve(*options: str) -> Iterator[RunningServer]:
    """Run `voxmesh serve` with these options, on free ports."""
    command = [sys.executable, "-P", "-m", "voxmesh_services", "serve", "--http-port=0", "--grpc-port=0"]
    with subprocess.Popen([*command, "--log-level=warning", *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield RunningServer(process.pid, *re.search(r"(http\S+), gRPC (\S+)", process.stdout.readline()).groups())
        finally:
            process.terminate()


def ask(address: str, requests: list[dict[str, Any]], max_tokens: int = REPLY_TOKENS) -> list[StreamTiming]:
    async def run() -> list[StreamTiming]:
        async with AsyncClient(address) as client:
            await client.status()
            streams = (client.chat(**request, max_tokens=max_tokens, ignore_eos=True) for request in requests)
            return await asyncio.gather(*map(time_stream, streams))

    return asyncio.run(run())


def bandwidth_meter() -> Callable[[], float]:
    """Return a function that measures bytes a second: the best of several ways to read 1 GiB on every core.

    On a shared host that changes from minute to minute, so measure it in the same rounds as what it is compared with.
    """
    import torch

    from voxmesh.kernels import choose_kernels

    data = torch.ones(2**16, 2**13, dtype=torch.bfloat16)
    row = torch.ones(1, 2**13)
    reads = data.view(torch.float32).sum, partial(choose_kernels("cpu", "auto").linear(data), row)
    return lambda: data.nbytes / min(timeit.timeit(read, number=3) / 3 for read in reads)
