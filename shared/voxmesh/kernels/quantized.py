"""Matrices of 8 or 4 bits with a scale for each group of inputs, as a GPU holds them. csrc/packing.h is the CPU's."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
NIBBLE_ZERO = 8
# The levels that are tried for a group's largest weight. The whole numbers recover the grid of a 4-bit checkpoint.
PLACES = (*range(1, 7), *(quarters / 4 for quarters in range(25, 39)))
MIN_FIT_GAIN = 1.00001  # among levels that fit alike the first wins, since float16 holds its scale exactly
SAMPLED_ROW_STRIDE = 8
FLOAT16_TOLERANCE = 2e-3
FLOAT32_TOLERANCE = 1e-6
# The inputs that share a scale in FP8. Checkpoints have blocks of 128, which tensor parallelism may cut in half.
FP8_GROUPS = {"fp8": 128, "fp8_64": 64}
# The largest e4m3 value with each of the eight mantissas. One of them puts an FP8 checkpoint's group back on its grid.
FP8_PEAK_LEVELS = (448, 416, 384, 352, 320, 288, 256, 240)
FP8_FIT_WEIGHTS = 2**22  # this many weights are fitted at once, which bounds the memory that loading takes

# "stored" is for a quantized checkpoint: int4 for a matrix that it holds without loss, and int8 for any other.
# "stored_fp8" is the same on a GPU that has FP8, and tries that before int8.
Quantize = Literal["int8", "int4", "fp8", "stored", "stored_fp8"]
Bits = int | str  # 8 or 4 for integers, or a key of FP8_GROUPS


@dataclass
class QuantizedMatrix:
    """A matrix, or a stack of experts' matrices. Rows are padded to whole groups, and to an even number for integers.

    At 4 bits, a row's first half is in the low nibbles of its bytes and its second half in the high ones.
    """

    values: Tensor  # int8 or float8_e4m3fn [outputs, padded inputs], or uint8 with half as many columns
    scales: Tensor  # [outputs, groups]: float16 for integers, and float32 for FP8
    inputs: int

    @property
    def bits(self) -> Bits:
        if self.values.dtype == torch.float8_e4m3fn:
            group = self.values.shape[-1] // self.scales.shape[-1]
            return next(name for name, size in FP8_GROUPS.items() if size == group)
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
        groups = levels.unflatten(-1, (self.scales.shape[-1], -1))
        return (groups * self.scales[..., None]).flatten(-2)[..., : self.inputs]


@dataclass
class QuantizedDense:
    """The reference product."""

    weight: QuantizedMatrix
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.dequantized().to(x.dtype), self.bias)


def bits_for(quantize: Quantize, weight: Tensor) -> Bits:
    """A checkpoint's matrices arrive widened, fused and split among ranks, so only their values show their format."""
    if quantize in ("int8", "int4", "fp8"):
        return quantize if quantize == "fp8" else int(quantize.removeprefix("int"))
    rows = weight[::SAMPLED_ROW_STRIDE].float()
    if _is_lossless(rows[:, :GROUP], 4, FLOAT16_TOLERANCE):
        return 4
    formats = FP8_GROUPS if quantize == "stored_fp8" else ()
    return next((bits for bits in formats if _is_lossless(rows, bits, FLOAT32_TOLERANCE)), 8)


def _is_lossless(weight: Tensor, bits: Bits, tolerance: float) -> bool:
    error = (quantize_matrix(weight, bits).dequantized() - weight).abs().max()
    return bool(error <= tolerance * weight.abs().max())


def quantize_matrix(weight: Tensor, bits: Bits) -> QuantizedMatrix:
    weight = weight.contiguous()  # the values would inherit its strides, and the GPU's kernels read them row by row
    if isinstance(bits, str):
        return _quantize_fp8(weight, FP8_GROUPS[bits])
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
    """Each group's levels and scale, with its largest weight at the level that leaves the least squared error."""
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    normalized = groups / torch.where(extreme == 0, 1, extreme)
    best_fit = torch.zeros_like(extreme)
    best_peak = torch.zeros_like(extreme)
    best_scale = torch.zeros_like(extreme)
    for peak_level in PLACES:
        levels = (normalized * -peak_level).round_().clamp_(-8, 7)
        products = (levels * groups).sum(2, keepdim=True)
        scale = products / levels.square_().sum(2, keepdim=True).clamp_(min=1)
        is_better = scale * products > best_fit * MIN_FIT_GAIN
        best_fit = torch.where(is_better, scale * products, best_fit)
        best_peak.masked_fill_(is_better, peak_level)
        best_scale = torch.where(is_better, scale, best_scale)
    return (normalized * -best_peak).round_().clamp_(-8, 7), best_scale


def _quantize_fp8(weight: Tensor, group: int) -> QuantizedMatrix:
    """Each group's largest weight is put at the level that leaves the least squared error.

    Weights that were FP8 before come back as they were, but for a power of two that moves between values and scale.
    """
    outputs, inputs = weight.shape
    num_groups = -(-inputs // group)
    values = weight.new_empty(outputs, num_groups * group, dtype=torch.float8_e4m3fn)
    scales = weight.new_empty(outputs, num_groups, dtype=torch.float32)
    peak_levels = scales.new_tensor(FP8_PEAK_LEVELS)
    num_rows = max(1, FP8_FIT_WEIGHTS // inputs)
    for first in range(0, outputs, num_rows):
        rows = slice(first, first + num_rows)
        groups = F.pad(weight[rows].float(), (0, -inputs % group)).unflatten(1, (-1, group))
        largest = groups.abs().amax(2, keepdim=True)
        normalized = groups / torch.where(largest == 0, 1, largest)
        trials = normalized * peak_levels.view(-1, 1, 1, 1)
        errors = trials.sub_(trials.to(values.dtype).float()).norm(dim=3) / peak_levels.view(-1, 1, 1)
        best_peak = peak_levels[errors.argmin(0)]
        values[rows] = (normalized * best_peak[:, :, None]).flatten(1).to(values.dtype)
        scales[rows] = largest[:, :, 0] / best_peak
    return QuantizedMatrix(values, scales, inputs)
