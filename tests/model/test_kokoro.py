"""Kokoro against onnxruntime, on real weights."""

import asyncio
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from helpers import FLOAT32, KOKORO_VOICES, chain, samples_of
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.kokoro.files import KokoroFiles
from voxmesh.models.kokoro.phonemes import symbols_of
from voxmesh.models.kokoro.prosody import Prosody
from voxmesh.models.kokoro.talker import KokoroTalker
from voxmesh.models.kokoro.vocoder import KokoroVocoder
from voxmesh.runtime.time_slicing import run_to_end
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
def graph_run():
    """The ids, the style, and the graph's samples, frames, pitch, energy, excitation and excitation spectrum."""
    model = onnx.load(files().file("onnx/model.onnx"))
    model.graph.output.extend(onnx.ValueInfoProto(name=f"{node}_output_0") for node in PROBES)
    ids = [files().vocabulary()[symbol] for symbol in "ɡˈʊd mˈɔɹnɪŋ."]
    style = files().styles("af_heart")[len(ids) - 1][None]
    inputs = {"input_ids": [[0, *ids, 0]], "style": style, "speed": np.ones(1, np.float32)}
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return ids, torch.tensor(style), [torch.tensor(output[0]) for output in outputs]


def snr(actual, expected):
    assert actual.shape == expected.shape
    return 10 * (expected.square().mean() / (actual - expected).square().mean()).log10()


@pytest.mark.parametrize(("exact", "decibels"), [(True, 80), (False, 40)], ids=["float32", "native"])
def test_both_halves_equal_the_graph(graph_run, halves, monkeypatch, exact, decibels):
    """The excitation's phases are rounding noise wherever it is silent, so the decoder gets the graph's own."""
    talker, vocoder = (KokoroTalker(files(), FLOAT32), KokoroVocoder(files(), FLOAT32)) if exact else halves
    ids, style, (samples, frames, pitch, energy, excitation, spectrum) = graph_run
    expected = Prosody(frames.T, pitch, energy)
    for actual, wanted in zip(run_to_end(talker.network(ids, style[:, 128:]))[0], expected, strict=True):
        assert snr(actual, wanted) > decibels
    source = vocoder.network.source
    assert snr(source.excitation(pitch), excitation) > 40
    ours = source(pitch).T
    assert snr(torch.polar(*ours.chunk(2)).real, torch.polar(*spectrum.chunk(2)).real) > 40
    monkeypatch.setattr(vocoder.network, "source", lambda _: spectrum.T)
    assert snr(run_to_end(vocoder.network(expected, style[:, :128])), samples) > decibels


@pytest.mark.parametrize(
    ("language", "text", "symbols"),
    [
        ("en-us", "Joe chose water today.", "ʤˈO ʧˈOz wˈɔTəɹ tədˈA."),
        ("en-gb-x-rp", "Go there.", "ɡˌQ ðˈɛː."),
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
    rng = np.random.default_rng(0)
    shapes = {"frames": (6, 512), "curves": (6, 2, 2), "style": (128,)}
    tensors = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    utterance = Chunk("prosody", tensors={**tensors, "kept": np.array([1, 5])}, pause_frames=2)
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
