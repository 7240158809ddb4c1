"""The kernels for steps of a few rows and for the code predictor: their results, and how many launches they take."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from helpers import DEVICE
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels, check
from voxmesh.kernels.cuda import backend, fused
from voxmesh.kernels.cuda.fused import expert_matvec, frame_attention, matvec
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.reference import Dense, RmsNorm
from voxmesh.layers.code_predictor import CodePredictor
from voxmesh.layers.decoder import Decoder

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the logarithm of no mass
META = torch.device("meta")
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "mlp_layer_types": ["sparse"] * 2}
MODELS = {
    "dense with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "experts": {**EXPERTS, "norm_topk_prob": True},
    "a shared expert": {
        **EXPERTS,
        "model_type": "qwen3_omni_moe_talker_text",
        "norm_topk_prob": False,
        "shared_expert_intermediate_size": 40,
    },
}


def config(**changes):
    sizes = {"hidden_size": 24, "intermediate_size": 40, "head_dim": 12, "num_hidden_layers": 1, "vocab_size": 50}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64, "num_code_groups": 3}
    rest = {"model_type": "qwen3", "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_parameters": {"rope_theta": 100}}
    return SimpleNamespace(**sizes | rest | changes)


def take(name, *shape):
    values = np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32)
    return torch.from_numpy(values * shape[-1] ** -0.5 + ("norm" in name))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def predict(predictor, rows, device=DEVICE, dtype=torch.float32):
    hidden, first = noise(2, rows, 24).to(device, dtype)
    settings = torch.tensor([[1, 9, 0.8]] * rows, device=device)
    return predictor(
        hidden, first, settings, torch.arange(rows * predictor.num_codebooks, device=device).view(rows, -1)
    )


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(backend, "agrees", lambda *_: True)


@pytest.mark.parametrize("model", MODELS)
def test_a_folded_decoder_equals_the_reference(unchecked, model):
    outputs = []
    for kernels in (backend.CudaKernels(DEVICE, torch.float32), Kernels(DEVICE, torch.float32)):
        decoder = Decoder(take, kernels, config(**MODELS[model]), 32)
        steps = [[bare_span(0, 3, [1]), bare_span(0, 1, [0])], [bare_span(3, 1, [1])]]
        layouts = [Layout(spans, DEVICE) for spans in steps]
        outputs.append([decoder(noise(layout.offsets[-1], 24), layout) for layout in layouts])
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("quantize", "folds"), [("int8", True), ("fp8", True), ("int4", False)])
def test_weights_of_8_bits_are_folded_too(unchecked, monkeypatch, quantize, folds):
    wide = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 384}
    sizes = config(**MODELS["a shared expert"] | wide | {"num_experts": 3, "num_experts_per_tok": 2})
    if quantize == "fp8" and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    decoder = Decoder(take, backend.CudaKernels(DEVICE, torch.float16, quantize), sizes, 16)
    layout, x = Layout([bare_span(0, 1, [0])], DEVICE), noise(1, 128).half()
    inputs = (x, decoder.rotary(layout.positions), layout, range(1))
    if folds:
        tiled = Kernels.stack(decoder.kernels, decoder.layers, decoder.caches)(*inputs)
        torch.testing.assert_close(decoder.stack(*inputs), tiled, rtol=0, atol=0.01)
    assert (count_launches(monkeypatch, lambda: decoder.stack(*inputs)) == 7) == folds


def test_a_product_of_several_tiles_reads_strided_rows():
    dense, norm, x = Dense(noise(2 * 70, 72), noise(2 * 70)), RmsNorm(noise(72), 0.1), noise(6, 72)[1::2]
    arguments = (dense, norm, True, x, noise(3, 70))
    torch.testing.assert_close(matvec.project(*arguments), matvec.project_reference(*arguments), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_experts_that_tie_are_each_visited_once_and_the_first_wins(dtype):
    gate_up, down, x = (noise(*shape).to(dtype) for shape in ((5, 24, 24), (5, 24, 12), (2, 24)))
    weights, norm = expert_matvec.ExpertWeights(gate_up, down, 2, True), RmsNorm(torch.ones_like(x[0]), 0.1)
    tied = torch.tensor([[-3, -1, -1, -2, -1], [-0.0, 0, -1, 0, 0]], dtype=dtype, device=DEVICE)
    clear = torch.tensor([[0, 1, 1, -1, -2], [1, 1, 0, -1, -2]], dtype=dtype, device=DEVICE)
    assert torch.equal(*(expert_matvec.add_experts(weights, norm, x, logits) for logits in (tied, clear)))


@pytest.mark.parametrize("rows", [2, matvec.MAX_ROWS + 1])
def test_the_predictor_gives_the_codes_of_the_reference(unchecked, rows):
    fast, plain = (
        CodePredictor(take, kind(DEVICE, torch.float32), config(), rows) for kind in (backend.CudaKernels, Kernels)
    )
    fast._decoder.caches[0].fill_(torch.nan)
    assert predict(fast, rows).tolist() == predict(plain, rows).tolist()
    caches = [predictor._decoder.caches[0][: rows * 16].unflatten(0, (rows, 16)) for predictor in (fast, plain)]
    torch.testing.assert_close(caches[0][:, :3], caches[1][:, :3], rtol=0, atol=1e-4)
    assert caches[0][:, 3:].isnan().all()


class Launches(TorchDispatchMode):
    """Counts Triton's launches, and PyTorch's operations that are neither views nor allocations."""

    count = 0

    def launch(self, *_, **__):
        self.count += 1

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += not operation.is_view and "empty" not in operation.__name__
        return operation(*arguments, **options or {})


def count_launches(monkeypatch, step):
    launches = Launches()
    monkeypatch.setattr(fused, "launch", launches.launch)
    step()  # layouts are uploaded once
    launches.count = 0
    with launches:
        step()
    return launches.count


@pytest.mark.parametrize(("rows", "per_layer", "per_code"), [(1, 5, 2), (4, 5, 2), (5, 8, 4)])
def test_launches_of_a_frame(unchecked, monkeypatch, rows, per_layer, per_code):
    kernels = backend.CudaKernels(META, torch.bfloat16)
    predictor = CodePredictor(take, kernels, config(num_hidden_layers=5, num_code_groups=16), rows)
    hidden = torch.empty(rows, 24, dtype=torch.bfloat16, device=META)
    settings, keys = torch.empty(rows, 3, device=META), torch.empty(rows, 15, dtype=torch.int64, device=META)
    count = count_launches(monkeypatch, lambda: predictor(hidden, hidden, settings, keys))
    assert count == 15 * (5 * per_layer + per_code) + 2  # the two stack the inputs and the codes


@pytest.mark.parametrize(("model", "per_layer"), [("dense with biases", 6), ("experts", 7), ("a shared expert", 7)])
def test_launches_of_a_decoder_layer(unchecked, monkeypatch, model, per_layer):
    """A long context adds one, which merges the parts of attention."""
    decoder = Decoder(take, backend.CudaKernels(META, torch.bfloat16), config(**MODELS[model], num_hidden_layers=2), 32)
    layout, x = Layout([bare_span(0, 4, [0])], META), torch.empty(4, 24, dtype=torch.bfloat16, device=META)
    angles = decoder.rotary(layout.positions)
    assert count_launches(monkeypatch, lambda: decoder.stack(x, angles, layout, range(2))) == 2 * per_layer


@pytest.mark.parametrize(
    ("module", "function", "name"),
    [(matvec, "project", "matrix-vector"), (expert_matvec, "add_experts", "matrix-vector mixture")],
)
def test_a_wrong_product_stops_startup(monkeypatch, module, function, name):
    right = getattr(module, function)
    monkeypatch.setattr(module, function, lambda *arguments: right(*arguments) * 1.01)
    monkeypatch.setattr(backend, "agrees", lambda *trial: name not in trial[0] or check.agrees(*trial))
    with pytest.raises(StartupError, match=f"the {name} kernel"):
        Decoder(take, backend.CudaKernels(DEVICE, torch.float32), config(**MODELS["experts"]), 32)


def test_attention_that_forgets_the_cache_stops_startup(monkeypatch):
    right = frame_attention.attend
    monkeypatch.setattr(frame_attention, "attend", lambda *given: right(*given[:3], given[3].clone(), given[4]))
    monkeypatch.setattr(backend, "agrees", lambda *trial: "frame" not in trial[0] or check.agrees(*trial))
    with pytest.raises(StartupError, match="the frame attention kernel"):
        CodePredictor(take, backend.CudaKernels(DEVICE, torch.float32), config(), 1)


@pytest.fixture
def bfloat16_as_on_a_card(monkeypatch):
    """The interpreter cannot multiply bfloat16, and does not round to the nearest one."""
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(np.array(widened(source).data, np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest))


def test_right_bfloat16_kernels_pass_their_checks_with_room_to_spare(bfloat16_as_on_a_card, monkeypatch):
    def with_outliers(name, *shape):  # as trained norms have them
        weight = take(name, *shape)
        weight.view(-1)[::11] *= 20 if "norm" in name else 4
        return weight

    monkeypatch.setattr(check, "ROUNDINGS", check.ROUNDINGS / 2)
    kernels = backend.CudaKernels(DEVICE, torch.bfloat16)
    CodePredictor(with_outliers, kernels, config(), 1)
    Decoder(with_outliers, kernels, config(**MODELS["a shared expert"] | {"num_experts": 3}), 32)
    assert {"frame attention", "code sampling", "matrix-vector mixture"} < {key[0] for key in kernels._passed}
