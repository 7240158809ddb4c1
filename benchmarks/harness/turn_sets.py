"""The speech of the callers in live.py. Sounds are float32 at RATE, and the texts are model-written."""

import argparse
import itertools
import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.recordings import RATE, LabelledClip, read_manifest, to_wav
from voxmesh import Client, start_mesh
from voxmesh.media.audio import decode_audio
from voxmesh.transcripts.speech_windows import quietest_moment
from voxmesh.v1.types_pb2 import Word
from voxmesh_services.bench.prompts import QUESTIONS

SPLITS = ("tuning", "test")  # No speaker or voice is in both.
PIPER_VOICES = ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"]  # the tuning set's
KOKORO_VOICES = ["af_sarah", "am_eric", "bf_isabella", "bm_lewis"]  # the test set's
NUM_QUESTIONS = 20
ALIGNER = "nvidia/parakeet-tdt-0.6b-v3"
PAUSE_SECONDS = (0.6, 1.2)
SENTENCE_SECONDS = 7  # A longer recording usually holds several sentences.
# The bar is where a caller might stop to think.
REQUESTS = """\
Book a table for | four people.
I would like to change my | delivery address.
Can you send the invoice to | my office in Leeds?
My account number is | five two nine one.
What is the weather like in | Lisbon tomorrow?
I tried to log in yesterday, but | the page would not load.
Please remind me to call | the dentist on Friday.
How long does it take to get from the | airport to the station?
I am looking for a | cheap flight to Madrid.
Could you tell me whether | the shop is open on Sunday?
We need two rooms and | a cot for the baby.
The parcel that I ordered last week | has still not arrived.
Set an alarm at | half past six.
I think that I was charged | twice for the same order.
Do you know if there are any | trains after midnight?
Move my appointment from Monday | to Thursday afternoon.
I wanted to ask about | your return policy.
Play something by | the Beatles.
The light on my router keeps | blinking red.
Is it possible to | pay by card?""".splitlines()
ACKNOWLEDGEMENTS = [
    "Okay.",
    "Yeah.",
    "Right.",
    "I see.",
    "Sure.",
    "Got it.",
    "Yes.",
    "All right.",
    "Uh-huh.",
    "Mm-hmm.",
]
SHORT_TURNS = [
    *("Hello.", "Thank you.", "Yes, please.", "No, thanks.", "Good morning.", "Tell me a joke.", "What time is it?"),
    *("Who are you?", "Cancel my order.", "I need help.", "Turn it off.", "That is all.", "How much?", "Goodbye."),
]
INTERRUPTIONS = [
    *("Stop.", "Wait.", "No.", "Hold on.", "Excuse me.", "No, that is not what I meant."),
    *("Can you repeat that?", "Actually, I have another question.", "What about tomorrow?", "Sorry, say that again."),
]


@dataclass
class PausedSentence:
    before: np.ndarray
    pause: np.ndarray
    after: np.ndarray


@dataclass
class SpeechSets:
    finished: dict[str, list[np.ndarray]]
    paused: dict[str, list[PausedSentence]]
    harmless: dict[str, list[np.ndarray]]
    interruptions: dict[str, list[np.ndarray]]


