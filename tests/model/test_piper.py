"""Piper's talker and vocoder against onnxruntime, on real weights."""

import asyncio
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from helpers import FLOAT32, VOICES, assert_same_audio, chain, samples_of
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput
from voxmesh.kernels import choose_kernels
from voxmesh.models.piper.hifigan import HifiGan
from voxmesh.models.piper.phonemes import phoneme_ids
from voxmesh.models.piper.talker import PiperTalker, PiperVoice
from voxmesh.models.piper.vits import Vits
from voxmesh.models.piper.vocoder import PiperVocoder
from voxmesh.models.piper.voice import Voice, locate
from voxmesh.runtime.resumable import run_to_end
from voxmesh.stages.clause_talker import Clause
from voxmesh.stages.vocoder import VocoderWorker
from voxmesh.v1.types_pb2 import Options

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away."


def session_of(name, cut):
    """The voice's graph, with the outputs of the nodes that `cut` selects turned into inputs."""
    model = onnx.load(locate(name)[0])
    outputs = []
    for node in [node for node in model.graph.node if cut(model.graph, node)]:
        model.graph.node.remove(node)
        model.graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None))
        outputs.append(node.output[0])
    [latents] = [node.input[0] for node in model.graph.node if "dec.conv_pre.weight" in node.input]
    if latents not in outputs:
        model.graph.output.append(onnx.helper.make_tensor_value_info(latents, onnx.TensorProto.FLOAT, None))
    return onnxruntime.InferenceSession(model.SerializeToString()), outputs


@cache
def decoder_of(name):
    def feeds_decoder(graph, node):
        return node.op_type == "Mul" and any(
            n.input[:2] == [node.output[0], "dec.conv_pre.weight"] for n in graph.node if n.op_type == "Conv"
        )

    return session_of(name, feeds_decoder)


def whole_decode(name, latents):
    session, [input_name] = decoder_of(name)
    unused = {"input": np.ones((1, 1), int), "input_lengths": np.ones(1, int), "scales": np.ones(3, "f4")}
    return session.run(["output"], unused | {input_name: latents.T[None]})[0].ravel()


def random_latents(frames, seed=0):
    return np.random.default_rng(seed).standard_normal((frames, 192), np.float32)


def pieces(latents, size):
    return [Chunk("latents", tensors={"latents": latents[at : at + size]}) for at in range(0, len(latents), size)]


@pytest.fixture(scope="module")
def vocoder():
    return VocoderWorker(PiperVocoder(VOICES, FLOAT32), Settings())


