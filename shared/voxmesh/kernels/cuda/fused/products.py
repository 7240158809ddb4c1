"""Products of 16-bit rows with weights that may be quantized, and are then widened in registers, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.quantized import FP8_GROUPS, GROUP, Bits, QuantizedDense, QuantizedMatrix

FEW_ROWS = 16
MANY_ROWS = 64
FP8_GROUP = constexpr(FP8_GROUPS["fp8"])
FP8_HALF_GROUP = constexpr(FP8_GROUPS["fp8_64"])


@triton.jit
def _add_tile(
    y: tensor, rows: tensor, row_mask: tensor, first: tensor, levels: tensor, scales: tensor, mask: tensor,
    INPUTS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, GROUP: constexpr,
) -> tensor:  # fmt: skip
    """y + x @ weights, for the inputs from `first` on. `levels` is [COLUMNS, DEPTH / GROUP, GROUP]."""
    k = first + tl.arange(0, DEPTH)
    x = tl.load(rows[:, None] + k[None, :], row_mask[:, None] & (k < INPUTS)[None, :], 0.0)
    weights = levels.to(tl.float32) * tl.load(scales, mask, 0.0).to(tl.float32)
    return tl.dot(x, tl.trans(tl.reshape(weights.to(x.dtype), [COLUMNS, DEPTH])), y, input_precision="ieee")


@triton.jit
def _fp8_product(
    rows: tensor, row_mask: tensor, weights: tensor, scales: tensor, column: tensor, col_mask: tensor,
    INPUTS: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, GROUP: constexpr,
) -> tensor:  # fmt: skip
    """A tile lies within one group, so its scales multiply the tile's result and not each weight.

    Weights are widened in registers. Hopper's large products take only their left operand from there, so a tile that
    is wide enough for them goes on the left. A narrower one goes on the right, where no two warps widen the same part.
    """
    GROUPS: constexpr = (INPUTS + GROUP - 1) // GROUP
    FITTING_DEPTH: constexpr = DEPTH if ROWS <= 64 else DEPTH // 2  # three stages of x must fit in shared memory
    STEP: constexpr = FITTING_DEPTH if FITTING_DEPTH < GROUP else GROUP
    ON_LEFT: constexpr = COLUMNS >= 64
    y = tl.zeros([COLUMNS, ROWS] if ON_LEFT else [ROWS, COLUMNS], tl.float32)
    for start in tl.range(0, INPUTS, STEP, num_stages=3):  # naming the stages here prefetches the scales too
        k = start + tl.arange(0, STEP)
        x = tl.load(rows[:, None] + k[None, :], row_mask[:, None] & (k < INPUTS)[None, :], 0.0)
        tile = tl.load(weights + column[:, None] * (GROUPS * GROUP) + k[None, :], col_mask[:, None], 0.0)
        scale = tl.load(scales + column * GROUPS + start // GROUP, col_mask, 0.0)
        # The direct conversion to bfloat16 compiles to a slow instruction for each weight, and this one does not.
        tile = tile.to(tl.float16).to(tl.float32).to(x.dtype)
        if ON_LEFT:
            y += tl.dot(tile, tl.trans(x), input_precision="ieee") * scale[:, None]
        else:
            y += tl.dot(x, tl.trans(tile), input_precision="ieee") * scale[None, :]
    if ON_LEFT:
        y = tl.trans(y)
    return y


@triton.jit
def product(
    rows: tensor, row_mask: tensor, weights: tensor, scales: tensor, column: tensor, col_mask: tensor,
    INPUTS: constexpr, BITS: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, GROUP: constexpr,
) -> tensor:  # fmt: skip
    """A tile [ROWS, COLUMNS] of x @ weights.T. `rows` points to each row of x, and `column` indexes the outputs."""
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    if BITS == 16:
        for start in range(0, INPUTS, DEPTH):
            k = start + tl.arange(0, DEPTH)
            x = tl.load(rows[:, None] + k[None, :], row_mask[:, None] & (k < INPUTS)[None, :], 0.0)
            tile = tl.load(
                weights + column[None, :] * INPUTS + k[:, None], col_mask[None, :] & (k < INPUTS)[:, None], 0.0
            )
            y = tl.dot(x, tile, y, input_precision="ieee")
    elif BITS == "fp8":
        y = _fp8_product(rows, row_mask, weights, scales, column, col_mask, INPUTS, ROWS, COLUMNS, DEPTH, FP8_GROUP)
    elif BITS == "fp8_64":
        y = _fp8_product(
            rows, row_mask, weights, scales, column, col_mask, INPUTS, ROWS, COLUMNS, DEPTH, FP8_HALF_GROUP
        )
    else:
        GROUPS: constexpr = (INPUTS + 2 * GROUP - 1) // (2 * GROUP) * 2
        BYTES: constexpr = GROUPS * GROUP * BITS // 8
        output = column[:, None, None]
        for start in range(0, BYTES, DEPTH):
            group = (start // GROUP + tl.arange(0, DEPTH // GROUP))[None, :, None]
            mask = col_mask[:, None, None] & (group < BYTES // GROUP)
            values = tl.load(weights + output * BYTES + group * GROUP + tl.arange(0, GROUP)[None, None, :], mask, 0)
            group_scales = scales + output * GROUPS + group
            if BITS == 8:
                y = _add_tile(y, rows, row_mask, start, values, group_scales, mask, INPUTS, COLUMNS, DEPTH, GROUP)
            else:
                low = (values & 15).to(tl.int32) - 8
                high = (values >> 4).to(tl.int32) - 8
                y = _add_tile(y, rows, row_mask, start, low, group_scales, mask, INPUTS, COLUMNS, DEPTH, GROUP)
                high_scales = group_scales + GROUPS // 2
                y = _add_tile(y, rows, row_mask, BYTES + start, high, high_scales, mask, INPUTS, COLUMNS, DEPTH, GROUP)
    return y


def product_arguments(weight: Tensor | QuantizedMatrix, x: Tensor) -> tuple[Tensor, Tensor | None, Bits, int]:
    """What `product` takes as weights, scales, BITS and DEPTH."""
    depth = 32 if x.dtype == torch.float32 else 128
    if isinstance(weight, Tensor):
        return weight, None, 16, depth
    return weight.values, weight.scales, weight.bits, max(GROUP, depth // 2) if weight.bits == 4 else depth


@triton.jit(do_not_specialize=["count"])
def _dense(
    x: tensor, weights: tensor, scales: tensor, bias: tensor, out: tensor, count: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, BITS: constexpr, ROWS: constexpr, COLUMNS: constexpr,
    DEPTH: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row_mask = row < count
    col_mask = column < OUTPUTS
    y = product(
        x + row * INPUTS, row_mask, weights, scales, column, col_mask, INPUTS, BITS, ROWS, COLUMNS, DEPTH, GROUP
    )
    if bias is not None:
        y += tl.load(bias + column, col_mask, 0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], y, row_mask[:, None] & col_mask[None, :])


class FusedDense(QuantizedDense):
    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        weights, scales, bits, depth = product_arguments(self.weight, x)
        rows, columns = (FEW_ROWS, 16) if len(x) <= FEW_ROWS else (MANY_ROWS, 64)
        out = x.new_empty(len(x), outputs)
        fused.launch(
            _dense, (triton.cdiv(len(x), rows), triton.cdiv(outputs, columns)), x.contiguous(), weights, scales,
            self.bias, out, len(x), inputs, outputs, bits, rows, columns, depth, GROUP,
        )  # fmt: skip
        return out
