"""Turn taking in audio time, as if the models took no time: the curve between delay and cut-offs, and interruptions.

It runs the gateway's own rules, with the default recogniser and Smart Turn. live.py measures by the wall clock.
"""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.caller import NOISE_LEVEL
from harness.common import print_head, print_row
from harness.recordings import RATE
from harness.turn_sets import SpeechSets, add_set_options, load_sets
from voxmesh import Client, start_mesh
from voxmesh.core.settings import Settings
from voxmesh.media.smart_turn import SmartTurn
from voxmesh.media.vad import FRAME_MS
from voxmesh.v1.live_pb2 import TurnDetection
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.hub import hub_file
from voxmesh_services.gateway.live.endpointing import EAGERNESS, MAX_REPLY_WAIT_MS, EndpointingPreset, silence_after
from voxmesh_services.gateway.live.input_buffer import PAUSE_MS, InputBuffer, to_samples
from voxmesh_services.gateway.live.overlap import OverlapClassifier
from voxmesh_services.gateway.live.responder import PACED_LEAD_SECONDS
from voxmesh_services.gateway.live.turn_cues import DECISIVE_SCORE, OVERLAP_PROMPT, audio_score, words_score
from voxmesh_services.gateway.routing.detectors import TURN_MODEL_FILE
from voxmesh_services.gateway.routing.transcriber import ClipTranscript

LEAD_IN_MS = 400


class Pause(NamedTuple):
    score: float
    found_after_ms: float  # from the speech's end to the first silent frame
    silence_ms: float  # how long it lasts


