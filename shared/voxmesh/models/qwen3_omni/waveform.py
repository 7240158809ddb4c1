"""code2wav's convolutions, streaming. A batch is its requests' rows end to end, [time, channels]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.transfer import upload
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.weights.tensors import Take, under

TAPS = 7
DILATIONS = (1, 3, 9)

Tails = dict[object, Tensor]  # one request's state: the last input rows of each convolution


@dataclass
class Signal:
    x: Tensor
    lengths: Sequence[int]
    tails: Sequence[Tails]

    def holding(self, x: Tensor) -> "Signal":
        return Signal(x, self.lengths, self.tails)


@dataclass
class Grid:
    """The signal of a static step: each request has `chunk_frames` frames of x, of which `frames` are true.

    No output depends on a later input, so the false frames change nothing. A request's first `lead` rows
    stand for those that unpadded convolutions do not make, and count as zeros like all before them.
    """

    x: Tensor
    chunk_frames: int
    slots: Tensor  # [requests]: where each keeps its tails
    positions: Tensor  # [requests, 1], in frames, like `frames`
    frames: Tensor
    tails: Tails  # of all requests, [slots, reach, channels]
    slot_count: int
    lead: int = 0

    def holding(self, x: Tensor) -> "Grid":
        return replace(self, x=x)


Layer = Callable[[Signal | Grid], Signal | Grid]


class Streamed:
    """A convolution that reaches back by `reach` rows, which each request keeps as its tail."""

    def __init__(self, convolve: Callable[[Tensor, Tensor], Tensor], reach: int, padded: bool, rate: int = 1) -> None:
        self._convolve = convolve
        self._reach = reach
        self._padded = padded
        self._rate = rate

    def _on_grid(self, grid: Grid) -> Grid:
        reach = self._reach
        x = grid.x.unflatten(0, (len(grid.slots), -1))
        requests, time, channels = x.shape
        each, steps = (torch.arange(size, device=x.device) for size in (requests, reach + time))
        if reach:
            if self not in grid.tails:  # in the run before the first capture
                grid.tails[self] = x.new_zeros(grid.slot_count, reach, channels)
            tails = grid.tails[self]
            frame_rows = time // grid.chunk_frames
            early = grid.positions * frame_rows + steps < reach + grid.lead  # so no slot needs clearing
            x = torch.cat([tails[grid.slots], x], 1).masked_fill_(early[:, :, None], 0)
            tails[grid.slots] = x[each[:, None], grid.frames * frame_rows + steps[:reach]]
        y = self._convolve(x.flatten(0, 1), (each[:, None] * (reach + time) + steps[:time]).flatten())
        lead = (grid.lead + reach * (not self._padded)) * self._rate
        return replace(grid, x=y.view(-1, y.shape[1] // self._rate), lead=lead)

    def __call__(self, signal: Signal | Grid) -> Signal | Grid:
        if isinstance(signal, Grid):
            return self._on_grid(signal)
        x = signal.x
        fresh = x.new_zeros(self._reach * self._padded, x.shape[1])
        pairs = [
            (tails.get(self, fresh), own) for tails, own in zip(signal.tails, x.split(signal.lengths), strict=True)
        ]
        joined = torch.cat([part for pair in pairs for part in pair])
        starts = []
        offset = 0
        for tails, (tail, own) in zip(signal.tails, pairs, strict=True):
            end = offset + len(tail) + len(own)
            starts.append(np.arange(offset, end - self._reach))
            tails[self] = joined[max(offset, end - self._reach) : end].clone()
            offset = end
        y = self._convolve(joined, upload(np.concatenate(starts), x.device))
        return Signal(y.view(-1, y.shape[1] // self._rate), [len(own) * self._rate for own in starts], signal.tails)


def causal(take: Take, kernels: Kernels, inputs: int, outputs: int, dilation: int = 1) -> Streamed:
    weight = take("conv.weight", outputs, inputs, TAPS)
    bias = take("conv.bias", outputs)
    return Streamed(kernels.convolution(weight.transpose(1, 2), bias, dilation), (TAPS - 1) * dilation, padded=True)


def transposed(take: Take, kernels: Kernels, inputs: int, outputs: int, rate: int, taps: int) -> Streamed:
    """`rate` output rows are one wide row of a plain convolution, so there is no overlap to add.

    transformers trims both ends, which leaves the outputs that have all their inputs: nothing is padded.
    """
    weight = take("conv.weight", inputs, outputs, taps * rate)
    bias = take("conv.bias", outputs)
    weight = weight.unflatten(2, (taps, rate)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
    return Streamed(kernels.convolution(weight, bias.repeat(rate), 1), taps - 1, padded=False, rate=rate)


def snake(take: Take, kernels: Kernels, width: int) -> Layer:
    activate = kernels.snake(take("alpha", width).float().exp(), 1 / (take("beta", width).float().exp() + 1e-9))
    return lambda signal: signal.holding(activate(signal.x))


def conv_next(take: Take, kernels: Kernels, width: int) -> Layer:
    taps = kernels.place(take("dwconv.conv.weight", width, 1, TAPS)[:, 0].T)
    bias, gamma, scale, shift = (
        kernels.place(take(name, width)) for name in ("dwconv.conv.bias", "gamma", "norm.weight", "norm.bias")
    )
    offsets = torch.arange(TAPS, device=kernels.device)
    depthwise = Streamed(lambda x, starts: (x[starts[:, None] + offsets] * taps).sum(1) + bias, TAPS - 1, padded=True)
    up = fused_linear(take, kernels, width, True, pwconv1=4 * width)
    down = fused_linear(take, kernels, 4 * width, True, pwconv2=width)

    def block(signal: Signal | Grid) -> Signal | Grid:
        normed = F.layer_norm(depthwise(signal).x, (width,), scale, shift, 1e-6)
        return signal.holding(signal.x + gamma * down(F.gelu(up(normed))))

    return block


def residual_unit(take: Take, kernels: Kernels, width: int, dilation: int) -> Layer:
    first, second = (snake(under(take, f"act{index}."), kernels, width) for index in (1, 2))
    wide = causal(under(take, "conv1."), kernels, width, width, dilation)
    mix = kernels.linear(take("conv2.conv.weight", width, width, 1)[:, :, 0], take("conv2.conv.bias", width))
    return lambda signal: signal.holding(mix(second(wide(first(signal))).x).add_(signal.x))


def waveform_layers(take: Take, kernels: Kernels, config: Any) -> list[Layer]:
    """From the transformer's frames to samples, [time, 1]."""
    layers: list[Layer] = []
    width = config.hidden_size
    for index, ratio in enumerate(config.upsampling_ratios):
        layers.append(transposed(under(take, f"upsample.{index}.0."), kernels, width, width, ratio, taps=1))
        layers.append(conv_next(under(take, f"upsample.{index}.1."), kernels, width))
    layers.append(causal(under(take, "decoder.0."), kernels, width, config.decoder_dim))
    width = config.decoder_dim
    index = 0
    for index, rate in enumerate(config.upsample_rates, start=1):
        block = under(take, f"decoder.{index}.block.")
        layers.append(snake(under(block, "0."), kernels, width))
        layers.append(transposed(under(block, "1."), kernels, width, width // 2, rate, taps=2))
        width //= 2
        layers += [residual_unit(under(block, f"{n}."), kernels, width, d) for n, d in enumerate(DILATIONS, start=2)]
    layers.append(snake(under(take, f"decoder.{index + 1}."), kernels, width))
    return [*layers, causal(under(take, f"decoder.{index + 2}."), kernels, width, 1)]
