"""Quantized checkpoints against their libraries' own dequantized weights. The weights are random."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import DEVICE, FLOAT32, assert_same_audio, chain, samples_of
from quantizers import SCHEMES, write_quantized
from tiny_omni import image, request, sound, text, write_chat_model, write_omni
from voxmesh.client import make_options
from voxmesh.core.settings import STAGES, Settings
from voxmesh.engine.language_model import Prompt
from voxmesh.errors import StartupError
from voxmesh.kernels import choose_kernels, has_fp8
from voxmesh.kernels.cpu.library import Format
from voxmesh.kernels.quantized import bits_for, quantize_matrix
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.registry.loading import load_worker
from voxmesh.scheduling.scheduler import Span
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights

TOKENS = list(range(20, 50))
SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinkers") / "source"
    write_chat_model(folder, "qwen3_moe", **SIZES, num_experts=2)  # all are visited, so no rounding changes a route
    return folder


def logits_of(model):
    span = Span(None, 0, TOKENS, [0, 1], True, num_drafts=len(TOKENS) - 1)
    return model.forward([span], [Prompt(TOKENS)]).cpu()


def bits_of(linear):
    return {Format.INT4: 4, Format.INT8: 8}[linear.matrix.format] if DEVICE.type == "cpu" else linear.weight.bits


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_text_thinker_has_the_dequantized_weights_and_runs_in_as_few_bits(source, scheme):
    quantized, dequantized = write_quantized(source, scheme)
    with Weights(Checkpoint(str(quantized))) as weights:
        for name, expected in load_file(dequantized / "model.safetensors").items():
            torch.testing.assert_close(weights.take(name, *expected.shape), expected, rtol=1e-6, atol=0)
    expected = logits_of(load_chat_model(str(dequantized), FLOAT32, 64))
    settings = Settings(thinker=str(quantized), device=str(DEVICE), kv_cache_tokens=64, max_batch_tokens=8)
    model = load_worker("thinker", settings)[0]._model
    layer = model.decoder.layers[0]
    bits = 4 if scheme == "W4A16" else 8
    if has_fp8(str(DEVICE)) and scheme in ("W4A16_ASYM", "FP8", "FP8_DYNAMIC"):  # the others' blocks are too narrow
        bits = "fp8_64" if scheme == "W4A16_ASYM" else "fp8"
    assert bits_of(layer.attention.qkv) == bits
    assert bits_of(layer.mlp.experts[1].down) == ("fp8" if bits == "fp8_64" else bits)  # its rows are one group long
    assert (logits_of(model) - expected).norm() / expected.norm() < 0.06


@pytest.mark.parametrize("scheme", ["FP8", None])
def test_scales_of_attention_and_the_kv_cache_change_nothing(source, tmp_path, scheme):
    """Without a scheme, the weights are not quantized at all."""
    original = write_quantized(source, scheme, suffix="attention")[0] if scheme else source
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor for file in original.glob("*.safetensors") for name, tensor in load_file(file).items()}
    for part in ("q", "k", "v", "o_proj.output"):
        tensors |= {f"model.layers.0.self_attn.{part}_{name}": torch.full([1], 3.0) for name in ("scale", "zero_point")}
    save_file(tensors, copy / "model.safetensors")
    config = json.loads((copy / "config.json").read_text())
    config.setdefault("quantization_config", {"quant_method": "compressed-tensors", "format": "dense"})
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    (copy / "config.json").write_text(json.dumps(config))
    settings = {"device": str(DEVICE), "kv_cache_tokens": 64, "max_batch_tokens": 8}
    models = [load_worker("thinker", Settings(thinker=str(path), **settings))[0]._model for path in (original, copy)]
    assert torch.equal(*map(logits_of, models))


async def test_qwen3_omni_speaks_as_with_the_dequantized_weights(tmp_path):
    async def speak(folder, dtype):
        settings = Settings(model=str(folder), device="cpu", dtype=dtype, kv_cache_tokens=512)
        async with chain(*(load_worker(stage, settings)[0] for stage in STAGES)) as stages:
            options = make_options(temperature=0, max_tokens=6, max_frames=8, talker={"temperature": 0})
            return samples_of((await stages.run(request(sound(0.5), image(40, 30), text("what"))[1], options))[0])

    source = write_omni(tmp_path / "source", "a", endless=True)
    for scheme in ("W4A16", "transformers"):
        quantized, dequantized = write_quantized(source, scheme, group=16)
        expected = await speak(dequantized, "float32")
        assert_same_audio(await speak(quantized, "float32"), expected)
        assert len(await speak(quantized, "auto")) == len(expected)


def test_four_bit_grids_are_found_again_without_loss():
    generator = torch.Generator().manual_seed(0)
    levels = torch.stack([torch.randint(-top, min(top, 7) + 1, (256,), generator=generator) for top in range(9)])
    weight = levels * (torch.rand(9, 2, generator=generator) + 0.01).bfloat16().float().repeat_interleave(128, 1)
    assert torch.equal(quantize_matrix(weight, 4).dequantized(), weight)
    native = choose_kernels("cpu", "auto", "stored").linear(weight)
    assert native.matrix.format == Format.INT4
    torch.testing.assert_close(native(torch.eye(256)).T, weight, rtol=1e-6, atol=0)
    weight[8, 3] += 0.3 * weight[8].max() / 7
    assert bits_for("stored", weight) == 8


def test_columns_in_activation_order_take_their_own_groups(source):
    """Older releases of compressed-tensors wrote such checkpoints, and today's cannot."""
    quantized, dequantized = write_quantized(source, "W4A16", suffix="ordered")
    name = "model.layers.0.self_attn.q_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(quantized / "model.safetensors").items()}
    groups = torch.arange(128, dtype=torch.int32) % 2
    save_file(tensors | {f"{name}_g_idx": groups}, quantized / "model.safetensors")
    scales = tensors[f"{name}_scale"]
    levels = load_file(dequantized / "model.safetensors")[name] / scales.repeat_interleave(64, 1)
    torch.testing.assert_close(Weights(Checkpoint(str(quantized))).take(name, 128, 128), levels * scales[:, groups])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "awq"}, "the method awq"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "the format nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized", "transform_config": {"a": 1}}, "transf"),
    ],
)
def test_other_quantizations_are_named(tmp_path, config, words):
    write_chat_model(tmp_path, "llama")
    whole = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    with pytest.raises(StartupError, match=f"is quantized with {words}"):
        load_worker("thinker", Settings(thinker=str(tmp_path), device="cpu"))
