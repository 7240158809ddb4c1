"""Requests, conversations, hang-ups and bad input on a slow network, during kills, resets and one-way stalls.

The models come from VOXMESH_* variables; by default they are the cascade's, with real weights. Exits with 1 if a valid
request fails, hangs or differs from its undisturbed run, or if a stage does not end empty.
"""

import argparse
import asyncio
import io
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from harness.chaos_mesh import ChaosMesh
from harness.common import QUESTION_WAV, print_head, print_machine, print_row
from voxmesh import AsyncClient, MeshError
from voxmesh.client import make_request
from voxmesh.core.settings import STAGES
from voxmesh.errors import InvalidInput
from voxmesh.media.audio import decode_audio
from voxmesh.media.formats import make_encoder
from voxmesh.v1.live_pb2 import LiveRequest
from voxmesh.v1.types_pb2 import Event
from voxmesh_services.bench.prompts import QUESTIONS
from voxmesh_services.bench.timing import ReplyTiming

BAD_REQUESTS = [
    {"audio": b"not audio" * 99},
    {"messages": " "},
    {"messages": "Hi", "voice": "nobody"},
    {"messages": "a " * 90_000},
]
HANG_SECONDS = 180
MIN_SNR_DECIBELS = 35
# With these settings, what the history holds does not depend on timing.
TURN_DETECTION = {"silence_duration_ms": 500, "uninterrupted": True}
NUM_CASES = 20


@dataclass
class ReceivedReply:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    pcm: bytes = b""
    timing: ReplyTiming = field(default_factory=ReplyTiming)
    started_at: float = field(default_factory=time.monotonic)

    def add(self, event: Event) -> None:
        self.tokens += event.tokens
        self.text += event.text
        self.pcm += event.audio
        if event.audio:
            self.timing.add_audio(time.monotonic() - self.started_at, len(event.audio) / 48_000)

    def equals(self, other: "ReceivedReply") -> bool:
        """At 16 bits the vocoder's rounding may depend on its batch."""
        if (self.tokens, self.text, len(self.pcm)) != (other.tokens, other.text, len(other.pcm)):
            return False
        actual, expected = (np.frombuffer(reply.pcm, "<i2").astype(float) for reply in (self, other))
        return np.square(actual - expected).mean() <= expected.var() * 10 ** (-MIN_SNR_DECIBELS / 10)


@dataclass
class Case:
    kind: str
    request: dict
    expected: list[ReceivedReply] = field(default_factory=list)


class Chaos:
    def __init__(self, mesh: ChaosMesh) -> None:
        self.mesh = mesh
        self.rng = random.Random(0)
        self.counts = Counter()
        self.faults = Counter()
        self.timings = {True: [], False: []}  # by whether a fault fell inside the request

    async def ask(self, case: Case) -> list[ReceivedReply]:
        addresses = self.rng.sample(self.mesh.addresses, 2)
        async with asyncio.timeout(HANG_SECONDS), AsyncClient(addresses) as client:
            return await (self._converse if case.kind == "conversation" else self._chat)(client, **case.request)

    async def _chat(self, client: AsyncClient, **request: object) -> list[ReceivedReply]:
        junk = b"JUNK\x08\0\0\0" + self.rng.randbytes(8)  # Appended to a file, this defeats every cache.
        if "audio" in request:
            request["audio"] += junk
        if "image" in request:
            request["messages"] = make_request(request["messages"], image=request.pop("image") + junk).messages
            request["messages"][0].parts[0].media.detail = "low"
        reply = ReceivedReply()
        async with aclosing(client.chat(**request)) as events:
            async for event in events:
                reply.add(event)
        return [reply]

    async def _converse(
        self, client: AsyncClient, messages: str, pcm: bytes, **settings: object
    ) -> list[ReceivedReply]:
        """Send a typed turn and then a spoken one, whose reply depends on both."""
        replies = []
        is_answered = asyncio.Event()

        async def inputs() -> AsyncIterator[LiveRequest | bytes]:
            yield LiveRequest(add={"message": make_request(messages).messages[0]})
            yield LiveRequest(respond={})
            await is_answered.wait()
            for start in range(0, len(pcm), 4800):
                yield pcm[start : start + 4800]

        async with aclosing(client.converse(inputs(), turn_detection=TURN_DETECTION, **settings)) as events:
            async for event in events:
                if event.HasField("error"):
                    raise MeshError(event.error.message)
                if event.HasField("reply_started"):
                    replies.append(ReceivedReply())
                elif event.reply.finish.reason == "failed":  # Its gateway died, and the next one makes it again.
                    replies.pop()
                elif event.HasField("reply"):
                    event.reply.ClearField("tokens")  # A conversation omits tokens that come without text.
                    replies[-1].add(event.reply)
                    if event.reply.HasField("finish"):
                        is_answered.set()
        return replies

    async def caller(self, should_continue: Callable[[], bool], cases: list[Case]) -> None:
        while should_continue():
            case = self.rng.choice(cases)
            draw = self.rng.random()
            num_faults = self.faults.total()
            try:
                if draw < 0.15:
                    with suppress(InvalidInput):
                        await self.ask(Case("bad", self.rng.choice(BAD_REQUESTS)))
                        self.counts["FAULT: bad input was answered"] += 1
                    self.counts["bad inputs refused"] += 1
                elif draw < 0.35:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self.rng.random()):
                            await self.ask(Case(case.kind, case.request | {"max_tokens": 500}))
                    self.counts["hang-ups"] += 1
                else:
                    replies = await self.ask(case)
                    is_whole = len(replies) == len(case.expected) and all(
                        map(ReceivedReply.equals, replies, case.expected)
                    )
                    self.counts[f"whole: {case.kind}" if is_whole else f"FAULT: damaged {case.kind}"] += 1
                    self.timings[self.faults.total() > num_faults] += [reply.timing for reply in replies]
            except (MeshError, TimeoutError) as error:
                self.counts[f"FAULT: {case.kind}: {error!r}"] += 1

    async def inject_faults(self, faults: itertools.cycle, num_faults: int, num_requests: int) -> None:
        """Spread the faults evenly over the requests, so that the last comes a little before the last request."""
        while self.faults.total() < num_faults:
            await asyncio.sleep(0.5)
            if self.counts.total() >= (self.faults.total() + 1) * num_requests / (num_faults + 2):
                kind, fault = next(faults)
                await fault()
                self.faults[kind] += 1

    async def resources_when_idle(self) -> list[str]:
        def is_empty(replicas: list) -> bool:
            held = [count for replica in replicas for name, count in replica.gauges.items() if name.endswith("_held")]
            return not any(held) and not any(replica.active for replica in replicas)

        async with asyncio.timeout(HANG_SECONDS):
            await self.mesh.until(is_empty)
        survivors = self.mesh.survivors().values()
        return [f"{process.memory_info().rss >> 20} / {process.num_fds()}" for process in survivors]


