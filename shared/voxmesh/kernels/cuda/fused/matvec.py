"""Matrix-vector products for a step of a few rows, with the norm before them and the gate or residual after them.

Such a step is bound by reading weights and by launches. A program loads whole rows of weights at once, so it waits for
memory once, and it needs no second pass to sum partial results.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.quantized import QuantizedDense, QuantizedMatrix
from voxmesh.kernels.reference import Dense, RmsNorm, gate

MAX_ROWS = 4
MAX_INPUTS = 16384  # a longer row of weights does not fit a program's registers
# A small matrix takes smaller tiles, so that it still fills the card.
MIN_PROGRAMS = 256
MIN_TILE_WEIGHTS = 2048
# The weights that one program holds, and its warps. A tile that must be larger gets more warps in proportion.
TILE = (8192, 4)


def supports(weight: Tensor | QuantizedMatrix) -> bool:
    """The kernels here take 16-bit weights, and 8-bit weights whose rows have no padding."""
    inputs = weight.shape[-1]
    return inputs <= MAX_INPUTS and (
        isinstance(weight, Tensor) or (weight.bits != 4 and weight.values.shape[-1] == inputs)
    )


def unpack(weight: Tensor | QuantizedMatrix | None) -> tuple[Tensor | None, Tensor | None, int]:
    """What `load_rows` takes as matrix, scales and GROUP."""
    if isinstance(weight, QuantizedMatrix):
        return weight.values, weight.scales, weight.inputs // weight.scales.shape[-1]
    assert weight is None or weight.is_contiguous()
    return weight, None, 1


def tiling(tile: tuple[int, int], outputs: int, weights_per_output: int) -> tuple[int, int]:
    """The number of outputs that one program computes, and its number of warps."""
    weights, warps = tile
    # The matrix is spread over about MIN_PROGRAMS programs, unless their tiles would be too small.
    spread_columns = max(triton.next_power_of_2(outputs // MIN_PROGRAMS), MIN_TILE_WEIGHTS // weights_per_output)
    columns = max(1, min(weights // weights_per_output, spread_columns, triton.next_power_of_2(outputs)))
    return columns, min(16, warps * max(1, weights_per_output // weights))


@triton.jit
def load_rows(
    matrix: tensor, scales: tensor, row: tensor, mask: tensor, WIDTH: constexpr, PADDED: constexpr, GROUP: constexpr
) -> tensor:
    """Load weights as [rows, PADDED], padded with zeros. With `scales`, each GROUP of them is dequantized."""
    # A thread loads as many weights at once as 16-bit inputs, with their scale, so threads exchange no values.
    RUN: constexpr = 8
    k = tl.max_contiguous(tl.arange(0, PADDED), RUN)[None, :]
    weights = tl.load(matrix + row[:, None] * WIDTH + k, mask[:, None] & (k < WIDTH), 0.0)
    if scales is not None:
        first = tl.arange(0, PADDED // RUN)[None, :] * RUN
        factors = tl.load(
            scales + row[:, None] * (WIDTH // GROUP) + first // GROUP, mask[:, None] & (first < WIDTH), 0.0
        )
        levels = tl.reshape(weights.to(tl.float16).to(tl.float32), [row.shape[0], PADDED // RUN, RUN])
        weights = tl.reshape(levels * factors.to(tl.float32)[:, :, None], [row.shape[0], PADDED])
    return weights


@triton.jit
def load_vector(vector: tensor, enabled: tensor, WIDTH: constexpr, PADDED: constexpr) -> tensor:
    """Load a vector as [1, PADDED], so that it is laid out over the threads as a row of weights is."""
    k = tl.arange(0, PADDED)[None, :]
    return tl.load(vector + k, enabled & (k < WIDTH), 0.0)


@triton.jit
def dot(weights: tensor, x: tensor) -> tensor:
    return tl.sum(weights.to(tl.float32) * x, 1)


@triton.jit
def inverse_rms(x: tensor, eps: tensor, WIDTH: constexpr) -> tensor:
    return tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / WIDTH + eps)


@triton.jit(do_not_specialize=["rows"])
def _matvec(
    x: tensor, weight: tensor, scales: tensor, bias: tensor, norm_weight: tensor, residual: tensor, out: tensor,
    rows: tensor, stride: tensor, eps: tensor,
    INPUTS: constexpr, PADDED: constexpr, OUTPUTS: constexpr, COLUMNS: constexpr, GATED: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    mask = column < OUTPUTS
    next_x = load_vector(x, True, INPUTS, PADDED)
    if norm_weight is not None:
        gains = load_vector(norm_weight, True, INPUTS, PADDED)
    weights = load_rows(weight, scales, column, mask, INPUTS, PADDED, GROUP)
    if GATED:
        up_weights = load_rows(weight, scales, column + OUTPUTS, mask, INPUTS, PADDED, GROUP)
    for row in range(rows):
        values = next_x.to(tl.float32)
        next_x = load_vector(x + (row + 1) * stride, row + 1 < rows, INPUTS, PADDED)
        if residual is not None:
            residual_values = tl.load(residual + row * OUTPUTS + column, mask, 0.0)
        scale = 1.0
        if norm_weight is not None:
            scale = inverse_rms(values, eps, INPUTS)
            values *= gains.to(tl.float32)
        y = dot(weights, values) * scale
        if bias is not None:
            y += tl.load(bias + column, mask, 0.0).to(tl.float32)
        if GATED:
            up = dot(up_weights, values) * scale
            if bias is not None:
                up += tl.load(bias + OUTPUTS + column, mask, 0.0).to(tl.float32)
            y *= tl.sigmoid(y) * up
        if residual is not None:
            y += residual_values.to(tl.float32)
        tl.store(out + row * OUTPUTS + column, y, mask)


def project(
    dense: Dense | QuantizedDense, norm: RmsNorm | None, gated: bool, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    """`project_reference` in one launch."""
    rows, inputs = x.shape
    assert x.stride(1) == 1 and (residual is None or residual.is_contiguous())
    weight, scales, group = unpack(dense.weight)
    outputs = dense.weight.shape[0] // (1 + gated)
    padded = triton.next_power_of_2(inputs)
    columns, warps = tiling(TILE, outputs, padded * (1 + gated))
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    stride = x.stride(0) if rows > 1 else inputs  # a single row may have any stride, and Triton would recompile
    out = x.new_empty(rows, outputs)
    fused.launch(
        _matvec, (triton.cdiv(outputs, columns),), x, weight, scales, dense.bias, norm_weight, residual, out, rows,
        stride, eps, inputs, padded, outputs, columns, gated, group, num_warps=warps,
    )  # fmt: skip
    return out


def project_reference(
    dense: Dense | QuantizedDense, norm: RmsNorm | None, gated: bool, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    y = dense(norm(x) if norm else x)
    y = gate(y) if gated else y
    return y if residual is None else y + residual
