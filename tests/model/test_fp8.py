"""FP8 weights: on the GPU if it has FP8, and otherwise in Triton's interpreter. The weights are random."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("triton")

from helpers import DEVICE, FLOAT32, ROOT
from quantizers import write_quantized
from tiny_omni import write_chat_model
from voxmesh import kernels as backends
from voxmesh.engine.language_model import Prompt
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels, choose_kernels, has_fp8, quantized
from voxmesh.kernels.cuda.backend import CudaKernels
from voxmesh.kernels.cuda.fused.products import FusedDense
from voxmesh.kernels.quantized import bits_for, quantize_matrix
from voxmesh.layers.feed_forward import GatedMlp
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.scheduling.scheduler import Span
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
ON_GPU = DEVICE.type == "cuda"
needs_fp8 = pytest.mark.skipif(ON_GPU and not has_fp8(str(DEVICE)), reason="this GPU has no FP8")
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot multiply bfloat16
SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64, "num_experts": 2, "num_hidden_layers": 1}
FLOAT32_ROUNDING = 2 * torch.finfo(torch.float32).eps


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinkers") / "source"
    write_chat_model(folder, "qwen3_moe", **SIZES)  # both experts are visited, so no rounding changes a route
    return folder


def every_finite_value():
    values = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()
    return values[values.isfinite()]


def assert_rounds_to(actual, exact):
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(actual.float(), exact, rtol=0, atol=tolerance)


def test_a_group_finds_its_grid_whatever_its_largest_value(monkeypatch):
    monkeypatch.setattr(quantized, "FP8_FIT_WEIGHTS", 50 * 128)  # so that the rows take several rounds
    magnitudes = every_finite_value()[:127]  # from zero up
    signs = torch.randint(2, (127, 127)) * 2 - 1
    weight = (magnitudes.expand(127, -1).tril() * signs * torch.rand(127, 1).bfloat16()).to(DEVICE)
    assert torch.equal(quantize_matrix(weight, "fp8").dequantized(), weight)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "transformers", "qwen"])
def test_a_checkpoint_keeps_its_values(source, scheme):
    """By tensor, by channel, and three times by block. Matrices are fused as a layer's q, k and v are."""
    folder, dequantized = write_quantized(source, scheme, block=(128, 128))
    stored, expected = (load_file(path / "model.safetensors") for path in (folder, dequantized))
    names = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn and tensor.shape[1] == 256]
    assert len(names) >= 7
    weights = Weights(Checkpoint(str(folder)), device=DEVICE)
    fused = torch.cat([weights.take(name, *stored[name].shape) for name in names])
    assert (bits_for("stored_fp8", fused), bits_for("stored", fused)) == ("fp8", 8)
    matrix = quantize_matrix(fused, "fp8")
    widened = torch.cat([expected[name] for name in names])
    torch.testing.assert_close(matrix.dequantized().cpu(), widened, rtol=FLOAT32_ROUNDING, atol=0)
    mantissas = torch.cat([stored[name].float() for name in names]).frexp().mantissa
    assert torch.equal(matrix.values.float().cpu().frexp().mantissa, mantissas)


