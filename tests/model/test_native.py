"""Each build of the C kernels that this CPU runs, against the PyTorch reference."""

import ctypes
import os
import platform
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
import torch.nn.functional as F

from helpers import FLOAT32
from tiny_omni import write_chat_model
from voxmesh import kernels
from voxmesh.core.draws import Stream, keys
from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.engine.language_model import Prompt
from voxmesh.kernels.cpu.backend import NativeKernels
from voxmesh.kernels.cpu.library import Format, usable_builds
from voxmesh.kernels.cpu.packed import Arena
from voxmesh.kernels.reference import LayerNorm
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.scheduling.scheduler import Span

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="x86-64 Linux only"
)
GROUP = 32
SANITIZED = os.environ.get("SANITIZED_BUILD")
each_build = pytest.mark.parametrize(
    "build", [Path(SANITIZED)] if SANITIZED else usable_builds(), ids=lambda path: path.stem
)
each_16_bit_format = pytest.mark.parametrize(
    "form", [Format.FLOAT16, Format.BFLOAT16, Format.INT16], ids=lambda f: f.name
)


def assert_within_rounding(packed, actual, expected):
    """The inputs are exact in both 16-bit floats. INT16 rounds each to its row's scale."""
    tolerance = 1e-4 * (packed.matrix.inputs if packed.matrix.format == Format.INT16 else 0) + 2e-4
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-4)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    """For the C alone. Under the sanitizer each matrix gets an allocation of its own, so that its end is guarded."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if SANITIZED:
        monkeypatch.setattr(Arena, "allocate", lambda _, size: torch.empty(size, dtype=torch.uint8))


@pytest.mark.compiles
def test_the_same_under_address_sanitizer(tmp_path):
    best = usable_builds()[0]
    flags = ["-O1", "-g", "-fsanitize=address", "-fopenmp", "-shared", "-fPIC", "-fno-strict-aliasing", "-march=native"]
    subprocess.run(["cc", *flags, best.parent / "csrc/library.c", "-o", tmp_path / best.name, "-lm"], check=True)
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in ("asan", "stdc++")
    ]
    env = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "SANITIZED_BUILD": str(tmp_path / best.name),
    }
    command = [sys.executable, "-m", "pytest", "-qxs", __file__, "-k", best.stem, "--basetemp", tmp_path / "tmp"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_the_install_built_them():
    assert isinstance(kernels.choose_kernels("cpu", "auto"), NativeKernels)


@each_build
@each_16_bit_format
def test_products_of_odd_shapes(build, form):
    native, rng = NativeKernels(build, form, torch.float32), random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        rows, inputs, outputs = rng.choice([1, 2, 7, 9, 65, 130]), rng.randint(1, 70), rng.randint(1, 100)
        x, weight = (torch.randn(size, inputs).bfloat16().float() for size in (rows, outputs))
        bias = rng.choice([None, torch.randn(outputs)])
        expected = FLOAT32.linear(weight, bias)(x)
        packed = native.linear(weight, bias)
        assert_within_rounding(packed, packed(x), expected)
        some = torch.randint(outputs, (3,))
        assert_within_rounding(packed, native.embedding(weight, packed)(some), weight[some])


@each_build
@pytest.mark.parametrize("inputs", [1, 2, 576, 20_000])
def test_int16_sums_do_not_overflow_for_the_worst_rows(build, inputs):
    """A row that is parallel to an output's weights gives the largest sum that there can be."""
    torch.manual_seed(0)
    rows = torch.stack([torch.ones(inputs), -torch.ones(inputs), torch.randn(inputs), torch.eye(1, inputs)[0]])
    for scale in (1e-12, 1, 1e12):
        product = NativeKernels(build, Format.INT16, torch.float32).linear(rows)(
            torch.cat([rows * scale, 0 * rows[:1]])
        )
        torch.testing.assert_close(product[:4].diag() / scale, rows.square().sum(1), atol=0, rtol=5e-3)
        assert not product[4].any()


@each_build
def test_w8a8_is_exact_for_the_largest_values_and_close_for_others(build):
    native, rng = NativeKernels(build, None, torch.float32).eight_bit(), random.Random(0)
    torch.manual_seed(0)
    signs = torch.cat([torch.ones(1, 200), -torch.ones(1, 200), torch.randn(9, 200).sign(), torch.zeros(1, 200)])
    assert native.linear(signs).matrix.format == Format.W8A8
    torch.testing.assert_close(native.linear(signs)(signs), signs @ signs.T, atol=1e-3, rtol=0)
    for _ in range(60):
        rows, inputs, outputs = rng.choice([1, 2, 7, 9, 65]), rng.randint(1, 200), rng.randint(1, 100)
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
        product = native.linear(weight, bias)
        torch.testing.assert_close(product(x), x @ weight.T + bias, atol=0.08 * inputs**0.5, rtol=0)
        assert torch.equal(product(x)[-1:], product(x[-1:])), "a row ignores its neighbours"
    q, k, v = torch.randn(3, 70, 2, 24)
    torch.testing.assert_close(native.memory(k, v)(q), FLOAT32.memory(k, v)(q), atol=0.06, rtol=0)


