"""The code predictor's attention in one launch: the norms of q and k, rotation, the cache's write, and attention.

The whole context is one frame's codebooks, which a program holds in registers. Row r has the r-th run of slots.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Angles, RmsNorm
from voxmesh.scheduling.blocks import BLOCK_TOKENS

WARPS = 1  # more warps would put barriers between the loads


@triton.jit
def _rotated(
    qkv: tensor, head: tensor, norm_weight: tensor, cos: tensor, sin: tensor, eps: tensor,
    DIM: constexpr, PADDED: constexpr,
) -> tensor:  # fmt: skip
    """A head after its norm and rotation, as [1, PADDED], rounded as the cache would hold it."""
    d = tl.arange(0, PADDED)[None, :]
    offsets = head * DIM + d
    swapped = head * DIM + (d + DIM // 2) % DIM
    x = tl.load(qkv + offsets, d < DIM, 0.0).to(tl.float32)
    other = tl.load(qkv + swapped, d < DIM, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= scale * tl.load(norm_weight + offsets, d < DIM, 0.0).to(tl.float32)
        other *= scale * tl.load(norm_weight + swapped, d < DIM, 0.0).to(tl.float32)
    return (x * cos + other * sin).to(qkv.dtype.element_ty)


@triton.jit(do_not_specialize=["start", "count"])
def _attend_frame(
    qkv: tensor, norm_weight: tensor, cos: tensor, sin: tensor, cache: tensor, out: tensor, start: tensor,
    count: tensor, eps: tensor, scale: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, DIM: constexpr, PADDED: constexpr, SLOTS: constexpr, PADDED_SLOTS: constexpr,
) -> None:  # fmt: skip
    """A program takes one head of one row. It reads slots below `start` and writes the others, so heads cannot race."""
    head = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    kv_head = head // (HEADS // KV_HEADS)
    slot = tl.arange(0, PADDED_SLOTS)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    cache += (row * SLOTS * 2 * KV_HEADS + kv_head) * DIM
    stored = cache + slot * (2 * KV_HEADS * DIM) + d
    keys = tl.load(stored, (slot < start) & (d < DIM), 0.0)
    values = tl.load(stored + KV_HEADS * DIM, (slot < start) & (d < DIM), 0.0)
    for step in range(count):
        token = row * count + step
        position = start + step
        source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
        cosines = tl.load(cos + token * DIM + d, d < DIM, 0.0).to(tl.float32)
        sines = tl.load(sin + token * DIM + d, d < DIM, 0.0).to(tl.float32)
        value = tl.load(source + (HEADS + KV_HEADS + kv_head) * DIM + d, d < DIM, 0.0)
        query = _rotated(source, head, norm_weight, cosines, sines, eps, DIM, PADDED)
        key = _rotated(source, HEADS + kv_head, norm_weight, cosines, sines, eps, DIM, PADDED)
        keys = tl.where(slot == position, key, keys)
        values = tl.where(slot == position, value, values)
        scores = tl.sum(keys.to(tl.float32) * query.to(tl.float32), 1)[:, None] * scale
        scores = tl.where(slot <= position, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 0)[None, :])
        attended = tl.sum(values.to(tl.float32) * weights, 0)[None, :] / tl.sum(weights, 0)[None, :]
        tl.store(out + (token * HEADS + head) * DIM + d, attended, d < DIM)
        write_mask = (d < DIM) & (head % (HEADS // KV_HEADS) == 0)
        tl.store(cache + position * (2 * KV_HEADS * DIM) + d, key, write_mask)
        tl.store(cache + position * (2 * KV_HEADS * DIM) + KV_HEADS * DIM + d, value, write_mask)


def attend(norm: RmsNorm | None, qkv: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
    """From qkv [tokens, all heads * dim] to [tokens, heads * dim]. All spans have one start and one length."""
    span = layout.spans[0]
    kv_heads = cache.shape[1] // 2
    dim = cache.shape[2]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    slots = len(span.blocks) * BLOCK_TOKENS
    assert all(operand.is_contiguous() for operand in (qkv, *angles, cache))
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    out = qkv.new_empty(len(qkv), heads * dim)
    fused.launch(
        _attend_frame, (heads, len(layout.spans)), qkv, norm_weight, *angles, cache, out, span.start, len(span.tokens),
        eps, dim**-0.5, heads, kv_heads, dim, triton.next_power_of_2(dim), slots, triton.next_power_of_2(slots),
        num_warps=WARPS,
    )  # fmt: skip
    return out
