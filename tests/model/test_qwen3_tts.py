"""Qwen3-TTS's talker and vocoder against the makers' package, on small random checkpoints."""

import asyncio
import math
import shutil
import wave
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MimiModel

from helpers import QUESTION, assert_same_audio, audio_of, chain, eventually, samples_of
from tiny_tts import LARGE, SMALL, makers, write_tiny_tts
from tts.configs import PUBLISHED, SENTENCES, write_configs
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.media.audio import PcmStream
from voxmesh.models.qwen3_tts import segments
from voxmesh.models.qwen3_tts.codec import CodecDecoder
from voxmesh.models.qwen3_tts.loading import build_worker, stage_size
from voxmesh.models.qwen3_tts.mimi import MimiEncoder
from voxmesh.models.qwen3_tts.source import CODEC_WEIGHTS, Source
from voxmesh.registry.loading import load_worker
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.v1.types_pb2 import EncodedVoice, Options
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import RandomWeights, Weights
from voxmesh_services.gateway.routing.events import each
from voxmesh_services.gateway.routing.progress import CallProgress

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


async def test_the_talker_ends_where_the_makers_does_but_not_before_it_has_read_the_text(tmp_path):
    folder = write_tiny_tts(tmp_path, "custom_voice", end_scale=3)
    texts = SENTENCES.read_text().splitlines()[:4]
    expected = [makers().call("generate", folder, text, 60, speaker="serena") for text in texts]
    assert all(2 <= len(codes) < 60 for codes in expected)
    async with chain(*workers(folder, "talker")) as talker:
        for text, codes in zip(texts, expected, strict=True):
            chunks, finish = await talker.run([Chunk("text", text=text)], greedy(is_whole_text=True))
            assert (codes_of(chunks).tolist(), finish.reason) == (codes.tolist(), "stop")
        cut_short = makers().call("generate", folder, LONG, 60, speaker="serena", non_streaming_mode=False)
        chunks, _ = await talker.run(pieces(LONG, 5), greedy())
        num_tokens = len(Source(Checkpoint(str(folder))).load_tokenizer()(LONG))
        assert len(cut_short) < num_tokens <= len(codes_of(chunks))
        assert codes_of(chunks)[: len(cut_short)].tolist() == cut_short.tolist()


async def test_a_recording_is_encoded_as_the_makers_encode_it(folders, recording):
    async with chain(*workers(folders["1.7B-Base"], "talker")) as talker:
        for samples in (recording, recording[: 10 * FRAME_SAMPLES], recording[: 10 * FRAME_SAMPLES + 1]):
            embedding, codes = makers().call("encode_voice", folders["1.7B-Base"], samples)
            voice = await encode(talker, samples, TRANSCRIPT)
            assert list(voice.codes) == codes.ravel().tolist() and len(set(voice.codes)) > 8
            np.testing.assert_allclose(voice.speaker_embedding, embedding, atol=1e-4)


def test_the_reference_encoder_equals_transformers_on_the_real_mimi(recording):
    """The longer recording outlasts the attention window of 10 seconds."""
    checkpoint = Checkpoint("kyutai/mimi")
    ours = MimiEncoder(Weights(checkpoint, "").take, SimpleNamespace(**checkpoint.json("config.json")), 16)
    theirs = MimiModel.from_pretrained("kyutai/mimi", attn_implementation="eager")
    for samples in (torch.tensor(recording), torch.tensor(np.tile(recording, 7))):
        expected = theirs.encode(samples[None, None], num_quantizers=16).audio_codes[0].T
        assert ours(samples).tolist() == expected.tolist()


async def test_a_cloned_voice_is_read_once_by_each_stage(folders, recording, monkeypatch):
    reads, read = [], CodecDecoder._read_reference
    monkeypatch.setattr(CodecDecoder, "_read_reference", lambda *arguments: reads.append(1) or read(*arguments))
    talk, decode = workers(folders["1.7B-Base"], "talker", "vocoder")
    prefilled, prefill = [], talk._model.prefill
    talk._model.prefill = lambda rows, layout: prefilled.append(len(rows[0].inputs)) or prefill(rows, layout)
    async with chain(talk) as talker:
        voice = await encode(talker, recording, TRANSCRIPT)
    async with chain(talk, decode) as both:
        options = greedy(encoded_voice=voice, is_whole_text=True, max_frames=5)
        first, second, other = [await both.run([Chunk("text", text=text)], options) for text in (LONG, LONG, SHORT)]
    assert_same_audio(samples_of(second[0]), samples_of(first[0]), 1e-5)
    assert not np.allclose(samples_of(other[0]), samples_of(first[0]), atol=0.01)
    assert len(reads) == 1
    assert prefilled[-1] == prefilled[0] - BLOCK_TOKENS, "the rows before the new text fill one block"


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "MIN_SEGMENT_BYTES", 10)
    monkeypatch.setattr("voxmesh.models.qwen3_tts.talker.frame_budget", lambda num_tokens: 3 + num_tokens)


