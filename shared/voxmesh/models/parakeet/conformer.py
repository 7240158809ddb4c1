"""Parakeet's encoder. A batch packs its windows' frames end to end, so nothing is padded."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.weights.tensors import Take, under

BATCH_NORM_EPS = 1e-5


class Subsampling:
    """Strided convolutions, from [10 ms frames, mels] to [80 ms frames, width]."""

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        channels = config.subsampling_conv_channels
        size = config.subsampling_conv_kernel_size
        num_stages = int(math.log2(config.subsampling_factor))
        self._strides = {"stride": config.subsampling_conv_stride, "padding": (size - 1) // 2}

        def strided(index: int) -> tuple[Tensor, Tensor]:
            weight = kernels.place(take(f"layers.{index}.weight", channels, 1, size, size))
            return weight, kernels.place(take(f"layers.{index}.bias", channels))

        def pointwise(index: int) -> Linear:
            weight = take(f"layers.{index}.weight", channels, channels, 1, 1).flatten(1)
            return kernels.linear(weight, take(f"layers.{index}.bias", channels))

        self._first = strided(0)
        self._separable = [(strided(3 * stage - 1), pointwise(3 * stage)) for stage in range(1, num_stages)]
        bands = config.num_mel_bins // config.subsampling_conv_stride**num_stages
        weight = take("linear.weight", config.hidden_size, channels * bands)
        weight = weight.unflatten(1, (channels, bands)).mT.flatten(1)  # our channels come last
        self._linear = kernels.linear(weight, take("linear.bias", config.hidden_size))
        self._scale = math.sqrt(config.hidden_size) if config.scale_input else 1

    def __call__(self, features: Tensor) -> Tensor:
        x = self._convolve(features[:, :, None], *self._first).relu_()
        for depthwise, pointwise in self._separable:
            x = self._convolve(x, *depthwise)
            x = pointwise(x.flatten(0, 1)).view(x.shape).relu_()
        return self._linear(x.flatten(1)) * self._scale

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """x is [frames, bands, channels], as is the result."""
        y = F.conv2d(x[None].permute(0, 3, 1, 2), weight, bias, groups=x.shape[2], **self._strides)
        return y.permute(0, 2, 3, 1)[0]


class ConformerFeedForward:
    """A conformer's half-step MLP. The factor of one half is folded into the weights of `linear2`."""

    def __init__(self, take: Take, kernels: Kernels, config: Any, number: int) -> None:
        width = config.hidden_size
        inner = config.intermediate_size
        norm = layer_norm(take, kernels, f"norm_feed_forward{number}", width)
        take = under(take, f"feed_forward{number}.")
        up = fused_linear(take, kernels, width, config.attention_bias, linear1=inner)
        down = fused_linear(lambda *tensor: take(*tensor) / 2, kernels, inner, config.attention_bias, linear2=width)
        self._up = kernels.projection(up, norm)
        self._down = kernels.projection(down, activation="silu")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(x), residual=x)


