"""Piper's talker and vocoder against onnxruntime, on real weights."""

import asyncio
import json
from functools import cache

import numpy as np
import onnx
import onnxruntime
import piper
import pytest
import torch
from piper.train.vits.models import SynthesizerTrn

from helpers import FLOAT32, VOICES, assert_same_audio, chain, samples_of
from padded_batches import assert_steps_need_no_host, graph_kernels, run_in_one_step, watch_batches
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.piper.checkpoint import PiperCheckpoint, locate
from voxmesh.models.piper.hifigan import HifiGan
from voxmesh.models.piper.phonemes import phoneme_ids
from voxmesh.models.piper.talker import PiperTalker, PiperVoice
from voxmesh.models.piper.vits import Vits
from voxmesh.models.piper.vocoder import PiperVocoder
from voxmesh.runtime.time_slicing import SlicedWork, finish_together, run_to_end
from voxmesh.stages.talker.clause_voice import Clause
from voxmesh.stages.vocoder.worker import VocoderWorker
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


def latent_chunks(latents, size):
    return [Chunk("latents", tensors={"latents": latents[at : at + size]}) for at in range(0, len(latents), size)]


@pytest.fixture(scope="module")
def vocoder():
    return VocoderWorker(PiperVocoder(VOICES, FLOAT32), Settings())


@pytest.mark.parametrize("name", VOICES)
def test_the_talker_equals_the_graph_given_the_same_noise(name):
    voice, noises = PiperCheckpoint(name), []
    ids = phoneme_ids(TEXT, voice.config)

    def noise(*shape):
        noises.append(torch.randn(shape, generator=torch.Generator().manual_seed(1)))
        return noises[-1]

    latents = run_to_end(Vits(voice, FLOAT32)(ids, noise, noise))[0].numpy()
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
            chunks, _ = await stage.run(latent_chunks(latents, size), Options(voice=voice))
            return samples_of(chunks), voice, latents

        for samples, voice, latents in await asyncio.gather(*(check(i, *case) for i, case in enumerate(cases))):
            assert_same_audio(samples, whole_decode(voice, latents))
        assert stage.actors[0].steps.largest_batch > 2
        await stage.idle()