def make_cases(tokens: int, with_pictures: bool) -> list[Case]:
    samples = np.pad(decode_audio(QUESTION_WAV.read_bytes(), 24000), (7200, 24000))
    pcm = (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()
    picture = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(768, 1024, 3), dtype=np.uint8)).save(picture, "PNG")
    cases = []
    for seed, text in enumerate(QUESTIONS[::9][:NUM_CASES]):
        request = {"messages": text, "seed": seed, "temperature": 0.8, "max_tokens": tokens, "ignore_eos": True}
        if seed % 5 == 0:
            cases.append(Case("spoken", request | {"audio": make_encoder("wav").encode(pcm, last=True)}))
        elif seed in (1, 2):
            cases.append(Case("conversation", request | {"pcm": pcm}))
        elif seed == 3 and with_pictures:
            cases.append(Case("picture", request | {"image": picture.getvalue()}))
        else:
            cases.append(Case("typed", request))
    return cases


async def run(arguments: argparse.Namespace) -> bool:
    async with ChaosMesh(arguments.replicas, arguments.delay_ms / 1000, arguments.megabytes_per_second * 1e6) as mesh:
        await mesh.start()
        chaos, faults = Chaos(mesh), itertools.cycle(mesh.faults())
        cases = make_cases(arguments.tokens, arguments.pictures)
        for case in cases:
            case.expected = await chaos.ask(case)
        print_head("At rest after: requests", "faults", "gateway, MiB / descriptors", *STAGES)
        for quarter in range(1, 5):
            num_requests = arguments.requests * quarter // 4
            injector = asyncio.create_task(chaos.inject_faults(faults, arguments.faults * quarter // 4, num_requests))

            def should_continue(goal: int = num_requests, injector: asyncio.Task = injector) -> bool:
                return chaos.counts.total() < goal or not injector.done()

            await asyncio.gather(injector, *(chaos.caller(should_continue, cases) for _ in range(arguments.callers)))
            print_row(chaos.counts.total(), chaos.faults.total(), *await chaos.resources_when_idle())
    print(f"\n{dict(chaos.faults)}\n{dict(chaos.counts)}\n")
    print_head("Replies", "count", "with a pause", "longest pause, s", "first audio: median, s", "worst, s")
    for is_hit, replies in chaos.timings.items():
        pauses = [timing.silent_seconds for timing in replies]
        waits = [timing.first_audio for timing in replies]
        name = "under way at a fault" if is_hit else "the others"
        print_row(name, len(pauses), sum(map(bool, pauses)), float(max(pauses)), statistics.median(waits), max(waits))
    return not any("FAULT" in name for name in chaos.counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"requests": 5000, "faults": 250, "replicas": 2, "callers": 3, "tokens": 8, "delay-ms": 5}
    for name, default in (defaults | {"megabytes-per-second": 10}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--pictures", action="store_true", help="for a thinker that sees")
    arguments = parser.parse_args()
    print_machine()
    raise SystemExit(0 if asyncio.run(run(arguments)) else 1)


if __name__ == "__main__":
    main()
