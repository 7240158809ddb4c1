"""The encoder of Kyutai's Mimi codec, which turns a recording into Qwen3-TTS's codes. It runs in float32 on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.models.qwen3_tts.codec import codebook
from voxmesh.weights.tensors import Take, under

Layer = Callable[[Tensor], Tensor]


def _convolution(take: Take, inputs: int, outputs: int, taps: int, stride: int = 1, dilation: int = 1) -> Layer:
    weight = take("conv.weight", outputs, inputs, taps).float()
    return partial(_convolve, weight, take("conv.bias", outputs).float(), stride, dilation, "constant")


def _convolve(weight: Tensor, bias: Tensor | None, stride: int, dilation: int, padding: str, x: Tensor) -> Tensor:
    """Convolve [channels, time] causally. The end is padded to a whole stride."""
    before = (weight.shape[2] - 1) * dilation + 1 - stride
    return F.conv1d(F.pad(x, (before, -x.shape[1] % stride), padding), weight, bias, stride, dilation=dilation)


def _residual_unit(take: Take, config: Any, width: int, dilation: int) -> Layer:
    inner = width // config.compress
    first = _convolution(under(take, "block.1."), width, inner, config.residual_kernel_size, dilation=dilation)
    second = _convolution(under(take, "block.3."), inner, width, 1)
    return lambda x: x + second(F.elu(first(F.elu(x))))


def _convolutions(take: Take, config: Any) -> list[Layer]:
    """The checkpoint numbers the layers by their place in this list."""
    layers: list[Layer] = []

    def next_layer() -> Take:
        return under(take, f"layers.{len(layers)}.")

    width = config.num_filters
    layers.append(_convolution(next_layer(), 1, width, config.kernel_size))
    for ratio in reversed(config.upsampling_ratios):
        for index in range(config.num_residual_layers):
            layers.append(_residual_unit(next_layer(), config, width, config.dilation_growth_rate**index))
        layers.append(F.elu)
        layers.append(_convolution(next_layer(), width, 2 * width, 2 * ratio, ratio))
        width *= 2
    layers.append(F.elu)
    layers.append(_convolution(next_layer(), width, config.hidden_size, config.last_kernel_size))
    return layers


class TransformerLayer:
    def __init__(self, take: Take, config: Any) -> None:
        width = config.hidden_size
        heads_width = config.num_attention_heads * config.head_dim
        self._head_dim = config.head_dim

        def norm(name: str) -> Layer:
            weight, bias = (take(f"{name}_layernorm.{part}", width).float() for part in ("weight", "bias"))
            return lambda x: F.layer_norm(x, [width], weight, bias, config.norm_eps)

        def scaled(name: str, inputs: int, scale_name: str) -> Tensor:
            return take(f"{name}.weight", width, inputs).float() * take(f"{scale_name}.scale", width).float()[:, None]

        self._before_attention = norm("input")
        self._before_mlp = norm("post_attention")
        self._qkv = torch.cat([take(f"self_attn.{name}_proj.weight", heads_width, width) for name in "qkv"]).float()
        self._out = scaled("self_attn.o_proj", heads_width, "self_attn_layer_scale")
        self._up = take("mlp.fc1.weight", config.intermediate_size, width).float()
        self._down = scaled("mlp.fc2", config.intermediate_size, "mlp_layer_scale")

    def __call__(self, x: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)

        qkv = F.linear(self._before_attention(x), self._qkv).view(len(x), 3, -1, self._head_dim)
        queries, keys, values = qkv.permute(1, 2, 0, 3)
        attended = F.scaled_dot_product_attention(rotate(queries), rotate(keys), values, mask)
        x = x + F.linear(attended.transpose(0, 1).flatten(1), self._out)
        return x + F.linear(F.gelu(F.linear(self._before_mlp(x), self._up)), self._down)


class ResidualQuantizer:
    def __init__(self, take: Take, config: Any, num_codebooks: int) -> None:
        width = config.codebook_dim
        self._projection = take("input_proj.weight", width, config.hidden_size, 1)[:, :, 0].float()
        layers = [under(take, f"layers.{index}.codebook.") for index in range(num_codebooks)]
        self._codebooks = [codebook(layer, "embed_sum", config.codebook_size, width) for layer in layers]

    def __call__(self, x: Tensor) -> list[Tensor]:
        residual = F.linear(x, self._projection)
        codes = []
        for entries in self._codebooks:
            codes.append(torch.cdist(residual, entries).argmin(1))
            residual = residual - entries[codes[-1]]
        return codes


class MimiEncoder:
    """It uses the first `num_codebooks` codebooks, so the checkpoint's other quantizer tensors are left over."""

    def __init__(self, take: Take, config: Any, num_codebooks: int) -> None:
        width = config.hidden_size
        self._window = config.sliding_window
        self._frequencies = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        self._convolutions = _convolutions(under(take, "encoder."), config)
        self._transformer = [
            TransformerLayer(under(take, f"encoder_transformer.layers.{index}."), config)
            for index in range(config.num_hidden_layers)
        ]
        weight = take("downsample.conv.weight", width, width, 4).float()
        self._downsample = partial(_convolve, weight, None, 2, 1, "replicate")
        num_semantic = config.num_semantic_quantizers
        self._quantizers = [
            ResidualQuantizer(under(take, f"quantizer.{name}_residual_vector_quantizer."), config, count)
            for name, count in (("semantic", num_semantic), ("acoustic", num_codebooks - num_semantic))
        ]

    def __call__(self, samples: Tensor) -> Tensor:
        """Return codes [frames, codebooks]."""
        x = samples[None]
        for convolution in self._convolutions:
            x = convolution(x)
        x = x.T
        positions = torch.arange(len(x))
        distances = positions[:, None] - positions
        mask = (distances >= 0) & (distances < self._window)
        for layer in self._transformer:
            x = layer(x, positions[:, None] * self._frequencies, mask)
        x = self._downsample(x.T).T
        return torch.stack([codes for quantizer in self._quantizers for codes in quantizer(x)], 1)