class Recogniser:
    """The part of `LiveTranscriber` that `OverlapClassifier` uses."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def overlap_options(self) -> Any:
        return Options(language="en", hearing={"prompt": OVERLAP_PROMPT})

    async def transcribe(self, file: bytes, options: Options) -> ClipTranscript:
        hearing = options.hearing
        heard = self._client.transcribe(
            file,
            language=options.language,
            prompt=hearing.prompt,
            skip_vad=hearing.skip_vad,
            logprobs=True,
            timestamps="",
        )
        return ClipTranscript(heard.text, heard.segments)


def frames_of(sound: np.ndarray) -> Iterator[InputBuffer]:
    """Yield the buffer after each frame of the sound, which has silence on both sides."""
    samples = np.pad(sound, (LEAD_IN_MS * RATE // 1000, RATE))
    samples = samples + NOISE_LEVEL * np.random.default_rng(0).standard_normal(len(samples))
    buffer = InputBuffer()
    buffer.configure(TurnDetection(), RATE)
    for prob in buffer.vad.speech_probs(buffer.append((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())):
        buffer.step(prob)
        yield buffer


async def pause_after(speech: np.ndarray, rest: np.ndarray, recogniser: Recogniser, model: SmartTurn) -> Pause:
    """Score the longest pause that includes a moment of the half second after `speech`."""
    end_ms = LEAD_IN_MS + 1000 * len(speech) / RATE
    lengths = {}
    for buffer in frames_of(np.concatenate([speech, rest])):
        if 0 < buffer.pause_ms < end_ms + 500 and buffer.now_ms > end_ms:
            lengths[buffer.pause_ms] = buffer.silence_ms
    if not lengths:
        return Pause(0, 500, 0)
    pause_ms = max(lengths, key=lengths.__getitem__)
    heard = await recogniser.transcribe(buffer.clip(buffer.start_ms, pause_ms), Options())
    score = words_score(heard.text, heard.tokens[-1].logprob if heard.tokens else 0, is_answer=False)
    if abs(score) < DECISIVE_SCORE:
        score += audio_score(model.finished_prob(to_samples(buffer.pcm(buffer.start_ms, pause_ms + PAUSE_MS))))
    return Pause(score, pause_ms - FRAME_MS - end_ms, lengths[pause_ms])


def print_point(
    name: str, preset: EndpointingPreset, finished: dict[str, list[Pause]], paused: dict[str, list[Pause]]
) -> None:
    def required_ms(pause: Pause) -> float:
        return silence_after(preset, pause.score, reply_is_ready=True)[1]

    cells = [f"{np.mean([required_ms(p) <= p.silence_ms for p in pauses]):.0%}" for pauses in paused.values()]
    for pauses in finished.values():
        median, slow = np.percentile([p.found_after_ms + required_ms(p) for p in pauses], [50, 90])
        cells.append(f"{median:.0f}, {slow:.0f}")
    print_row(name, *cells)


async def curve(sets: SpeechSets, recogniser: Recogniser, model: SmartTurn) -> None:
    nothing = np.zeros(0, np.float32)
    finished = {
        name: [await pause_after(speech, nothing, recogniser, model) for speech in turns]
        for name, turns in sets.finished.items()
    }
    paused = {
        name: [await pause_after(c.before, np.concatenate([c.pause, c.after]), recogniser, model) for c in cases]
        for name, cases in sets.paused.items()
    }
    print_head(
        "Rule",
        *(f"Cut off, of {len(cases)} pauses: {name}" for name, cases in paused.items()),
        *(f"Delay, p50 and p90, ms, of {len(turns)} turns: {name}" for name, turns in finished.items()),
    )
    for name, preset in EAGERNESS.items():
        print_point(f"`{name}`", preset, finished, paused)
    for score in (-1.5, -1, -0.5, 0.5, 1):
        print_point(
            f"`medium` with a threshold of {score}",
            EAGERNESS["medium"]._replace(min_finished_score=score),
            finished,
            paused,
        )


async def judge(sound: np.ndarray, recogniser: Any) -> tuple[float, float]:
    """Return the ms from the sound's start until the reply is held, and until it is cancelled. Infinity is never."""
    held_ms = np.inf
    overlap = None
    for buffer in frames_of(sound):
        if not buffer.speaking:
            held_ms = buffer.now_ms - LEAD_IN_MS if buffer.is_at_onset and not overlap else held_ms
            continue
        overlap = overlap or OverlapClassifier(recogniser, buffer, asyncio.create_task)
        is_quiet = buffer.silence_ms >= PAUSE_MS
        overlap.poll(is_quiet)
        if overlap.check:
            await overlap.check
        if overlap.poll(is_quiet) == "interruption":
            return held_ms, buffer.now_ms - LEAD_IN_MS
        if buffer.silence_ms >= MAX_REPLY_WAIT_MS:
            buffer.clear(buffer.now_ms)
            overlap = None
    return held_ms, np.inf


async def overlaps(sets: SpeechSets, recogniser: Recogniser) -> None:
    print_head(
        "Over a reply", "Sounds", "That end it", "Silent within 400 ms", "Silent, p50, ms", "p95", "Ended, p50, ms"
    )
    for name, sounds in sets.harmless.items():
        ends = [(await judge(sound, recogniser))[1] < np.inf for sound in sounds]
        print_row(name, len(sounds), sum(ends), "", "", "", "")
    for name, sounds in sets.interruptions.items():
        held_ms, ended_ms = np.array([await judge(sound, recogniser) for sound in sounds]).T
        silent_ms = held_ms + 1000 * PACED_LEAD_SECONDS
        times = [*np.percentile(silent_ms, [50, 95]), np.median(ended_ms)]
        print_row(
            f"interruptions, {name}", len(sounds), sum(ended_ms < np.inf), sum(silent_ms <= 400), *map(round, times)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_set_options(parser)
    parser.add_argument("--turn-model", type=Path, help="an ONNX file; by default it comes from the hub")
    arguments = parser.parse_args()
    sets = load_sets(arguments)
    model = SmartTurn(arguments.turn_model or hub_file(Settings().turn_model, TURN_MODEL_FILE))
    with start_mesh(only="transcription", log_level="warning") as client:
        asyncio.run(curve(sets, Recogniser(client), model))
        print()
        asyncio.run(overlaps(sets, Recogniser(client)))


if __name__ == "__main__":
    main()
