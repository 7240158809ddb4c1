"""Echo, noise and keypad tones on a simulated line, in audio time, through a conversation's own input path.

A self-interruption is the start of a sound while only our reply is heard, which stops it under `server_vad`.
"""

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest.mock import patch

import jiwer
import numpy as np
import soxr
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from harness.caller import NOISE_LEVEL
from harness.common import print_head, print_row
from harness.recordings import RATE, LabelledClip, to_wav
from harness.turn_sets import SpeechSets, add_set_options, load_sets, recordings_of
from voxmesh import start_mesh
from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.media.formats import G711_RATE, Format, decode_g711, make_encoder, rate_of
from voxmesh.media.vad import FRAME_MS
from voxmesh.v1.live_pb2 import TurnDetection
from voxmesh_services.gateway.live.input_buffer import InputBuffer, to_samples
from voxmesh_services.gateway.live.microphone import Microphone

ECHO_LEVELS_DB = (-np.inf, -35, -25, -15)
CHUNK_SECONDS = 0.02
JITTER_SECONDS = 0.04  # Each reply starts to play up to this much later than the line's delay says.
REPLIES_PER_CALL = 3
SLOT_SECONDS = 5  # A reply starts this often.
REPLY_SECONDS = 3
REVERB_SECONDS = 0.3  # A room's echo falls by 60 dB in this time, and has as much power as the direct sound.


class Line(NamedTuple):
    format: Format
    echo_db: float
    delay_seconds: float
    is_room: bool


def to_pcm(samples: np.ndarray) -> bytes:
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


def through_codec(name: Format, pcm: bytes) -> bytes:
    return pcm if name == "pcm" else decode_g711(name, make_encoder(name, G711_RATE).encode(pcm, last=True))


def echo_of(played: np.ndarray, line: Line, rate: int) -> np.ndarray:
    if line.is_room:
        size = int(REVERB_SECONDS * rate)
        response = np.random.default_rng(0).standard_normal(size) * np.logspace(0, -3, size)
        response[0] = np.linalg.norm(response)
        length = len(played) + size
        wet = np.fft.irfft(np.fft.rfft(played, length) * np.fft.rfft(response, length), length)
        played = wet * np.linalg.norm(played) / np.linalg.norm(wet)
    return played * 10 ** (line.echo_db / 20)


# A microphone drops our audio once it is old by the wall clock, which must not happen here when the machine is slow.
@patch("voxmesh_services.gateway.live.microphone.STALE_REFERENCE_SECONDS", np.inf)
def run_call(
    line: Line, replies: Sequence[np.ndarray], caller: tuple[float, np.ndarray] | None, seed: int, cancels: bool = True
) -> tuple[list[float], np.ndarray]:
    """Return the times at which a sound was found to start, and the audio that the recogniser would get."""
    rng = np.random.default_rng(seed)
    rate = rate_of(line.format, None)
    heard = NOISE_LEVEL * rng.standard_normal(len(replies) * SLOT_SECONDS * rate)
    sent = [to_pcm(soxr.resample(reply, RATE, rate)) for reply in replies]
    for index, pcm in enumerate(sent):
        echo = echo_of(to_samples(through_codec(line.format, pcm)), line, rate)
        start = int((index * SLOT_SECONDS + line.delay_seconds + rng.uniform(0, JITTER_SECONDS)) * rate)
        heard[start : start + len(echo)] += echo
    if caller:
        voice = soxr.resample(caller[1], RATE, rate)
        start = int(caller[0] * rate)
        heard[start : start + len(voice)] += voice[: len(heard) - start]
    microphone = Microphone(lambda _: None)
    microphone.configure(rate, "")
    buffer = InputBuffer()
    buffer.configure(TurnDetection(), rate)
    pcm = through_codec(line.format, to_pcm(heard))
    chunk_bytes = 2 * int(CHUNK_SECONDS * rate)
    onsets = []
    cleaned = []
    for offset in range(0, len(pcm), chunk_bytes):
        index, remainder = divmod(offset, 2 * SLOT_SECONDS * rate)
        if cancels and not remainder:
            microphone.on_played(sent[index], rate)
        cleaned.append(microphone.process(pcm[offset : offset + chunk_bytes]))
        for prob in buffer.vad.speech_probs(buffer.append(cleaned[-1])):
            if buffer.step(prob) == "started":
                onsets.append((offset + chunk_bytes) / 2 / rate)
            if buffer.silence_ms > 10 * FRAME_MS:
                buffer.clear(0)
    return onsets, to_samples(b"".join(cleaned))


def lines(echo_db: float, count: int) -> Iterator[Line]:
    """Half of the lines are PCM and half G.711, and half of each are rooms. Delays are spread from 50 to 500 ms."""
    kinds = itertools.cycle([("pcm", False), ("pcmu", False), ("pcm", True), ("pcma", True)])
    for delay, (name, is_room) in zip(np.linspace(0.05, 0.5, count), kinds, strict=False):
        yield Line(name, echo_db, delay, is_room)


