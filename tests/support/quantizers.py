"""Quantized copies of a checkpoint, made by the libraries that people make them with."""

import json
import shutil
from types import SimpleNamespace

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

BLOCK = (8, 16)
SCHEMES = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "transformers"]


def _calibrate(layer):
    """By the least and the most of each block."""
    rows, columns = layer.weight_scale.view(len(layer.weight_scale), -1).shape
    blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)
    layer.weight_scale.copy_(scale.bfloat16().view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))


def _compressed_tensors(matrices, preset, group, block, folder):
    model = nn.ModuleList(nn.Linear(*matrix.shape[::-1], bias=False) for matrix in matrices.values())
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = group
    if scheme.weights.block_structure:
        scheme.weights.block_structure = list(block)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    for layer, matrix in zip(model, matrices.values(), strict=True):
        layer.weight.copy_(matrix)
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    stored = {
        name.removesuffix("weight") + part: tensor.clone()
        for name, layer in zip(matrices, model, strict=True)
        for part, tensor in layer.state_dict().items()
    }
    compressor.decompress_model(model)
    return stored, {name: layer.weight.data for name, layer in zip(matrices, model, strict=True)}


def _transformers(matrices, block, folder):
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(quantizer).convert(matrices)
    widen = Fp8Dequantize(quantizer)._dequantize_one
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(whole))
    return stored, {name: widen(stored[name], stored[f"{name}_scale_inv"], torch.float32) for name in matrices}


def _qwen(matrices, folder):
    """The layout of Qwen's own FP8 releases, whose script is not published. Blocks at the edges may be partial."""
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    stored, widened = {}, {}
    for name, matrix in matrices.items():
        scales = nn.functional.max_pool2d(matrix.abs().float()[None], 128, ceil_mode=True)[0].div(448).bfloat16()
        spread = torch.kron(scales.float(), torch.ones(128, 128))[: len(matrix), : matrix.shape[1]]
        stored[name] = (matrix / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        widened[name] = stored[name].float() * spread
    return stored, widened


def write_quantized(source, scheme, group=64, suffix="", block=BLOCK):
    """Two new folders: the quantized checkpoint, and one that holds the library's own dequantized weights."""
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    matrices = {
        name: tensor
        for name, tensor in tensors.items()
        if name.endswith("_proj.weight")
        and tensor.ndim == 2
        and not (tensor.shape[1] % group or len(tensor) % block[0])
    }
    assert matrices
    quantized, dequantized = (
        shutil.copytree(
            source, source.with_name(f"{scheme}-{name}{suffix}"), ignore=shutil.ignore_patterns("*.safetensors*")
        )
        for name in ("quantized", "dequantized")
    )
    if scheme == "transformers":
        stored, widened = _transformers(matrices, block, quantized)
    elif scheme == "qwen":
        stored, widened = _qwen(matrices, quantized)
    else:
        stored, widened = _compressed_tensors(matrices, scheme, group, block, quantized)
    plain = {name: tensor for name, tensor in tensors.items() if name not in matrices}
    for folder, replaced in ((quantized, stored), (dequantized, widened)):
        save_file(
            {name: tensor.contiguous() for name, tensor in (plain | replaced).items()}, folder / "model.safetensors"
        )
    return quantized, dequantized
