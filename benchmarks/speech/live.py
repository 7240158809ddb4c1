"""Delays and turn-taking errors of /v1/realtime, on the default cascade. turn_sets.py makes the callers' speech."""

import argparse
import asyncio
import json
import time
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import aiohttp
import jiwer
import numpy as np
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.caller import call, to_base64
from harness.common import print_head, print_machine, print_row
from harness.recordings import RATE, LabelledClip, read_manifest, to_wav
from harness.turn_sets import PausedSentence, SpeechSets, make_sets
from voxmesh import Client
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings
from voxmesh_services.launch.launcher import Launcher

T = TypeVar("T")
PARTS = ("finished", "paused", "overlaps", "words", "cost")
SEMANTIC = {"type": "semantic_vad"}
SILENCE = {"type": "server_vad"}
AUDIO = "response.output_audio.delta"
STARTED = "input_audio_buffer.speech_started"
STOPPED = "input_audio_buffer.speech_stopped"
TRANSCRIPT = "conversation.item.input_audio_transcription"
CALLERS_AT_ONCE = 3  # This applies only to the parts that time nothing.
MICROPHONES = 64


async def gather_limited(calls: Iterable[Awaitable[T]]) -> list[T]:
    semaphore = asyncio.Semaphore(CALLERS_AT_ONCE)

    async def run_limited(work: Awaitable[T]) -> T:
        async with semaphore:
            return await work

    return await asyncio.gather(*map(run_limited, calls))


def percent_true(flags: Sequence[bool]) -> str:
    return f"{np.mean(flags):.0%}"


def milliseconds(seconds: Sequence[float], *percents: int) -> list[int]:
    return [round(1000 * value) for value in np.percentile(seconds, percents)]


async def answer_delay(url: str, speech: np.ndarray, detection: dict[str, str]) -> tuple[float, bool]:
    """Return the seconds from the speech's end to the reply's first audio, and whether a reply interrupted it."""
    async with call(url, detection) as caller:
        _, end = caller.say(speech)
        stopped_at = await caller.until(STOPPED, end, end + 5)
        first_audio = await caller.until(AUDIO, stopped_at or end, end + 8)
        return (first_audio or end + 8) - end, any(event.type == AUDIO and at < end for at, event in caller.events)


async def finished(url: str, sets: SpeechSets) -> None:
    print_head("End of speech to first audio, ms", "turns", "median", "90%", "within 1 s", "broken into", "server_vad")
    for name, turns in sets.finished.items():
        results = []
        by_silence = []
        for index, speech in enumerate(turns):
            results.append(await answer_delay(url, speech, SEMANTIC))
            if index % 4 == 0:
                by_silence.append((await answer_delay(url, speech, SILENCE))[0])
        delays, breaks = zip(*results, strict=True)
        quick = percent_true([delay < 1 for delay in delays])
        print_row(name, len(turns), *milliseconds(delays, 50, 90), quick, sum(breaks), *milliseconds(by_silence, 50))


async def ends_in_pause(url: str, case: PausedSentence) -> bool:
    """Return whether the turn was ended in the pause, even if its reply had not started to play."""
    async with call(url, SEMANTIC) as caller:
        caller.say(case.before)
        start, end = caller.say(case.pause)
        caller.say(case.after)
        await asyncio.sleep(end + 0.6 - caller.now)
        return any(start <= event.audio_end_ms / 1000 <= end + 0.1 for event in caller.all(STOPPED))


async def paused(url: str, sets: SpeechSets) -> None:
    print_head("Pauses inside a sentence", "pauses", "that end the turn")
    for name, cases in sets.paused.items():
        print_row(name, len(cases), percent_true(await gather_limited(ends_in_pause(url, case) for case in cases)))


async def stop_delay(url: str, sound: np.ndarray) -> float | None:
    """Return the seconds from the sound's start to speech_started, while a reply keeps the cores busy."""
    async with call(
        url, SEMANTIC, max_output_tokens=1000, ignore_eos=True, instructions="Tell a long story."
    ) as caller:
        await caller.connection.response.create()
        await caller.until(AUDIO, 0, 10)
        start, end = caller.say(sound)
        stopped_at = await caller.until(STARTED, start, end + 0.8)
        return stopped_at and stopped_at - start


async def overlaps(url: str, sets: SpeechSets) -> None:
    print_head("Over a reply", "sounds", "that stop it", "within 600 ms", "median, ms", "90%")
    for name, sounds in sets.harmless.items():
        print_row(name, len(sounds), percent_true([bool(await stop_delay(url, sound)) for sound in sounds]), "", "", "")
    for name, sounds in sets.interruptions.items():
        delays = [await stop_delay(url, sound) or np.inf for sound in sounds]
        stopped = percent_true([delay < np.inf for delay in delays])
        times = milliseconds([delay for delay in delays if delay < np.inf], 50, 90)
        print_row(
            f"interruptions, {name}", len(sounds), stopped, percent_true([delay <= 0.6 for delay in delays]), *times
        )


