"""Kokoro against onnxruntime, on real weights."""

import asyncio
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from helpers import FLOAT32, KOKORO_VOICES, assert_same_audio, chain, samples_of
from padded_batches import assert_steps_need_no_host, graph_kernels, run_in_one_step, watch_batches
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.kokoro.phonemes import symbols_of
from voxmesh.models.kokoro.prosody import Prosody
from voxmesh.models.kokoro.silence import SampledSilence
from voxmesh.models.kokoro.talker import KokoroTalker
from voxmesh.models.kokoro.vocoder import FADE_SAMPLES, KokoroVocoder
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.stages.talker.clause_voice import Clause
from voxmesh.stages.vocoder.worker import VocoderWorker
from voxmesh.v1.types_pb2 import Options

GENERATOR = "/decoder/decoder/generator"
PROBES = [
    "/encoder/MatMul_1",
    "/encoder/Reshape",
    "/encoder/Reshape_1",
    f"{GENERATOR}/Squeeze",
    f"{GENERATOR}/Concat_3",
]


@cache
def files():
    return KokoroFiles([str(KOKORO_VOICES / "af_heart.bin")])


@pytest.fixture(scope="module")
def halves():
    kernels = choose_kernels("cpu", "auto")
    return KokoroTalker(files(), kernels), KokoroVocoder(files(), kernels)


@pytest.fixture(scope="module")
def exact():
    return KokoroTalker(files(), FLOAT32), KokoroVocoder(files(), FLOAT32)


@pytest.fixture(scope="module")
def graph_run():
    """The ids, the style, and the graph's samples, frames, pitch, energy, excitation and excitation spectrum."""
    model = onnx.load(files().file("onnx/model.onnx"))
    model.graph.output.extend(onnx.ValueInfoProto(name=f"{node}_output_0") for node in PROBES)
    ids = [files().vocabulary()[symbol] for symbol in "ɡˈʊd mˈɔɹnɪŋ."]
    style = files().styles("af_heart")[len(ids) - 1][None]
    inputs = {"input_ids": [[0, *ids, 0]], "style": style, "speed": np.ones(1, np.float32)}
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return ids, torch.tensor(style), [torch.tensor(output[0]) for output in outputs]


def random_utterance(frames, kept, pause_frames=0):
    rng = np.random.default_rng(frames)
    shapes = {"frames": (frames, 512), "curves": (frames, 2, 2), "style": (128,)}
    tensors = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors["curves"][:, 0] += 200
    return Chunk("prosody", tensors={**tensors, "kept": np.array([kept.start, kept.stop])}, pause_frames=pause_frames)


def snr(actual, expected):
    assert actual.shape == expected.shape
    return 10 * (expected.square().mean() / (actual - expected).square().mean()).log10()


@pytest.mark.parametrize(("is_exact", "decibels"), [(True, 80), (False, 40)], ids=["float32", "native"])
def test_both_halves_equal_the_graph(graph_run, halves, exact, monkeypatch, is_exact, decibels):
    """The excitation's phases are rounding noise wherever it is silent, so the decoder gets the graph's own."""
    talker, vocoder = exact if is_exact else halves
    ids, style, (samples, frames, pitch, energy, excitation, spectrum) = graph_run
    expected = Prosody(frames.T, pitch, energy)
    for actual, wanted in zip(run_to_end(talker.network(ids, style[:, 128:]))[0], expected, strict=True):
        assert snr(actual, wanted) > decibels
    source = vocoder.network.source
    assert snr(source.excitation(pitch), excitation) > 40
    ours = source(pitch).T
    assert snr(torch.polar(*ours.chunk(2)).real, torch.polar(*spectrum.chunk(2)).real) > 40
    monkeypatch.setattr(vocoder.network, "source", lambda _: spectrum.T)
    assert snr(run_to_end(vocoder.network(expected, style[:, :128], range(len(frames.T)))), samples) > decibels


