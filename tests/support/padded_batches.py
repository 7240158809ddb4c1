"""Running a voice's `BatchedForward`s on the CPU as a GPU runs them."""

import asyncio
from unittest.mock import patch

import torch

from graphs import run_on_fake_tensors, taped
from helpers import chain, eventually
from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner


def graph_kernels(monkeypatch, rows):
    """Each length gets one graph, of `rows` requests."""
    monkeypatch.setattr("voxmesh.layers.batched_forward.MAX_BATCH_SIZE", rows)
    monkeypatch.setattr("voxmesh.kernels.graphs.buckets", lambda limit: [limit])
    kernels = Kernels(torch.device("cpu"), torch.float32)
    kernels.max_graph_tokens = 1
    kernels.capture = taped
    return kernels


def watch_batches(monkeypatch):
    """Returns a list, which gets the number of requests in each replay of a graph."""
    batches, call = [], GraphRunner.__call__

    def counted(runner, *inputs):
        assert len(inputs[0]) <= runner.sizes[-1]
        batches.append(len(inputs[0]))
        return call(runner, *inputs)

    monkeypatch.setattr(GraphRunner, "__call__", counted)
    return batches


async def run_in_one_step(worker, requests):
    """Returns each request's chunks, or its error. The stage holds its first step back until all of them have work."""
    async with chain(worker) as stage:
        [actor] = stage.actors
        has_work = worker.has_work
        with patch.object(worker, "has_work", lambda job: False):
            calls = asyncio.gather(*(stage.run(*request) for request in requests), return_exceptions=True)
            await eventually(lambda: sum(map(has_work, actor.jobs.values())) == len(requests))
        results = await calls
        await stage.idle()
    return [result if isinstance(result, Exception) else result[0] for result in results]


def assert_steps_need_no_host(monkeypatch, count, load):
    """`load(kernels)` must build `count` forwards, none of which may read a value or copy one from the host."""
    steps = {}
    monkeypatch.setattr(
        "voxmesh.layers.batched_forward.GraphRunner",
        lambda name, _, step, example, rows: steps.update({name.partition(" at length")[0]: (step, example)}),
    )
    load(Kernels(torch.device("meta"), torch.float32))
    assert len(steps) == count
    for step, example in steps.values():
        inputs = [torch.as_tensor(values, device="meta") for values in example(2)]
        assert len(run_on_fake_tensors(lambda: step(*inputs))) == 2  # noqa: B023
