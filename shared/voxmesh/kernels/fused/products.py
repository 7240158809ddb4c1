"""Products of 16-bit rows with weights that may be quantized. Those are widened in registers, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels import fused
from voxmesh.kernels.quantized import GROUP, QuantizedDense, QuantizedMatrix

FEW_ROWS = 16
MANY_ROWS = 64


@triton.jit
def _add_tile(
    y: tensor, rows: tensor, live: tensor, first: tensor, levels: tensor, scales: tensor, inside: tensor,
    INPUTS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, GROUP: constexpr,
) -> tensor:  # fmt: skip
    """y + x @ weights, for the inputs from `first` on. `levels` is [COLUMNS, DEPTH / GROUP, GROUP]."""
    k = first + tl.arange(0, DEPTH)
    x = tl.load(rows[:, None] + k[None, :], live[:, None] & (k < INPUTS)[None, :], 0.0)
    weights = levels.to(tl.float32) * tl.load(scales, inside, 0.0).to(tl.float32)
    return tl.dot(x, tl.trans(tl.reshape(weights.to(x.dtype), [COLUMNS, DEPTH])), y, input_precision="ieee")


@triton.jit
def product(
    rows: tensor, live: tensor, weights: tensor, scales: tensor, column: tensor, wide: tensor,
    INPUTS: constexpr, BITS: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, GROUP: constexpr,
) -> tensor:  # fmt: skip
    """[ROWS, COLUMNS]. `rows` points to each row of x, and `column` numbers the outputs. The others mask them."""
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    if BITS == 16:
        for start in range(0, INPUTS, DEPTH):
            k = start + tl.arange(0, DEPTH)
            x = tl.load(rows[:, None] + k[None, :], live[:, None] & (k < INPUTS)[None, :], 0.0)
            tile = tl.load(weights + column[None, :] * INPUTS + k[:, None], wide[None, :] & (k < INPUTS)[:, None], 0.0)
            y = tl.dot(x, tile, y, input_precision="ieee")
    else:
        GROUPS: constexpr = (INPUTS + 2 * GROUP - 1) // (2 * GROUP) * 2
        BYTES: constexpr = GROUPS * GROUP * BITS // 8
        output = column[:, None, None]
        for start in range(0, BYTES, DEPTH):
            group = (start // GROUP + tl.arange(0, DEPTH // GROUP))[None, :, None]
            inside = wide[:, None, None] & (group < BYTES // GROUP)
            values = tl.load(weights + output * BYTES + group * GROUP + tl.arange(0, GROUP)[None, None, :], inside, 0)
            own = scales + output * GROUPS + group
            if BITS == 8:
                y = _add_tile(y, rows, live, start, values, own, inside, INPUTS, COLUMNS, DEPTH, GROUP)
            else:
                low = (values & 15).to(tl.int32) - 8
                high = (values >> 4).to(tl.int32) - 8
                y = _add_tile(y, rows, live, start, low, own, inside, INPUTS, COLUMNS, DEPTH, GROUP)
                y = _add_tile(
                    y, rows, live, BYTES + start, high, own + GROUPS // 2, inside, INPUTS, COLUMNS, DEPTH, GROUP
                )
    return y


def arguments_of(weight: Tensor | QuantizedMatrix, x: Tensor) -> tuple[Tensor, Tensor | None, int, int]:
    """What `product` takes as weights, scales, BITS and DEPTH."""
    depth = 32 if x.dtype == torch.float32 else 128
    if isinstance(weight, Tensor):
        return weight, None, 16, depth
    return weight.values, weight.scales, weight.bits, max(GROUP, depth * weight.bits // 8)


@triton.jit(do_not_specialize=["count"])
def _dense(
    x: tensor, weights: tensor, scales: tensor, bias: tensor, out: tensor, count: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, BITS: constexpr, ROWS: constexpr, COLUMNS: constexpr,
    DEPTH: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live = row < count
    wide = column < OUTPUTS
    y = product(x + row * INPUTS, live, weights, scales, column, wide, INPUTS, BITS, ROWS, COLUMNS, DEPTH, GROUP)
    if bias is not None:
        y += tl.load(bias + column, wide, 0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], y, live[:, None] & wide[None, :])


class FusedDense(QuantizedDense):
    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        weights, scales, bits, depth = arguments_of(self.weight, x)
        rows, columns = (FEW_ROWS, 16) if len(x) <= FEW_ROWS else (MANY_ROWS, 64)
        out = x.new_empty(len(x), outputs)
        fused.launch(
            _dense, (triton.cdiv(len(x), rows), triton.cdiv(outputs, columns)), x.contiguous(), weights, scales,
            self.bias, out, len(x), inputs, outputs, bits, rows, columns, depth, GROUP,
        )  # fmt: skip
        return out