def trimmed(samples: np.ndarray) -> np.ndarray:
    """Keep the samples from the first to the last 10 ms that are within 30 dB of the loudest."""
    step = RATE // 100
    levels = samples[: len(samples) // step * step].reshape(-1, step).std(1)
    loud = np.flatnonzero(levels >= 0.03 * levels.max())
    return samples[loud[0] * step : (loud[-1] + 1) * step]


def synthesize(voices: Sequence[str], texts: Sequence[str], seed: int) -> list[np.ndarray]:
    """The voices take turns."""
    sounds = []
    with start_mesh(only="speech", voice=list(voices), log_level="warning") as mesh:
        for index, (text, voice) in enumerate(zip(texts, itertools.cycle(voices))):
            events = mesh.speak(text, voice=Path(voice).stem, seed=seed + index, sample_rate=RATE, batch=True)
            pcm = np.frombuffer(b"".join(event.audio for event in events), "<i2")
            sounds.append(trimmed(pcm.astype(np.float32) / 32768))
    return sounds


def room_tone(samples: np.ndarray) -> np.ndarray:
    """Return the recording's quietest tenth of a second and then its reverse, which loops without a click."""
    middle = quietest_moment(np.square(samples), RATE // 10)
    tone = samples[middle - RATE // 20 : middle + RATE // 20]
    return np.concatenate([tone, tone[::-1]])


def words_of(aligner: Client, samples: np.ndarray) -> list[Word]:
    segments = aligner.transcribe(to_wav(samples), timestamps="word").segments
    return [word for segment in segments for word in segment.words]


def with_pauses(
    samples: np.ndarray, words: Sequence[Word], tone: np.ndarray, rng: np.random.Generator
) -> list[PausedSentence]:
    """Return two versions, each with a pause at a random word boundary inside a sentence, after the second word."""
    pairs = [(word, following) for word, following in itertools.pairwise(words[1:]) if word.text[-1] not in ".?!"]
    fade = np.linspace(0, 1, RATE // 100, dtype=np.float32)
    cases = []
    for index in rng.permutation(len(pairs))[:2]:
        word, following = pairs[index]
        start = int(((word.end_seconds + following.start_seconds) / 2 - 0.08) * RATE)
        cut = start + quietest_moment(np.square(samples[start : start + int(0.16 * RATE)]), RATE // 50)
        before = samples[:cut].copy()
        after = samples[cut:].copy()
        before[-len(fade) :] *= fade[::-1]
        after[: len(fade)] *= fade
        cases.append(PausedSentence(before, np.resize(tone, int(rng.uniform(*PAUSE_SECONDS) * RATE)), after))
    return cases


def recordings_of(manifest: Path, split: str) -> list[LabelledClip]:
    """A file's speaker is its name up to the first dash. In the order of their names, speakers alternate between sets.

    A recording that repeats the words of an earlier one is taken for a noisy copy of it, and is left out.
    """
    speaker_of: dict[str, str] = {}
    for entry in map(json.loads, manifest.read_text().splitlines()):
        if entry["text"] and entry["language"] == "en":
            speaker_of.setdefault(entry["text"], Path(entry["file"]).stem.partition("-")[0])
    speakers = sorted(set(speaker_of.values()))[SPLITS.index(split) :: 2]
    return [clip for clip in read_manifest(manifest) if speaker_of.pop(clip.text, None) in speakers]


def make_sets(manifest: Path, split: str, kokoro_folder: Path | None, noises: Sequence[Path]) -> SpeechSets:
    seed = SPLITS.index(split)
    rng = np.random.default_rng(seed)
    kokoro_voices = [str(kokoro_folder / f"{name}.bin") if kokoro_folder else name for name in KOKORO_VOICES]
    voices = kokoro_voices if split == "test" else PIPER_VOICES
    texts = {
        "questions": list(QUESTIONS[seed::2][:NUM_QUESTIONS]),
        "requests": [text.replace("| ", "") for text in REQUESTS[seed::2]],
        "short turns": SHORT_TURNS[seed::2],
        "acknowledgements": [text for text in ACKNOWLEDGEMENTS for _ in voices],
        "interruptions": [text for text in INTERRUPTIONS for _ in range(2)],
    }
    sounds = iter(synthesize(voices, [text for group in texts.values() for text in group], seed))
    spoken = {name: list(itertools.islice(sounds, len(group))) for name, group in texts.items()}
    recorded = []
    silence = np.zeros(1, np.float32)
    paused: dict[str, list[PausedSentence]] = {"recordings": [], "synthetic": []}
    with start_mesh(only="transcription", ears=ALIGNER, log_level="warning") as aligner:
        for samples, _ in recordings_of(manifest, split):
            words = words_of(aligner, samples)
            recorded.append(trimmed(samples[int(words[0].start_seconds * RATE) : int(words[-1].end_seconds * RATE)]))
            paused["recordings"] += with_pauses(samples, words, room_tone(samples), rng)
        for samples in spoken["requests"]:
            paused["synthetic"] += with_pauses(samples, words_of(aligner, samples), silence, rng)
    finished = {
        "synthetic questions": spoken["questions"],
        "synthetic requests and short turns": spoken["requests"] + spoken["short turns"],
        "recordings": [clip for clip in recorded if len(clip) < SENTENCE_SECONDS * RATE],
    }
    harmless = {"acknowledgements": spoken["acknowledgements"]}
    if noises:
        harmless["noises"] = [trimmed(decode_audio(path.read_bytes(), RATE))[: 3 * RATE] for path in noises]
    return SpeechSets(finished, paused, harmless, {"synthetic": spoken["interruptions"], "recordings": recorded})


def add_set_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--manifest", type=Path, help="JSON lines with file, text and language")
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--noises", type=Path, nargs="*", default=[], help="recordings without speech")
    parser.add_argument("--kokoro-voices", type=Path, help="a folder of them; by default they come from the hub")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the sets, which take minutes to make")


def load_sets(arguments: argparse.Namespace) -> SpeechSets:
    path = arguments.cache and arguments.cache / f"{arguments.split}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    sets = make_sets(arguments.manifest, arguments.split, arguments.kokoro_voices, arguments.noises)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(sets))
    return sets
