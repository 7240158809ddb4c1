"""Qwen3-Omni's stages in this process, on random weights: streaming, batching, loading."""

import asyncio
import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import (
    Qwen2VLImageProcessorPil,
    Qwen3OmniMoeConfig,
    Qwen3OmniMoeForConditionalGeneration,
    WhisperFeatureExtractor,
)

from helpers import ROOT, assert_same_audio, chain, eventually, prompt, samples_of
from tiny_omni import GEOMETRIES, conversation, image, random_codes, sound, text, write_omni
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import STAGES, Settings
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.layers import waveform
from voxmesh.layers.code_predictor import CodePredictor
from voxmesh.models.qwen3_omni import encoder, memory, thinker, vision
from voxmesh.models.qwen3_omni.loading import build_worker
from voxmesh.models.qwen3_omni.reference import Reference
from voxmesh.models.qwen3_omni.source import PREFIXES, Source
from voxmesh.registry.loading import load_worker
from voxmesh.stages.talker import codec_talker
from voxmesh.stages.vocoder import codec_vocoder
from voxmesh.weights.tensors import RandomWeights

PUBLISHED = ROOT / "benchmarks/qwen3-omni-30b"
GREEDY = {"temperature": 0, "talker": {"temperature": 0}, "max_tokens": 12, "max_frames": 30}


@pytest.fixture(scope="module", params=GEOMETRIES)
def folder(request, tmp_path_factory):
    return write_omni(tmp_path_factory.mktemp("omni"), request.param, endless=True)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(str(folder))


def workers(folder, *stages, **settings):
    settings = Settings(
        **{"model": str(folder), "dtype": "float32", "device": "cpu", "kv_cache_tokens": 2048, **settings}
    )
    return [load_worker(stage, settings)[0] for stage in stages]


def code_chunks(codes, size):
    return [Chunk("codes", tensors={"codes": part.numpy()}) for part in codes.split(size)]


def codes_of(chunks):
    return np.concatenate([chunk.tensors["codes"] for chunk in chunks])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3)])
async def test_sixty_four_streams_of_any_chunking_equal_whole_decodes(folder, reference, dtype, tolerance):
    cases = [(200, 1), (200, 7), (200, 25), (333, 333), *((frames, 1 + frames % 9) for frames in range(1, 61))]
    inputs = [random_codes(reference.model.config, frames, seed) for seed, (frames, _) in enumerate(cases)]
    async with chain(*workers(folder, "vocoder", dtype=dtype, max_chunk_frames=70)) as stage:
        outputs = await asyncio.gather(
            *(stage.run(code_chunks(c, size)) for c, (_, size) in zip(inputs, cases, strict=True))
        )
        assert stage.actors[0].steps.largest_batch > 32
        await stage.idle()
    for codes, (chunks, _) in zip(inputs, outputs, strict=True):
        assert_same_audio(samples_of(chunks), reference.model.code2wav(codes.T[None]).ravel().numpy(), tolerance)
    assert len(outputs[3][0][0].tensors["samples"]) == len(samples_of(outputs[4][0])), "the first chunk is one frame"


async def test_the_native_talker_gives_the_codes_of_the_reference_kernels(tmp_path, monkeypatch):
    monkeypatch.setitem(GEOMETRIES["b"], "head", 16)  # the C layers take whole vectors
    folder, codes = write_omni(tmp_path, "b", endless=True), []
    for dtype in ("float32", "float16"):  # the fixture's matrices are exact in float16
        async with chain(*workers(folder, "thinker", "talker", dtype=dtype)) as stages:
            runs = (stages.run([prompt("what " * count)], make_options(**GREEDY)) for count in (1, 2, 9))
            codes.append([codes_of(chunks).tolist() for chunks, _ in await asyncio.gather(*runs)])
    assert codes[0] == codes[1]


async def test_codes_outside_the_codebook_fail_alone(folder, reference):
    good = random_codes(reference.model.config, 5)
    async with chain(*workers(folder, "vocoder")) as stage:
        bad, fine = await asyncio.gather(
            *(stage.run(code_chunks(c, 5)) for c in (good + 99, good)), return_exceptions=True
        )
        assert isinstance(bad, InvalidInput) and "field 'codes': expected values from 0 to" in str(bad)
        assert fine[1].reason == "stop"
        await stage.idle()