class RelativeAttention:
    """Transformer-XL's attention. `sinusoids` has a row for each distance, from furthest back to furthest ahead."""

    def __init__(self, take: Take, kernels: Kernels, config: Any, sinusoids: Tensor) -> None:
        width = config.hidden_size
        self._heads = config.num_attention_heads
        dim = width // self._heads
        norm = layer_norm(take, kernels, "norm_self_att", width)
        take = under(take, "self_attn.")
        qkv = fused_linear(take, kernels, width, config.attention_bias, q_proj=width, k_proj=width, v_proj=width)
        self._qkv = kernels.projection(qkv, norm)
        self._out = kernels.projection(fused_linear(take, kernels, width, config.attention_bias, o_proj=width))
        self._content_bias = kernels.place(take("bias_u", self._heads, dim))[:, None]
        self._position_bias = kernels.place(take("bias_v", self._heads, dim))[:, None]
        keys = sinusoids @ take("relative_k_proj.weight", width, width).float().T * dim**-0.5
        self._position_keys = kernels.place(keys.view(-1, self._heads, dim).transpose(0, 1).contiguous())

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        qkv = self._qkv(x).view(len(x), 3, self._heads, -1)
        return self._out(torch.cat([self._attend(window) for window in qkv.split(list(lengths))]), residual=x)

    def _attend(self, qkv: Tensor) -> Tensor:
        length = len(qkv)
        q, k, v = qkv.permute(1, 2, 0, 3)
        middle = self._position_keys.shape[1] // 2
        by_distance = (q + self._position_bias) @ self._position_keys[:, middle + 1 - length : middle + length].mT
        # The score of query i and key j is in column length - 1 - i + j.
        strides = (by_distance.stride(0), by_distance.stride(1) - 1, 1)
        bias = by_distance.as_strided((self._heads, length, length), strides, length - 1)
        scores = torch.baddbmm(bias, q + self._content_bias, k.mT, alpha=q.shape[2] ** -0.5)
        return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


class ConformerConvolution:
    """A conformer's convolution module. Its batch norm is folded into the depthwise weights."""

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width = config.hidden_size
        norm = layer_norm(take, kernels, "norm_conv", width)
        take = under(take, "conv.")

        def bias_of(name: str, size: int) -> Tensor:
            return take(f"{name}.bias", size).float() if config.convolution_bias else torch.zeros(size)

        def pointwise(name: str, outputs: int) -> Linear:
            return kernels.linear(take(f"{name}.weight", outputs, width, 1)[:, :, 0], bias_of(name, outputs))

        self._up = kernels.projection(pointwise("pointwise_conv1", 2 * width), norm)
        self._down = kernels.projection(pointwise("pointwise_conv2", width), activation="silu")
        gain = take("norm.weight", width).float() * (take("norm.running_var", width).float() + BATCH_NORM_EPS).rsqrt()
        taps = take("depthwise_conv.weight", width, 1, config.conv_kernel_size)[:, 0].T
        self._taps = kernels.place((taps * gain).contiguous()).unbind()
        centred = bias_of("depthwise_conv", width) - take("norm.running_mean", width)
        self._bias = kernels.place(centred * gain + take("norm.bias", width))

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        gated = F.glu(self._up(x))
        mixed = torch.cat([self._depthwise(window) for window in gated.split(list(lengths))])
        return self._down(mixed, residual=x)

    def _depthwise(self, x: Tensor) -> Tensor:
        padding = len(self._taps) // 2
        padded = F.pad(x, (0, 0, padding, padding))
        y = self._bias.repeat(len(x), 1)
        for offset, tap in enumerate(self._taps):
            y.addcmul_(padded[offset : offset + len(x)], tap)
        return y


class ConformerBlock:
    def __init__(self, take: Take, kernels: Kernels, config: Any, sinusoids: Tensor) -> None:
        self._first_feed_forward = ConformerFeedForward(take, kernels, config, 1)
        self._attention = RelativeAttention(take, kernels, config, sinusoids)
        self._convolution = ConformerConvolution(take, kernels, config)
        self._second_feed_forward = ConformerFeedForward(take, kernels, config, 2)
        self._norm = layer_norm(take, kernels, "norm_out", config.hidden_size)

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        x = self._first_feed_forward(x)
        x = self._attention(x, lengths)
        x = self._convolution(x, lengths)
        return self._norm(self._second_feed_forward(x))


def load_blocks(take: Take, kernels: Kernels, config: Any, max_frames: int) -> list[ConformerBlock]:
    width = config.hidden_size
    distances = torch.arange(max_frames - 1, -max_frames, -1)
    angles = distances[:, None] * (1 / 10_000 ** (torch.arange(0, width, 2) / width))
    sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    return [
        ConformerBlock(under(take, f"layers.{i}."), kernels, config, sinusoids) for i in range(config.num_hidden_layers)
    ]
