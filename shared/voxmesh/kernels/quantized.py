"""Matrices of 8 or 4 bits with a scale for each group of inputs, as a GPU holds them. csrc/packing.h is the CPU's."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
NIBBLE_ZERO = 8
# The levels that are tried for a group's largest weight. The whole numbers find the grid of a 4-bit checkpoint again.
PLACES = (*range(1, 7), *(quarters / 4 for quarters in range(25, 39)))
CLEAR_GAIN = 1.00001  # of places that fit alike the first stays, since float16 holds its scale exactly
SAMPLED_ROW_STRIDE = 8
HALF_PRECISION = 2e-3

# "stored" is for a quantized checkpoint: 4 bits for a matrix that they hold without loss, and 8 for any other.
Quantize = Literal["int8", "int4", "stored"]


@dataclass
class QuantizedMatrix:
    """It may have a leading dimension of experts. Its rows are padded to an even number of groups.

    At 4 bits, a row's first half is in the low nibbles of its bytes and its second half in the high ones.
    """

    values: Tensor  # int8 [outputs, padded inputs], or uint8 with half as many columns
    scales: Tensor  # float16 [outputs, groups]
    inputs: int

    @property
    def bits(self) -> int:
        return 8 if self.values.dtype == torch.int8 else 4

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.inputs

    def __getitem__(self, expert: int) -> "QuantizedMatrix":
        return QuantizedMatrix(self.values[expert], self.scales[expert], self.inputs)

    def dequantized(self) -> Tensor:
        levels = self.values.float()
        if self.bits == 4:
            levels = torch.cat([self.values & 15, self.values >> 4], -1).float() - NIBBLE_ZERO
        return (levels.unflatten(-1, (-1, GROUP)) * self.scales[..., None]).flatten(-2)[..., : self.inputs]


@dataclass
class QuantizedDense:
    """The reference product."""

    weight: QuantizedMatrix
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.dequantized().to(x.dtype), self.bias)


def bits_for(quantize: Quantize, weight: Tensor) -> int:
    if quantize != "stored":
        return 4 if quantize == "int4" else 8
    sample = weight[::SAMPLED_ROW_STRIDE, :GROUP].float()
    error = (quantize_matrix(sample, 4).dequantized() - sample).abs().max()
    return 4 if error <= HALF_PRECISION * sample.abs().max() else 8


def quantize_matrix(weight: Tensor, bits: int) -> QuantizedMatrix:
    inputs = weight.shape[1]
    groups = F.pad(weight.float(), (0, -inputs % (2 * GROUP))).unflatten(1, (-1, GROUP))
    if bits == 8:
        scales = (groups.abs().amax(2) / 127).clamp(min=2**-24).half()
        levels = (groups / scales[:, :, None]).round().clamp(-127, 127)
        return QuantizedMatrix(levels.flatten(1).to(torch.int8), scales, inputs)
    levels, scales = _fit_nibbles(groups)
    low, high = (levels + NIBBLE_ZERO).flatten(1).to(torch.uint8).chunk(2, 1)
    return QuantizedMatrix(low | high << 4, scales[:, :, 0].half(), inputs)


def _fit_nibbles(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's levels and scale, for the place of its largest weight that leaves the least squared error."""
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    shares = groups / torch.where(extreme == 0, 1, extreme)
    best_fit = torch.zeros_like(extreme)
    best_place = torch.zeros_like(extreme)
    best_scale = torch.zeros_like(extreme)
    for place in PLACES:
        levels = (shares * -place).round_().clamp_(-8, 7)
        products = (levels * groups).sum(2, keepdim=True)
        scale = products / levels.square_().sum(2, keepdim=True).clamp_(min=1)
        is_better = scale * products > best_fit * CLEAR_GAIN
        best_fit = torch.where(is_better, scale * products, best_fit)
        best_place.masked_fill_(is_better, place)
        best_scale = torch.where(is_better, scale, best_scale)
    return (shares * -best_place).round_().clamp_(-8, 7), best_scale
