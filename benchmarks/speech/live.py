"""Delays and turn-taking errors of /v1/realtime, on the default cascade. turn_sets.py makes the callers' speech."""

import argparse
import asyncio
import json
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar

import aiohttp
import jiwer
import numpy as np
import psutil
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.caller import AUDIO, call, to_base64
from harness.common import print_head, print_machine, print_row
from harness.recordings import RATE, LabelledClip, to_wav
from harness.turn_sets import PausedSentence, SpeechSets, add_set_options, load_sets, recordings_of
from voxmesh import Client
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.settings import Settings
from voxmesh_services.launch.launcher import Launcher

T = TypeVar("T")
SEMANTIC = {"type": "semantic_vad"}
SILENCE = {"type": "server_vad"}
STARTED = "input_audio_buffer.speech_started"
STOPPED = "input_audio_buffer.speech_stopped"
TRANSCRIPT = "conversation.item.input_audio_transcription"
CALLERS_AT_ONCE = 3
REPLY_SECONDS = 1.2  # A reply has played this long when a sound starts over it.
EARLY_END_SECONDS = 0.3  # A turn may end this long before the sound does, since its last syllable fades.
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


async def answer_delay(url: str, speech: np.ndarray) -> tuple[float, bool]:
    """Return the seconds from the speech's end to the reply's first audio, and whether a reply interrupted it."""
    async with call(url, SEMANTIC) as caller:
        _, end = caller.say(speech)
        stopped_at = await caller.until(STOPPED, end, end + 4)
        # A reply to only the start of the speech may still be playing, and its audio is no answer.
        stopped_at = stopped_at or await caller.until(STOPPED, end - EARLY_END_SECONDS, end)
        first_audio = stopped_at and await caller.until(AUDIO, max(stopped_at, end), end + 5)
        return (first_audio or end + 5) - end, any(event.type == AUDIO and at < end for at, event in caller.events)


async def finished(url: str, sets: SpeechSets, is_quick: bool) -> None:
    """One caller at a time, so that no reply waits for another."""
    print_head(
        "End of speech to first audio, ms", "Turns", "p50", "p90", "Within 900 ms", "Answered at an earlier pause too"
    )
    for name, turns in sets.finished.items():
        if is_quick and name != "synthetic questions":
            continue
        delays, breaks = zip(*[await answer_delay(url, speech) for speech in turns], strict=True)
        quick = percent_true([delay <= 0.9 for delay in delays])
        print_row(name, len(turns), *milliseconds(delays, 50, 90), quick, sum(breaks))


async def answered_in_pause(url: str, case: PausedSentence) -> tuple[bool, bool]:
    """Return whether any of a reply was sent in the pause, and whether the two parts stayed two turns."""
    async with call(url, SEMANTIC) as caller:
        caller.say(case.before)
        start, end = caller.say(case.pause)
        caller.say(case.after[:RATE])
        await asyncio.sleep(end + 1 - caller.now)
        is_audible = any(event.type == AUDIO and start < at < end + 0.3 for at, event in caller.events)
        is_split = any(event.audio_start_ms / 1000 > start for event in caller.all(STARTED))
        return is_audible, is_split


async def paused(url: str, sets: SpeechSets, is_quick: bool) -> None:
    print_head("Pauses inside a sentence", "Pauses", "That get an audible answer", "That split the turn")
    for name, cases in sets.paused.items():
        results = await gather_limited(answered_in_pause(url, case) for case in cases[:: 2 if is_quick else 1])
        print_row(name, len(results), *map(percent_true, zip(*results, strict=True)))


async def over_reply(url: str, sound: np.ndarray) -> tuple[float, bool]:
    """Return the seconds from the sound's start until the reply falls silent, and whether the sound ended it."""
    async with call(url, SEMANTIC, instructions="Tell a long story.", ignore_eos=True) as caller:
        await caller.connection.response.create()
        await caller.until(AUDIO, 0, 10)
        await asyncio.sleep(REPLY_SECONDS)
        start, end = caller.say(sound)
        ended_at = await caller.until(STARTED, start, end + 0.8)
        dry_at = min((until for _, until in caller.played() if until > start), default=np.inf)
        return min(dry_at, ended_at or caller.now) - start, bool(ended_at)


async def overlaps(url: str, sets: SpeechSets, is_quick: bool) -> None:
    print_head("Over a reply", "Sounds", "That end it", "Silent within 400 ms", "Silent, p50, ms", "p95")
    for name, sounds in sets.harmless.items():
        results = await gather_limited(over_reply(url, sound) for sound in sounds[:: 2 if is_quick else 1])
        print_row(name, len(results), percent_true([has_ended for _, has_ended in results]), "", "", "")
    for name, sounds in sets.interruptions.items():
        results = await gather_limited(over_reply(url, sound) for sound in sounds[:: 2 if is_quick else 1])
        delays, ends = zip(*results, strict=True)
        quick = percent_true([delay <= 0.4 for delay in delays])
        print_row(f"interruptions, {name}", len(results), percent_true(ends), quick, *milliseconds(delays, 50, 95))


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

    print_head(f"{MICROPHONES} silent microphones at 24 kHz", "Cores of the gateway")
    for chunk_seconds in (0.02, 0.04, 0.1):
        opens_at = time.perf_counter() + 1.5
        async with aiohttp.ClientSession() as session:
            sending = asyncio.gather(*(microphone(session, index, chunk_seconds) for index in range(MICROPHONES)))
            await asyncio.sleep(2.5)
            before = sum(gateway.cpu_times()[:2])
            await asyncio.sleep(seconds)
            print_row(f"chunks of {1000 * chunk_seconds:g} ms", (sum(gateway.cpu_times()[:2]) - before) / seconds)
            await sending


async def measure(mesh: Launcher, sets: SpeechSets, arguments: argparse.Namespace) -> None:
    await answer_delay(mesh.http_url, sets.finished["synthetic questions"][0][:RATE])  # This warms up.
    for part in arguments.parts:
        if part == "words":
            await words(mesh, recordings_of(arguments.manifest, arguments.split))
        elif part == "cost":
            await cost(mesh)
        else:
            await TURN_PARTS[part](mesh.http_url, sets, arguments.quick)
        print()


TURN_PARTS = {"finished": finished, "paused": paused, "overlaps": overlaps}
PARTS = (*TURN_PARTS, "words", "cost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_set_options(parser)
    parser.add_argument("--turn-model")
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--quick", action="store_true", help="the questions, and half of the pauses and overlaps")
    arguments = parser.parse_args()
    arguments.parts = arguments.parts or (TURN_PARTS if arguments.quick else PARTS)
    if not arguments.manifest and arguments.parts != ["cost"]:
        parser.error("these parts need --manifest")
    print_machine()
    turn_model = arguments.turn_model or Settings().turn_model
    launcher = Launcher(Settings(http_port=0, grpc_port=0, log_level="warning", turn_model=turn_model))
    if not arguments.manifest:
        with launcher as mesh:
            return asyncio.run(cost(mesh))
    sets = load_sets(arguments)
    with launcher as mesh:
        asyncio.run(measure(mesh, sets, arguments))


if __name__ == "__main__":
    main()
