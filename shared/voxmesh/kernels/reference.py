"""The kernel interface, with its plain PyTorch implementation. A back end overrides what it does faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.engine.layout import Group, Layout

if TYPE_CHECKING:
    from voxmesh.layers.decoder import DecoderLayer

Linear = Callable[[Tensor], Tensor]
Convolution = Callable[[Tensor, Tensor], Tensor]
Stack = Callable[[Tensor, tuple[Tensor, Tensor], Layout, range], Tensor]


@dataclass
class RmsNorm:
    """Over the last dimension. `weight` may have more, such as one row for each head."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], None, self.eps).mul_(self.weight)


class Kernels:
    """`dtype` is that of a decoder's activations and KV cache.

    `dense_dtype` is that of a model which runs on PyTorch's own convolutions.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, dense_dtype: torch.dtype | None = None
    ) -> None:
        self.device, self.dtype, self.dense_dtype = device, dtype, dense_dtype or dtype

    def place(self, weight: Tensor) -> Tensor:
        """A copy that no longer holds the checkpoint's file in memory."""
        return weight.to(self.device, self.dtype, copy=True)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return partial(F.linear, weight=self.place(weight), bias=None if bias is None else self.place(bias))

    @property
    def weight_bytes(self) -> int:
        """Of one element of a matrix, once loaded."""
        return self.dtype.itemsize

    def convolution(self, weight: Tensor, bias: Tensor, dilation: int) -> Convolution:
        """weight is [outputs, taps, inputs]. Output row r reads the rows starts[r] + tap * dilation of x."""
        linear, offsets = (
            self.linear(weight.flatten(1), bias),
            torch.arange(weight.shape[1], device=self.device),
        )
        return lambda x, starts: linear(x[starts[:, None] + offsets * dilation].flatten(1))

    def snake(self, frequency: Tensor, gain: Tensor) -> Linear:
        """x + gain * sin(frequency * x) ** 2, for each channel."""
        frequency, gain = self.place(frequency), self.place(gain)
        return lambda x: torch.addcmul(x, (x * frequency).sin_().square_(), gain)

    def rms_norm(self, weight: Tensor, eps: float) -> Linear:
        return RmsNorm(self.place(weight), eps)

    def stack(self, layers: Sequence["DecoderLayer"], caches: Sequence[Tensor]) -> Stack:
        """A function that runs a range of the layers. How it arranges each cache's block is its own affair."""

        def run(x: Tensor, angles: tuple[Tensor, Tensor], layout: Layout, which: range) -> Tensor:
            for index in which:
                x = layers[index](x, angles, caches[index], layout)
            return x

        return run

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotary embedding of x [..., head_dim], in place. The first half of `sin` is negated."""
        swapped = x.roll(x.shape[-1] // 2, -1)
        x.mul_(cos).addcmul_(swapped, sin)

    def attend(self, q: Tensor, kv: Tensor, cache: Tensor, layout: Layout, window: int | None) -> Tensor:
        """Write kv [tokens, 2 * kv_heads, dim] to its slots, then attend with q [tokens, heads, dim]."""
        cache.index_copy_(0, layout.slots, kv)
        if layout.uniform:
            return _attend_group(q, cache, layout.groups[0], window)
        out = q.new_empty(len(q), q.shape[1] * q.shape[2])
        for group in layout.groups:
            out[group.queries] = _attend_group(q[group.queries], cache, group, window)
        return out

    def experts(self, x: Tensor, chosen: Tensor, shares: Tensor, experts: Sequence[Linear]) -> Tensor:
        """Sum each token's `chosen` experts [tokens, k], weighted by `shares`."""
        ids, order = chosen.flatten().sort(stable=True)
        used, counts = ids.unique_consecutive(return_counts=True)
        inputs = x[order // chosen.shape[1]].split(counts.tolist())
        outputs = torch.cat([experts[i](rows) for i, rows in zip(used.tolist(), inputs, strict=True)])
        return (outputs[order.argsort()].view(*chosen.shape, -1) * shares[..., None]).sum(1)


def _attend_group(q: Tensor, cache: Tensor, group: Group, window: int | None) -> Tensor:
    (tokens, heads, dim), kv_heads = q.shape, cache.shape[1] // 2
    context = cache.index_select(0, group.context).view(group.rows, -1, 2 * kv_heads, dim)
    k, v = context.transpose(1, 2).chunk(2, 1)
    mask = group.mask(window, q.dtype)
    if tokens == group.rows:  # the heads that share a key head act as its queries, so it is read once
        return F.scaled_dot_product_attention(q.view(tokens, kv_heads, -1, dim), k, v, mask).reshape(
            tokens, -1
        )
    q = q.view(group.rows, -1, heads, dim).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).reshape(tokens, -1)
