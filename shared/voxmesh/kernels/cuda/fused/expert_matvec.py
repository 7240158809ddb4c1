"""A mixture of experts for a few rows, as two launches of matrix-vector products.

The first norms, routes, and goes through gate and up. The second goes through down, sums, and adds the residual.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.cuda.fused.experts import Matrices
from voxmesh.kernels.cuda.fused.matvec import dot, inverse_rms, load_rows, load_vector, tiling, unpack
from voxmesh.kernels.cuda.fused.sampling import ordered
from voxmesh.kernels.reference import RmsNorm

# The weights that one program holds, and its warps.
UP_TILE = (16384, 4)
DOWN_TILE = (16384, 4)


@dataclass
class ExpertWeights:
    """The shared expert's gate and up are stored in the same format as the others'."""

    gate_up: Matrices  # [experts, 2 * inner, hidden]
    down: Matrices  # [experts, hidden, inner]
    top_k: int
    normalize: bool
    shared_gate_up: Matrices | None = None
    shared_down: Matrices | None = None
    shared_gate: Tensor | None = None


@triton.jit
def _expert_at_rank(scores: tensor, rank: tensor, EXPERTS: constexpr, PADDED: constexpr) -> tensor:
    """Each expert's index rides in the low bits of its score, so a place costs one reduction. The first wins a tie."""
    expert = tl.arange(0, PADDED)
    orders = ordered(scores.to(tl.float32))
    lowest = -0x7FFFFFFF
    if scores.dtype == tl.float32:  # a 16-bit score leaves 13 bits free as it is
        orders = orders.to(tl.int64) << 13
        lowest = -0x7FFFFFFFFFFFFFFF
    orders = tl.where(expert < EXPERTS, orders | (PADDED - 1 - expert), lowest)
    top = tl.max(orders, 0)
    for _ in range(rank):
        top = tl.max(tl.where(orders < top, orders, lowest), 0)
    # A GPU widens a float16 NaN with all its low bits set, which hides the index. The result must still be an expert.
    return tl.minimum((PADDED - 1 - (top & (PADDED - 1))).to(tl.int32), EXPERTS - 1)


