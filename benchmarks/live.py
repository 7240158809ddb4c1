"""What a caller of /v1/realtime feels, on the cascade with default settings. The microphone runs in real time."""

import argparse
import asyncio
import base64
import statistics
import time
from collections import deque
from contextlib import asynccontextmanager

import numpy as np
import openai

from common import REPLY_TOKENS, print_head, print_machine, print_row
from voxmesh import Client
from voxmesh.core.settings import Settings
from voxmesh_services.bench.listener import QUESTIONS
from voxmesh_services.launch.launcher import Launcher

PIECE_SECONDS, PIECE_BYTES, SILENCE_SECONDS, TURNS = 0.02, 960, 0.5, 10


class Caller:
    def __init__(self, connection) -> None:
        self.connection, self._pieces = connection, deque()

    async def microphone(self) -> None:
        """A piece leaves when its last sample has been recorded."""
        self._tick = time.perf_counter()
        while True:
            piece = self._pieces.popleft() if self._pieces else b""
            self._tick += PIECE_SECONDS
            await asyncio.sleep(self._tick - time.perf_counter())
            await self.connection.input_audio_buffer.append(
                audio=base64.b64encode(piece.ljust(PIECE_BYTES, b"\0")).decode()
            )

    def say(self, pcm: bytes) -> tuple[float, float]:
        """The moments at which it starts and ends."""
        self._pieces += [pcm[at : at + PIECE_BYTES] for at in range(0, len(pcm), PIECE_BYTES)]
        return self._tick, self._tick + len(pcm) / PIECE_BYTES * PIECE_SECONDS

    async def until(self, kind: str) -> float:
        while (event := await self.connection.recv()).type != kind:
            assert event.type != "error", event
        return time.perf_counter()


@asynccontextmanager
async def call(url: str, **session):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none").realtime.connect(model="cascade") as connection:
        await connection.session.update(session={"max_output_tokens": REPLY_TOKENS, **session})
        microphone = asyncio.create_task((caller := Caller(connection)).microphone())
        await asyncio.sleep(0.4)
        yield caller
        microphone.cancel()


async def conversation(url: str, clips: list[bytes], manual: bool = False) -> list[float]:
    delays = []
    async with call(url, audio={"input": {"turn_detection": None}} if manual else {}) as caller:
        for clip in clips:
            _, ended_at = caller.say(clip)
            if manual:
                await asyncio.sleep(ended_at + SILENCE_SECONDS - time.perf_counter())
                await caller.connection.input_audio_buffer.commit()
                await caller.connection.response.create()
            delays.append(await caller.until("response.output_audio.delta") - ended_at)
            await caller.until("response.done")
    return delays


async def interruption(url: str, clip: bytes) -> float:
    """A player stops at speech_started. The reply is still being made, so the cores are busy."""
    async with call(url, max_output_tokens=1000, ignore_eos=True, instructions="Tell a long story.") as caller:
        await caller.connection.response.create()
        await caller.until("response.output_audio.delta")
        started_at, _ = caller.say(clip)
        return await caller.until("input_audio_buffer.speech_started") - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    print_machine()
    with Launcher(Settings(http_port=0, grpc_port=0, log_level="warning")) as mesh, Client(mesh.grpc_address) as client:

        def record(text: str) -> bytes:
            """From its first to its last sample within 30 dB of the peak."""
            samples = np.frombuffer(b"".join(event.audio for event in client.speak(text, seed=0)), "<i2")
            loud = np.flatnonzero(abs(samples) > 0.03 * samples.max())
            return samples[loud[0] : loud[-1]].tobytes()

        clips, url = [record(text) for text in QUESTIONS[::9][: max(rounds, 2 * TURNS)]], mesh.http_url
        # The questions rotate, so the first and the tenth turn get the same ones, each in another conversation.
        ends, middle = clips[:rounds], clips[-(TURNS - 2) :]
        talks = [asyncio.run(conversation(url, [ends[r], *middle, ends[r - 1]])) for r in range(rounds)]
        manual = [asyncio.run(conversation(url, [clip + bytes(2)], manual=True))[0] for clip in ends]
        stops = [asyncio.run(interruption(url, clip)) for clip in clips]
    print_head("Milliseconds", "median", "worst", "samples")
    for name, seconds in {
        "end of speech to first audio, all turns": [delay for talk in talks for delay in talk],
        "the first turn": [talk[0] for talk in talks],
        "the tenth turn": [talk[-1] for talk in talks],
        "the first turn, if hearing waits for the 500 ms of silence": manual,
        "start of an interruption to the player's stop": stops,
    }.items():
        print_row(name, round(1000 * statistics.median(seconds)), round(1000 * max(seconds)), len(seconds))


if __name__ == "__main__":
    main()