async def test_chunks_start_small_and_grow_and_utterances_are_decoded_apart(vocoder):
    parts = [random_latents(400), random_latents(20, 1)]
    async with chain(vocoder) as stage:
        chunks, _ = await stage.run([Chunk("latents", tensors={"latents": part}, boundary=True) for part in parts])
        with pytest.raises(InvalidInput, match="field 'latents', dimension 'channels': expected 192, got 5"):
            await stage.run(latent_chunks(np.zeros((9, 5), "f4"), 9))
    assert [len(chunk.tensors["samples"]) // 256 for chunk in chunks] == [32, 64, 128, 128, 48, 20]
    assert_same_audio(samples_of(chunks), np.concatenate([whole_decode(VOICES[0], part) for part in parts]))


async def test_a_high_quality_voice_with_its_deeper_blocks():
    name, latents = "en_GB-cori-high", random_latents(70)
    async with chain(VocoderWorker(PiperVocoder([name], FLOAT32), Settings())) as stage:
        chunks, _ = await stage.run(latent_chunks(latents, 7))
    assert_same_audio(samples_of(chunks), whole_decode(name, latents))


def test_the_vocoder_runs_on_the_chosen_device():
    model = HifiGan(PiperCheckpoint(VOICES[0]), choose_kernels("meta", "auto"))
    assert model(random_latents(40), range(9)).is_meta


@pytest.mark.parametrize("name", [VOICES[0], "en_GB-cori-high"])
def test_the_native_kernels_keep_the_error_50_db_under_the_speech(name):
    voice, kernels = PiperCheckpoint(name), choose_kernels("cpu", "auto")
    exact, rounded = (
        run_to_end(talker.speak("Good morning.", Clause(talker, "", 0, 0)))
        for talker in (PiperVoice(voice, FLOAT32), PiperVoice(voice, kernels))
    )
    decoder, frames = HifiGan(voice, kernels), len(rounded)
    samples = np.concatenate([decoder.decode(exact, range(at, min(at + 32, frames))) for at in range(0, frames, 32)])
    for actual, expected in ((rounded, exact), (samples, whole_decode(name, exact))):
        assert 10 * np.log10(expected.var() / np.square(actual - expected).mean()) > 50


async def test_on_the_native_kernels_the_samples_are_the_same_bytes_however_they_are_asked_for():
    latents = random_latents(300)
    async with chain(VocoderWorker(PiperVocoder(VOICES[:1], choose_kernels("cpu", "auto")), Settings())) as stage:
        ways = [(300, Options()), (7, Options()), (50, Options(batch=True))]
        first, *others = await asyncio.gather(
            *(stage.run(latent_chunks(latents, size), options) for size, options in ways)
        )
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


async def test_speed_pauses_and_unreadable_scripts(vocoder):
    async with chain(PiperTalker(VOICES[:1], FLOAT32), vocoder) as stages:

        async def say(text, **options):
            return samples_of((await stages.run([Chunk("text", text)], Options(seed=0, **options)))[0])

        plain = await say("Good morning to you.")
        for speed in (0.5, 2, 4):
            assert len(await say("Good morning to you.", speed=speed)) == pytest.approx(len(plain) / speed, rel=0.03)
        paused = await say('Good morning to you.<break time="2s"/>')
        assert_same_audio(paused, np.pad(plain, (0, round(2 * 22050 / 256) * 256)))
        assert_same_audio(await say("Good morning to you. 你好，世界。"), plain)
        await stages.idle()


@pytest.mark.parametrize("name", VOICES)
def test_each_voice_is_brought_to_one_level_and_never_clips(name):
    voice = PiperTalker([name], FLOAT32).load_voice(name)
    latents = run_to_end(voice.speak(TEXT, Clause(voice, "", 0, 0)))
    decoder = PiperVocoder([name], FLOAT32, normalize_loudness=True)._decoders[name]
    assert 0.5 < np.abs(decoder.decode(latents, range(len(latents)))).max() <= 1


@pytest.mark.filterwarnings("ignore")
def test_a_voice_with_several_speakers_equals_pipers_own_network(tmp_path, monkeypatch):
    """Random weights, exported as Piper exports them."""
    torch.manual_seed(0)
    sizes = (256, 9, 8, 16, 16, 32, 2, 1, 3, 0, "2", (3,), ((1, 2),), (4, 4), 16, (8, 8))
    network = SynthesizerTrn(*sizes, n_speakers=3, gin_channels=8).eval()
    network.dec.remove_weight_norm()
    for name, parameter in network.named_parameters():
        parameter.add_(torch.randn_like(parameter) * (0.05 if name.startswith("dp.") else 0.15))
    network.forward = lambda ids, lengths, scales, sid: network.infer(ids, lengths, sid, *scales)[0]
    config = PiperCheckpoint(VOICES[0]).config | {"num_speakers": 3, "speaker_id_map": {"ann": 0, "bob": 1, "cy": 2}}
    config["inference"] = {"noise_scale": 0, "length_scale": 1, "noise_w": 0}
    ids = torch.tensor([phoneme_ids("Hello.", config)])
    inputs = (ids, torch.tensor([ids.shape[1]]), torch.tensor([0.0, 1.0, 0.0]))
    path, names = tmp_path / "many.onnx", ["input", "input_lengths", "scales", "sid"]
    torch.onnx.export(network, (*inputs, torch.tensor([0])), path, input_names=names, opset_version=15, dynamo=False)
    (tmp_path / "many.onnx.json").write_text(json.dumps(config))
    talker, decoders = PiperTalker([f"{path}#cy"], FLOAT32), PiperVocoder([f"{path}#cy"], FLOAT32)._decoders
    assert talker.voices == ["many#cy", "many", "many#ann", "many#bob"]
    for name, speaker in (("many#cy", 2), ("many", 0), ("many#bob", 1)):
        voice = talker.load_voice(name)
        latents = run_to_end(voice.speak("Hello.", Clause(voice, "", 0, 0)))
        expected = network.eval()(*inputs, torch.tensor([speaker])).flatten().numpy()
        assert_same_audio(decoders[name].decode(latents, range(len(latents))), expected)
    kernels = graph_kernels(monkeypatch, rows=2)
    monkeypatch.setattr("voxmesh.models.piper.vits.GRAPH_IDS", [32])
    monkeypatch.setattr("voxmesh.models.piper.vits.GRAPH_FRAMES", [128])
    padded_talker, padded_vocoder = PiperTalker([f"{path}#cy"], kernels), PiperVocoder([f"{path}#cy"], kernels)
    batches, names = watch_batches(monkeypatch), ["many#cy", "many#bob"]

    def speak(name):
        voice = padded_talker.load_voice(name)
        latents = yield from voice.speak("Hello.", Clause(voice, "", 0, 0))
        return (yield from padded_vocoder._decoders[name].decode_batched(latents, range(len(latents))))

    works = [SlicedWork(speak(name)) for name in names]
    assert not finish_together(works) and batches == [2, 2, 2]
    for work, speaker in zip(works, (2, 1), strict=True):
        assert_same_audio(work.result, network(*inputs, torch.tensor([speaker])).flatten().numpy())
    with pytest.raises(StartupError, match="did you mean many#bob"):
        PiperTalker([f"{path}#bop"], FLOAT32)


def test_vowel_clusters_and_arabic_give_the_phonemes_of_pipers_own_runtime():
    for changes, text in [({"vowel_clusters": [["a", "ɪ"]]}, "My time."), ({"espeak": {"voice": "ar"}}, "ذهب الولد")]:
        config = PiperCheckpoint(VOICES[0]).config
        config["phoneme_id_map"]["aɪ"] = [200]
        stock = piper.PiperVoice(None, piper.PiperConfig.from_dict(config | changes))
        [sentence] = stock.phonemize(text)
        assert phoneme_ids(text, config | changes) == stock.phonemes_to_ids(sentence) != phoneme_ids(text, config)


async def test_the_talker_in_padded_graphs_equals_each_request_alone(monkeypatch):
    """The last text is longer than any graph."""
    monkeypatch.setattr("voxmesh.models.piper.vits.GRAPH_IDS", [48])
    monkeypatch.setattr("voxmesh.models.piper.vits.GRAPH_FRAMES", [128])
    talker = PiperTalker(VOICES[:1], graph_kernels(monkeypatch, rows=3))
    batches = watch_batches(monkeypatch)
    texts = ["Good morning.", "No.", "This one runs alone because it is long."]
    requests = [([Chunk("text", text)], Options(seed=seed)) for seed, text in enumerate(texts)]
    together = await run_in_one_step(talker, requests)
    assert max(batches) > 1
    async with chain(PiperTalker(VOICES[:1], FLOAT32)) as stage:
        for request, chunks in zip(requests, together, strict=True):
            for chunk, alone in zip(chunks, (await stage.run(*request))[0], strict=True):
                np.testing.assert_allclose(chunk.tensors["latents"], alone.tensors["latents"], atol=1e-4)


async def test_the_vocoder_in_padded_graphs_gives_the_samples_of_a_whole_decode(monkeypatch):
    monkeypatch.setattr("voxmesh.models.piper.hifigan.GRAPH_CHUNK_FRAMES", [8])
    vocoder = PiperVocoder(VOICES[:1], graph_kernels(monkeypatch, rows=3))
    batches = watch_batches(monkeypatch)
    utterances = [random_latents(frames, frames) for frames in (41, 1, 33, 9)]
    requests = [([Chunk("latents", tensors={"latents": latents}, boundary=True)], Options()) for latents in utterances]
    together = await run_in_one_step(VocoderWorker(vocoder, Settings(max_chunk_frames=8)), requests)
    assert batches[:2] == [3, 1]
    for latents, chunks in zip(utterances, together, strict=True):
        assert_same_audio(samples_of(chunks), whole_decode(VOICES[0], latents))


def test_no_graph_needs_the_host(monkeypatch):
    assert_steps_need_no_host(
        monkeypatch, 3, lambda kernels: (PiperTalker(VOICES[:1], kernels), PiperVocoder(VOICES[:1], kernels))
    )