@each_build
@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
def test_projections_with_a_norm_an_activation_and_a_residual(build, activation):
    native = NativeKernels(build, Format.FLOAT16, torch.float32)
    torch.manual_seed(0)
    for rows, inputs, normed in [(1, 3, True), (70, 37, False), (800, 64, True)]:
        x, weight, residual = 3 * torch.randn(rows, inputs) + 1, torch.randn(21, inputs).half(), torch.randn(rows, 21)
        norm = LayerNorm(torch.randn(inputs), torch.randn(inputs), 1e-5) if normed else None
        ours, exact = (backend.projection(backend.linear(weight), norm, activation) for backend in (native, FLOAT32))
        torch.testing.assert_close(ours(x, residual), exact(x, residual), atol=1e-3, rtol=0)
        torch.testing.assert_close(ours(x), exact(x), atol=1e-3, rtol=0)


@each_build
def test_instance_norms_with_and_without_a_snake(build):
    native = NativeKernels(build, None, torch.float32)
    torch.manual_seed(0)
    for rows, width in [(1, 3), (257, 37), (1000, 128)]:
        x, (gain, shift, alpha) = torch.randn(rows, width) + 50, torch.rand(3, width) + 0.1
        for vectors in ((gain, shift), (gain, shift, alpha)):
            exact = FLOAT32.instance_norm(x.double(), *vectors).float()
            torch.testing.assert_close(
                native.instance_norm(x, *vectors), exact, atol=5e-3 if rows == 1 else 1e-4, rtol=0
            )


@each_build
@pytest.mark.parametrize("form", [Format.FLOAT16, Format.INT16], ids=lambda f: f.name)
def test_snake_convolutions_equal_torchs_and_a_weight_counts_as_repeated_rows(build, form, monkeypatch):
    native, rng = NativeKernels(build, form, torch.float32), random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        rows, width = rng.choice([2, 5, 22, 23, 97, 1300]), rng.choice([32, 96])
        taps, dilation = rng.choice([1, 3, 5, 7, 11, 15]), rng.choice([1, 3, 5])
        x, weight = torch.randn(rows, width) + 5, torch.randn(width, taps, width)
        gain, shift, alpha, bias = torch.rand(4, width) + 0.1
        counts = torch.randint(1, rng.choice([2, 5]), (rows,))
        addends = list(torch.randn(rng.randint(0, 2), rows, width))
        activated = FLOAT32.instance_norm(x.repeat_interleave(counts, 0), gain, shift, alpha)[counts.cumsum(0) - 1]
        expected = F.conv1d(activated.T, weight.mT, bias, padding="same", dilation=dilation).T + sum(addends)
        arguments = x, gain[None], shift[None], counts[None].float() if counts.max() > 1 else None, addends
        exact, fast = (backend.snake_convolution(weight, bias, dilation, alpha) for backend in (FLOAT32, native))
        for convolve in (exact, fast):
            assert (convolve(*arguments) - expected).norm() < 3e-3 * expected.norm()
        with_three_threads = fast(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: 1)
            assert torch.equal(fast(*arguments), with_three_threads)


@each_build
def test_snake_convolutions_do_not_overflow_when_one_bin_holds_all_of_a_window(build):
    native = NativeKernels(build, Format.INT16, torch.float32)
    ones, zeros = torch.ones(32), torch.zeros(32)
    weight = torch.ones(32, 11, 32)
    for cycles in (0, 1, 16):
        for phase in (0, torch.pi / 4, -torch.pi / 4):
            x = (torch.arange(128.0) * cycles * torch.pi / 16 + phase).cos()[:, None].expand(-1, 32)
            arguments = (x, ones, zeros) if cycles else (x, zeros, ones)
            ours, exact = (backend.snake_convolution(weight, zeros, 1, ones / 100) for backend in (native, FLOAT32))
            torch.testing.assert_close(ours(*arguments), exact(*arguments), atol=0.5, rtol=0)


@each_build
def test_lstms_equal_torchs(build):
    native = NativeKernels(build, None, torch.float32)
    torch.manual_seed(0)
    for rows, inputs, width in [(1, 3, 16), (70, 37, 48), (300, 64, 256)]:
        weights = torch.randn(4 * width, inputs), torch.randn(4 * width, width) / width**0.5, torch.randn(4 * width)
        x = torch.randn(2, rows, inputs) / inputs**0.5
        torch.testing.assert_close(native.lstm(*weights)(x), FLOAT32.lstm(*weights)(x), atol=1e-3, rtol=0)