async def streamed(url: str, recording: LabelledClip) -> tuple[str, float]:
    """Return the transcript, and the fraction of it that arrived before the recording ended."""
    async with call(url, SILENCE | {"silence_duration_ms": 1500}, type="transcription") as caller:
        _, end = caller.say(recording.samples)
        await caller.until(f"{TRANSCRIPT}.completed", end, end + 5)
        deltas = [(at, event.delta) for at, event in caller.events if event.type == f"{TRANSCRIPT}.delta"]
        text = " ".join(event.transcript for event in caller.all(f"{TRANSCRIPT}.completed"))
        return text, sum(len(delta) for at, delta in deltas if at < end) / max(1, len(text))


async def words(mesh: Launcher, recordings: Sequence[LabelledClip]) -> None:
    normalize = EnglishTextNormalizer({})
    texts, early = zip(*await gather_limited(streamed(mesh.http_url, clip) for clip in recordings), strict=True)
    with Client(mesh.grpc_address) as client:
        whole = [client.transcribe(to_wav(clip.samples)).text for clip in recordings]
    references = [normalize(clip.text) for clip in recordings]
    errors = [f"{jiwer.wer(references, list(map(normalize, transcripts))):.1%}" for transcripts in (texts, whole)]
    print_head("Recordings", "word errors, streamed", "whole", "text sent before the speech ends")
    print_row(len(recordings), *errors, f"{np.mean(early):.0%}")


async def cost(mesh: Launcher, seconds: float = 10) -> None:
    gateway = psutil.Process(next(child.process.pid for child in mesh.children if child.name == "gateway"))

    async def microphone(session: aiohttp.ClientSession, index: int, chunk_seconds: float) -> None:
        silence = np.zeros(int(chunk_seconds * OUTPUT_RATE))
        chunks = [json.dumps({"type": "input_audio_buffer.append", "audio": to_base64(silence)}) for _ in range(50)]
        async with session.ws_connect(f"{mesh.http_url}/v1/realtime") as socket:
            due = opens_at + index / MICROPHONES * chunk_seconds
            for count in range(int((seconds + 2) / chunk_seconds)):
                await asyncio.sleep(due + count * chunk_seconds - time.perf_counter())
                await socket.send_str(chunks[count % len(chunks)])

    print_head(f"{MICROPHONES} silent microphones at 24 kHz", "cores")
    for chunk_seconds in (0.02, 0.04, 0.1):
        opens_at = time.perf_counter() + 1.5
        async with aiohttp.ClientSession() as session:
            sending = asyncio.gather(*(microphone(session, index, chunk_seconds) for index in range(MICROPHONES)))
            await asyncio.sleep(2.5)
            before = sum(gateway.cpu_times()[:2])
            await asyncio.sleep(seconds)
            print_row(f"pieces of {1000 * chunk_seconds:g} ms", (sum(gateway.cpu_times()[:2]) - before) / seconds)
            await sending


async def measure(mesh: Launcher, sets: SpeechSets, recordings: Sequence[LabelledClip], parts: Sequence[str]) -> None:
    await answer_delay(mesh.http_url, sets.finished["synthetic questions"][0][:RATE], SEMANTIC)  # This warms up.
    for part in parts:
        if part == "words":
            await words(mesh, recordings)
        elif part == "cost":
            await cost(mesh)
        else:
            await {"finished": finished, "paused": paused, "overlaps": overlaps}[part](mesh.http_url, sets)
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, help="JSON lines with file, text and language; `cost` needs none")
    parser.add_argument("--noises", type=Path, nargs="*", default=[], help="recordings without speech")
    parser.add_argument("--kokoro-voices", type=Path, help="a folder of them; by default they come from the hub")
    parser.add_argument("--turn-model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if not arguments.manifest and arguments.parts != ["cost"]:
        parser.error("these parts need --manifest")
    print_machine()
    turn_model = arguments.turn_model or Settings().turn_model
    launcher = Launcher(Settings(http_port=0, grpc_port=0, log_level="warning", turn_model=turn_model))
    if not arguments.manifest:
        with launcher as mesh:
            return asyncio.run(cost(mesh))
    sets = make_sets(arguments.manifest, arguments.kokoro_voices, arguments.noises, arguments.seed)
    with launcher as mesh:
        asyncio.run(measure(mesh, sets, read_manifest(arguments.manifest), arguments.parts))


if __name__ == "__main__":
    main()
