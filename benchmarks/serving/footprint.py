"""Time to ready, memory, and CPU at rest, of `voxmesh serve` and all of its processes. Memory needs Linux, for PSS."""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.common import QUESTION_WAV, print_head, print_machine, print_row, serve
from voxmesh import Client

SETTLE_SECONDS = 5


class Footprint(NamedTuple):
    ready_seconds: float
    ready_mib: float
    used_mib: float  # after three requests
    idle_percent: float  # of one core, after those


def send_request(client: Client, only: str) -> None:
    if only == "speech":
        list(client.speak("The weather will be sunny tomorrow, with a light wind from the west."))
    else:
        list(client.chat(audio=QUESTION_WAV, max_tokens=48, ignore_eos=True))


def measure(only: str, idle_seconds: float) -> Footprint:
    started_at = time.perf_counter()
    with serve(*(["--only", only] if only else [])) as server:
        ready_seconds = time.perf_counter() - started_at
        launcher = psutil.Process(server.pid)
        processes = [launcher, *launcher.children(recursive=True)]

        def pss_mib() -> float:
            return sum(process.memory_full_info().pss for process in processes) / 2**20

        def cpu_seconds() -> float:
            """Read the scheduler's counters, since the usual ones tick too coarsely for this."""
            threads = [path for p in processes for path in Path(f"/proc/{p.pid}/task").glob("*/schedstat")]
            return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

        ready_mib = pss_mib()
        with Client(server.grpc_address) as client:
            for _ in range(3):
                send_request(client, only)
        used_mib = pss_mib()
        time.sleep(SETTLE_SECONDS)
        before = cpu_seconds()
        time.sleep(idle_seconds)
        return Footprint(ready_seconds, ready_mib, used_mib, 100 * (cpu_seconds() - before) / idle_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=15)
    arguments = parser.parse_args()
    meshes = {"default": "", "--only speech": "speech"}
    print_machine()
    for only in meshes.values():  # A first run puts the files on disk and in the page cache.
        measure(only, 0.1)
    rounds = [[measure(only, arguments.idle_seconds) for only in meshes.values()] for _ in range(arguments.rounds)]
    print_head("Mesh", "Ready, s", "Memory when ready, MiB", "After three requests", "CPU at rest, % of a core")
    for name, runs in zip(meshes, zip(*rounds, strict=True), strict=True):
        print_row(name, *(statistics.median(figures) for figures in zip(*runs, strict=True)))


if __name__ == "__main__":
    main()
