"""Streaming convolutions that read their taps in place, from the chunk or from its tail.

A launch's first programs compute the outputs, and the rest save the next tails. Tiles of padding alone are skipped.
Unlike in the other kernels, a convolution's sizes are arguments, so that code2wav's 30 share a few compilations.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.reference import LayerNorm
from voxmesh.kernels.streaming import SILENCE, Chunks, Snake

TAIL_BLOCK = 2048  # the values of a tail that one program saves
MIN_LARGE_TILES = 24  # fewer large tiles than this would leave too much of the card idle


class ConvolutionTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int


def choose_tiles(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[ConvolutionTile, ConvolutionTile]:
    """A small tile, which spreads the weights of a few rows over the card, and a large one for many rows."""
    columns = 16 if outputs <= 16 else 64 if outputs % 128 == 64 else 128
    depth = 64 if inputs % 64 == 0 else 32
    scale = dtype.itemsize // 2  # both tiles then fit in the shared memory of any card from Ampere on
    small = ConvolutionTile(32, 32, 128 // scale, 4, 4)
    large = ConvolutionTile(128, columns, depth // scale, 8 if columns == 128 else 4, 3)
    return small, large


@triton.jit
def _save_tail(
    x: tensor, tails: tensor, table: tensor, program: tensor, time: tensor, frame_rows: tensor, tail_rows: tensor,
    channels: tensor, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Save one block of the last `tail_rows` before a chunk's padding. A short chunk keeps part of its old tail."""
    size = tail_rows * channels
    blocks = tl.cdiv(size, BLOCK)
    stream = (program // blocks).to(tl.int64)
    source = tl.load(table + 3 * stream)
    target = tl.load(table + 3 * stream + 1)
    end = tl.minimum(tl.load(table + 3 * stream + 2) * frame_rows, time)
    index = program % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    joined = end * channels + index  # an index into the old tail and the chunk, laid end to end
    old = tl.load(tails + source * size + joined, mask & (joined < size), 0.0)
    new = tl.load(x + stream * time * channels + joined - size, mask & (joined >= size), 0.0)
    tl.store(tails + target * size + index, tl.where(joined < size, old, new), mask)


@triton.jit
def _sine_squared(phase: tensor) -> tensor:
    """sin(phase) ** 2 by Taylor's series, within 1e-6. `tl.sin` would inline its slow path for each value."""
    periods = phase * 0.3183098861837907
    angle = (periods - tl.floor(periods + 0.5)) * 3.141592653589793
    square = angle * angle
    series = 1 / 120 + square * (-1 / 5040 + square * (1 / 362880 + square * (-1 / 39916800)))
    sine = angle * (1 + square * (-1 / 6 + square * series))
    return sine * sine


@triton.jit(
    do_not_specialize=["streams", "time", "frame_rows", "lead_rows", "taps", "dilation", "adds_residual", "keeps_sum"]
)
def _convolve(
    x: tensor, tails: tensor, table: tensor, weight: tensor, vectors: tensor, residual: tensor, sum_out: tensor,
    out: tensor, streams: tensor, time: tensor, frame_rows: tensor, lead_rows: tensor, inputs: tensor,
    outputs: tensor, taps: tensor, dilation: tensor, adds_residual: tensor, keeps_sum: tensor,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr, TAIL_BLOCK: constexpr, SILENCE: constexpr,
) -> None:  # fmt: skip
    """weight is [outputs, taps, inputs]. `vectors` is [3, outputs]: the bias, and the Snake's frequency and gain."""
    program = tl.program_id(0)
    tail_rows = (taps - 1) * dilation
    column_tiles = tl.cdiv(outputs, COLUMNS)
    num_tiles = tl.cdiv(streams * time, ROWS) * column_tiles
    if program >= num_tiles:
        _save_tail(x, tails, table, program - num_tiles, time, frame_rows, tail_rows, inputs, TAIL_BLOCK)
    else:
        row = program // column_tiles * ROWS + tl.arange(0, ROWS)
        stream = row // time
        step = row % time
        row_mask = step < tl.load(table + 3 * stream + 2, stream < streams, 0) * frame_rows
        if tl.max(row_mask.to(tl.int32), 0) > 0:
            column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
            col_mask = column < outputs
            source = tl.load(table + 3 * stream, row_mask, SILENCE)
            in_chunk = x + row.to(tl.int64) * inputs
            in_tail = tails + ((source + 1) * tail_rows + step) * inputs
            filters = weight + column * taps * inputs
            slices = tl.cdiv(inputs, DEPTH)
            y = tl.zeros([ROWS, COLUMNS], tl.float32)
            for index in range(taps * slices):
                tap = index // slices
                k = index % slices * DEPTH + tl.arange(0, DEPTH)
                back = tail_rows - tap * dilation
                rows = tl.where(step >= back, in_chunk, in_tail) - back * inputs
                signal = tl.load(rows[:, None] + k[None, :], row_mask[:, None] & (k < inputs)[None, :], 0.0)
                tile = tl.load(
                    filters[None, :] + tap * inputs + k[:, None], col_mask[None, :] & (k < inputs)[:, None], 0.0
                )
                y = tl.dot(signal, tile, y, input_precision="ieee")
            offsets = row.to(tl.int64)[:, None] * outputs + column[None, :]
            mask = row_mask[:, None] & col_mask[None, :]
            y += tl.load(vectors + column, col_mask, 0.0)[None, :]
            y += tl.load(residual + offsets, mask & (adds_residual != 0), 0.0).to(tl.float32)
            y = tl.where(((source == SILENCE) & (step < lead_rows))[:, None], 0.0, y)
            tl.store(sum_out + offsets, y, mask & (keeps_sum != 0))
            frequency = tl.load(vectors + outputs + column, col_mask, 0.0)
            gain = tl.load(vectors + 2 * outputs + column, col_mask, 0.0)
            tl.store(out + offsets, y + gain[None, :] * _sine_squared(y * frequency[None, :]), mask)


class FusedConvolution:
    """A `StreamingConvolution` in one launch. It runs on the device, and in the dtype, of `weight`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        dilation: int,
        snake: Snake | None,
        tiles: tuple[ConvolutionTile, ConvolutionTile],
    ) -> None:
        self._weight = weight.contiguous()
        vectors = [bias, *(snake or [torch.zeros_like(bias)] * 2)]
        self._vectors = torch.stack([vector.to(weight.device, torch.float32) for vector in vectors])
        self._dilation = dilation
        self.tiles = tiles

    def __call__(
        self, x: Tensor, tails: Tensor, chunks: Chunks, residual: Tensor | None = None, keeps_sum: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        streams, time, inputs = x.shape
        outputs, taps, _ = self._weight.shape
        assert tails.shape[1:] == ((taps - 1) * self._dilation, inputs) and chunks.table.is_contiguous()

        def count_tiles(tile: ConvolutionTile) -> int:
            return triton.cdiv(streams * time, tile.rows) * triton.cdiv(outputs, tile.columns)

        small, large = self.tiles
        tile = large if count_tiles(large) >= MIN_LARGE_TILES else small
        x = x.contiguous()
        out = x.new_empty(streams, time, outputs)
        sum_out = x.new_empty(out.shape) if keeps_sum else None
        # Another tensor stands in for one that the kernel will not touch, since None would compile a second variant.
        fused.launch(
            _convolve, (count_tiles(tile) + streams * triton.cdiv(tails.shape[1] * inputs, TAIL_BLOCK),),
            x, tails if taps > 1 else x, chunks.table, self._weight, self._vectors,
            out if residual is None else residual.contiguous(), out if sum_out is None else sum_out, out,
            streams, time, chunks.frame_rows, chunks.lead_rows, inputs, outputs, taps, self._dilation,
            int(residual is not None), int(keeps_sum), tile.rows, tile.columns, tile.depth, TAIL_BLOCK, SILENCE,
            num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip
        return out, sum_out


@triton.jit(do_not_specialize=["streams", "time", "frame_rows"])
def _depthwise(
    x: tensor, tails: tensor, table: tensor, taps: tensor, bias: tensor, scale: tensor, shift: tensor, out: tensor,
    streams: tensor, time: tensor, frame_rows: tensor, eps: tensor,
    TAPS: constexpr, WIDTH: constexpr, PADDED: constexpr, TAIL_BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program computes one row of the convolution and its layer norm, or saves a block of a tail."""
    program = tl.program_id(0)
    if program >= streams * time:
        _save_tail(x, tails, table, program - streams * time, time, frame_rows, TAPS - 1, WIDTH, TAIL_BLOCK)
    else:
        row = program.to(tl.int64)
        step = row % time
        column = tl.arange(0, PADDED)
        mask = column < WIDTH
        tail = tails + tl.load(table + 3 * (row // time)) * (TAPS - 1) * WIDTH
        y = tl.load(bias + column, mask, 0.0).to(tl.float32)
        for tap in tl.static_range(TAPS):
            back = TAPS - 1 - tap
            old = tl.load(tail + (step + tap) * WIDTH + column, mask & (step < back), 0.0).to(tl.float32)
            new = tl.load(x + (row - back) * WIDTH + column, mask & (step >= back), 0.0).to(tl.float32)
            y += (old + new) * tl.load(taps + tap * WIDTH + column, mask, 0.0).to(tl.float32)
        y = tl.where(mask, y - tl.sum(y, 0) / WIDTH, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps) * tl.load(scale + column, mask, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, y + tl.load(shift + column, mask, 0.0).to(tl.float32), mask)


def depthwise(taps: Tensor, bias: Tensor, norm: LayerNorm, x: Tensor, tails: Tensor, chunks: Chunks) -> Tensor:
    streams, time, width = x.shape
    assert taps.is_contiguous() and tails.shape[1:] == (len(taps) - 1, width) and chunks.table.is_contiguous()
    out = x.new_empty(x.shape)
    fused.launch(
        _depthwise, (streams * (time + triton.cdiv(tails.shape[1] * width, TAIL_BLOCK)),),
        x.contiguous(), tails, chunks.table, taps, bias, norm.weight, norm.bias, out,
        streams, time, chunks.frame_rows, norm.eps, len(taps), width, triton.next_power_of_2(width), TAIL_BLOCK,
    )  # fmt: skip
    return out