@each_build
def test_int4_is_exact_on_its_grid_and_closer_than_q4_0_off_it(build):
    native, rng = NativeKernels(build, Format.INT4, torch.float32), random.Random(0)
    torch.manual_seed(0)
    for _ in range(50):
        rows, inputs, outputs = rng.choice([1, 2, 7, 9, 65]), rng.randint(1, 150), rng.randint(1, 100)
        x, weight = torch.randint(-127, 128, (rows, inputs)).float(), torch.randint(-8, 8, (outputs, inputs)).float()
        x[:, ::GROUP], weight[:, ::GROUP], weight[0], bias = 127, -8, 0, torch.randn(outputs)
        torch.testing.assert_close(native.linear(weight / 64, bias)(x), x @ weight.T / 64 + bias, atol=0.02, rtol=0)
    weight, kind = torch.randn(256, 256), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), kind), kind))
    ours = native.linear(weight)(torch.eye(256)).T
    assert (ours - weight).square().sum() < 0.92 * (theirs - weight).square().sum()
    assert native.head(weight).matrix.format == Format.INT8


@each_build
def test_int8_products_are_exact_for_weights_on_their_grid_and_close_for_others(build):
    native, rng = NativeKernels(build, Format.INT8, torch.float32), random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        rows, inputs, outputs = rng.choice([1, 2, 7, 9, 65]), rng.randint(1, 150), rng.randint(1, 100)
        x, bias, weight = torch.randn(rows, inputs), torch.randn(outputs), torch.randn(outputs, inputs)
        x[-1, :GROUP] = 0
        torch.testing.assert_close(native.linear(weight)(x), x @ weight.T, atol=0.04 * inputs**0.5, rtol=0)
        weight = torch.randint(-126, 127, (outputs, inputs)).float()
        weight[:, ::GROUP] = 127
        weight *= 2.0 ** torch.randint(-9, -5, (outputs, inputs)).T[::GROUP].T.repeat_interleave(GROUP, 1)[:, :inputs]
        weight[0] = 0
        # Only the rounding of x to 16-bit integers is left.
        torch.testing.assert_close(native.linear(weight, bias)(x), x @ weight.T + bias, atol=3e-3, rtol=0)


@each_build
@each_16_bit_format
@pytest.mark.parametrize(("rows", "width", "taps", "dilation"), [(60, 3, 7, 9), (9, 21, 2, 1), (5000, 17, 7, 3)])
def test_convolution_and_activations(build, form, rows, width, taps, dilation):
    native = NativeKernels(build, form, torch.float32)
    torch.manual_seed(0)
    x, weight = torch.randn(rows, width).bfloat16().float(), torch.randn(37, taps, width).bfloat16().float()
    starts, bias = torch.randperm(rows - (taps - 1) * dilation), torch.randn(37)
    frequency, gain = 9 * torch.rand(width), torch.rand(width)
    packed = native.convolution(weight, bias, dilation)
    assert_within_rounding(packed, packed(x, starts), FLOAT32.convolution(weight, bias, dilation)(x, starts))
    gates = 30 * torch.cat([x, x.flip(0)], 1) * gain.repeat(2)
    torch.testing.assert_close(native.gated_tanh(gates), FLOAT32.gated_tanh(gates))
    torch.testing.assert_close(
        *(backend.snake(frequency, gain)(x) for backend in (native, FLOAT32)), atol=1e-4, rtol=1e-4
    )


@each_build
@each_16_bit_format
def test_signal_convolutions_equal_torchs_over_any_span(build, form):
    native, rng = NativeKernels(build, form, torch.float32), random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        length, width, outputs = rng.choice([1, 5, 97, 1300]), rng.choice([1, 2, 7, 32, 34]), rng.randint(1, 40)
        taps, dilation, slope = rng.randint(1, 7), rng.randint(1, 12), rng.choice([0.1, 1])
        first, rows = rng.randint(-100, length), rng.randint(1, length + 100)
        x, weight, bias = (
            torch.randn(length, width),
            torch.randn(outputs, taps, width).half().float(),
            torch.randn(outputs),
        )
        addends = list(torch.randn(rng.randint(0, 2), rows, outputs))
        padded = F.pad(F.leaky_relu(x, slope).T, (100, length + 200))
        whole = F.conv1d(padded, weight.mT, bias, dilation=dilation).T
        expected = whole[100 + first :][:rows] + sum(addends)
        for backend in (FLOAT32, native):
            convolved = backend.signal_convolution(weight, bias, dilation, slope)(x, first, rows, addends)
            torch.testing.assert_close(convolved, expected, atol=1e-3 * (taps * width) ** 0.5 * 2, rtol=0)


