"""The same replies over gRPC, HTTP streaming and the Realtime socket, on the cascade with default settings.

The interfaces take turns, and each round gives all three the same seeds, so they ask for the same tokens and samples.
"""

import argparse
import asyncio
import base64
import json
import statistics
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import aiohttp
import psutil

from harness.common import print_head, print_machine, print_row
from voxmesh import AsyncClient
from voxmesh.core.settings import Settings
from voxmesh_services.launch.launcher import Launcher

REPLY_TOKENS = 24
TOPICS = ("the tide", "a rainbow", "yeast", "an echo", "a magnet", "thunder", "a glacier", "rust")
MIN_ROUNDS = 3
Deltas = AsyncIterator[str | bytes]  # text, or PCM


class Question(NamedTuple):
    stream: int
    seed: int
    speaks: bool

    @property
    def text(self) -> str:
        return f"Explain {TOPICS[self.stream % len(TOPICS)]} in plain words."


class Round(NamedTuple):
    first_output_seconds: float  # the mean over its streams: of audio if they speak, or else of text
    whole_seconds: float
    gateway_cpu_seconds: float
    replies: list[tuple[str, int]]  # the text and the bytes of audio of each


class Interfaces:
    """Each method gives one reply, over a connection that is already open, and decodes it as a client must."""

    def __init__(
        self, client: AsyncClient, http: aiohttp.ClientSession, sockets: list[aiohttp.ClientWebSocketResponse]
    ) -> None:
        self._client = client
        self._http = http
        self._sockets = sockets

    async def grpc(self, question: Question) -> Deltas:
        options = {"seed": question.seed, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
        async for event in self._client.chat(question.text, text_only=not question.speaks, **options):
            yield event.audio or event.text

    async def http(self, question: Question) -> Deltas:
        body: dict[str, Any] = {
            "model": "cascade",
            "messages": [{"role": "user", "content": question.text}],
            "stream": True,
            "seed": question.seed,
            "max_tokens": REPLY_TOKENS,
            "ignore_eos": True,
        }
        if question.speaks:
            body |= {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
        async with self._http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    delta = json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]
                    audio = delta.get("audio", {})
                    yield base64.b64decode(audio.get("data", "")) or audio.get("transcript") or delta.get("content", "")

    async def realtime(self, question: Question) -> Deltas:
        socket = self._sockets[question.stream]
        response = {
            "conversation": "none",
            "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": question.text}]}],
            "output_modalities": ["audio" if question.speaks else "text"],
            "seed": question.seed,
            "max_output_tokens": REPLY_TOKENS,
            "ignore_eos": True,
        }
        await socket.send_json({"type": "response.create", "response": response})
        while (event := await socket.receive_json())["type"] != "response.done":
            if event["type"] == "error":
                raise RuntimeError(event["error"]["message"])
            if event["type"] == "response.output_audio.delta":
                yield base64.b64decode(event["delta"])
            elif event["type"].endswith(".delta"):
                yield event["delta"]


def cpu_seconds(process: psutil.Process) -> float:
    """Linux counts each thread's time in nanoseconds. psutil's figure moves in steps of 10 ms."""
    if psutil.LINUX:
        return time.clock_gettime((~process.pid << 3) | 2)  # This is the clock that clock_getcpuclockid(3) names.
    return sum(process.cpu_times()[:2])


async def run_round(ask: Callable[[Question], Deltas], questions: list[Question], gateway: psutil.Process) -> Round:
    async def read(question: Question) -> tuple[float, tuple[str, int]]:
        first_output_at = 0.0
        text = ""
        audio_bytes = 0
        async for delta in ask(question):
            if delta and not first_output_at and isinstance(delta, bytes) == question.speaks:
                first_output_at = time.perf_counter()
            if isinstance(delta, bytes):
                audio_bytes += len(delta)
            else:
                text += delta
        return first_output_at - started_at, (text, audio_bytes)

    cpu_before = cpu_seconds(gateway)
    started_at = time.perf_counter()
    first_outputs, replies = zip(*await asyncio.gather(*map(read, questions)), strict=True)
    whole_seconds = time.perf_counter() - started_at
    return Round(statistics.mean(first_outputs), whole_seconds, cpu_seconds(gateway) - cpu_before, list(replies))


async def compare(
    interfaces: Interfaces, gateway: psutil.Process, speaks: bool, num_streams: int, seconds: float
) -> None:
    methods = {"gRPC": interfaces.grpc, "HTTP": interfaces.http, "Realtime": interfaces.realtime}
    rounds: dict[str, list[Round]] = {name: [] for name in methods}
    # This fills the prefix cache, which would otherwise favour whichever interface comes second.
    await run_round(interfaces.grpc, [Question(stream, 0, speaks) for stream in range(num_streams)], gateway)
    ends_at = time.perf_counter() + seconds
    names = list(methods)
    while (seed := len(rounds["gRPC"])) < MIN_ROUNDS or time.perf_counter() < ends_at:
        questions = [Question(stream, seed, speaks) for stream in range(num_streams)]
        for name in names:
            rounds[name].append(await run_round(methods[name], questions, gateway))
        names.append(names.pop(0))
    for name, results in rounds.items():
        pairs = list(zip(results, rounds["gRPC"], strict=True))
        cells: list[object] = []
        for figure in ("first_output_seconds", "whole_seconds"):
            cells.append(round(1000 * statistics.median(getattr(result, figure) for result in results)))
            cells.append(statistics.median(getattr(result, figure) / getattr(grpc, figure) for result, grpc in pairs))
        cpu_ms = 1000 * statistics.median(result.gateway_cpu_seconds for result in results) / num_streams
        num_same = sum(a == b for result, grpc in pairs for a, b in zip(result.replies, grpc.replies, strict=True))
        same = f"{num_same} of {num_streams * len(results)}"
        print_row("speech" if speaks else "text", num_streams, name, *cells, cpu_ms, same)


async def measure(mesh: Launcher, stream_counts: list[int], seconds: float) -> None:
    gateway = psutil.Process(next(child.process.pid for child in mesh.children if child.name == "gateway"))
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(mesh.grpc_address))
        http = await stack.enter_async_context(aiohttp.ClientSession(mesh.http_url, read_bufsize=2**22))
        print_head(
            *("Reply", "streams", "interface", "first output, ms", "against gRPC", "whole, ms", "against gRPC"),
            *("gateway's CPU for a reply, ms", "replies equal to gRPC's"),
        )
        for speaks in (True, False):
            for count in stream_counts:
                async with AsyncExitStack() as open_sockets:  # A socket that stays unread for long misses its pings.
                    connect = (http.ws_connect("/v1/realtime") for _ in range(count))
                    sockets = [await open_sockets.enter_async_context(socket) for socket in connect]
                    time_fraction = (0.7 if speaks else 0.3) / len(stream_counts)
                    await compare(Interfaces(client, http, sockets), gateway, speaks, count, time_fraction * seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seconds", type=float, default=100, help="of measuring, in all")
    arguments = parser.parse_args()
    print_machine()
    # Admission is the same for all three, and on a small machine its queue would only add noise.
    with Launcher(Settings(http_port=0, grpc_port=0, log_level="warning", admission="off")) as mesh:
        asyncio.run(measure(mesh, arguments.streams, arguments.seconds))


if __name__ == "__main__":
    main()