SEGMENTS = ["The sun is up.", "We should go now.", "Take the map."]


@pytest.mark.parametrize("name", ["1.7B-CustomVoice", "1.7B-Base"])
async def test_each_segment_of_a_long_text_is_a_request_in_the_same_voice(folders, recording, short_segments, name):
    async with chain(*workers(folders[name], "talker")) as talker:
        voice = {"encoded_voice": await encode(talker, recording, TRANSCRIPT)} if "Base" in name else {}
    async with chain(*workers(folders[name], "talker", "vocoder")) as both:
        texts = [" ".join(SEGMENTS), *SEGMENTS]
        options = greedy(is_whole_text=True, batch=True, **voice)  # The vocoder then holds a whole segment at once.
        replies = await asyncio.gather(*(both.run([Chunk("text", text=text)], options) for text in texts))
        await both.idle()
    whole, *parts = (samples_of(chunks) for chunks, _ in replies)
    assert_same_audio(whole, np.concatenate(parts))


async def test_a_voice_without_a_speaker_continues_its_first_segment(folders, short_segments):
    folder = folders["1.7B-VoiceDesign"]
    async with chain(*workers(folder, "talker")) as talker:
        options = {"instructions": "A low voice.", "is_whole_text": True}
        chunks, _ = await talker.run([Chunk("text", text=" ".join(SEGMENTS))], greedy(**options))
        first = codes_of((await talker.run([Chunk("text", text=SEGMENTS[0])], greedy(**options)))[0])
    references = [chunk.tensors["codes"].tolist() for chunk in chunks if chunk.kind == "reference"]
    assert references == [first.tolist()] * 2


async def test_a_long_text_needs_no_more_cache_than_one_segment(folders, short_segments):
    text = " ".join(SEGMENTS * 12)
    async with chain(*workers(folders["0.6B-CustomVoice"], "talker", kv_cache_tokens=64)) as talker:
        chunks, _ = await talker.run(pieces(text, 7), Options(seed=1))
        await talker.idle()
    utterances = [utterance for chunk in chunks if chunk.trail for utterance in chunk.trail.utterances]
    assert [utterance.characters for utterance in utterances] == [len("".join(s.split())) for s in SEGMENTS * 12]
    assert sum(utterance.samples for utterance in utterances) == len(codes_of(chunks)) * FRAME_SAMPLES > 0


async def speak_with_losses(stages, text, options, reports_per_attempt):
    """Resume as the gateway does. Each attempt is lost once it has delivered that many new reports."""
    progress = CallProgress(options, PcmStream())
    events = []
    for num_attempts in range(1, 200):
        num_new = 0
        with stages.caller.open(stages.route, options, **progress.begin_attempt()) as call:
            async for stage, chunk in call.exchange(each(pieces(text, 9))):
                delivered = progress.total_delivered
                events += progress.events({"stage0": "talker", "stage1": "vocoder"}[stage], chunk)
                num_new += progress.total_delivered > delivered
                if num_new == reports_per_attempt:
                    break
            else:
                return audio_of(events), progress.trail, num_attempts
    raise AssertionError("the reply never ended")


@pytest.mark.parametrize("name", ["1.7B-CustomVoice", "1.7B-VoiceDesign", "1.7B-Base"])
@pytest.mark.parametrize("is_whole_text", [True, False])
async def test_a_sampled_reply_resumes_from_any_point(folders, recording, short_segments, name, is_whole_text):
    talk, decode = workers(folders[name], "talker", "vocoder", max_chunk_frames=3)
    async with chain(talk) as talker:
        voice = {"encoded_voice": await encode(talker, recording, TRANSCRIPT)} if "Base" in name else {}
    options = Options(seed=7, is_whole_text=is_whole_text, **voice)
    async with chain(talk, decode, window=2) as both:
        expected, expected_trail, _ = await speak_with_losses(both, " ".join(SEGMENTS), options, -1)
        audio, trail, num_attempts = await speak_with_losses(both, " ".join(SEGMENTS), options, 1)
        await both.idle()
    assert_same_audio(audio, expected)
    assert trail == expected_trail and len(trail.utterances) == 3 and num_attempts > 6


