"""The padded steps that graphs capture. A GPU replays them as graphs; a CPU runs them on the reference kernels."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from graphs import run_on_fake_tensors, taped, tensors_in
from helpers import ACCELERATOR, DEVICE, FLOAT32, assert_same_audio, chain, prompt, samples_of
from tiny_omni import image, random_codes, request, sound, text, write_chat_model, write_omni
from tiny_thinkers import reference_tokens, write_mtp_head
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import STAGES, Settings
from voxmesh.engine.language_model import Prompt
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels, choose_kernels
from voxmesh.kernels.cuda import backend, fused
from voxmesh.kernels.graphs import GraphRunner, buckets
from voxmesh.kernels.transfer import upload
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.models.qwen3_omni.loading import build_worker
from voxmesh.models.qwen3_omni.reference import Reference
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh.stages.vocoder import codec_vocoder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
GREEDY = {"temperature": 0, "talker": {"temperature": 0}}
META = torch.device("meta")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_omni(tmp_path_factory.mktemp("omni"), "a", endless=True)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(str(folder))


@pytest.fixture(scope="module")
def mellum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mellum")
    model, tokenizer = write_chat_model(folder, "mellum")
    model.lm_head.weight[5:] = 0  # with so few likely tokens, drafts are often right
    model.save_pretrained(folder, max_shard_size="100KB")
    write_mtp_head(folder, model)
    return folder, model, tokenizer


@pytest.fixture
def padded(monkeypatch, caplog):
    """How often each kind of static step ran with padding rows. Nothing may have fallen back."""
    counts, call = Counter(), GraphRunner.__call__

    def counting(runner, *inputs):
        if runner.sizes and (rows := len(inputs[-1])) <= runner.sizes[-1]:
            counts[runner.name.split()[-1]] += rows not in runner.sizes
        return call(runner, *inputs)

    monkeypatch.setattr(GraphRunner, "__call__", counting)
    yield counts
    assert not [record.message for record in caplog.get_records("call") if record.levelname == "ERROR"]


def static(kernels=None, tokens=24):
    kernels = kernels or choose_kernels(str(DEVICE), "float32")
    if kernels.device.type == "cpu":
        kernels.device = ACCELERATOR
    kernels.max_graph_tokens = tokens
    return kernels


def workers(folder, make_kernels, *stages, **settings):
    """Stages run side by side, so each needs kernels of its own: their graphs share memory."""
    settings = Settings(**{"model": str(folder), "kv_cache_tokens": 1024, "max_batch_rows": 8, **settings})
    built = [build_worker(stage, Source(settings), settings, make_kernels()) for stage in stages]
    for worker in built:
        if decoder := getattr(worker._model, "decoder", None) or getattr(worker._model, "_decoder", None):
            for cache in decoder.caches:
                cache.fill_(torch.nan)  # reading a slot that the request did not write must show
    return built


def test_buckets_end_at_the_limit_and_waste_at_most_half():
    assert (buckets(1), buckets(5)) == ([1], [1, 2, 4, 5])
    assert buckets(100) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 100]
    assert buckets(1024)[-7:] == [256, 384, 512, 640, 768, 896, 1024]


@pytest.mark.parametrize("geometry", ["a", "b"])
async def test_streamed_equals_whole(tmp_path, geometry, padded, monkeypatch):
    monkeypatch.setattr(codec_vocoder, "REPLAY_FRAMES", 48)  # so that one step takes several replays
    model = Reference(str(write_omni(tmp_path, geometry))).model
    cases = [(90, 1), (90, 7), (130, 130), *((frames, 1 + frames % 5) for frames in range(1, 28, 2))]
    inputs = [random_codes(model.config, frames, seed) for seed, (frames, _) in enumerate(cases)]
    streams = [
        [Chunk("codes", tensors={"codes": part.numpy()}) for part in codes.split(size)]
        for codes, (_, size) in zip(inputs, cases, strict=True)
    ]
    async with chain(
        *workers(tmp_path, static, "vocoder", max_requests=9, max_chunk_frames=11), device=ACCELERATOR
    ) as stage:
        outputs = await asyncio.gather(*map(stage.run, streams[:9]))
        outputs += await asyncio.gather(*map(stage.run, streams[9:]))  # on the state that those left
        await stage.idle()
    for codes, (chunks, _) in zip(inputs, outputs, strict=True):
        assert_same_audio(samples_of(chunks), model.code2wav(codes.T[None]).ravel().numpy())
    assert padded["frames"]


async def test_batched_equals_solo_and_transformers_and_idle_is_empty(folder, reference, padded):
    requests = [
        request(sound(1.2), image(40, 30), text("what")),
        *(request(text("what is this " * count)) for count in (1, 2, 4, 7)),
    ]
    expected = [reference.reply(turns, 8, 20).audio for turns, _ in requests]
    options = make_options(**GREEDY, max_tokens=8, max_frames=20)
    built = workers(folder, static, *STAGES, kv_cache_tokens=144, max_batch_tokens=29, max_chunk_frames=4)
    async with chain(*built, device=ACCELERATOR) as stages:
        solo = await stages.run(requests[0][1], options)
        batched = await asyncio.gather(*(stages.run(chunks, options) for _, chunks in requests))
        await stages.idle()
    for (chunks, _), audio in zip([solo, *batched], expected[:1] + expected, strict=True):
        assert_same_audio(samples_of(chunks), audio)
    assert set(padded) == {"tower", "step", "draw", "prefill", "frame", "frames"} and padded.total() > 3


async def test_seeded_frames_ignore_padding_and_preemption(folder, padded):
    async def speak(make_kernels, **settings):
        async with chain(*workers(folder, make_kernels, "talker", **settings), device=ACCELERATOR) as stage:
            tokens = [Chunk("tokens", tokens=list(range(20, 30)))]
            runs = (stage.run(tokens, make_options(seed=seed, max_frames=20 + seed)) for seed in range(7))
            replies = await asyncio.gather(*runs)
            await stage.idle()
            codes = [[frame for chunk in chunks for frame in chunk.tensors["codes"].tolist()] for chunks, _ in replies]
            return codes, stage.actors[0].worker.gauges()["preemptions"]

    codes, preemptions = await speak(static, kv_cache_tokens=192)
    assert codes == (await speak(lambda: FLOAT32))[0]
    assert preemptions and padded["frame"]


@pytest.mark.parametrize("speculate", ["ngram", "mtp"])
async def test_speculative_equals_plain(mellum, speculate, padded):
    folder, model, tokenizer = mellum
    texts, drafts = ["what is this " * count for count in (1, 3, 9)], []
    expected = [reference_tokens(model, tokenizer, text, 40) for text in texts]
    for kernels in (static(), FLOAT32):
        worker = ThinkerWorker(
            load_chat_model(str(folder), kernels, 512, speculate == "mtp"), Settings(speculate=speculate)
        )
        async with chain(worker, device=ACCELERATOR) as stage:
            runs = (stage.run([prompt(text)], make_options(max_tokens=40)) for text in texts)
            replies = await asyncio.gather(*runs)
            await stage.idle()
        assert [[token for chunk in chunks for token in chunk.tokens] for chunks, _ in replies] == expected
        assert sum(finish.usage.accepted_prediction_tokens for _, finish in replies)
        assert sum(finish.usage.rejected_prediction_tokens for _, finish in replies)
        tokens = expected[0][:20] + expected[0][:5]
        sequence, drafter = TokenSequence(tokens), worker._drafter
        worker._model.forward([Span(sequence, 0, tokens[:-1], [0, 1], False)], [Prompt(tokens)], drafter)
        drafts += drafter.propose([Span(sequence, 24, tokens[-1:], [0, 1], True, num_draft_slots=3)])
    assert drafts[0] == drafts[1] and len(drafts[0]) == 3, "a wrong drafter would still give the right text"
    assert padded["step"]


def logits_of(model, tokens):
    return model.forward([Span(None, 0, tokens, [2], True)], [Prompt(tokens)]).cpu()


def test_padding_writes_to_the_spare_block_alone(mellum, padded):
    model = load_chat_model(str(mellum[0]), static(), 64)
    for cache in model.decoder.caches:
        cache.fill_(7)
    logits_of(model, [5, 6, 7, 8, 9])
    for cache in model.decoder.caches:
        written = (cache != 7).flatten(1).any(1).nonzero().ravel().tolist()
        assert written == [*range(2 * BLOCK_TOKENS, 2 * BLOCK_TOKENS + 5), 4 * BLOCK_TOKENS]


def stale(step):
    out = step()
    return lambda: out


def refused(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "words"), [(stale, "failed its check"), (refused, "could not be captured")])
def test_a_bad_graph_stops_start_up_and_names_the_option_that_avoids_it(mellum, capture, words):
    kernels = static(tokens=4)
    kernels.capture = capture
    with pytest.raises(
        StartupError, match=f"(?s)the graph of the thinker's step for 4 rows {words}.*--cuda-graphs off"
    ):
        load_chat_model(str(mellum[0]), kernels, 64)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the tests above run real graphs")
async def test_triton_kernels_replayed_from_a_recording_equal_transformers(folder, reference, padded):
    turns, chunks = request(text("what"))
    expected, kernels = reference.reply(turns, 3, 3), static(backend.CudaKernels(DEVICE, torch.float32), 1)
    kernels.capture = taped
    built = workers(folder, lambda: kernels, *STAGES[1:], max_batch_rows=1, max_chunk_frames=1, speculate="off")
    async with chain(*built) as stages:  # the interpreter is not thread-safe, so the stages take turns
        for actor in stages.actors:
            actor._queue._compute = stages.actors[0]._queue._compute
        audio, _ = await stages.run(chunks, make_options(**GREEDY, max_tokens=3, max_frames=3))
    assert_same_audio(samples_of(audio), expected.audio)
    assert set(padded) == {"step", "draw", "frame", "frames"}


def test_no_captured_step_reads_a_value_back_or_uses_host_memory(folder, mellum, monkeypatch):
    captured = Counter()

    def launch(kernel, grid, *arguments, **_):
        assert all(tensor.device == META for tensor in tensors_in(arguments)), kernel
        assert all(isinstance(size, int) for size in grid), kernel

    def capture(step):
        step()
        run_on_fake_tensors(step)
        captured[step.func.__self__.name] += 1
        return step

    monkeypatch.setattr(fused, "launch", launch)
    for module in ("kernels.cuda.backend", "kernels.graphs"):  # there are no values to compare
        monkeypatch.setattr(f"voxmesh.{module}.agrees", lambda *_: True)
    kernels = static(backend.CudaKernels(META, torch.bfloat16), 2)
    kernels.capture = capture
    workers(folder, lambda: kernels, *STAGES[1:], max_batch_rows=2, max_chunk_frames=2)
    load_chat_model(str(mellum[0]), kernels, 64, with_mtp=True)
    assert captured == {
        "the thinker's step": 12,  # Omni's has three parts for media rows too, and Mellum has two kinds of layer
        "the thinker's draw": 4,
        "the drafter's step": 2,
        "the talker's prefill": 2,
        "the talker's frame": 2,
        "code2wav's chunks of 1 frames": 2,
        "code2wav's chunks of 2 frames": 2,
    }


HOST_WORK = {
    "a number": lambda x: x.sum().item(),
    "a list": lambda x: x.tolist(),
    "a branch": lambda x: x if x.any() else -x,
    "a size that depends on values": lambda x: x[x > 0],
    "a copy out": lambda x: x.cpu(),
    "a copy in": lambda x: x + upload(np.ones(2), META),
    "a constant": lambda x: x + x.new_tensor([1, 2]),
    "a list as an index": lambda x: x[[1, 0]],
    "the reference's mixture": lambda x: Kernels(META, x.dtype).mixture([abs, abs], 1, True)(x, x),
}


@pytest.mark.parametrize("work", HOST_WORK)
def test_fake_tensors_notice(work):
    x = torch.empty(2, 2, device=META)
    run_on_fake_tensors(lambda: x + 1)
    with pytest.raises((RuntimeError, AssertionError)):
        run_on_fake_tensors(lambda: HOST_WORK[work](x))
