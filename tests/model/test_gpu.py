"""What only a GPU can show. On one, test_triton.py, test_static.py and test_ranks.py run there too."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import grpc
import numpy as np
import pytest
import torch

from helpers import DEVICE, KOKORO_VOICES, QUESTION, assert_idle, audio_of, chain, launch, stage_status
from tiny_omni import conversation, image, sound, text, write_omni, write_shallow
from tiny_towers import FAMILIES, clip, picture, write_towers
from voxmesh import Client
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import SamplingParams
from voxmesh.core.settings import Settings
from voxmesh.engine.token_choice import ThinkerInput
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels, has_fp8
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.transfer import download, upload
from voxmesh.models.qwen3_omni.loading import build_worker
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.registry.loading import load_worker
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.stages.talker import codec_model
from voxmesh.v1 import stages_pb2_grpc
from voxmesh.v1.stages_pb2 import DescribeRequest
from voxmesh.v1.types_pb2 import Media, Message, Part
from voxmesh.weights.tensors import RandomWeights

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
BUSY_CYCLES = 200_000_000  # about a tenth of a second
# Each step's rows, as (start, tokens): prefill; a chunk beside verification and decoding; decoding.
STEPS = [[(0, 150), (0, 30), (0, 3)], [(150, 170), (30, 5), (3, 1)], [(320, 1), (35, 1), (4, 1)]]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = write_shallow(tmp_path_factory.mktemp("shallow"), 2)
    return Settings(model=str(folder), random_weights=True, device=str(DEVICE), dtype="bfloat16", kv_cache_tokens=2048)


def spans_of(step):
    return [
        Span(TokenSequence([]), start, range(start + 9, start + 9 + count), range(32 * row, 32 * row + 32), True)
        for row, (start, count) in enumerate(step)
    ]


def talker_prefill(span):
    inputs = np.random.default_rng([span.start, span.blocks[0]]).integers(2048, size=(len(span.tokens), 17))
    at = np.arange(span.start, span.end, dtype=np.float32)[:, None].repeat(3, 1)
    return codec_model.Prefill(inputs, at[:0], at)


def talker_rows(spans):
    def row(slot, span):
        whole = talker_prefill(span)
        prefill = codec_model.Prefill(whole.inputs[:-1], whole.hidden, whole.positions[:-1])
        state = codec_model.SlotState(SamplingParams(), whole.positions[-1], whole.inputs[-1, 1:].tolist())
        return codec_model.TalkerInput(
            span, slot, 0, [whole.inputs[-1, 0]], prefill if len(prefill.inputs) else None, state
        )

    return [row(slot, span) for slot, span in enumerate(spans, 1)]


def vocoder_rows(model, sizes):
    streams = [model.open("") for _ in sizes]
    for seed, stream in enumerate(streams):
        stream.push(Chunk("codes", tensors={"codes": np.random.default_rng(seed).integers(2048, size=(100, 16))}))
    return [[stream.take(size) for stream, size in zip(streams, sizes, strict=True)] for _ in range(4)]


def thinker_logits(model):
    prompts = [model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])] * 3
    return torch.cat([model.forward(spans_of(step), prompts) for step in STEPS])


def talker_states(model):
    steps = map(spans_of, STEPS)
    return torch.cat([model.prefill(list(map(talker_prefill, spans)), Layout(spans, DEVICE)) for spans in steps])


def vocoder_samples(model):
    steps = vocoder_rows(model, [1, 3, 3, 3, 25])
    return torch.from_numpy(np.concatenate([samples for rows in steps for samples in model.decode(rows)]))


def first_codes(model):
    """Of 48 frames. The later codes follow from these, so one rounding would change them all."""
    spans = [Span(TokenSequence([]), 0, [0] * 4, [row], True) for row in range(48)]
    return np.concatenate(model.launch(talker_rows(spans))())[:, :2]


OUTPUTS = {"thinker": thinker_logits, "talker": talker_states, "vocoder": vocoder_samples}


def quiet_take(weights, name, *shape, take=RandomWeights.take):
    """At full scale nearly every sample is clipped, and so equal whatever the kernels do."""
    tensor = take(weights, name, *shape)
    return tensor / 2 if name.startswith("code2wav.decoder") and len(shape) == 3 else tensor


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("stage", OUTPUTS)
@torch.inference_mode()
def test_the_published_widths_equal_the_reference_within_bfloat16_rounding(settings, stage, caplog, monkeypatch):
    """Rounding is what the reference itself loses in bfloat16. Graphs are on, and then off."""
    monkeypatch.setattr(RandomWeights, "take", quiet_take)
    monkeypatch.setattr(RandomWeights, "EMBEDDING_SCALE", 0.03)  # or they would outweigh what the layers add
    models = [
        build_worker(stage, Source(settings), settings, Kernels(DEVICE, dtype))._model
        for dtype in (torch.float32, torch.bfloat16)
    ]
    for graphs in ("on", "off"):
        models.append(load_worker(stage, settings.model_copy(update={"cuda_graphs": graphs}))[0]._model)
    assert not [record.message for record in caplog.records if record.levelname == "ERROR"]
    exact, *rounded = (OUTPUTS[stage](model).float() for model in models)
    rounding, *errors = (float((output - exact).abs().quantile(0.5) / exact.std()) for output in rounded)
    assert 0 < rounding < 0.1 and max(errors) <= 2 * rounding
    if stage == "talker":
        exact, *rounded = map(first_codes, models)
        assert min((output == exact).mean() for output in rounded) > 0.7


@pytest.mark.parametrize("graphs", ["on", "off"])
@torch.inference_mode()
def test_the_host_waits_only_for_the_result_of_a_step(settings, graphs):
    settings = settings.model_copy(update={"cuda_graphs": graphs, "max_batch_rows": 4, "max_batch_tokens": 256})
    thinker, talker, vocoder = (load_worker(stage, settings)[0] for stage in OUTPUTS)
    prompt = thinker._model.prompt([Message(role="user", parts=[Part(text="Hi")])], [])
    prompt.tokens.clear()
    rows = [ThinkerInput(span, prompt, SamplingParams(1, 20, 0.9)) for span in spans_of(STEPS[1])]
    next_rows = [
        replace(row, span=replace(row.span, start=row.span.end, tokens=[0], awaits_token=True)) for row in rows
    ]
    thinker._runner._drafter = None
    with never_waiting():
        steps = [thinker.launch(rows), thinker.launch(next_rows)]
        steps += [talker.launch(talker_rows(spans_of(step))) for step in STEPS[1:]]
        steps.append(vocoder._model.launch(vocoder_rows(vocoder._model, [2, 2, 1])[0]))
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device=DEVICE).tolist()
    assert [len(collect()) for collect in steps] == [3] * 5


def test_copies_keep_their_values_while_the_host_runs_ahead():
    source, waits = np.zeros(1 << 16, np.int64), []
    torch.cuda._sleep(BUSY_CYCLES)
    for value in range(20):
        source[:] = value
        waits.append(download(upload(source, DEVICE) * 2))
    assert [set(wait().tolist()) for wait in waits] == [{2 * value} for value in range(20)]


@torch.inference_mode()
def test_replays_keep_their_inputs_while_the_host_runs_ahead(settings):
    model = load_worker("thinker", settings)[0]._model
    expected = thinker_logits(model).cpu()
    torch.cuda._sleep(BUSY_CYCLES)
    assert torch.equal(thinker_logits(model).cpu(), expected)


def test_a_cache_that_cannot_fit_names_its_setting(settings):
    with pytest.raises(StartupError, match=r"ran out of memory .* --kv-cache-tokens"):
        load_worker("talker", settings.model_copy(update={"kv_cache_tokens": 2**32}))


def devices_in(mesh):
    def device(stage, replica):
        with grpc.insecure_channel(replica.address) as channel:
            return getattr(stages_pb2_grpc, f"{stage.title()}Stub")(channel).Describe(DescribeRequest()).device

    return {device(*status) for status in stage_status(mesh).items()}


def test_a_mesh_serves_qwen3_omni_with_media(tmp_path, capfd):
    folder = write_omni(tmp_path, "a", endless=True)
    _, messages = conversation(("user", sound(1.2), image(40, 30), text("what")))
    with launch(model=str(folder), device=DEVICE.type) as mesh, Client(mesh.grpc_address) as client:
        options = {"max_tokens": 12, "max_frames": 30, "ignore_eos": True, "talker": {"temperature": 0}}
        audio = audio_of(client.chat(messages, **options))
        assert devices_in(mesh) == {str(DEVICE)}
        assert_idle(mesh)
    assert len(audio) > 28 * 24 and audio.std() > 0.01
    assert " ERROR " not in capfd.readouterr().err


@pytest.mark.parametrize(
    "models",
    [{}, {"quantize": "int8", "ears": "nvidia/parakeet-ctc-0.6b"}, {"voice": str(KOKORO_VOICES / "af_heart.bin")}],
    ids=["default", "parakeet", "kokoro"],
)
def test_a_mesh_serves_the_cascade_that_it_downloads(capfd, models):
    with launch(device=DEVICE.type, **models) as mesh, Client(mesh.grpc_address) as client:
        events = list(client.chat(audio=QUESTION, max_tokens=20))
        assert client.transcribe(QUESTION, timestamps="word").segments[0].words
        assert devices_in(mesh) == {str(DEVICE)}
        assert_idle(mesh)
    assert "Paris" in "".join(event.text for event in events) and audio_of(events).std() > 0.01
    assert " ERROR " not in capfd.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
async def test_towers_whose_tokenizer_downloads_answer_as_on_a_cpu(tmp_path, family):
    write_towers(tmp_path, family)
    kind, file = ("image", picture(60, 90)) if family in ("idefics3", "minicpm_v") else ("audio", clip(1))
    chunks = [Chunk("prompt", messages=[Message(role="user", parts=[Part(media=Media(kind=kind))])])]
    chunks.append(Chunk(kind, tensors={"file": np.frombuffer(file, np.uint8)}))
    replies = []
    for device in ("cpu", str(DEVICE)):
        device_settings = Settings(thinker=str(tmp_path), device=device, dtype="float32", kv_cache_tokens=1024)
        async with chain(*(load_worker(stage, device_settings)[0] for stage in ("encoder", "thinker"))) as stages:
            output, _ = await stages.run(chunks, make_options(temperature=0, max_tokens=10))
        replies.append([token for chunk in output for token in chunk.tokens])
    assert replies[0] == replies[1]


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.05), ("fp8", 0.15), ("int4", 0.4)])
@torch.inference_mode()
def test_quantized_published_widths_stay_near_bfloat16(settings, quantize, limit, caplog, monkeypatch):
    if quantize == "fp8" and not has_fp8(str(DEVICE)):
        pytest.skip("needs a GPU with FP8")
    monkeypatch.setattr(RandomWeights, "EMBEDDING_SCALE", 0.03)
    for stage in ("thinker", "talker"):
        plain, ours = (
            OUTPUTS[stage](load_worker(stage, settings.model_copy(update={"quantize": option}))[0]._model).float()
            for option in (None, quantize)
        )
        assert 0 < (ours - plain).abs().quantile(0.5) / plain.std() < limit
    assert not [record.message for record in caplog.records if record.levelname == "ERROR"]


def test_a_stage_notices_that_its_card_is_lost():
    """In a process of its own, which that ruins."""
    script = """
import torch
from voxmesh.runtime.executor import DeviceExecutor
queue = DeviceExecutor("cuda:0", uses_torch=True).add_stage("talker", 0)
print(queue._device_error())
try:
    torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
except RuntimeError:
    print("the step failed")
print(queue._device_error())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "None\nthe step failed\ncuda:0 is lost" in result.stdout
