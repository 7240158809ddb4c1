"""Norms and activations, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.reference import RmsNorm

BLOCK = 1024


@triton.jit
def _norm(
    x: tensor, change: tensor, weight: tensor, total: tensor, out: tensor, stride: tensor, eps: tensor,
    WIDTH: constexpr, PADDED: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside, at = column < WIDTH, row * WIDTH + column
    value = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    if change is not None:
        rounded = (value + tl.load(change + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 0) / WIDTH + eps)
    tl.store(out + at, value * tl.load(weight + column, inside, 0.0).to(tl.float32), inside)


class FusedNorm(RmsNorm):
    def __call__(self, x: Tensor) -> Tensor:
        return self.after(x, None)[1]

    def after(self, x: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        assert x.stride(1) == 1 and (change is None or change.is_contiguous())
        total, out = x if change is None else x.new_empty(x.shape), x.new_empty(x.shape)
        padded = triton.next_power_of_2(width)
        fused.launch(_norm, (rows,), x, change, self.weight, total, out, x.stride(0), self.eps, width, padded)
        return total, out


@triton.jit
def _gate(gate_up: tensor, out: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, source = column < WIDTH, gate_up + row * 2 * WIDTH + column
    gate, up = (tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + WIDTH, inside, 0.0).to(tl.float32))
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def gate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    fused.launch(_gate, (rows, triton.cdiv(width, BLOCK)), gate_up.contiguous(), out, width, BLOCK)
    return out