def test_sampling_the_silence_keeps_the_level_and_the_spectrum_and_float32_does_without(halves, exact):
    voice = halves[0].load_voice("bm_lewis")
    [segment] = run_to_end(voice.synthesize("It is raining", Clause(voice, "", 0, 0)))
    tensors = segment.chunk.tensors
    start, end = tensors["kept"]
    num_frames = len(tensors["frames"])
    assert len(SampledSilence(tensors["curves"][:, 1].ravel(), range(start, end)).frames) < 0.9 * num_frames

    def decode(vocoder, start, end):
        chunk = Chunk("prosody", tensors={**tensors, "kept": np.array([start, end])})
        return torch.tensor(run_to_end(vocoder.decode_utterance(chunk)))[FADE_SAMPLES:-FADE_SAMPLES]

    sampled, expected = decode(halves[1], start, end), decode(exact[1], start, end)
    assert torch.equal(expected, decode(exact[1], 0, num_frames)[start * 600 :][: len(expected)])
    assert torch.equal(decode(halves[1], start, start + 9), sampled[: 9 * 600 - 2 * FADE_SAMPLES])
    window = torch.hann_window(1024)
    assert snr(*(torch.stft(x, 1024, window=window, return_complex=True).abs() for x in (sampled, expected))) > 25
    assert abs(20 * (sampled.std() / expected.std()).log10()) < 0.1


def test_the_sampled_frames_stand_for_all_frames_once():
    rng = np.random.default_rng(0)
    for _ in range(300):
        num_frames = int(rng.integers(2, 60))
        energy = np.where(rng.random(2 * num_frames) < rng.choice([0, 0.02, 0.5]), 5, -9)
        played = range(*sorted(rng.choice(num_frames + 1, 2, replace=False)))
        sample = SampledSilence(energy, played)
        rows = sample.select(torch.arange(3 * num_frames + 1))
        assert sample.weights(rows).sum() == 3 * num_frames + 1 and (rows.diff() > 0).all()
        assert sample.frames[list(sample.played)].tolist() == list(played)
        assert set(np.flatnonzero(energy > 0) // 2) <= set(sample.frames.tolist())


@pytest.mark.parametrize(
    ("language", "text", "symbols"),
    [
        ("en-us", "Joe chose water today.", "ʤˈO ʧˈOz wˈɔTəɹ tədˈA."),
        ("en-gb-x-rp", "Go there.", "ɡˌQ ðˈɛː."),
        ("en-us", "I know I'm right, and I like my idea.", "ˌI nˈO ˌIm ɹˈIt, ænd ˌI lˈIk mI Idˈiə."),
        ("es", "Mucho gusto.", "mˈuʧo ɣˈusto."),
        ("en-us", "[[kˈOkəɹO]].", "kˈOkəɹO."),
    ],
)
def test_phonemes_are_those_that_it_was_trained_on(language, text, symbols):
    assert symbols_of(text, language) == symbols


def test_voices_that_cannot_be_served_are_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="jf_alpha speaks Japanese"):
        KokoroFiles(["jf_alpha"])
    with pytest.raises(StartupError, match="did you mean af_heart"):
        KokoroFiles(["af_hart"])
    (tmp_path / "mine.bin").write_text("<html>")
    with pytest.raises(StartupError, match="not a Kokoro voice"):
        KokoroFiles([str(tmp_path / "mine.bin")]).styles("mine")
    assert next(iter(KokoroFiles(["bf_emma(2)+af_sky"]).languages.items())) == ("bf_emma(2)+af_sky", "en-gb-x-rp")


async def test_requests_together_equal_each_alone_and_start_and_end_with_their_sound(halves):
    talker, vocoder = halves
    async with chain(talker, VocoderWorker(vocoder, Settings())) as stages:

        async def say(voice, text="Hi there.", **options):
            return samples_of((await stages.run([Chunk("text", text)], Options(voice=voice, **options)))[0])

        voices = ["", "bm_george", "af_heart(1)+af_heart(3)", "af_heart+bm_george"]
        first, second, same, blend = await asyncio.gather(*map(say, voices))
        assert np.array_equal(first, same) and np.array_equal(second, await say("bm_george"))
        assert not np.array_equal(first, blend) and not np.array_equal(second, blend)
        for samples in (first, second):
            loud = np.flatnonzero(np.abs(samples) > 0.02) / 24000
            assert loud[0] < 0.15 and 0.2 < len(samples) / 24000 - loud[-1] < 0.55
        assert len(await say("", '<break time="1s"/>')) == 24000 and len(await say("", max_frames=7)) == 7 * 600
        assert len(await say("", "Hi there. 你好")) == len(first) < len(await say("", "Hi there. नमस्ते"))
        with pytest.raises(InvalidInput, match="Mandarin"):
            await say("zf_xiaoni")
        await stages.idle()


