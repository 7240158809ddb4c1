"""Each Triton kernel against the reference: on the GPU if there is one, and otherwise interpreted."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder

from helpers import DEVICE, ROOT
from voxmesh.core.draws import Stream, keys
from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.kernels.cuda.backend import CudaKernels
from voxmesh.kernels.cuda.fused import attention, experts, pointwise, products, sampling
from voxmesh.kernels.layout import Layout, bare_span, cache_slots
from voxmesh.kernels.quantized import QuantizedMatrix, quantize_matrix
from voxmesh.kernels.reference import RmsNorm, gate
from voxmesh.kernels.sampler import Sampler
from voxmesh.layers.feed_forward import GatedMlp
from voxmesh.scheduling.blocks import BLOCK_TOKENS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the logarithm of no mass
EXACT = Kernels(DEVICE, torch.float32)
# The interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE.type == "cuda")]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_rounds_to(actual, exact):
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(actual.float(), exact, rtol=0, atol=tolerance)


def scattered(shapes, first_key=0):
    """A layout of spans, each given as (start, tokens), in blocks of no order."""
    blocks = iter(np.random.default_rng(0).permutation(64).tolist())
    tables = [[next(blocks) for _ in range(0, start + count, BLOCK_TOKENS)] for start, count in shapes]
    spans = [bare_span(*shape, table) for shape, table in zip(shapes, tables, strict=True)]
    return Layout(spans, DEVICE, first_key)


@every_dtype
def test_norms_and_activations(dtype):
    x, change, weight = (noise(*shape, dtype=dtype) for shape in ((6, 72), (3, 72), (72,)))
    fast, exact = pointwise.FusedNorm(weight, 0.1), RmsNorm(weight.float(), 0.1)
    assert_rounds_to(fast(x[1::2]), exact(x[1::2].float()))
    for pair in zip(fast.after(x[:3], change), exact.after(x[:3].float(), change.float()), strict=True):
        assert_rounds_to(*pair)
    wide = noise(2, 2 * (pointwise.BLOCK + 6), dtype=dtype)
    assert_rounds_to(pointwise.gate(wide), gate(wide.float()))


@every_dtype
@pytest.mark.parametrize("normed", [False, True])
def test_rotation_writes_its_own_slots_and_no_other(dtype, normed):
    layout, weight = scattered([(15, 3), (40, 1)]), noise(3, 12, dtype=dtype)
    qkv, cache, turns = noise(4, 4, 12, dtype=dtype), noise(1024, 2, 12, dtype=dtype), noise(4, 1, 12)
    cos, sin = turns.cos().to(dtype), turns.sin().to(dtype)
    fast_norm, norm = (RmsNorm(gains, 0.1) if normed else None for gains in (weight, weight.float()))
    exact_qkv, exact_cache = (tensor.to(torch.float32, copy=True) for tensor in (qkv, cache))
    q = EXACT.rotation(2, 1, 12, norm)(exact_qkv, (cos.float(), sin.float()), exact_cache, layout)
    assert_rounds_to(attention.rotate(fast_norm, qkv, (cos, sin), cache, layout), q)
    assert_rounds_to(cache, exact_cache)


ATTENTION = {
    "decode": ([(0, 1), (15, 1), (16, 1), (70, 1)], None, 0),
    "verification": ([(14, 4), (60, 8)], None, 0),
    "chunked prefill beside a decode": ([(0, 19), (33, 1), (61, 17)], None, 0),
    "a window": ([(3, 12), (90, 9)], 6, 0),
    "a drafter's first key": ([(1, 3), (20, 1)], None, 1),
    "contexts cut into parts, some empty": ([(400, 2), (2, 1)], None, 0),
}


@every_dtype
@pytest.mark.parametrize("case", ATTENTION)
def test_paged_attention_reads_only_what_was_written(dtype, case):
    shapes, window, first_key = ATTENTION[case]
    layout, cache = scattered(shapes, first_key), noise(1024, 4, 12, dtype=dtype).fill_(torch.nan)
    for span in layout.spans:
        slots = cache_slots(span.blocks, np.arange(first_key, span.end))
        cache[slots.tolist()] = noise(len(slots), 4, 12, dtype=dtype)
    q = noise(layout.offsets[-1], 6, 12, dtype=dtype)
    exact = EXACT.attention(6, 2, 12, window)(q.float(), cache.float(), layout)
    assert_rounds_to(attention.attend(window, q, cache, layout), exact)


@every_dtype
@pytest.mark.parametrize(("tokens", "normalize"), [(1, True), (12, False), (30, True), (131, True)])
def test_mixture_of_experts(dtype, tokens, normalize):
    def take(_, outputs, inputs):
        return noise(outputs, inputs).mul(inputs**-0.5).to(dtype)

    mlps = [GatedMlp(take, EXACT, 72, 40) for _ in range(3)]
    weights = (torch.stack([getattr(mlp, name).weight for mlp in mlps]) for name in ("gate_up", "down"))
    x, logits = noise(tokens, 72, dtype=dtype), (noise(tokens, 3).argsort(1) * 0.75).to(dtype)
    exact = EXACT.mixture(mlps, 2, normalize)(x.float(), logits.float())
    assert_rounds_to(experts.mix(*(tensor.to(dtype) for tensor in weights), 2, normalize, x, logits), exact)


@every_dtype
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "inputs", "has_bias"), [(1, 40, False), (70, 328, True)])
def test_quantized_products(dtype, bits, rows, inputs, has_bias):
    weight = noise(70, inputs) * inputs**-0.5
    matrix, x, bias = quantize_matrix(weight, bits), noise(rows, inputs, dtype=dtype), noise(70, dtype=dtype)
    assert (matrix.dequantized() - weight).norm() / weight.norm() < {8: 0.006, 4: 0.09}[bits]
    exact = x.float() @ matrix.dequantized().T + bias.float() * has_bias
    assert_rounds_to(products.FusedDense(matrix, bias if has_bias else None)(x), exact)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_experts_pass_their_checks_and_hold_their_weights_once(quantize, caplog):
    kernels = CudaKernels(DEVICE, DTYPES[-1], quantize)
    mlps = [GatedMlp(lambda _, *shape: noise(*shape) * shape[1] ** -0.5, kernels, 72, 40) for _ in range(3)]
    mix = kernels.mixture(mlps, 2, True)
    assert mix.func is experts.mix and isinstance(mlps[0].down, products.FusedDense) and not caplog.records
    assert isinstance(mix.args[1], QuantizedMatrix) and mix.args[1].bits == int(quantize[3:])
    assert mlps[0].down.weight.values.data_ptr() == mix.args[1].values.data_ptr()


@pytest.fixture(params=["one program", "chunks"])
def vocabulary_split(request, monkeypatch):
    if request.param == "chunks":  # of 300 logits, three chunks keep 21 each
        monkeypatch.setattr(sampling, "MAX_HELD", 64)
        monkeypatch.setattr(sampling, "CHUNK", 128)


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_makes_the_very_draws_of_the_reference(vocabulary_split, ties):
    kinds = [(0, 0, 1), (1.5, 0, 1), (3, 4, 1), (2, 0, 0.3), (2, 21, 0.5), (4, 22, 0.9), (1, 999, 1), (1, 0, 0)]
    kinds += [(5, 1, 1)]  # which is not greedy where the best tie
    params = [SamplingParams(*kind) for kind in kinds * 2]
    logits = noise(len(params), 300).mul(2).round().div(2) if ties else noise(len(params), 300)
    logits[::2] -= 9
    logits[:, 100:150] = -torch.inf
    logits[-len(kinds) :, 3:297] = -torch.inf  # as a grammar leaves them: fewer than top_k, and most blocks empty
    row_keys = keys(np.arange(len(params))[:, None] - 5, Stream.TALKER, np.arange(2))
    settings, row_keys = (torch.from_numpy(array).to(DEVICE) for array in (sampling_settings(params), row_keys))
    expected = Sampler(settings)(logits, row_keys[:, 1])
    assert sampling.sample(settings, logits, row_keys[:, 1]).tolist() == expected.tolist()
    assert (expected != logits.argmax(1)).sum() >= 5


def test_even_nan_logits_give_a_token_that_can_be_embedded(vocabulary_split):
    settings = torch.tensor([[0, 0, 1], [1, 0, 1], [1, 5, 0.5]], dtype=torch.float32, device=DEVICE)
    tokens = sampling.sample(settings, noise(3, 300).fill_(torch.nan), torch.arange(3, device=DEVICE))
    assert all(0 <= token < 300 for token in tokens.tolist())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only the interpreter shows its loads")
@pytest.mark.parametrize(("vocabulary", "programs"), [(2048, 1), (3072, 1), (152_064, 19)])
def test_a_draw_with_top_k_reads_each_logit_at_most_three_times(monkeypatch, vocabulary, programs):
    logits = noise(1, vocabulary, dtype=torch.bfloat16).float()
    reads, readers, load = np.zeros(vocabulary, int), set(), InterpreterBuilder.create_masked_load

    def counting(builder, pointers, mask, *rest):
        places = (pointers.data.astype(np.int64) - logits.data_ptr())[mask.data] // 4
        places = places[(places >= 0) & (places < vocabulary)]
        np.add.at(reads, places, 1)
        readers.update([builder.grid_idx] if len(places) else [])
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    settings, row_keys = torch.tensor([[1, 50, 0.8]]), torch.tensor([7])
    assert sampling.sample(settings, logits, row_keys) == Sampler(settings)(logits, row_keys)
    assert reads.min() >= 1 and reads.max() <= 3 and len(readers) >= programs


def test_a_wrong_kernel_stops_startup_with_the_option_that_avoids_it(monkeypatch):
    kernels, right = CudaKernels(DEVICE, torch.float32), pointwise.gate
    assert kernels.activation(24) is right
    monkeypatch.setattr(pointwise, "gate", lambda x: right(x) * 1.001)
    with pytest.raises(StartupError, match=r"(?s)the gate kernel for sizes \[40\] failed.*--triton-kernels off"):
        kernels.activation(40)


def test_a_kernel_that_raises_stops_startup_with_its_error(monkeypatch):
    monkeypatch.setattr(sampling, "sample", lambda *_: 1 / 0)
    with pytest.raises(StartupError, match=r"(?s)the sampling kernel.*ZeroDivisionError.*--triton-kernels off"):
        CudaKernels(DEVICE, torch.float32).sampling(50)


@pytest.mark.compiles
def test_kernels_compile_for_ampere_and_hopper_and_none_is_left_for_serving():
    command = [sys.executable, ROOT / "tests/support/compile_ahead.py"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    names = ["rotate", "attend", "merge", "route", "gather", "multiply", "norm", "gate", "dense", "matvec"]
    names += ["experts_up", "experts_down", "attend_frame", "convolve", "depthwise"]
    names += ["sample", "chunk_top_k", "find_cutoff", "group_masses", "sample_from_masses"]
    assert set(output.splitlines()) == {f"_{name} sm_{arch}" for name in names for arch in (80, 90)}


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_transposed_weight_is_quantized_to_the_same_product(quantize):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(64, 16, generator=generator).T, torch.randn(3, 64, generator=generator).to(DEVICE)
    kernels = CudaKernels(DEVICE, torch.float32, quantize)
    assert torch.equal(kernels.linear(weight.contiguous())(x), kernels.linear(weight)(x))
