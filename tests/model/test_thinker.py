"""The engine against transformers, on random weights."""

import asyncio
import json
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import FLOAT32, chain, prompt
from tiny_thinkers import ARCHITECTURES, reference_tokens, write_thinker
from voxmesh.client import make_options
from voxmesh.core.settings import Settings
from voxmesh.engine.language_model import Prompt
from voxmesh.errors import StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.scheduling.deadline import CPU_HORIZONS, Deadline, rank
from voxmesh.scheduling.scheduler import Span
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh.v1.types_pb2 import Trail

TEXTS = [f"Question {i}: " + "why so? " * (i * i) for i in range(9)]


def worker_for(folder, cache_tokens=4096, **settings):
    model = load_chat_model(str(folder), FLOAT32, cache_tokens)
    for cache in model.decoder.caches:
        cache.fill_(torch.nan)  # reading a slot that was never written must show
    return ThinkerWorker(model, Settings(**settings))


async def think(stage, text, delay=0, **options):
    chunks, finish = await stage.run([prompt(text)], make_options(**{"max_tokens": 30, **options}), delay)
    return [token for chunk in chunks for token in chunk.tokens], finish


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_tokens_equal_transformers_alone_batched_chunked_and_preempted(tmp_path, architecture):
    model, tokenizer = write_thinker(tmp_path, architecture)
    expected = [reference_tokens(model, tokenizer, text, 30, repetition_penalty=1.3) for text in TEXTS]
    for cache_tokens, budget in ((4096, 256), (320, 13)):
        async with chain(worker_for(tmp_path, cache_tokens, max_batch_tokens=budget)) as stage:
            assert (await think(stage, TEXTS[3], repetition_penalty=1.3))[0] == expected[3]
            replies = await asyncio.gather(*(think(stage, text, repetition_penalty=1.3) for text in TEXTS))
            assert [tokens for tokens, _ in replies] == expected
            assert stage.actors[0].steps.largest_batch > 2
            assert (stage.actors[0].worker.gauges()["preemptions"] > 0) == (cache_tokens == 320)
            await stage.idle()


async def test_seeds_prefix_reuse_and_forced_prefixes(tmp_path):
    write_thinker(tmp_path, "qwen3")
    async with chain(worker_for(tmp_path)) as stage:
        alone, first = await think(stage, TEXTS[4], temperature=1, seed=5)
        batched = await asyncio.gather(*(think(stage, TEXTS[4], temperature=1, seed=seed) for seed in range(8)))
        assert [tokens == alone for tokens, _ in batched] == [seed == 5 for seed in range(8)]
        assert first.usage.cached_tokens == 0
        assert batched[0][1].usage.cached_tokens == (first.usage.prompt_tokens - 1) // 16 * 16
        assert (await think(stage, TEXTS[4], temperature=1, seed=5, forced_tokens=alone[:11]))[0] == alone
        assert (await think(stage, TEXTS[4], temperature=1))[0] != (await think(stage, TEXTS[4], temperature=1))[0]


def test_a_text_reply_never_blocks_a_new_request_however_slowly_it_is_written(tmp_path):
    write_thinker(tmp_path, "qwen3")
    worker, deadline, options = (
        worker_for(tmp_path),
        Deadline(0, is_spoken=False),
        make_options(max_tokens=9, ignore_eos=True),
    )
    job = Mock(options=options, state=worker.open(options), is_last_stage=True, is_urgent=True, replay=Trail())
    job.cache_salt = ""
    job.defer = lambda work, then: then(work())
    worker.accept(job, prompt("Hi"))
    worker.end_input(job)
    for now in (0, 0.3, 0.6, 0.9, 5):
        job.extend_deadline, job.slack_seconds = partial(deadline.extend, now), deadline.playback.ends_at - now
        [(_, row)] = worker.choose([job])
        worker.record(job, row, worker.run([row])[0])
        both = [Mock(deadline=deadline), Mock(deadline=Deadline(now))]
        assert deadline.playback.ends_at > now and len(rank(both, now, CPU_HORIZONS)) == 2


async def test_a_reply_ends_with_the_context(tmp_path):
    write_thinker(tmp_path, "llama")
    async with chain(worker_for(tmp_path, 64)) as stage:
        _, finish = await think(stage, "Hi", max_tokens=500)
        assert (finish.reason, finish.usage.prompt_tokens + finish.usage.completion_tokens) == ("length", 64)


def logits_of(model, tokens):
    return model.forward([Span(None, 0, tokens, [0, 1], True)], [Prompt(tokens)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.02), ("float16", 0.05), ("bfloat16", 0.4)])
def test_sixteen_bit_kernels_stay_near_float32(tmp_path, dtype, tolerance):
    model, _ = write_thinker(tmp_path, "qwen3", attention_bias=True)
    tokens = list(range(100, 120))
    ours = logits_of(load_chat_model(str(tmp_path), choose_kernels("cpu", dtype), 64), tokens)
    torch.testing.assert_close(ours, model(torch.tensor([tokens])).logits[:, -1], atol=tolerance, rtol=0)


def test_the_whole_step_runs_on_the_chosen_device(tmp_path):
    write_thinker(tmp_path, "qwen3")
    assert logits_of(load_chat_model(str(tmp_path), choose_kernels("meta", "auto"), 64), [1, 2, 3]).is_meta


@pytest.mark.parametrize("fault", ["lacks the tensor", "unexpected", "has shape", "has no file", "damaged"])
def test_a_broken_checkpoint_is_named(tmp_path, fault):
    write_thinker(tmp_path, "llama")
    index_path = tmp_path / "model.safetensors.index.json"
    index = json.loads(index_path.read_text())
    shard = tmp_path / index["weight_map"]["model.norm.weight"]
    match fault:
        case "lacks the tensor":
            del index["weight_map"]["model.norm.weight"]
        case "unexpected":
            index["weight_map"]["model.extra.weight"] = shard.name
        case "has shape":
            tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
            save_file(tensors | {"model.norm.weight": torch.ones(3)}, shard)
        case "has no file":
            shard.unlink()
        case "damaged":
            shard.write_bytes(shard.read_bytes()[:100])
    index_path.write_text(json.dumps(index))
    with pytest.raises(StartupError, match=fault):
        load_chat_model(str(tmp_path), FLOAT32, 64)
