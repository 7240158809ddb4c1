"""A short request and a playing listener, alone and beside one heavy request."""

import argparse
import asyncio
import random
import statistics
from collections.abc import AsyncIterator, Callable

import numpy as np

from harness.common import QUESTION_WAV, print_head, print_machine, print_row, serve, time_stream
from voxmesh import AsyncClient
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.audio import decode_audio
from voxmesh.media.formats import make_encoder
from voxmesh.v1.types_pb2 import Event
from voxmesh_services.bench.prompts import QUESTIONS

QUESTION = decode_audio(QUESTION_WAV.read_bytes(), OUTPUT_RATE)
MIN_REPEAT_SECONDS = 0.1
RNG = np.random.default_rng(0)
Ask = Callable[[AsyncClient], AsyncIterator[Event]]


def new_clip(samples: np.ndarray, noise: float) -> bytes:
    noisy = (samples + noise * RNG.standard_normal(len(samples))).clip(-1, 1)
    return make_encoder("wav").encode((noisy * 32767).astype("<i2").tobytes(), last=True)


def long_prompt(words: int) -> str:
    return " ".join(" ".join(random.choices(QUESTIONS, k=words)).split()[:words])


SHORT: dict[str, Ask] = {
    "text": lambda client: client.chat("Hey", text_only=True, max_tokens=10, ignore_eos=True),
    "speech": lambda client: client.speak("Good morning, how can I help?"),
    "spoken question": lambda client: client.chat(audio=new_clip(QUESTION, 1e-4), max_tokens=8),
}
HEAVY: dict[str, Ask] = {
    "a prompt of 2,000 tokens": lambda client: client.chat(long_prompt(1700), text_only=True, max_tokens=1),
    "a prompt of 7,800 tokens": lambda client: client.chat(long_prompt(6500), text_only=True, max_tokens=1),
    "a reply of 4,000 tokens": lambda client: client.chat("Hi", text_only=True, max_tokens=4000, ignore_eos=True),
    '". " 20,000 times': lambda client: client.speak(". " * 20_000 + "Done."),
    "90,000 characters at speed 0.25": lambda client: client.speak(long_prompt(15_000)[:90_000], speed=0.25),
    "10 minutes of noisy speech": lambda client: client.chat(
        audio=LONG_CLIP[:-8] + RNG.bytes(8), text_only=True, max_tokens=1
    ),
}
LONG_CLIP = new_clip(np.resize(QUESTION, 590 * OUTPUT_RATE), 0.05)


async def repeat(client: AsyncClient, ask: Ask) -> None:
    """Keep one request running. A request that ends at once is repeated after a pause, to avoid a flood."""
    while True:
        pause = asyncio.create_task(asyncio.sleep(MIN_REPEAT_SECONDS))
        async for _ in ask(client):
            pass
        await pause


async def short_seconds(client: AsyncClient, rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in SHORT]
    for _ in range(rounds):
        for seconds, ask in zip(times, SHORT.values(), strict=True):
            await asyncio.sleep(random.uniform(0.05, 0.15))
            seconds.append((await time_stream(ask(client))).end)
    return [statistics.median(seconds) for seconds in times]


async def measure(address: str, rounds: int) -> None:
    print_head("Beside", *(name.capitalize() for name in SHORT), "A listener's gaps")
    async with AsyncClient(address) as client, AsyncClient(address) as other:
        await short_seconds(client, 1)
        for name, ask in HEAVY.items():
            alone = await short_seconds(client, rounds)
            heavy = asyncio.create_task(repeat(other, ask))
            await asyncio.sleep(1)
            beside = await short_seconds(client, rounds)
            listener = await time_stream(client.chat(random.choice(QUESTIONS), max_tokens=48, ignore_eos=True))
            if heavy.done():
                heavy.result()
            heavy.cancel()
            print_row(name, *(slow / fast for slow, fast in zip(beside, alone, strict=True)), listener.underruns)
            await asyncio.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print_machine()
    with serve() as server:
        asyncio.run(measure(server.grpc_address, rounds))


if __name__ == "__main__":
    main()