async def test_a_request_whose_text_runs_out_waits_alone_and_the_predictor_sees_only_sampling_rows(folder, monkeypatch):
    [worker], steps, predict = workers(folder, "talker", max_batch_tokens=7), [], CodePredictor.__call__
    run = worker.launch
    monkeypatch.setattr(
        worker, "launch", lambda rows: steps.append([[r.span.draws_token for r in rows], 0]) or run(rows)
    )

    def counting(self, hidden, *rest):
        steps[-1][1] += len(hidden)
        return predict(self, hidden, *rest)

    monkeypatch.setattr(CodePredictor, "__call__", counting)
    tokens, resume = list(range(20, 32)), asyncio.Event()

    async def dry():
        yield Chunk("tokens", tokens=tokens[:3])
        await resume.wait()
        yield Chunk("tokens", tokens=tokens[3:])

    async with chain(worker) as stage:

        def speak(chunks, seed):
            return stage.run(chunks, make_options(seed=seed, max_frames=25))

        def frames():
            return [job.state.num_frames for job in stage.actors[0].jobs.values() if job.state]

        waiting = asyncio.create_task(speak(dry(), 0))
        await eventually(lambda: frames() == [3])
        others = await asyncio.gather(*(speak([Chunk("tokens", tokens=tokens)], seed) for seed in range(4)))
        assert frames() == [3]
        resume.set()
        codes = codes_of((await waiting)[0])
        assert [np.array_equal(codes, codes_of(chunks)) for chunks, _ in others] == [True, False, False, False]
        await stage.idle()
    assert all(sum(samples) == predicted for samples, predicted in steps)
    assert {frozenset(samples) for samples, _ in steps} == {
        frozenset(kind) for kind in ([True], [False], [True, False])
    }


async def test_preemption_and_forced_prefixes_change_no_code(folder):
    prompts = [[prompt("what is this " * count)] for count in range(1, 7)]
    options = {"temperature": 1, "seed": 1, "ignore_eos": True, "max_tokens": 12, "max_frames": 40}
    results = []
    for cache_tokens in (2048, 96):
        async with chain(*workers(folder, "thinker", "talker", kv_cache_tokens=cache_tokens)) as stages:
            results.append(await asyncio.gather(*(stages.run(chunks, make_options(**options)) for chunks in prompts)))
            assert (stages.actors[1].worker.gauges()["preemptions"] > 0) == (cache_tokens == 96)
            forced, _ = await stages.run(
                prompts[0], make_options(**options | {"forced_tokens": [9, 8, 7], "max_tokens": 3})
            )
            assert forced, "a reply that is wholly forced still gives the talker its context"
            await stages.idle()
    assert all(np.array_equal(codes_of(a), codes_of(b)) for (a, _), (b, _) in zip(*results, strict=True))


async def test_nothing_from_a_stop_string_on_is_spoken(folder, monkeypatch):
    think, talk = workers(folder, "thinker", "talker")
    template, spoken, take = Source(Settings(model=str(folder))).template, [], talk.accept
    monkeypatch.setattr(talk, "accept", lambda job, chunk: spoken.extend(chunk.tokens) or take(job, chunk))
    forced = template.encode_text("what is this thing that you hear")
    async with chain(think, talk) as stages:
        await stages.run([prompt("Hi")], make_options(forced_tokens=forced, stop="ing that y", max_frames=3))
    assert template.decode(spoken) == "assistant\nwhat is this th"


async def test_a_talker_that_never_ends_stops_at_a_budget_tied_to_the_text(folder):
    async with chain(*workers(folder, "talker")) as stage:
        chunks, finish = await stage.run([Chunk("tokens", tokens=[5, 6])], make_options(talker={"temperature": 0}))
    assert (len(codes_of(chunks)), finish.reason) == (50 + 2 * 12, "length")


def forget_tails(call):
    def broken(self, signal):
        self.tails.zero_()
        return call(self, signal)

    return broken


def expire_blocks_early(inputs):
    def broken(self, frames, rows):
        with mock.patch.object(self._config, "sliding_window", 1):
            return inputs(self, frames, rows)

    return broken