@triton.jit
def _share(scores: tensor, expert: tensor, EXPERTS: constexpr, PADDED: constexpr, NORMALIZE: constexpr) -> tensor:
    """An expert's softmax, or with NORMALIZE only its numerator, which the sum over the top k must still divide."""
    index = tl.arange(0, PADDED)
    scores = tl.where(index < EXPERTS, scores.to(tl.float32), -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    share = tl.sum(tl.where(index == expert, weights, 0.0), 0)
    if not NORMALIZE:
        share /= tl.sum(weights, 0)
    return share


@triton.jit
def _experts_up(
    x: tensor, norm_weight: tensor, logits: tensor, gate_up: tensor, scales: tensor, shared_gate_up: tensor,
    shared_scales: tensor, shared_gate: tensor, chosen: tensor, shares: tensor, out: tensor, eps: tensor,
    HIDDEN: constexpr, PADDED: constexpr, INNER: constexpr, SHARED: constexpr, EXPERTS: constexpr,
    PADDED_EXPERTS: constexpr, TOP_K: constexpr, NORMALIZE: constexpr, COLUMNS: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    """A token's activations: its experts' by rank, then the shared expert's, whose rank is TOP_K.

    Every program finds its expert for itself, and the first of each rank notes it and its share.
    """
    TILES: constexpr = (INNER + COLUMNS - 1) // COLUMNS
    token = tl.program_id(1)
    rank = tl.minimum(tl.program_id(0) // TILES, TOP_K)
    tile = tl.program_id(0) - rank * TILES
    index = tl.arange(0, PADDED_EXPERTS)
    scores = tl.load(logits + token * EXPERTS + index, index < EXPERTS, 0.0)
    values = load_vector(x + token * HIDDEN, True, HIDDEN, PADDED)
    gains = load_vector(norm_weight, True, HIDDEN, PADDED)
    expert = _expert_at_rank(scores, rank % TOP_K, EXPERTS, PADDED_EXPERTS)
    first_row = expert.to(tl.int64) * (2 * INNER)
    inner = INNER
    if shared_gate is not None:
        inner = tl.where(rank < TOP_K, INNER, SHARED)
        first_row = tl.where(rank < TOP_K, first_row, 0)
        if rank == TOP_K:
            gate_up = shared_gate_up
            if scales is not None:
                scales = shared_scales
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    gate_weights = load_rows(gate_up, scales, first_row + column, column < inner, HIDDEN, PADDED, GROUP)
    up_weights = load_rows(gate_up, scales, first_row + inner + column, column < inner, HIDDEN, PADDED, GROUP)
    values = values.to(tl.float32)
    values *= inverse_rms(values, eps, HIDDEN) * gains.to(tl.float32)
    y = dot(gate_weights, values)
    y *= tl.sigmoid(y) * dot(up_weights, values)
    tl.store(out + token * (TOP_K * INNER + SHARED) + rank * INNER + column, y, column < inner)
    if tile == 0:
        share = _share(scores, expert, EXPERTS, PADDED_EXPERTS, NORMALIZE)
        if shared_gate is not None:
            opening = tl.sum(dot(load_vector(shared_gate, True, HIDDEN, PADDED), values), 0)
            share = tl.where(rank < TOP_K, share, 1 / (1 + tl.exp(-opening)))
        tl.store(chosen + token * (TOP_K + 1) + rank, expert)
        tl.store(shares + token * (TOP_K + 1) + rank, share)


@triton.jit
def _experts_down(
    activations: tensor, chosen: tensor, shares: tensor, down: tensor, scales: tensor, shared_down: tensor,
    shared_scales: tensor, x: tensor, out: tensor,
    HIDDEN: constexpr, INNER: constexpr, PADDED_INNER: constexpr, SHARED: constexpr, PADDED_SHARED: constexpr,
    TOP_K: constexpr, RANKS: constexpr, NORMALIZE: constexpr, COLUMNS: constexpr, GROUP: constexpr,
    SHARED_GROUP: constexpr,
) -> None:  # fmt: skip
    """Some columns of x plus the weighted sum of all a token's experts."""
    token = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    rank = tl.arange(0, RANKS)[None, :, None]
    k = tl.arange(0, PADDED_INNER)[None, None, :]
    used = (rank < TOP_K) & (k < INNER)
    activations += token * (TOP_K * INNER + SHARED)
    shares += token * (TOP_K + 1)
    place = tl.arange(0, COLUMNS * RANKS)  # a row of weights for each column and rank
    place_column = tl.program_id(0) * COLUMNS + place // RANKS
    wanted = (place % RANKS < TOP_K) & (place_column < HIDDEN)
    expert = tl.load(chosen + token * (TOP_K + 1) + place % RANKS, wanted, 0)
    weights = load_rows(down, scales, expert.to(tl.int64) * HIDDEN + place_column, wanted, INNER, PADDED_INNER, GROUP)
    weights = tl.reshape(weights, [COLUMNS, RANKS, PADDED_INNER])
    values = tl.load(activations + rank * INNER + k, used, 0.0)
    share = tl.load(shares + rank, rank < TOP_K, 0.0)
    residual = tl.load(x + token * HIDDEN + column, inside, 0.0)
    if shared_down is not None:
        shared_weights = load_rows(shared_down, shared_scales, column, inside, SHARED, PADDED_SHARED, SHARED_GROUP)
        shared_values = load_vector(activations + TOP_K * INNER, True, SHARED, PADDED_SHARED)
        shared_share = tl.load(shares + TOP_K)
    y = tl.sum(tl.sum(weights.to(tl.float32) * (values.to(tl.float32) * share), 1), 1)
    if NORMALIZE:
        y /= tl.sum(tl.sum(tl.sum(share, 1), 1), 0)
    if shared_down is not None:
        y += dot(shared_weights, shared_values.to(tl.float32)) * shared_share
    tl.store(out + token * HIDDEN + column, y + residual.to(tl.float32), inside)


def add_experts(weights: ExpertWeights, norm: RmsNorm, x: Tensor, logits: Tensor) -> Tensor:
    """x + mixture(norm(x)), given the router's logits."""
    assert x.is_contiguous() and logits.is_contiguous()
    padded = triton.next_power_of_2
    tokens = len(x)
    experts, hidden, inner = weights.down.shape
    top_k = weights.top_k
    shared = 0 if weights.shared_down is None else weights.shared_down.shape[1]
    chosen = x.new_empty(tokens, top_k + 1, dtype=torch.int32)
    shares = x.new_empty(tokens, top_k + 1, dtype=torch.float32)
    activations = x.new_empty(tokens, top_k * inner + shared)
    gate_up, scales, group = unpack(weights.gate_up)
    shared_gate_up, shared_scales, _ = unpack(weights.shared_gate_up)
    columns, warps = tiling(UP_TILE, top_k * inner + shared, 2 * padded(hidden))
    fused.launch(
        _experts_up, (top_k * triton.cdiv(inner, columns) + triton.cdiv(shared, columns), tokens),
        x, norm.weight, logits, gate_up, scales, shared_gate_up, shared_scales, weights.shared_gate, chosen, shares,
        activations, norm.eps,
        hidden, padded(hidden), inner, shared, experts, padded(experts), top_k, weights.normalize, columns, group,
        num_warps=warps,
    )  # fmt: skip
    out = torch.empty_like(x)
    down, scales, group = unpack(weights.down)
    shared_down, shared_scales, shared_group = unpack(weights.shared_down)
    columns, warps = tiling(DOWN_TILE, hidden, padded(top_k) * padded(inner))
    fused.launch(
        _experts_down, (triton.cdiv(hidden, columns), tokens),
        activations, chosen, shares, down, scales, shared_down, shared_scales, x, out,
        hidden, inner, padded(inner), shared, padded(shared), top_k, padded(top_k), weights.normalize, columns,
        group, shared_group, num_warps=warps,
    )  # fmt: skip
    return out