@each_build
@pytest.mark.parametrize("vocabulary", [1, 2, 30, 2048, 49152])
def test_draws_equal_the_references(build, vocabulary):
    rng, rows = random.Random(0), 100
    logits = 3 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[::3, 1::2] = -torch.inf
    choices = [0, 0.01, 0.7, 1.5], [0, 0, 1, 3, 900], [0, 0.5, 0.95, 1, 1]
    settings = torch.from_numpy(sampling_settings([SamplingParams(*map(rng.choice, choices)) for _ in range(rows)]))
    row_keys = torch.from_numpy(keys(range(rows), Stream.THINKER, [7]))
    ours, expected = (
        backend.sampling(vocabulary)(settings)(logits, row_keys)
        for backend in (NativeKernels(build, None, torch.float32), FLOAT32)
    )
    assert torch.equal(ours, expected)


def test_cpu_isa_caps_the_build(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(runs_here=lambda: 1))
    best = [usable_builds(cap)[0].stem for cap in (None, "avx512", "avx2")]
    assert best == ["libavx512bf16", "libavx512vnni", "libavx2"]


@each_build
@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (2, 5, 130)])
def test_norms(build, shape):
    x, weight = torch.randn(shape), torch.randn(shape[-1])
    torch.testing.assert_close(
        *(backend.rms_norm(weight, 0.1)(x) for backend in (NativeKernels(build, None, x.dtype), FLOAT32))
    )


@each_build
@pytest.mark.parametrize(
    ("frames", "queries", "heads", "dim"), [(1, 1, 1, 32), (45, 131, 3, 64), (150, 1, 2, 96), (7, 3, 2, 5)]
)
@pytest.mark.parametrize(("form", "tolerance"), [(Format.FLOAT16, 1e-4), (Format.INT16, 1e-3)])
def test_attention_over_a_memory(build, form, tolerance, frames, queries, heads, dim):
    torch.manual_seed(0)
    keys, values = torch.randn(frames, 2, heads, dim).half().float().unbind(1)
    q = torch.randn(queries, 3, heads, dim)[:, 1]
    ours, expected = (
        backend.memory(keys, values)(q) for backend in (NativeKernels(build, form, torch.float32), FLOAT32)
    )
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=1e-4)


def logits_of(model, texts, steps):
    """Teacher-forced, with each text in scattered blocks and cut at its own places."""
    for cache in model.decoder.caches:
        cache.fill_(torch.nan)
    logits = []
    for step in range(steps):
        cuts = [(len(text) * step // steps, len(text) * (step + 1) // steps) for text in texts]
        spans = [
            Span(None, a, text[a:b], range(i, 40, 5), True)
            for i, (text, (a, b)) in enumerate(zip(texts, cuts, strict=True))
        ]
        logits.append(model.forward(spans, [Prompt(text) for text in texts]))
    return torch.stack(logits, 1)


@each_build
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"head_dim": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 37}),
        ("qwen2", {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("qwen3", {"hidden_size": 35}),
        ("qwen3_moe", {"head_dim": 16}),
        ("qwen3_moe", {"head_dim": 48, "norm_topk_prob": False, "moe_intermediate_size": 5}),
        ("qwen3_moe", {"head_dim": 12}),
    ],
)
def test_layers_equal_the_reference_and_ignore_their_neighbours(tmp_path, build, architecture, changes):
    write_chat_model(tmp_path, architecture, **changes)
    reference, native = (
        load_chat_model(str(tmp_path), backend, 640) for backend in (FLOAT32, NativeKernels(build, None, torch.float32))
    )
    texts = [random.Random(length).choices(range(256), k=length) for length in (5, 16, 33, 120)]
    together = logits_of(native, texts, 5)
    torch.testing.assert_close(together, logits_of(reference, texts, 5), atol=0.03, rtol=0)
    if changes.get("head_dim") != 12:
        assert torch.equal(logits_of(native, texts[3:], 1)[0, -1], together[3, -1])


@pytest.mark.parametrize(("dtype", "chosen"), [("auto", "float32"), ("bfloat16", "bfloat16"), ("float16", "float16")])
def test_without_them_pytorch_serves_and_says_so(monkeypatch, caplog, dtype, chosen):
    monkeypatch.setattr(kernels, "usable_builds", lambda cpu_isa: [])
    weight, x = torch.arange(45.0).view(9, 5), torch.eye(5, dtype=getattr(torch, chosen))
    assert torch.equal(kernels.choose_kernels("cpu", dtype).linear(weight)(x).float(), weight.T)
    assert "C compiler" in caplog.text and f"with {chosen} weights" in caplog.text