FAULTS = {
    "nothing": None,
    "a row index": (thinker, "cache_slots", lambda slots: lambda *arguments: np.roll(slots(*arguments), 1)),
    "a position": (
        codec_talker,
        "positions_between",
        lambda at: lambda known, a, b: at(known, a, b) + (a >= len(known)),
    ),
    "a length": (codec_vocoder.CodecVocoder, "_inputs", expire_blocks_early),
    "a state": (waveform.WaveformConvolution, "__call__", forget_tails),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_the_comparison_with_transformers_notices_a_fault(folder, reference, monkeypatch, fault):
    parts = [sound(1.2), image(40, 30)]
    turns, messages = conversation(("user", *parts, text("what")))
    files = [Chunk(p.media.kind, tensors={"file": np.frombuffer(p.media.file, np.uint8)}) for _, p in parts]
    expected = reference.reply(turns, 12, 40).audio
    async with chain(*workers(folder, *STAGES, max_chunk_frames=4)) as stages:
        if FAULTS[fault]:
            owner, name, breaking = FAULTS[fault]
            monkeypatch.setattr(owner, name, breaking(getattr(owner, name)))
        chunks, _ = await stages.run(
            [Chunk("prompt", messages=messages), *files], make_options(**GREEDY | {"max_frames": 40})
        )
    samples = samples_of(chunks)
    assert (len(samples) == len(expected) and np.abs(samples - expected).max() <= 1e-4) == (fault == "nothing")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.05)])
async def test_a_large_picture_gives_way_to_a_clip_and_equals_transformers(
    folder, reference, monkeypatch, dtype, tolerance
):
    monkeypatch.setattr(vision, "CPU_SLICE_PATCHES", 9)
    monkeypatch.setattr(encoder, "PICTURE_STEP_SECONDS", 0)
    [worker] = workers(folder, "encoder", dtype=dtype)
    worker._model.max_batch_cost = 2  # the picture alone is more than may be begun
    picture, clip = (
        Chunk(part.media.kind, tensors={"file": np.frombuffer(part.media.file, np.uint8)})
        for _, part in (image(300, 200), sound(0.5))
    )
    encode, clip_may_come = worker._model.encode, asyncio.Event()
    loop = asyncio.get_running_loop()

    def hold_back_the_picture(pieces):
        """From its first slab until the clip is done, it uses its steps and gets no further."""
        is_begun = getattr(pieces[0], "work", None)
        loop.call_soon_threadsafe(clip_may_come.set)
        return [None] if is_begun and not worker.gauges()["items_encoded"] else encode(pieces)

    worker._model.encode = hold_back_the_picture
    async with chain(worker) as stage, asyncio.timeout(30):
        seeing = asyncio.create_task(stage.run([picture]))
        await clip_may_come.wait()
        await stage.run([clip])
        [seen], _ = await seeing
    [piece] = worker._model.prepare(picture, make_options())
    grid = torch.tensor([[1, piece.data.rows, piece.data.columns]])
    [tower] = [module for module in reference.model.modules() if type(module).__name__.endswith("VisionEncoder")]
    output = tower(torch.from_numpy(piece.data.patches), grid)
    for name, levels in (("embeddings", [output.pooler_output]), ("deepstack", output.deepstack_features)):
        expected = torch.stack(list(levels)).numpy().ravel()
        np.testing.assert_allclose(seen.tensors[name].ravel(), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("detail", "tokens"), [("", 1230), ("low", 234), ("high", 11844)])