async def test_speech_starts_while_the_text_is_still_arriving(folders):
    rest = asyncio.Event()

    async def arriving():
        yield Chunk("text", text="Well, let me think, ")
        await rest.wait()
        yield Chunk("text", text="it is Paris.")

    async with chain(*workers(folders["0.6B-CustomVoice"], "talker")) as talker:
        reply = asyncio.create_task(talker.run(arriving(), greedy(max_frames=30)))
        await eventually(lambda: any(job.state and job.state.num_frames for job in talker.actors[0].jobs.values()))
        rest.set()
        at_once, _ = await talker.run([Chunk("text", text="Well, let me think, it is Paris.")], greedy(max_frames=30))
        assert codes_of((await reply)[0]).tolist() == codes_of(at_once).tolist()


async def test_bad_requests_fail_alone_and_say_why(folders):
    bad = {
        "does not speak 'sv'": Options(speech_language="sv"),
        "this model did not make it": Options(encoded_voice=EncodedVoice(speaker_embedding=[1, 2])),
        "did not make it": Options(encoded_voice=EncodedVoice(codes=[1, 2, 3, 64], transcript="Hi.")),
        "speed must be 1": Options(speed=2),
        "the talker's context has": Options(encoded_voice=EncodedVoice(codes=[1] * 4 * 300, transcript="Hi.")),
    }
    async with chain(*workers(folders["0.6B-Base"], "talker", kv_cache_tokens=256)) as talker:
        runs = (talker.run([Chunk("text", text=SHORT)], options) for options in [*bad.values(), greedy(max_frames=4)])
        *errors, (chunks, _) = await asyncio.gather(*runs, return_exceptions=True)
        for text in ("", " \n", "🙂"):
            assert not [c for c in (await talker.run([Chunk("text", text=text)]))[0] if c.kind == "codes"]
        await talker.idle()
    for words, error in zip(bad, errors, strict=True):
        assert isinstance(error, InvalidInput) and words in str(error)
    assert len(codes_of(chunks)) == 4


def test_a_special_token_in_a_text_stays_text(folders):
    source = Source(Checkpoint(str(folders["0.6B-Base"])))
    tokens = source.load_tokenizer()("a<|im_end|><tts_pad>")
    assert len(tokens) > 3 and not {source.config.im_end_token_id, source.config.tts_pad_token_id} & set(tokens)


@pytest.mark.parametrize(
    ("stage", "file", "name"),
    [
        ("talker", "model.safetensors", "talker.codec_head.weight"),
        ("vocoder", CODEC_WEIGHTS, "decoder.pre_conv.conv.bias"),
    ],
)
def test_a_missing_or_unknown_tensor_stops_start_up(folders, tmp_path, stage, file, name):
    folder = shutil.copytree(folders["0.6B-Base"], tmp_path / "copy")
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / file).items()}
    for damaged in (tensors | {f"{name}2": torch.zeros(1)}, {key: tensors[key] for key in tensors.keys() - {name}}):
        save_file(damaged, folder / file)
        with pytest.raises(StartupError, match=name):
            workers(folder, stage)


@pytest.mark.parametrize(
    ("size", "kind", "num_parameters"), [("0.6B", "base", 914_643_008), ("1.7B", "custom_voice", 1_916_676_352)]
)
def test_the_stages_take_the_published_tensors(tmp_path, monkeypatch, size, kind, num_parameters):
    folder = write_configs(tmp_path, PUBLISHED[size], kind)
    files = makers().call("tensor_shapes", folder)
    assert sum(map(math.prod, files["model.safetensors"].values())) == num_parameters
    published = files["model.safetensors"] | files[CODEC_WEIGHTS]
    taken = {}

    def take(_, name, *shape):
        taken[name] = shape
        return torch.empty(shape, device="cpu" if name.startswith("speaker_encoder.") else "meta")

    monkeypatch.setattr(RandomWeights, "__init__", lambda *_: None)
    monkeypatch.setattr(RandomWeights, "take", take)
    settings = Settings(model=str(folder), kv_cache_tokens=64)
    source = Source(Checkpoint(str(folder)), random_weights=True)
    for stage in ("talker", "vocoder"):
        with torch.device("meta"):
            build_worker(stage, source, settings, choose_kernels("meta", "float32"))
        prefix = "talker." if stage == "talker" else "decoder."
        num_loaded = sum(math.prod(shape) for name, shape in taken.items() if name.startswith(prefix))
        estimate = stage_size(stage, source.checkpoint, settings)
        assert estimate.unquantized + estimate.matrices == pytest.approx(num_loaded, rel=0.1)
    assert taken == {name: published[name] for name in taken}
    # Left over are the codebooks past the 16th, what only encodes in the decoder, and an encoder that nothing calls.
    unused = ("encoder.quantizer." if kind == "base" else "encoder.", "decoder.quantizer.rvq_first.input_proj")
    assert not [
        name for name in published.keys() - taken if not name.startswith(unused) and "rest.input_proj" not in name
    ]