def test_a_rank_that_gets_half_a_block_keeps_its_values_and_other_matrices_take_integers():
    levels = (100 * torch.randn(16, 768)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    weight = (levels * torch.rand(6).bfloat16().repeat_interleave(128)).to(DEVICE)
    share = weight.chunk(4, 1)[1]
    assert bits_for("stored_fp8", share) == quantize_matrix(share, "fp8_64").bits == "fp8_64"
    assert torch.equal(quantize_matrix(share, "fp8_64").dequantized(), share)
    assert bits_for("stored_fp8", weight.chunk(8, 1)[1]) == 8
    assert bits_for("stored_fp8", torch.randn(16, 256).bfloat16()) == 8
    assert bits_for("stored_fp8", torch.randint(-8, 8, (16, 256)) / 64) == 4


def test_sixteen_bit_weights_lose_less_than_under_the_usual_scale():
    weight = torch.randn(64, 256).bfloat16()
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    usual = (weight / scales).to(torch.float8_e4m3fn).float() * scales
    error = (quantize_matrix(weight, bits_for("fp8", weight)).dequantized() - weight).norm()
    assert error < 0.95 * (usual - weight).norm() and error < 0.025 * weight.float().norm()


@needs_fp8
def test_the_kernel_reads_every_value_exactly():
    weight = torch.stack([every_finite_value(), torch.full([254], 448.0)], 1).to(DEVICE)
    y = FusedDense(quantize_matrix(weight, "fp8"), None)(torch.eye(2, dtype=HALF, device=DEVICE))
    assert torch.equal(y.float().T, weight)


@needs_fp8
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize(("bits", "rows", "inputs"), [("fp8", 1, 40), ("fp8", 70, 328), ("fp8_64", 3, 200)])
def test_dense_products(dtype, bits, rows, inputs):
    weight = torch.randn(70, inputs) * torch.linspace(0.01, 0.1, inputs)  # so that the groups' scales differ
    matrix = quantize_matrix(weight.to(DEVICE), bits)
    x, bias = torch.randn(rows, inputs).to(DEVICE, dtype), torch.randn(70).to(DEVICE, dtype)
    assert_rounds_to(FusedDense(matrix, bias)(x), x.float() @ matrix.dequantized().T + bias.float())


@needs_fp8
def test_experts_equal_the_reference_and_are_held_once():
    weights = [{} for _ in range(3)]

    def expert(index, kernels):
        def take(name, *shape):
            noise = torch.randn(shape) * torch.linspace(0.01, 0.1, shape[1])
            return weights[index].setdefault(name, quantize_matrix(noise, "fp8").dequantized())

        return GatedMlp(take, kernels, 136, 40)

    fast, exact = CudaKernels(DEVICE, HALF, "fp8"), Kernels(DEVICE, torch.float32)
    fast_experts, exact_experts = ([expert(index, kernels) for index in range(3)] for kernels in (fast, exact))
    mix, reference = fast.mixture(fast_experts, 2, True), exact.mixture(exact_experts, 2, True)
    down = [mlp.down.weight for mlp in fast_experts]
    assert {matrix.bits for matrix in down} == {"fp8"}
    assert len({matrix.values.untyped_storage().data_ptr() for matrix in down}) == 1
    for tokens in (1, 20):
        x, logits = torch.randn(tokens, 136).to(DEVICE, HALF), torch.randn(tokens, 3).argsort(1).to(DEVICE, HALF)
        assert_rounds_to(mix(x, logits), reference(x.float(), logits.float()))


@needs_fp8
def test_a_thinker_in_qwens_layout_runs_on_its_own_values(source):
    def logits_of(model):
        tokens = list(range(20, 26))
        return model.forward([Span(None, 0, tokens, [0], True, num_drafts=len(tokens) - 1)], [Prompt(tokens)]).cpu()

    folder, dequantized = write_quantized(source, "qwen", suffix="-served")
    model = load_chat_model(str(folder), CudaKernels(DEVICE, HALF, "stored_fp8"), 64)
    [layer] = model.decoder.layers
    linears = (layer.attention.qkv, layer.attention.out, layer.mlp.experts[0].gate_up, layer.mlp.experts[1].down)
    assert {linear.weight.bits for linear in linears} == {"fp8"}
    expected = logits_of(load_chat_model(str(dequantized), FLOAT32, 64))
    assert (logits_of(model) - expected).norm() / expected.norm() < 3 * torch.finfo(HALF).eps


@pytest.mark.parametrize(
    ("capability", "stored"), [((8, 0), "stored"), ((8, 6), "stored"), ((8, 9), "stored_fp8"), ((12, 0), "stored_fp8")]
)
def test_only_a_card_that_has_fp8_takes_it(monkeypatch, capability, stored):
    monkeypatch.setattr(backends, "_device", torch.device)
    monkeypatch.setattr(backends, "_cuda", lambda device, dtype, quantize, use_triton: quantize)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_kernels("cuda:0", "bfloat16", "stored") == stored
    assert choose_kernels("cuda:0", "bfloat16", "stored", use_triton=False) is None
    if stored == "stored_fp8":
        assert choose_kernels("cuda:0", "bfloat16", "fp8") == "fp8"
    for device in ["cpu", "cuda:0"] if stored == "stored" else ["cpu"]:
        with pytest.raises(StartupError, match=rf"--quantize fp8 needs a GPU .*8\.9.*{device} is not.*--quantize int8"):
            choose_kernels(device, "bfloat16", "fp8")


def test_a_gpu_runs_without_triton_only_when_asked_to(monkeypatch):
    monkeypatch.setattr(backends, "_device", torch.device)
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda _: None)
    with pytest.raises(StartupError, match=r"need Triton.*--triton-kernels off"):
        choose_kernels("cuda:0", "bfloat16")
    with pytest.raises(StartupError, match="--quantize int8 needs the Triton kernels"):
        choose_kernels("cuda:0", "bfloat16", "int8", use_triton=False)
    assert type(choose_kernels("cuda:0", "bfloat16", use_triton=False)) is Kernels


def test_the_products_compile_for_hopper():
    command = [sys.executable, ROOT / "tests/support/compile_fp8.py", "90"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(result.stdout.splitlines()) >= 6 and "_dense sm_90" in result.stdout
