"""Requests, hang-ups and bad input, while replicas are killed in mid-reply. The cascade, on real weights.

Exits with 1 if a valid request fails, hangs or differs from its undisturbed run, or if a stage does not end empty.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import numpy as np
import psutil

from common import print_head, print_machine, print_row
from voxmesh import AsyncClient, MeshError
from voxmesh.core.settings import STAGES, Settings
from voxmesh.errors import InvalidInput
from voxmesh.media.formats import make_encoder
from voxmesh_services.bench.listener import QUESTIONS, Heard
from voxmesh_services.launch.launcher import Launcher

BAD = [
    {"audio": b"not audio" * 99},
    {"messages": " "},
    {"messages": "Hi", "voice": "nobody"},
    {"messages": "a " * 9000},
]
HANG_SECONDS, LEAST_DECIBELS = 180, 35


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    pcm: bytes = b""
    heard: Heard = field(default_factory=Heard)

    def equals(self, other: "Reply") -> bool:
        """At 16 bits the vocoder's rounding may depend on its batch."""
        if (self.tokens, len(self.pcm)) != (other.tokens, len(other.pcm)):
            return False
        mine, theirs = (np.frombuffer(reply.pcm, "<i2").astype(float) for reply in (self, other))
        return np.square(mine - theirs).mean() <= theirs.var() * 10 ** (-LEAST_DECIBELS / 10)


class Chaos:
    def __init__(self, mesh: Launcher, client: AsyncClient) -> None:
        self.mesh, self.client, self.rng = mesh, client, random.Random(0)
        self.counts, self.kills = Counter(), []
        self.pauses = {True: [], False: []}  # by whether a kill fell inside the request

    async def ask(self, request: dict) -> Reply:
        reply, started_at = Reply(), time.monotonic()
        if "audio" in request:  # new to the encoder's cache: the bytes follow the end of the file
            request = request | {"audio": request["audio"] + b"JUNK\x08\0\0\0" + self.rng.randbytes(8)}
        async with asyncio.timeout(HANG_SECONDS), aclosing(self.client.chat(**request)) as events:
            async for event in events:
                reply.tokens += event.tokens
                reply.pcm += event.audio
                if event.audio:
                    reply.heard.play(time.monotonic() - started_at, len(event.audio) / 48_000)
        return reply

    async def caller(self, numbers, cases: list[tuple[dict, Reply]]) -> None:
        for _ in numbers:
            (request, expected), fate, kills = self.rng.choice(cases), self.rng.random(), len(self.kills)
            try:
                if fate < 0.15:
                    with suppress(InvalidInput):
                        await self.ask(self.rng.choice(BAD))
                        self.counts["FAULT: bad input was answered"] += 1
                    self.counts["bad inputs refused"] += 1
                elif fate < 0.35:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self.rng.random()):
                            await self.ask(request | {"max_tokens": 500})
                    self.counts["hang-ups"] += 1
                else:
                    reply = await self.ask(request)
                    self.counts["whole replies" if reply.equals(expected) else "FAULT: damaged"] += 1
                    self.pauses[len(self.kills) > kills].append(reply.heard)
            except (MeshError, TimeoutError) as error:
                self.counts[f"FAULT: {error!r}"] += 1

    async def killer(self, kills: int, requests: int) -> None:
        """Each stage in turn, once every replica is back, and only a replica that holds a request."""
        while len(self.kills) < kills:
            await asyncio.sleep(0.05)
            replicas, stage = (await self.client.status()).stages, STAGES[len(self.kills) % 4]
            busy = [replica for replica in replicas if replica.stage == stage and replica.active]
            due = self.counts.total() >= (len(self.kills) + 1) * requests / (kills + 2)
            if due and busy and all(replica.serving for replica in replicas):
                self.kills.append(pid := self.rng.choice(busy).pid)
                next(child for child in self.mesh.children if child.process.pid == pid).process.kill()
                await asyncio.sleep(1)

    async def at_rest(self) -> list[int]:
        async with asyncio.timeout(HANG_SECONDS):
            while any(
                r.active or not r.serving or any(count for name, count in r.gauges.items() if name.endswith("_held"))
                for r in (await self.client.status()).stages
            ):
                await asyncio.sleep(0.2)
        processes = [psutil.Process(child.process.pid) for child in self.mesh.children]
        sizes = [(process.memory_info().rss >> 20, process.num_fds()) for process in processes]
        return [*sizes[-1], *np.sum(sizes[:-1], 0)]


async def run(mesh: Launcher, requests: int, kills: int, callers: int) -> bool:
    async with AsyncClient(mesh.grpc_address) as client:
        chaos, cases = Chaos(mesh, client), []
        for seed, text in enumerate(QUESTIONS[::9][:20]):
            request = {"messages": text, "seed": seed, "temperature": 0.8, "max_tokens": 20, "ignore_eos": True}
            if seed % 4 == 0:
                pcm = b"".join([event.audio async for event in client.speak(request.pop("messages"), seed=seed)])
                request["audio"] = make_encoder("wav").encode(pcm, last=True)
            cases.append((request, await chaos.ask(request)))
        print_head("At rest after: requests", "kills", "gateway, MiB", "descriptors", "stages, MiB", "descriptors")
        for quarter in range(1, 5):
            killer = asyncio.create_task(chaos.killer(kills * quarter // 4, requests * quarter // 4))

            def numbers(goal: int = requests * quarter // 4, killer: asyncio.Task = killer):
                while chaos.counts.total() < goal or not killer.done():
                    yield

            await asyncio.gather(killer, *(chaos.caller(numbers(), cases) for _ in range(callers)))
            print_row(chaos.counts.total(), len(chaos.kills), *await chaos.at_rest())
    print(f"\n{dict(chaos.counts)}\n")
    print_head("Whole replies", "count", "with a pause", "longest pause, s", "first audio: median, s", "worst, s")
    for hit, replies in chaos.pauses.items():
        pauses, waits = [own.silent_seconds for own in replies], [own.first_audio for own in replies]
        name = "under way at a kill" if hit else "the others"
        print_row(name, len(pauses), sum(map(bool, pauses)), float(max(pauses)), statistics.median(waits), max(waits))
    return not any("FAULT" in name for name in chaos.counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"requests": 1000, "kills": 50, "replicas": 2, "callers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    print_machine()
    replicas = dict.fromkeys(STAGES, arguments.replicas)
    with Launcher(
        Settings(http_port=0, grpc_port=0, log_level="warning", replicas=replicas, mesh_secret="chaos")
    ) as mesh:
        passed = asyncio.run(run(mesh, arguments.requests, arguments.kills, arguments.callers))
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