@pytest.mark.parametrize("name", VOICES)
def test_the_talker_equals_the_graph_given_the_same_noise(name):
    voice, noises = Voice(name), []
    ids = phoneme_ids(TEXT, voice.config)

    def noise(*shape):
        noises.append(torch.randn(shape, generator=torch.Generator().manual_seed(1)))
        return noises[-1]

    latents = run_to_end(Vits(voice, FLOAT32)(ids, noise, noise)).numpy()
    session, names = session_of(name, lambda _, node: node.op_type == "RandomNormalLike")
    scales = np.array([voice.config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")], "f4")
    feeds = {name: values.T[None].numpy() for name, values in zip(names, noises, strict=True)}
    _, expected = session.run(None, feeds | {"input": [ids], "input_lengths": [len(ids)], "scales": scales})
    np.testing.assert_allclose(latents, expected[0].T, atol=1e-3)


async def test_any_chunking_and_length_gives_the_samples_of_a_whole_decode(vocoder):
    """Laws 1 and 2, with two voices in the same batches."""
    cases = [(300, size) for size in (1, 7, 25, 300)]
    cases += [(frames, 5) for frames in (1, 2, 11, 31, 32, 33, 42, 43, 44, 95, 96, 97, 107, 108)]
    async with chain(vocoder) as stage:

        async def check(index, frames, size):
            voice, latents = VOICES[index % 2], random_latents(frames, index)
            chunks, _ = await stage.run(pieces(latents, size), Options(voice=voice))
            return samples_of(chunks), voice, latents

        for samples, voice, latents in await asyncio.gather(*(check(i, *case) for i, case in enumerate(cases))):
            assert_same_audio(samples, whole_decode(voice, latents))
        assert stage.actors[0].largest_batch > 2
        await stage.idle()


async def test_chunks_start_small_and_grow_and_utterances_are_decoded_apart(vocoder):
    parts = [random_latents(400), random_latents(20, 1)]
    async with chain(vocoder) as stage:
        chunks, _ = await stage.run([Chunk("latents", tensors={"latents": part}, boundary=True) for part in parts])
        with pytest.raises(InvalidInput, match="field 'latents', dimension 'channels': expected 192, got 5"):
            await stage.run(pieces(np.zeros((9, 5), "f4"), 9))
    assert [len(chunk.tensors["samples"]) // 256 for chunk in chunks] == [32, 64, 128, 128, 48, 20]
    assert_same_audio(samples_of(chunks), np.concatenate([whole_decode(VOICES[0], part) for part in parts]))


async def test_a_high_quality_voice_with_its_deeper_blocks():
    name, latents = "en_GB-cori-high", random_latents(70)
    async with chain(VocoderWorker(PiperVocoder([name], FLOAT32), Settings())) as stage:
        chunks, _ = await stage.run(pieces(latents, 7))
    assert_same_audio(samples_of(chunks), whole_decode(name, latents))


def test_the_vocoder_runs_on_the_chosen_device():
    model = HifiGan(Voice(VOICES[0]), choose_kernels("meta", "auto"))
    assert model(random_latents(40), range(9)).is_meta


@pytest.mark.parametrize("name", [VOICES[0], "en_GB-cori-high"])
def test_the_native_kernels_keep_the_error_50_db_under_the_speech(name):
    voice, kernels = Voice(name), choose_kernels("cpu", "auto")
    exact, rounded = (
        run_to_end(Clause(PiperVoice(voice, own), "Good morning.", 0, 0).latents()) for own in (FLOAT32, kernels)
    )
    decoder, frames = HifiGan(voice, kernels), len(rounded)
    samples = np.concatenate([decoder.decode(exact, range(at, min(at + 32, frames))) for at in range(0, frames, 32)])
    for actual, expected in ((rounded, exact), (samples, whole_decode(name, exact))):
        assert 10 * np.log10(expected.var() / np.square(actual - expected).mean()) > 50


async def test_on_the_native_kernels_the_samples_are_the_same_bytes_however_they_are_asked_for():
    latents = random_latents(300)
    async with chain(VocoderWorker(PiperVocoder(VOICES[:1], choose_kernels("cpu", "auto")), Settings())) as stage:
        ways = [(300, Options()), (7, Options()), (50, Options(batch=True))]
        first, *others = await asyncio.gather(*(stage.run(pieces(latents, size), options) for size, options in ways))
    for chunks, _ in others:
        assert np.array_equal(samples_of(chunks), samples_of(first[0]))


async def test_slow_text_gives_the_same_audio_and_holds_nobody_up(vocoder):
    options, resume = Options(seed=3), asyncio.Event()

    async def trickle():
        for index, character in enumerate(TEXT):
            if index == 50:
                await resume.wait()
            yield Chunk("text", character)

    async with chain(PiperTalker(VOICES[:1], FLOAT32), vocoder) as stages:
        slow = asyncio.create_task(stages.run(trickle(), options))
        whole, _ = await stages.run([Chunk("text", TEXT)], options)
        resume.set()
        assert_same_audio(samples_of((await slow)[0]), samples_of(whole))
        capped, _ = await stages.run([Chunk("text", TEXT)] * 40, Options(seed=3, max_frames=50))
        assert len(samples_of(capped)) == 50 * 256
        await stages.idle()
