"""Two-way tensor parallelism, over gloo or on two GPUs over NCCL. This process is rank 0."""

import asyncio
import os
import queue
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig

from helpers import chain, prompt
from tiny_omni import image, request, sound, text, write_chat_model, write_omni
from tiny_thinkers import reference_tokens
from voxmesh.client import make_options
from voxmesh.core.settings import Settings
from voxmesh.engine import ranks
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.layers.ranks import Ranks
from voxmesh.registry.loading import load_worker

DEVICE = "cuda" if torch.cuda.device_count() > 1 else "cpu"
STATIC_FOLLOWER = """
from voxmesh.registry.follower import follow
from voxmesh.kernels import Kernels
Kernels.max_graph_tokens = 6
follow()
"""


def worker(stage, folder, **settings):
    settings = {"device": DEVICE, "dtype": "float32", "kv_cache_tokens": 512, "max_batch_tokens": 29, **settings}
    return load_worker(stage, Settings(model=str(folder), **settings))[0]


@contextmanager
def split_thinker(folder, monkeypatch):
    """The worker, its follower, and the statuses with which this process would have exited."""
    exits = queue.SimpleQueue()
    monkeypatch.setattr(ranks, "os", SimpleNamespace(environ=os.environ, _exit=exits.put))
    thinker = worker("thinker", folder, tensor_parallel=2)
    [follower] = thinker._model.decoder._ranks.followers
    try:
        yield thinker, follower, exits
    finally:
        follower.kill()
        follower.stdin.close()
        assert exits.get(timeout=30) == 1, "a leader must not outlive its follower"
        (dist.distributed_c10d._abort_process_group if DEVICE == "cuda" else dist.destroy_process_group)()


async def test_a_split_chat_model_with_biases_and_one_key_head_equals_transformers(tmp_path, monkeypatch):
    model, tokenizer = write_chat_model(tmp_path, "llama", num_key_value_heads=1)
    texts = ["what is this " * count for count in (1, 5, 20)]
    with split_thinker(tmp_path, monkeypatch) as (thinker, follower, exits):
        assert thinker._model.decoder.layers[0].attention.heads == 2
        async with chain(thinker) as stage:
            replies = await asyncio.gather(*(stage.run([prompt(text)], make_options(max_tokens=20)) for text in texts))
            await stage.idle()
        assert exits.empty()
        follower.stdin.close()  # as when the leader dies
        assert follower.wait(30) == 0
    tokens = [[token for chunk in chunks for token in chunk.tokens] for chunks, _ in replies]
    assert tokens == [reference_tokens(model, tokenizer, text, 20) for text in texts]


async def test_a_split_omni_thinker_in_static_steps_equals_one_process(tmp_path, monkeypatch):
    folder = write_omni(tmp_path, "a", endless=True)
    requests = [request(sound(1.2), image(40, 30), text("what"))[1], [prompt("what")], [prompt("is this " * 9)]]
    options = make_options(temperature=1, seed=3, ignore_eos=True, max_tokens=12, max_frames=14)

    async def codes(thinker):
        """They depend on every token, and on the hidden states of the media."""
        async with chain(worker("encoder", folder), thinker, worker("talker", folder)) as stages:
            replies = await asyncio.gather(*(stages.run(chunks, options) for chunks in requests))
            await stages.idle()
        return np.array([np.concatenate([chunk.tensors["codes"] for chunk in chunks]) for chunks, _ in replies])

    four_tokens = Layout([bare_span(0, 4, [0])], torch.device(DEVICE))

    def start(command, **options):
        return subprocess.Popen([command[0], "-c", STATIC_FOLLOWER], **options)

    expected = await codes(worker("thinker", folder))
    replayed = []

    def capture(kernels, step):
        is_layers = step.func.__self__.name.endswith("step")
        return lambda: replayed.extend([step.args[0].rows] * is_layers) or step()

    monkeypatch.setattr(Kernels, "max_graph_tokens", 6)
    monkeypatch.setattr(Kernels, "capture", capture)
    monkeypatch.setattr(ranks, "subprocess", SimpleNamespace(Popen=start, PIPE=subprocess.PIPE))
    with split_thinker(folder, monkeypatch) as (thinker, _, _):
        replayed.clear()
        thinker._model.decoder(torch.zeros(4, len(thinker._model.decoder.norm.weight), device=DEVICE), four_tokens)
        np.testing.assert_array_equal(await codes(thinker), expected)
    assert 4 in replayed or DEVICE == "cuda"


@pytest.mark.parametrize(("size", "name"), [(3, "num_attention_heads of 32"), (32, "moe_intermediate_size of 48")])
def test_a_split_that_does_not_divide_the_model_is_refused(size, name):
    config = Qwen3MoeConfig(num_attention_heads=32, num_key_value_heads=4, moe_intermediate_size=48)
    with pytest.raises(StartupError, match=f"--tensor-parallel {size} does not divide the {name}"):
        Ranks(0, size, -1).split(None, config, 128)