def replies_of(sets: SpeechSets, seed: int, count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    sentences = sets.finished["synthetic questions"]
    pairs = [[np.pad(sentences[i], (0, RATE // 5)) for i in rng.integers(len(sentences), size=2)] for _ in range(count)]
    return [np.concatenate(pair)[: REPLY_SECONDS * RATE] for pair in pairs]


def echo(sets: SpeechSets, num_calls: int) -> None:
    print_head(
        "Echo, dB", "Replies", "Self-interrupted", "With no canceller", "Callers", "Noticed", "After, p50, ms", "p95"
    )
    voices = [voice for pair in zip(*sets.interruptions.values(), strict=False) for voice in pair]
    for echo_db in ECHO_LEVELS_DB:
        interrupted = {True: 0, False: 0}
        delays = []
        for seed, line in enumerate(lines(echo_db, num_calls)):
            replies = replies_of(sets, seed, REPLIES_PER_CALL)
            for cancels in interrupted:
                onsets, _ = run_call(line, replies, None, seed, cancels)
                interrupted[cancels] += len({onset // SLOT_SECONDS for onset in onsets})
            for count in (1, 2):  # The caller speaks over the first reply, and in another call over the second.
                start = (count - 1) * SLOT_SECONDS + np.random.default_rng(seed).uniform(0.3, 2)
                voice = voices[(2 * seed + count) % len(voices)]
                onsets, _ = run_call(line, replies[:count], (start, voice), seed)
                delays.append(min((onset - start for onset in onsets if onset > start), default=np.inf))
        obeyed = [delay for delay in delays if delay < 1]
        times = np.round(1000 * np.percentile(obeyed, [50, 95])).astype(int)
        name = "none" if np.isinf(echo_db) else echo_db
        print_row(name, REPLIES_PER_CALL * num_calls, *interrupted.values(), len(delays), len(obeyed), *times)


def word_errors(sets: SpeechSets, recordings: Sequence[LabelledClip]) -> None:
    """The caller starts with the second reply. The replies go on, though a real caller would stop them."""
    print_head("Echo, dB", "Words spoken over it", "Word errors")
    normalize = EnglishTextNormalizer({})
    expected = [normalize(recording.text) for recording in recordings]
    with start_mesh(only="transcription", log_level="warning") as mesh:
        for echo_db in ECHO_LEVELS_DB:
            transcripts = []
            for seed, (line, (voice, _)) in enumerate(zip(lines(echo_db, len(recordings)), recordings, strict=True)):
                replies = replies_of(sets, seed, 2 + len(voice) // (SLOT_SECONDS * RATE))
                _, heard = run_call(line, replies, (SLOT_SECONDS, voice), seed)
                heard = soxr.resample(heard, rate_of(line.format, None), RATE)[SLOT_SECONDS * RATE :][: len(voice)]
                transcripts.append(normalize(mesh.transcribe(to_wav(heard), language="en", timestamps="").text))
            counts = jiwer.process_words(expected, transcripts)
            print_row("none" if np.isinf(echo_db) else echo_db, sum(map(len, counts.references)), f"{counts.wer:.0%}")


def false_keys(sets: SpeechSets) -> None:
    print_head("Speech at", "Seconds", "False keypad tones")
    speech = np.concatenate(
        [sound for group in (sets.finished, sets.interruptions) for s in group.values() for sound in s]
    )
    for rate in (G711_RATE, OUTPUT_RATE):
        keys: list[str] = []
        microphone = Microphone(keys.append)
        microphone.configure(rate, "")
        for second in np.array_split(soxr.resample(speech, RATE, rate), len(speech) // RATE):
            microphone.process(to_pcm(second))
        print_row(f"{rate} Hz", len(speech) // RATE, len(keys))


def cost(sets: SpeechSets) -> None:
    print_head("One microphone at 24 kHz", "CPU time, % of the audio's")
    speech = soxr.resample(np.concatenate(sets.finished["synthetic questions"]), RATE, OUTPUT_RATE)[: 20 * OUTPUT_RATE]
    room = NOISE_LEVEL * np.random.default_rng(0).standard_normal(len(speech))
    for name, noise_reduction, played, heard in [
        ("a silent line", "", b"", room),
        ("with noise_reduction", "near_field", b"", room),
        ("during a reply", "", to_pcm(speech), room),
        ("with its echo", "", to_pcm(speech), room + 0.1 * np.roll(speech, OUTPUT_RATE // 5)),
    ]:
        microphone = Microphone(lambda _: None)
        microphone.configure(OUTPUT_RATE, noise_reduction)
        microphone.on_played(played, OUTPUT_RATE)
        chunks = [to_pcm(chunk) for chunk in heard.reshape(-1, int(CHUNK_SECONDS * OUTPUT_RATE))]
        before = time.thread_time()
        for chunk in chunks:
            microphone.process(chunk)
        print_row(name, f"{100 * (time.thread_time() - before) / len(heard) * OUTPUT_RATE:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_set_options(parser)
    parser.add_argument("--calls", type=int, default=40, help="at each level of echo")
    parser.add_argument("--cost", action="store_true", help="also time the input path, which needs a quiet machine")
    arguments = parser.parse_args()
    sets = load_sets(arguments)
    echo(sets, arguments.calls)
    print()
    word_errors(sets, recordings_of(arguments.manifest, arguments.split))
    print()
    false_keys(sets)
    if arguments.cost:
        print()
        cost(sets)


if __name__ == "__main__":
    main()
