"""Causal convolutions over a batch of chunks, each of which continues a stream. This is their reference.

A signal is [streams, time, channels]. A convolution keeps each stream's tail, the last input rows that its next chunk
reaches back to, in a slot of `tails`, [slots, tail rows, channels]. A step reads one slot and writes another, so one
kernel can do both at once.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SILENCE = 0  # the slot that holds zeros. A stream's first chunk reads it, and so does a row of padding


class Chunks(NamedTuple):
    """The chunks that a batch's signal holds. Time past a chunk's frames is padding, and its outputs are undefined."""

    table: Tensor  # int64 [streams, 3]: the slot to read, the slot to write, and the chunk's frames
    frame_rows: int = 1  # the rows of the signal that each frame takes
    lead_rows: int = 0  # this many rows at a stream's start have outputs of zero


class Snake(NamedTuple):
    """x + gain * sin(frequency * x) ** 2, for each channel."""

    frequency: Tensor
    gain: Tensor


class StreamingConvolution(Protocol):
    def __call__(
        self, x: Tensor, tails: Tensor, chunks: Chunks, residual: Tensor | None = None, keeps_sum: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The Snake of convolution + bias + residual, and with `keeps_sum` that sum. `residual` may be reused."""


StreamingDepthwise = Callable[[Tensor, Tensor, Chunks], Tensor]  # takes (x, tails, chunks)


def join_tails(x: Tensor, tails: Tensor, chunks: Chunks) -> Tensor:
    """Return each chunk with its tail before it, and save the next tails."""
    sources, targets, frames = chunks.table.unbind(1)
    joined = torch.cat([tails[sources], x], 1)
    ends = (frames * chunks.frame_rows).clamp_(max=x.shape[1])
    kept = ends[:, None] + torch.arange(tails.shape[1], device=x.device)
    tails[targets] = joined[torch.arange(len(x), device=x.device)[:, None], kept]
    return joined


class JoinedConvolution:
    """A `StreamingConvolution` from a back end's `Convolution`, or its `Linear` for one tap, and its Snake."""

    def __init__(self, multiply: Callable[..., Tensor], activate: Callable[[Tensor], Tensor] | None) -> None:
        self._multiply = multiply
        self._activate = activate

    def __call__(
        self, x: Tensor, tails: Tensor, chunks: Chunks, residual: Tensor | None = None, keeps_sum: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        streams, time, _ = x.shape
        if tails.shape[1]:
            starts = torch.arange(streams * (tails.shape[1] + time), device=x.device).view(streams, -1)[:, :time]
            y = self._multiply(join_tails(x, tails, chunks).flatten(0, 1), starts.flatten())
        else:
            y = self._multiply(x.flatten(0, 1))
        y = y.view(streams, time, -1)
        if residual is not None:
            y = residual.add_(y)
        if chunks.lead_rows:
            y[:, : chunks.lead_rows].masked_fill_(chunks.table[:, :1, None] == SILENCE, 0)
        activated = self._activate(y.flatten(0, 1)).view_as(y) if self._activate else y
        return activated, y if keeps_sum else None


def depthwise(
    taps: Tensor, bias: Tensor, norm: Callable[[Tensor], Tensor], x: Tensor, tails: Tensor, chunks: Chunks
) -> Tensor:
    """The norm of a convolution of each channel by itself. `taps` is [taps, channels]."""
    windows = join_tails(x, tails, chunks).unfold(1, len(taps), 1).mT
    return norm((windows * taps).sum(2) + bias)