def test_a_phone_photo_costs_what_its_detail_allows(tmp_path, detail, tokens):
    config = json.loads((PUBLISHED / "config.json").read_text())
    config["thinker_config"]["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": [0]}
    config["thinker_config"]["audio_config"] |= {"encoder_layers": 1, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [worker] = workers(tmp_path, "encoder", random_weights=True)
    file = np.frombuffer(image(4032, 3024)[1].media.file, np.uint8)
    [piece] = worker._model.prepare(Chunk("image", tensors={"file": file}, detail=detail), make_options())
    assert piece.data.rows * piece.data.columns == 4 * tokens


async def test_a_copy_whose_processor_transformers_5_saved_encodes_alike(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("preprocessor_config.json"))
    # The processor nests these dicts when it saves itself. It cannot be made here, since it needs torchvision.
    parts = {"feature_extractor": WhisperFeatureExtractor, "image_processor": Qwen2VLImageProcessorPil}
    nested = {name: json.loads(part.from_pretrained(folder).to_json_string()) for name, part in parts.items()}
    (copy / "processor_config.json").write_text(json.dumps(nested))
    files = [
        Chunk(part.media.kind, tensors={"file": np.frombuffer(part.media.file, np.uint8)})
        for _, part in (image(300, 200), sound(0.5))
    ]
    results = []
    for checkpoint in (folder, copy):
        async with chain(*workers(checkpoint, "encoder")) as stage:
            results.append([(await stage.run([file]))[0][0].tensors["embeddings"] for file in files])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


async def test_a_bfloat16_checkpoint_is_exact_in_float32(tmp_path):
    folder = write_omni(tmp_path, "a", endless=True, dtype=torch.bfloat16)
    expected = Reference(str(folder)).reply([{"role": "user", "content": "what is"}], 12, 30)
    async with chain(*workers(folder, "thinker", "talker", "vocoder")) as stages:
        chunks, _ = await stages.run([prompt("what is")], make_options(**GREEDY))
    assert_same_audio(samples_of(chunks), expected.audio)


async def test_random_weights_start_every_stage_from_a_config_alone(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    _, messages = conversation(("user", part := image(40, 30), text("Hi")))
    file = Chunk("image", tensors={"file": np.frombuffer(part[1].media.file, np.uint8)})
    async with chain(*workers(tmp_path, *STAGES, random_weights=True, dtype="auto")) as stages:
        chunks = []
        for seed in range(3):  # with so few codes, a talker may draw its end at once
            options = make_options(seed=seed, max_tokens=9, max_frames=9, ignore_eos=True)
            chunks += (await stages.run([Chunk("prompt", messages=messages), file], options))[0]
    assert np.isfinite(samples_of(chunks)).all() and samples_of(chunks).std() > 0


def test_a_missing_shard_stops_only_the_stage_that_needs_it(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(shards.values()) - {shard for name, shard in shards.items() if name.startswith("code2wav.")}
    (tmp_path / (missing := min(unneeded))).unlink()
    workers(tmp_path, "vocoder")
    with pytest.raises(StartupError, match=f"has no file {missing}"):
        workers(tmp_path, *STAGES)


def test_a_model_that_cannot_fit_is_refused_before_it_loads(tmp_path):
    config = json.loads((PUBLISHED / "config.json").read_text())
    config["thinker_config"]["text_config"]["num_experts"] *= 1000
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"will not fit in memory: .* GiB \(thinker \d+"):
        workers(tmp_path, "thinker")


def published_tensors():
    """transformers' own parameters, under the names that they have on disk."""
    with torch.device("meta"):
        model = Qwen3OmniMoeForConditionalGeneration(Qwen3OmniMoeConfig.from_pretrained(PUBLISHED))
    shapes = {}
    for name, tensor in model.state_dict().items():
        name = name.replace("thinker.model.language_model.", "thinker.model.")
        name = name.replace("thinker.model.audio_tower", "thinker.audio_tower").replace(
            "thinker.model.visual", "thinker.visual"
        )
        prefix, fused, kind = name.partition(".experts.")
        if not fused:
            shapes[name] = tuple(tensor.shape)
            continue
        parts = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
        shape = tensor.shape[1] // len(parts), tensor.shape[2]
        shapes |= {f"{prefix}.experts.{e}.{part}_proj.weight": shape for e in range(len(tensor)) for part in parts}
    return shapes


def test_every_published_tensor_has_a_stage_that_loads_it(monkeypatch):
    expected, taken = published_tensors(), {}
    assert (len(expected), sum(map(math.prod, expected.values()))) == (28_010, 35_259_818_545)
    settings = Settings(model=str(PUBLISHED), random_weights=True, kv_cache_tokens=64)
    for stage in STAGES:
        shapes = {}

        def take(_, name, *shape, shapes=shapes):
            shapes[name] = shape
            return torch.empty(shape, device="meta")

        monkeypatch.setattr(RandomWeights, "take", take)
        with torch.device("meta"):
            build_worker(stage, source := Source(settings), settings, choose_kernels("meta", "float32"))
        assert {name for name in shapes if not name.startswith(PREFIXES[stage])} <= {
            "thinker.model.embed_tokens.weight"
        }
        size = memory.stage_size(stage, source.checkpoint, settings)
        assert size.unquantized + size.matrices + size.experts == pytest.approx(
            sum(map(math.prod, shapes.values())), rel=0.05
        )
        taken |= shapes
    assert taken == expected
