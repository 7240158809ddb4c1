"""Qwen3-TTS's talker and vocoder against the makers' package, on small random checkpoints."""

import asyncio
import wave
from dataclasses import dataclass, field

import numpy as np
import pytest

from helpers import QUESTION, assert_same_audio, chain, samples_of
from tiny_tts import LARGE, SMALL, makers, write_tiny_tts
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.registry.loading import load_worker
from voxmesh.v1.types_pb2 import EncodedVoice, Options

FRAME_SAMPLES = 1920
SHORT = "Good morning."
LONG = "The ferry leaves at 9:30, and it won't wait. Bring a coat, since the wind is cold. 你好，世界。"
TRANSCRIPT = "What is the capital of France?"
CHECKPOINTS = {
    "1.7B-CustomVoice": ("custom_voice", LARGE),
    "0.6B-CustomVoice": ("custom_voice", SMALL),
    "1.7B-VoiceDesign": ("voice_design", LARGE),
    "1.7B-Base": ("base", LARGE),
    "0.6B-Base": ("base", SMALL),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_tiny_tts(tmp_path_factory.mktemp("tts"), kind, sizes, end_scale=0)
        for name, (kind, sizes) in CHECKPOINTS.items()
    }


@pytest.fixture(scope="module")
def recording():
    with wave.open(str(QUESTION)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def workers(folder, *stages, **settings):
    defaults = {"model": str(folder), "dtype": "float32", "device": "cpu", "kv_cache_tokens": 8192}
    return [load_worker(stage, Settings(**defaults | settings))[0] for stage in stages]


def greedy(**options):
    return Options(talker={"temperature": 0}, **options)


def pieces(text, size):
    return [Chunk("text", text=text[start : start + size]) for start in range(0, len(text), size)]


def codes_of(chunks):
    return np.concatenate([chunk.tensors["codes"] for chunk in chunks if chunk.kind == "codes"])


async def encode(talker, samples, transcript=""):
    """Without a transcript, the voice is cloned from its embedding alone."""
    [chunk], _ = await talker.run([Chunk("voice_sample", tensors={"samples": samples})])
    codes = chunk.tensors["codes"].ravel() if transcript else []
    return EncodedVoice(speaker_embedding=chunk.tensors["speaker_embedding"], codes=codes, transcript=transcript)


@dataclass
class Mode:
    """A request in our terms and in the makers'."""

    text: str
    ours: dict = field(default_factory=dict)
    theirs: dict = field(default_factory=dict)
    is_streamed: bool = False
    transcript: str | None = None  # A Base checkpoint clones the recording if this is set.


def modes_of(kind):
    if kind == "base":
        return [
            Mode(SHORT, transcript=""),
            Mode(LONG, {"speech_language": "de"}, {"language": "German"}, is_streamed=True, transcript=""),
            Mode(SHORT, transcript=TRANSCRIPT),  # The text ends within the reference's frames.
            Mode(LONG, {"speech_language": "en"}, {"language": "English"}, transcript=TRANSCRIPT),
            Mode(LONG.replace(".", ","), is_streamed=True, transcript=TRANSCRIPT),
        ]
    instructed = {"instructions": "Speak slowly, and smile."}, {"instruct": "Speak slowly, and smile."}
    if kind == "voice_design":
        return [
            Mode(LONG, *instructed),
            Mode(LONG, *instructed, is_streamed=True),
            Mode(SHORT, {"speech_language": "fr"}, {"language": "French", "instruct": ""}),
        ]
    return [
        Mode(SHORT, {}, {"speaker": "serena"}),
        Mode(LONG, {"voice": "ryan", "speech_language": "en"}, {"speaker": "Ryan", "language": "English"}),
        Mode(LONG, {"voice": "ryan"}, {"speaker": "ryan"}, is_streamed=True),
        Mode(LONG, instructed[0], instructed[1] | {"speaker": "serena"}),
        Mode(SHORT, {"voice": "eric"}, {"speaker": "eric"}),  # This speaker has a dialect.
        Mode(SHORT, {"voice": "eric", "speech_language": "zh"}, {"speaker": "eric", "language": "Chinese"}),
        Mode(SHORT, {"voice": "eric", "speech_language": "de"}, {"speaker": "eric", "language": "German"}),
    ]


def expected_speech(folder, mode, recording, num_frames):
    """Return the makers' codes and audio, without those of a reference."""
    request = mode.theirs | ({"non_streaming_mode": False} if mode.is_streamed else {})
    if mode.transcript is not None:
        request |= {"ref_audio": (recording, 24_000), "ref_text": mode.transcript}
        request["x_vector_only_mode"] = not mode.transcript
    codes = makers().call("generate", folder, mode.text, num_frames, **request)
    skipped = -(-len(recording) // FRAME_SAMPLES) if mode.transcript else 0
    return codes[skipped:], makers().call("decode", folder, codes)[skipped * FRAME_SAMPLES :]


async def request_of(talker, mode, recording, num_frames):
    voice = {} if mode.transcript is None else {"encoded_voice": await encode(talker, recording, mode.transcript)}
    options = greedy(max_frames=num_frames, is_whole_text=not mode.is_streamed, **mode.ours, **voice)
    return pieces(mode.text, 3 if mode.is_streamed else len(mode.text)), options


@pytest.mark.parametrize("name", CHECKPOINTS)
async def test_every_mode_equals_the_makers_alone_and_in_one_batch(folders, recording, name):
    folder, modes = folders[name], modes_of(CHECKPOINTS[name][0])
    lengths = [14 + index for index in range(len(modes))]
    lengths[1] = 70  # This one outlasts its text.
    expected = [expected_speech(folder, mode, recording, length) for mode, length in zip(modes, lengths, strict=True)]
    assert len({codes[:14].tobytes() for codes, _ in expected}) >= len(modes) - 1, "the modes differ"
    async with (
        chain(*workers(folder, "talker", max_batch_tokens=32)) as talker,
        chain(*workers(folder, "talker", "vocoder")) as both,
    ):
        requests = [await request_of(talker, m, recording, length) for m, length in zip(modes, lengths, strict=True)]
        for stages in (talker, both):
            together = await asyncio.gather(*(stages.run(*request) for request in requests))
            alone = [await stages.run(*request) for request in requests]
            for (chunks, _), (codes, audio) in zip(together + alone, expected * 2, strict=True):
                if stages is talker:
                    assert codes_of(chunks).tolist() == codes.tolist()
                else:
                    assert_same_audio(samples_of(chunks), audio)
            assert stages.actors[0].steps.largest_batch > 1
            await stages.idle()
