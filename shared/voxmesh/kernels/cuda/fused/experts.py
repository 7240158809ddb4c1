"""A mixture of experts: route, list each expert's tokens, then two grouped matrix products.

A pair is a token with one of its experts, and is numbered token * top_k + rank. Experts with no token are not read.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.cuda.fused.products import product, product_arguments
from voxmesh.kernels.quantized import GROUP, QuantizedMatrix

Matrices = Tensor | QuantizedMatrix


class ExpertTile(NamedTuple):
    rows: int
    columns: int  # these count weights, so gate and up make half as many outputs
    depth: int  # for 16-bit weights
    warps: int
    stages: int


# A key is the most pairs per expert, on average, for its tile. A tile is about twice as tall, so that most experts are
# read once. Each needs at most 99 KiB of shared memory, which every card from Ampere on has.
TILES = {8: ExpertTile(16, 64, 128, 4, 4), 40: ExpertTile(64, 128, 64, 4, 4), math.inf: ExpertTile(128, 128, 64, 8, 3)}
# Quantized weights are widened in registers, so fewer of them fit in a tile.
QUANTIZED_TILES = {
    8: ExpertTile(16, 64, 0, 4, 3),
    40: ExpertTile(64, 64, 0, 4, 3),
    math.inf: ExpertTile(128, 64, 0, 8, 2),
}
GATHER_TOKENS = 512


@triton.jit
def _route(
    logits: tensor, ranks: tensor, topk_weights: tensor,
    EXPERTS: constexpr, PADDED: constexpr, TOP_K: constexpr, NORMALIZE: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    expert = tl.arange(0, PADDED)
    mask = expert < EXPERTS
    scores = tl.load(logits + token * EXPERTS + expert, mask, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    rank = tl.full([PADDED], -1, tl.int32)
    for next_rank in tl.static_range(TOP_K):
        rank = tl.where(expert == tl.argmax(tl.where(rank < 0, scores, -float("inf")), 0), next_rank, rank)
    if NORMALIZE:
        weights = tl.where(rank >= 0, weights, 0.0)
    tl.store(ranks + token * EXPERTS + expert, rank, mask)
    tl.store(topk_weights + token * TOP_K + rank, weights / tl.sum(weights, 0), rank >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _gather(
    ranks: tensor, pairs: tensor, counts: tensor, tokens: tensor,
    EXPERTS: constexpr, TOP_K: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(0)
    count = 0
    for first in range(0, tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)
        rank = tl.load(ranks + token * EXPERTS + expert, token < tokens, -1)
        is_routed = (rank >= 0).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(is_routed, 0) - 1, token * TOP_K + rank, rank >= 0)
        count += tl.sum(is_routed, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tensor, weights: tensor, scales: tensor, topk_weights: tensor, pairs: tensor, counts: tensor, out: tensor,
    tokens: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, TOP_K: constexpr, BITS: constexpr, ROWS: constexpr, COLUMNS: constexpr,
    DEPTH: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    """Without `topk_weights` this projects tokens through gate and up. With them it projects pairs through down."""
    expert = tl.program_id(1)
    count = tl.load(counts + expert)
    weight_column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if topk_weights is None:  # the rows of gate and up are interleaved, so that one pass over x makes both
        column = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        matrix_row = (expert.to(tl.int64) * 2 + weight_column % 2) * OUTPUTS + weight_column // 2
        col_mask = weight_column < 2 * OUTPUTS
    else:
        column = weight_column
        matrix_row = expert.to(tl.int64) * OUTPUTS + weight_column
        col_mask = weight_column < OUTPUTS
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)
        row_mask = row < count
        pair = tl.load(pairs + expert * tokens + row, row_mask, 0).to(tl.int64)
        rows = x + (pair // TOP_K if topk_weights is None else pair) * INPUTS
        y = product(rows, row_mask, weights, scales, matrix_row, col_mask, INPUTS, BITS, ROWS, COLUMNS, DEPTH, GROUP)
        if topk_weights is None:
            gate, up = tl.split(tl.reshape(y, [ROWS, COLUMNS // 2, 2]))
            result = gate * tl.sigmoid(gate) * up
        else:
            result = y * tl.load(topk_weights + pair, row_mask, 0.0)[:, None]
        tl.store(
            out + pair[:, None] * OUTPUTS + column[None, :], result, row_mask[:, None] & (column < OUTPUTS)[None, :]
        )


def trial_tokens(experts: int, top_k: int) -> list[int]:
    """A number of tokens for each size of tile."""
    return [3, *(int(pairs) * experts // top_k + 3 for pairs in list(TILES)[:-1])]


def mix(gate_up: Matrices, down: Matrices, top_k: int, normalize: bool, x: Tensor, logits: Tensor) -> Tensor:
    """gate_up is [experts, 2 * inner, hidden] and down [experts, hidden, inner]."""
    tokens = len(x)
    experts, hidden, inner = down.shape
    ranks, pairs, counts = (x.new_empty(experts * size, dtype=torch.int32) for size in (tokens, tokens, 1))
    topk_weights = x.new_empty(tokens * top_k, dtype=torch.float32)
    padded = triton.next_power_of_2(experts)
    logits = logits.contiguous()
    fused.launch(_route, (tokens,), logits, ranks, topk_weights, experts, padded, top_k, normalize, num_warps=1)
    fused.launch(_gather, (experts,), ranks, pairs, counts, tokens, experts, top_k, GATHER_TOKENS)
    for matrices, factors, outputs in ((gate_up, None, inner), (down, topk_weights, hidden)):
        weights, scales, bits, depth = product_arguments(matrices, x)
        tiles = TILES if bits == 16 else QUANTIZED_TILES
        tile = next(tile for max_pairs, tile in tiles.items() if tokens * top_k <= max_pairs * experts)
        if bits == 16:
            depth = tile.depth * 2 // x.dtype.itemsize
        out = x.new_empty(tokens * top_k, outputs)
        fused.launch(
            _multiply, (triton.cdiv(matrices.shape[1], tile.columns), experts), x.contiguous(), weights, scales,
            factors, pairs, counts, out, tokens, x.shape[1], outputs, top_k, bits, tile.rows, tile.columns, depth,
            GROUP, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        x = out
    return x.view(tokens, top_k, hidden).sum(1)
