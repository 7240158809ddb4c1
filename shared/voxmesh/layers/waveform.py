"""A codec decoder's streaming convolutions, which turn its transformer's frames into samples."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.streaming import SILENCE, Chunks, Snake
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.weights.tensors import Take, under

TAPS = 7
DILATIONS = (1, 3, 9)


class Activations(NamedTuple):
    """`x` is [streams, time, channels]. Right padding is safe, since the convolutions are causal.

    Qwen3-Omni trims the start of its transposed convolutions, so its streams lack some leading rows. They are normally
    kept as zeros. In a batch of first chunks alone, `drops_lead` leaves them out, which saves their computation.
    """

    x: Tensor
    chunks: Chunks
    drops_lead: bool = False
    residual: Tensor | None = None  # The next residual unit adds this to its output.


class WaveformLayer(Protocol):
    tails: Tensor

    def __call__(self, activations: Activations) -> Activations: ...


def new_tails(kernels: Kernels, num_slots: int, tail_rows: int, channels: int) -> Tensor:
    """Only the `SILENCE` slot is read before it is written, so on a CPU the others take no memory until used."""
    tails = torch.empty(num_slots, tail_rows, channels, dtype=kernels.dtype, device=kernels.device)
    tails[SILENCE].zero_()
    return tails


class WaveformConvolution:
    """A causal convolution and the Snake after it. `weight` is [outputs, taps, inputs].

    With a `rate` it is a transposed convolution: each output row becomes that many rows of the next layer's input.
    """

    def __init__(
        self,
        kernels: Kernels,
        num_slots: int,
        weight: Tensor,
        bias: Tensor,
        snake: Snake | None,
        dilation: int = 1,
        rate: int = 1,
        trimmed_rows: int = 0,
        adds_residual: bool = False,
        keeps_residual: bool = False,
    ) -> None:
        self._convolve = kernels.streaming_convolution(weight, bias, dilation, snake)
        self.tails = new_tails(kernels, num_slots, (weight.shape[1] - 1) * dilation, weight.shape[2])
        self._rate = rate
        self._trimmed_rows = trimmed_rows
        self._adds_residual = adds_residual
        self._keeps_residual = keeps_residual

    def __call__(self, activations: Activations) -> Activations:
        x, chunks, drops_lead, residual = activations
        table, frame_rows, lead_rows = chunks
        dropped_rows = self._trimmed_rows if drops_lead else 0
        lead_rows += self._trimmed_rows - dropped_rows
        addend = residual if self._adds_residual else None
        y, total = self._convolve(x, self.tails, Chunks(table, frame_rows, lead_rows), addend, self._keeps_residual)
        shape = (len(y), -1, y.shape[2] // self._rate)
        if total is not None:
            residual = total[:, dropped_rows:].reshape(shape)
        chunks = Chunks(table, frame_rows * self._rate, lead_rows * self._rate)
        return Activations(y[:, dropped_rows:].reshape(shape), chunks, drops_lead, residual)


class Upsampler:
    """A transposed convolution whose outputs do not overlap, and a ConvNeXt block."""

    def __init__(self, take: Take, kernels: Kernels, num_slots: int, width: int, ratio: int) -> None:
        weight, bias = _transposed_conv_weights(under(take, "0."), width, width, ratio, taps=1)
        self._ratio = ratio
        self._upsample = kernels.linear(weight[:, 0], bias)
        take = under(take, "1.")
        taps = take("dwconv.conv.weight", width, 1, TAPS)[:, 0].T
        norm = layer_norm(take, kernels, "norm", width, 1e-6)
        self._depthwise = kernels.streaming_depthwise(taps, take("dwconv.conv.bias", width), norm)
        self.tails = new_tails(kernels, num_slots, TAPS - 1, width)
        self._up = fused_linear(take, kernels, width, True, pwconv1=4 * width)
        self._down = fused_linear(take, kernels, 4 * width, True, pwconv2=width)
        self._gamma = kernels.place(take("gamma", width))

    def __call__(self, activations: Activations) -> Activations:
        streams, _, width = activations.x.shape
        x = self._upsample(activations.x.flatten(0, 1)).view(streams, -1, width)
        chunks = Chunks(activations.chunks.table, activations.chunks.frame_rows * self._ratio)
        normed = self._depthwise(x, self.tails, chunks).flatten(0, 1)
        delta = self._down(F.gelu(self._up(normed))).view_as(x)
        return Activations(torch.addcmul(x, delta, self._gamma), chunks, activations.drops_lead)


def conv_weights(take: Take, inputs: int, outputs: int, taps: int) -> tuple[Tensor, Tensor]:
    return take("conv.weight", outputs, inputs, taps).transpose(1, 2), take("conv.bias", outputs)


def _transposed_conv_weights(take: Take, inputs: int, outputs: int, rate: int, taps: int) -> tuple[Tensor, Tensor]:
    """Rewrite a transposed convolution as a plain one with `rate` times the outputs, so no overlap is added."""
    weight = take("conv.weight", inputs, outputs, taps * rate)
    weight = weight.unflatten(2, (taps, rate)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    return weight, take("conv.bias", outputs).repeat(rate)


def _snake(take: Take, width: int, repeats: int = 1) -> Snake:
    frequency = take("alpha", width).float().exp()
    gain = 1 / (take("beta", width).float().exp() + 1e-9)
    return Snake(frequency.repeat(repeats), gain.repeat(repeats))


def _block(
    take: Take, kernels: Kernels, num_slots: int, inputs: int, rate: int, last_snake: Snake, trims_start: bool
) -> list[WaveformLayer]:
    """A transposed convolution and three residual units. Each convolution applies the Snake that follows it."""
    width = inputs // 2
    units = [under(take, f"{number}.") for number in range(2, 2 + len(DILATIONS))]
    weights = _transposed_conv_weights(under(take, "1."), inputs, width, rate, taps=2)
    snake = _snake(under(units[0], "act1."), width, rate)
    layers: list[WaveformLayer] = [
        WaveformConvolution(
            kernels, num_slots, *weights, snake, rate=rate, trimmed_rows=trims_start, keeps_residual=True
        )
    ]
    for unit, next_unit, dilation in zip(units, [*units[1:], None], DILATIONS, strict=True):
        weights = conv_weights(under(unit, "conv1."), width, width, TAPS)
        layers.append(WaveformConvolution(kernels, num_slots, *weights, _snake(under(unit, "act2."), width), dilation))
        weights = conv_weights(under(unit, "conv2."), width, width, 1)
        snake = _snake(under(next_unit, "act1."), width) if next_unit else last_snake
        layers.append(
            WaveformConvolution(kernels, num_slots, *weights, snake, adds_residual=True, keeps_residual=bool(next_unit))
        )
    return layers


def receptive_frames(config: Any) -> int:
    """Return how many earlier frames the layers' tails depend on."""
    frames = 0.0
    rows_per_frame = 1
    for ratio in config.upsampling_ratios:
        rows_per_frame *= ratio
        frames += (TAPS - 1) / rows_per_frame
    frames += (TAPS - 1) / rows_per_frame
    for rate in config.upsample_rates:
        frames += (1 + (TAPS - 1) * sum(DILATIONS) / rate) / rows_per_frame
        rows_per_frame *= rate
    return math.ceil(frames + (TAPS - 1) / rows_per_frame)


