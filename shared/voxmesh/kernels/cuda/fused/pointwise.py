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
    x: tensor, delta: tensor, weight: tensor, total: tensor, out: tensor, stride: tensor, eps: tensor,
    WIDTH: constexpr, PADDED: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)
    mask = column < WIDTH
    offsets = row * WIDTH + column
    value = tl.load(x + row * stride + column, mask, 0.0).to(tl.float32)
    if delta is not None:
        rounded = (value + tl.load(delta + offsets, mask, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 0) / WIDTH + eps)
    tl.store(out + offsets, value * tl.load(weight + column, mask, 0.0).to(tl.float32), mask)


class FusedNorm(RmsNorm):
    def __call__(self, x: Tensor) -> Tensor:
        return self.after(x, None)[1]

    def after(self, x: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        assert x.stride(1) == 1 and (delta is None or delta.is_contiguous())
        total = x if delta is None else x.new_empty(x.shape)
        out = x.new_empty(x.shape)
        padded = triton.next_power_of_2(width)
        fused.launch(_norm, (rows,), x, delta, self.weight, total, out, x.stride(0), self.eps, width, padded)
        return total, out


@triton.jit
def _gate(gate_up: tensor, out: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    source = gate_up + row * 2 * WIDTH + column
    gate = tl.load(source, mask, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask)


def gate(gate_up: Tensor) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    fused.launch(_gate, (rows, triton.cdiv(width, BLOCK)), gate_up.contiguous(), out, width, BLOCK)
    return out
