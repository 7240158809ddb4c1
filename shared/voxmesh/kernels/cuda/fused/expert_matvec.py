"""A mixture of experts for a few rows, as two launches of matrix-vector products.

The first launch norms x, picks the experts, and applies their gate and up projections. The second applies their down
projections, sums them by routing weight, and adds the residual.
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
from voxmesh.kernels.cuda.fused.sampling import ordered_int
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
    """Each expert's index is packed into its score's low bits, so a rank costs one reduction. The first wins a tie."""
    expert = tl.arange(0, PADDED)
    sort_keys = ordered_int(scores.to(tl.float32))
    lowest = -0x7FFFFFFF
    if scores.dtype == tl.float32:  # a 16-bit score leaves 13 bits free as it is
        sort_keys = sort_keys.to(tl.int64) << 13
        lowest = -0x7FFFFFFFFFFFFFFF
    sort_keys = tl.where(expert < EXPERTS, sort_keys | (PADDED - 1 - expert), lowest)
    top = tl.max(sort_keys, 0)
    for _ in range(rank):
        top = tl.max(tl.where(sort_keys < top, sort_keys, lowest), 0)
    # A GPU widens a float16 NaN with all its low bits set, which hides the index. The result must still be an expert.
    return tl.minimum((PADDED - 1 - (top & (PADDED - 1))).to(tl.int32), EXPERTS - 1)


@triton.jit
def _routing_weight(
    scores: tensor, expert: tensor, EXPERTS: constexpr, PADDED: constexpr, NORMALIZE: constexpr
) -> tensor:
    """An expert's softmax, or with NORMALIZE only its numerator, which the sum over the top k must still divide."""
    index = tl.arange(0, PADDED)
    scores = tl.where(index < EXPERTS, scores.to(tl.float32), -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    routing_weight = tl.sum(tl.where(index == expert, weights, 0.0), 0)
    if not NORMALIZE:
        routing_weight /= tl.sum(weights, 0)
    return routing_weight


@triton.jit
def _experts_up(
    x: tensor, norm_weight: tensor, logits: tensor, gate_up: tensor, scales: tensor, shared_gate_up: tensor,
    shared_scales: tensor, shared_gate: tensor, topk_ids: tensor, topk_weights: tensor, out: tensor, eps: tensor,
    HIDDEN: constexpr, PADDED: constexpr, INNER: constexpr, SHARED: constexpr, EXPERTS: constexpr,
    PADDED_EXPERTS: constexpr, TOP_K: constexpr, NORMALIZE: constexpr, COLUMNS: constexpr, GROUP: constexpr,
) -> None:  # fmt: skip
    """`out` gets a token's activations: its experts' by rank, then the shared expert's, whose rank is TOP_K.

    Every program finds its own expert. The first program of each rank also stores that expert and its routing weight.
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
        routing_weight = _routing_weight(scores, expert, EXPERTS, PADDED_EXPERTS, NORMALIZE)
        if shared_gate is not None:
            gate_logit = tl.sum(dot(load_vector(shared_gate, True, HIDDEN, PADDED), values), 0)
            routing_weight = tl.where(rank < TOP_K, routing_weight, 1 / (1 + tl.exp(-gate_logit)))
        tl.store(topk_ids + token * (TOP_K + 1) + rank, expert)
        tl.store(topk_weights + token * (TOP_K + 1) + rank, routing_weight)


@triton.jit
def _experts_down(
    activations: tensor, topk_ids: tensor, topk_weights: tensor, down: tensor, scales: tensor, shared_down: tensor,
    shared_scales: tensor, x: tensor, out: tensor,
    HIDDEN: constexpr, INNER: constexpr, PADDED_INNER: constexpr, SHARED: constexpr, PADDED_SHARED: constexpr,
    TOP_K: constexpr, RANKS: constexpr, NORMALIZE: constexpr, COLUMNS: constexpr, GROUP: constexpr,
    SHARED_GROUP: constexpr,
) -> None:  # fmt: skip
    """A program computes some columns of x plus the weighted sum of all a token's experts."""
    token = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mask = column < HIDDEN
    rank = tl.arange(0, RANKS)[None, :, None]
    k = tl.arange(0, PADDED_INNER)[None, None, :]
    input_mask = (rank < TOP_K) & (k < INNER)
    activations += token * (TOP_K * INNER + SHARED)
    topk_weights += token * (TOP_K + 1)
    flat = tl.arange(0, COLUMNS * RANKS)  # a row of weights for each column and rank
    flat_column = tl.program_id(0) * COLUMNS + flat // RANKS
    flat_mask = (flat % RANKS < TOP_K) & (flat_column < HIDDEN)
    expert = tl.load(topk_ids + token * (TOP_K + 1) + flat % RANKS, flat_mask, 0)
    weights = load_rows(down, scales, expert.to(tl.int64) * HIDDEN + flat_column, flat_mask, INNER, PADDED_INNER, GROUP)
    weights = tl.reshape(weights, [COLUMNS, RANKS, PADDED_INNER])
    values = tl.load(activations + rank * INNER + k, input_mask, 0.0)
    routing_weight = tl.load(topk_weights + rank, rank < TOP_K, 0.0)
    residual = tl.load(x + token * HIDDEN + column, mask, 0.0)
    if shared_down is not None:
        shared_weights = load_rows(shared_down, shared_scales, column, mask, SHARED, PADDED_SHARED, SHARED_GROUP)
        shared_values = load_vector(activations + TOP_K * INNER, True, SHARED, PADDED_SHARED)
        shared_scale = tl.load(topk_weights + TOP_K)
    y = tl.sum(tl.sum(weights.to(tl.float32) * (values.to(tl.float32) * routing_weight), 1), 1)
    if NORMALIZE:
        y /= tl.sum(tl.sum(tl.sum(routing_weight, 1), 1), 0)
    if shared_down is not None:
        y += dot(shared_weights, shared_values.to(tl.float32)) * shared_scale
    tl.store(out + token * HIDDEN + column, y + residual.to(tl.float32), mask)


def add_experts(weights: ExpertWeights, norm: RmsNorm, x: Tensor, logits: Tensor) -> Tensor:
    """x + mixture(norm(x)), given the router's logits."""
    assert x.is_contiguous() and logits.is_contiguous()
    padded = triton.next_power_of_2
    tokens = len(x)
    experts, hidden, inner = weights.down.shape
    top_k = weights.top_k
    shared = 0 if weights.shared_down is None else weights.shared_down.shape[1]
    topk_ids = x.new_empty(tokens, top_k + 1, dtype=torch.int32)
    topk_weights = x.new_empty(tokens, top_k + 1, dtype=torch.float32)
    activations = x.new_empty(tokens, top_k * inner + shared)
    gate_up, scales, group = unpack(weights.gate_up)
    shared_gate_up, shared_scales, _ = unpack(weights.shared_gate_up)
    columns, warps = tiling(UP_TILE, top_k * inner + shared, 2 * padded(hidden))
    fused.launch(
        _experts_up, (top_k * triton.cdiv(inner, columns) + triton.cdiv(shared, columns), tokens),
        x, norm.weight, logits, gate_up, scales, shared_gate_up, shared_scales, weights.shared_gate, topk_ids,
        topk_weights, activations, norm.eps,
        hidden, padded(hidden), inner, shared, experts, padded(experts), top_k, weights.normalize, columns, group,
        num_warps=warps,
    )  # fmt: skip
    out = torch.empty_like(x)
    down, scales, group = unpack(weights.down)
    shared_down, shared_scales, shared_group = unpack(weights.shared_down)
    columns, warps = tiling(DOWN_TILE, hidden, padded(top_k) * padded(inner))
    fused.launch(
        _experts_down, (triton.cdiv(hidden, columns), tokens),
        activations, topk_ids, topk_weights, down, scales, shared_down, shared_scales, x, out,
        hidden, inner, padded(inner), shared, padded(shared), top_k, padded(top_k), weights.normalize, columns,
        group, shared_group, num_warps=warps,
    )  # fmt: skip
    return out
