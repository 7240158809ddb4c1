"""Qwen3.5's recurrent layers in graphs, and the Triton kernels that let them be captured."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import tiny_qwen3_5
from graphs import run_on_fake_tensors, taped, tensors_in
from helpers import DEVICE, ROOT
from voxmesh.engine.language_model import Prompt
from voxmesh.kernels import Kernels
from voxmesh.kernels.cuda import backend, fused
from voxmesh.kernels.delta_rule import DeltaRecurrence
from voxmesh.kernels.graphs import GraphRunner
from voxmesh.kernels.layout import Layout
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.scheduling.states import EMPTY, MAX_DRAFTS, StateRun

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
META = torch.device("meta")
SMALL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}  # for the interpreter
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny_qwen3_5, "TEXT", tiny_qwen3_5.TEXT | SMALL)
        return str(folder), tiny_qwen3_5.write_qwen3_5(folder, "Qwen3_5")[0]


def span(start, tokens, block, *runs, drafts=()):
    plain = Span(TokenSequence([]), start, tokens, [block], True, len(drafts), state_runs=[StateRun(*r) for r in runs])
    return plain.with_drafts(list(drafts))


@torch.inference_mode()
def test_the_kernels_equal_the_reference_and_write_only_their_targets():
    torch.manual_seed(0)
    taps, speed, bias, weight = (torch.rand(shape).to(DEVICE) for shape in ((4, 88), (4,), (4,), (10,)))
    reference = DeltaRecurrence(4, 2, 12, 10, taps, speed / 8, bias, weight, 0.01)
    spans = [
        span(0, [0] * 3, 0, (EMPTY, 1, 1), (1, 2, 2)),  # it leaves a snapshot
        span(9, [0], 1, (3, 3, 1, 2), drafts=[0, 0]),
        span(9, [0], 2, (4, 5, 1)),
    ]
    layout = Layout(spans, DEVICE)
    projected = torch.randn(layout.offsets[-1] + 1, reference.input_width + 40).to(DEVICE)  # the last is padding
    cache = torch.randn(7, reference.state_floats + (3 + MAX_DRAFTS) * reference.input_width).to(DEVICE)
    expected_cache = cache.clone()
    expected = reference(projected, expected_cache, layout)
    actual = backend.CudaKernels(DEVICE, torch.float32).recurrence(reference)(projected, cache, layout)
    torch.testing.assert_close([actual, cache], [expected, expected_cache], atol=1e-5, rtol=0)


def recording():
    kernels = backend.CudaKernels(DEVICE, torch.float32)
    if DEVICE.type == "cpu":
        kernels.capture = taped
    return kernels


@pytest.mark.parametrize("make_kernels", [recording, lambda: Kernels(DEVICE, torch.float32)], ids=["triton", "plain"])
@torch.inference_mode()
def test_padded_steps_equal_transformers(written, make_kernels, monkeypatch):
    monkeypatch.setattr("voxmesh.kernels.graphs.buckets", lambda limit: [limit])
    monkeypatch.setattr("voxmesh.engine.chat_model.MAX_GRAPH_DRAWS", 0)
    folder, reference = written
    kernels = make_kernels()
    kernels.max_graph_tokens = 5
    model = load_chat_model(folder, kernels, 64)
    for cache in model.decoder.caches:
        cache.fill_(torch.nan)
    replayed, call = [], GraphRunner.__call__
    monkeypatch.setattr(GraphRunner, "__call__", lambda *inputs: replayed.append(len(inputs[-1])) or call(*inputs))
    texts = np.random.default_rng(0).integers(200, size=(2, 8)).tolist()
    first, second = texts
    steps = [
        [span(0, first[:3], 0, (EMPTY, 3, 2), (3, 1, 1))],  # a snapshot on the way, so no graph
        [span(3, first[3:4], 0, (1, 1, 1)), span(0, second[:2], 1, (EMPTY, 2, 2))],
        [span(4, first[4:5], 0, (1, 1, 1), drafts=[first[5], 201]), span(2, second[2:3], 1, (2, 2, 1))],
        [span(6, first[6:7], 0, (1, 1, 1, 1)), span(3, second[3:4], 1, (2, 2, 1))],  # one draft was accepted
    ]
    for spans in steps:
        logits = model.forward(spans, [Prompt([])] * len(spans)).cpu()
        expected = [
            reference(torch.tensor([[*text[: row.start], *row.tokens]])).logits[0, -1 - row.num_drafts :]
            for row, text in zip(spans, texts, strict=False)
        ]
        torch.testing.assert_close(logits, torch.cat(expected), atol=1e-3, rtol=0)
    assert replayed == [3, 4, 2]
    assert model.decoder.caches[0][0].isnan().all(), "padding touches no slot"


def test_a_recurrent_step_reads_no_value_back_and_uses_no_host_memory(written, monkeypatch):
    captured = []

    def launch(kernel, grid, *arguments, **_):
        assert all(tensor.device == META for tensor in tensors_in(arguments)), kernel
        assert all(isinstance(size, int) for size in grid), kernel

    def capture(step):
        step()
        run_on_fake_tensors(step)
        captured.append(step.func.__self__.name)
        return step

    monkeypatch.setattr(fused, "launch", launch)
    for module in ("kernels.cuda.backend", "kernels.graphs"):  # there are no values to compare
        monkeypatch.setattr(f"voxmesh.{module}.agrees", lambda *_: True)
    kernels = backend.CudaKernels(META, torch.bfloat16)
    kernels.max_graph_tokens = 2
    kernels.capture = capture
    load_chat_model(written[0], kernels, 64)
    assert captured.count("the thinker's step") == 2


def test_the_kernels_compile_once_for_ampere_and_hopper():
    command = [sys.executable, ROOT / "tests/support/compile_recurrence.py"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    assert output.splitlines() == [f"_{name} sm_{arch}" for arch in (80, 90) for name in ("delta_rule", "save_history")]