def waveform_layers(
    take: Take, kernels: Kernels, config: Any, num_slots: int, input_width: int, trims_start: bool
) -> list[WaveformLayer]:
    """Build the layers, of which the last gives one channel. Each keeps input tails for `num_slots` slots."""
    layers: list[WaveformLayer] = [
        Upsampler(under(take, f"upsample.{index}."), kernels, num_slots, input_width, ratio)
        for index, ratio in enumerate(config.upsampling_ratios)
    ]
    take = under(take, "decoder.")
    num_blocks = len(config.upsample_rates)
    widths = [config.decoder_dim >> index for index in range(num_blocks + 1)]
    snake_names = [*(f"{number}.block.0." for number in range(1, num_blocks + 1)), f"{num_blocks + 1}."]
    snakes = [_snake(under(take, name), width) for name, width in zip(snake_names, widths, strict=True)]
    weights = conv_weights(under(take, "0."), input_width, widths[0], TAPS)
    layers.append(WaveformConvolution(kernels, num_slots, *weights, snakes[0]))
    for index, rate in enumerate(config.upsample_rates):
        block = under(take, f"{index + 1}.block.")
        layers += _block(block, kernels, num_slots, widths[index], rate, snakes[index + 1], trims_start)
    weights = conv_weights(under(take, f"{num_blocks + 2}."), widths[-1], 1, TAPS)
    return [*layers, WaveformConvolution(kernels, num_slots, *weights, None)]


def waveform_weights(config: Any, input_width: int) -> int:
    """Count the values of the layers' large matrices."""
    widths = [config.decoder_dim >> index for index in range(len(config.upsample_rates))]
    blocks = sum((rate + 6) * width**2 for rate, width in zip(config.upsample_rates, widths, strict=True))
    upsampling = sum((ratio + 8) * input_width for ratio in config.upsampling_ratios)
    return blocks + (upsampling + TAPS * config.decoder_dim) * input_width


def waveform_tails(config: Any, input_width: int) -> int:
    """Count the input values that one slot holds for all the layers."""
    *widths, last_width = (config.decoder_dim >> index for index in range(len(config.upsample_rates) + 1))
    tail_rows = TAPS - 1
    before_blocks = (len(config.upsampling_ratios) + 1) * tail_rows * input_width
    in_blocks = sum(width + tail_rows * sum(DILATIONS) * (width // 2) for width in widths)
    return before_blocks + in_blocks + tail_rows * last_width
