"""Paged attention. Decoding, verification and chunked prefill differ only in the tiles of `Layout.pages`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.layout import TILE_TOKENS, Layout
from voxmesh.kernels.reference import Angles, RmsNorm
from voxmesh.scheduling.blocks import BLOCK_TOKENS

# A step with too few tokens to fill the GPU cuts each context into parts, and merges their results.
WANTED_PROGRAMS, MAX_PARTS, MIN_PART_KEYS = 256, 16, 128
NO_WINDOW = 2**30


@triton.jit
def _rotate(
    qkv: tensor, weight: tensor, cos: tensor, sin: tensor, pages: tensor, blocks: tensor, q: tensor,
    cache: tensor, eps: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, DIM: constexpr, PADDED: constexpr, PAGE: constexpr,
) -> None:  # fmt: skip
    token, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    inside, swapped = d < DIM, (d + DIM // 2) % DIM
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + d, inside, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        other = tl.load(source + swapped).to(tl.float32)
        if weight is not None:
            scale = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
            x *= scale * tl.load(weight + head * DIM + d, inside, 0.0).to(tl.float32)
            other *= scale * tl.load(weight + head * DIM + swapped).to(tl.float32)
        x *= tl.load(cos + token * DIM + d, inside, 0.0).to(tl.float32)
        x += other * tl.load(sin + token * DIM + d, inside, 0.0).to(tl.float32)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * DIM + d, x, inside)
    else:
        position, table = tl.load(pages + 3 * token), tl.load(pages + 3 * token + 1)
        slot = tl.load(blocks + table + position // PAGE).to(tl.int64) * PAGE + position % PAGE
        tl.store(cache + (slot * 2 * KV_HEADS + head - HEADS) * DIM + d, x, inside)


def rotate(norm: RmsNorm | None, qkv: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
    (tokens, all_heads, dim), kv_heads = qkv.shape, cache.shape[1] // 2
    q = qkv.new_empty(tokens, all_heads - 2 * kv_heads, dim)
    assert all(own.is_contiguous() for own in (qkv, *angles, cache))
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    fused.launch(
        _rotate, (tokens, all_heads), qkv, weight, *angles, *layout.pages, q, cache, eps,
        q.shape[1], kv_heads, dim, triton.next_power_of_2(dim), BLOCK_TOKENS, num_warps=1,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["first_key", "window"])
def _attend(
    q: tensor, cache: tensor, pages: tensor, blocks: tensor, out: tensor, log_totals: tensor,
    first_key: tensor, window: tensor, scale: tensor,
    GROUP: constexpr, KV_HEADS: constexpr, DIM: constexpr, PADDED: constexpr, ROWS: constexpr,
    KEYS: constexpr, PAGE: constexpr,
) -> None:  # fmt: skip
    """One tile of tokens, with all the heads that share one key head, over one part of the context."""
    token, kv_head, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    count = tl.load(pages + 3 * token + 2)
    if count > 0:
        position, table = tl.load(pages + 3 * token), tl.load(pages + 3 * token + 1)
        row, d = tl.arange(0, ROWS), tl.arange(0, PADDED)
        step, wide = row // GROUP, (d < DIM)[None, :]
        live = step < count
        query = ((token + step).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        queries = tl.load(q + query[:, None] * DIM + d[None, :], live[:, None] & wide, 0.0)
        low, high = tl.maximum(first_key, position - window + 1), position + count
        share = tl.cdiv(high - low, parts * KEYS) * KEYS
        start = low + part * share
        stop = tl.minimum(high, start + share)
        best = tl.full([ROWS], -1e30, tl.float32)  # finite, since a row may see no key of this part
        total, mixed = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
        for first in range(start, stop, KEYS):
            key = first + tl.arange(0, KEYS)
            known = key < stop
            slot = tl.load(blocks + table + key // PAGE, known, 0).to(tl.int64) * PAGE + key % PAGE
            source = cache + (slot[:, None] * 2 * KV_HEADS + kv_head) * DIM + d[None, :]
            keys = tl.load(source, known[:, None] & wide, 0.0)
            values = tl.load(source + KV_HEADS * DIM, known[:, None] & wide, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            distance = (position + step)[:, None] - key[None, :]
            scores = tl.where(known[None, :] & (distance >= 0) & (distance < window), scores, -float("inf"))
            top = tl.maximum(best, tl.max(scores, 1))
            weights, decay = tl.exp(scores - top[:, None]), tl.exp(best - top)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
            best = top
        total = tl.maximum(total, 1e-30)
        at = query * parts + part
        tl.store(out + at[:, None] * DIM + d[None, :], mixed / total[:, None], live[:, None] & wide)
        tl.store(log_totals + at, best + tl.log(total), live)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partial: tensor, log_totals: tensor, out: tensor, parts: tensor,
    DIM: constexpr, PADDED: constexpr, MAX_PARTS: constexpr,
) -> None:  # fmt: skip
    query, part, d = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_PARTS), tl.arange(0, PADDED)
    at, used = query * parts + part, part < parts
    logs = tl.load(log_totals + at, used, -float("inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    values = tl.load(partial + at[:, None] * DIM + d[None, :], used[:, None] & (d < DIM)[None, :], 0.0)
    tl.store(out + query * DIM + d, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), d < DIM)


def attend(window: int | None, q: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    (tokens, heads, dim), kv_heads, window = q.shape, cache.shape[1] // 2, window or NO_WINDOW
    longest = min(layout.longest, window)
    parts = max(1, min(WANTED_PROGRAMS // (tokens * kv_heads), MAX_PARTS, longest // MIN_PART_KEYS))
    out, log_totals = (q.new_empty(tokens, heads * dim), q.new_empty(tokens * heads * parts, dtype=torch.float32))
    partial = out if parts == 1 else log_totals.new_empty(len(log_totals), dim)
    group = heads // kv_heads
    padded, rows = (max(16, triton.next_power_of_2(size)) for size in (dim, TILE_TOKENS * group))
    fused.launch(
        _attend, (tokens, kv_heads, parts), q.contiguous(), cache, *layout.pages, partial, log_totals,
        layout.first_key, window, dim**-0.5,
        group, kv_heads, dim, padded, rows, 16 if q.dtype == torch.float32 else 64, BLOCK_TOKENS, num_stages=2,
    )  # fmt: skip
    if parts > 1:
        fused.launch(_merge, (tokens * heads,), partial, log_totals, out, parts, dim, padded, MAX_PARTS)
    return out