async def test_an_utterance_takes_many_steps_and_leaves_whole_whatever_the_chunk_settings(halves, monkeypatch):
    """`cpu:1` is the simulated accelerator, on which a stage may launch a step before the last one has ended."""
    monkeypatch.setattr("voxmesh.models.kokoro.vocoder.STEP_SECONDS", 0)
    _, vocoder = halves
    utterance = random_utterance(6, range(1, 5), pause_frames=2)
    tensors = utterance.tensors
    expected = run_to_end(vocoder.decode_utterance(utterance))
    inputs = [utterance, Chunk("pause"), Chunk("pause", pause_frames=3)]
    async with chain(VocoderWorker(vocoder, Settings(max_chunk_frames=2)), device="cpu:1") as stage:
        for chunks, _ in await asyncio.gather(stage.run(inputs), stage.run(inputs)):
            speech, pause = (chunk.tensors["samples"] for chunk in chunks)
            np.testing.assert_allclose(speech, expected, atol=1e-4)
            assert len(speech) == 6 * 600 and np.array_equal(pause, np.zeros(3 * 600))
        with pytest.raises(InvalidInput, match="no range of the frames"):
            await stage.run([Chunk("prosody", tensors={**tensors, "kept": np.array([1, 7])})])
        await stage.idle()


async def test_the_talker_in_padded_graphs_equals_each_request_alone(exact, monkeypatch):
    """The third text is longer than any graph."""
    monkeypatch.setattr("voxmesh.models.kokoro.prosody.GRAPH_PHONEMES", [20])
    monkeypatch.setattr("voxmesh.models.kokoro.prosody.GRAPH_FRAMES", [80])
    talker = KokoroTalker(files(), graph_kernels(monkeypatch, rows=3))
    batches = watch_batches(monkeypatch)
    texts = {
        "af_heart": "Good morning.",
        "bm_george": "No.",
        "af_heart+af_sky": "Extraordinarily complicated explanations.",
    }
    requests = [([Chunk("text", text)], Options(voice=voice)) for voice, text in texts.items()]
    together = await run_in_one_step(talker, requests)
    assert batches == [2, 2]
    async with chain(exact[0]) as stage:
        for request, chunks in zip(requests, together, strict=True):
            for chunk, alone in zip(chunks, (await stage.run(*request))[0], strict=True):
                for name, expected in alone.tensors.items():
                    np.testing.assert_allclose(chunk.tensors[name], expected, atol=1e-4 * np.abs(expected).max())


async def test_the_vocoder_in_padded_graphs_equals_each_request_alone(exact, monkeypatch):
    """One request fills its row up to the least padding, and the next one overflows."""
    monkeypatch.setattr("voxmesh.models.kokoro.istftnet.GRAPH_FRAMES", [5])
    vocoder = KokoroVocoder(files(), graph_kernels(monkeypatch, rows=3))
    batches = watch_batches(monkeypatch)
    full, overflowing, short = (random_utterance(frames, range(frames), 1) for frames in (3, 2, 1))
    overflowing.tensors["frames"][:] = 3e38
    requests = [([utterance], Options()) for utterance in (full, overflowing, short)]
    first, error, last = await run_in_one_step(VocoderWorker(vocoder, Settings()), requests)
    assert batches == [3] and "NaN" in str(error)
    for chunks, utterance in ((first, full), (last, short)):
        assert_same_audio(samples_of(chunks), run_to_end(exact[1].decode_utterance(utterance)))


def test_no_graph_needs_the_host(monkeypatch):
    assert_steps_need_no_host(
        monkeypatch, 3, lambda kernels: (KokoroTalker(files(), kernels), KokoroVocoder(files(), kernels))
    )
