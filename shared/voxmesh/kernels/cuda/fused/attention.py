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

# A step with too few tokens to fill the GPU splits each context and merges the results, as in flash-decoding.
TARGET_PROGRAMS = 256
MAX_SPLITS = 16
MIN_SPLIT_KEYS = 128
NO_WINDOW = 2**30


@triton.jit
def _rotate(
    qkv: tensor, weight: tensor, cos: tensor, sin: tensor, pages: tensor, blocks: tensor, q: tensor,
    cache: tensor, eps: tensor,
    HEADS: constexpr, KV_HEADS: constexpr, DIM: constexpr, PADDED: constexpr, PAGE: constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    d = tl.arange(0, PADDED)
    mask = d < DIM
    swapped = (d + DIM // 2) % DIM
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + d, mask, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        other = tl.load(source + swapped).to(tl.float32)
        if weight is not None:
            scale = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
            x *= scale * tl.load(weight + head * DIM + d, mask, 0.0).to(tl.float32)
            other *= scale * tl.load(weight + head * DIM + swapped).to(tl.float32)
        x *= tl.load(cos + token * DIM + d, mask, 0.0).to(tl.float32)
        x += other * tl.load(sin + token * DIM + d, mask, 0.0).to(tl.float32)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * DIM + d, x, mask)
    else:
        position = tl.load(pages + 3 * token)
        table = tl.load(pages + 3 * token + 1)
        slot = tl.load(blocks + table + position // PAGE).to(tl.int64) * PAGE + position % PAGE
        tl.store(cache + (slot * 2 * KV_HEADS + head - HEADS) * DIM + d, x, mask)


def rotate(norm: RmsNorm | None, qkv: Tensor, angles: Angles, cache: Tensor, layout: Layout) -> Tensor:
    tokens, all_heads, dim = qkv.shape
    kv_heads = cache.shape[1] // 2
    q = qkv.new_empty(tokens, all_heads - 2 * kv_heads, dim)
    assert all(operand.is_contiguous() for operand in (qkv, *angles, cache))
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    fused.launch(
        _rotate, (tokens, all_heads), qkv, weight, *angles, *layout.pages, q, cache, eps,
        q.shape[1], kv_heads, dim, triton.next_power_of_2(dim), BLOCK_TOKENS, num_warps=1,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["first_key", "window"])
def _attend(
    q: tensor, cache: tensor, pages: tensor, blocks: tensor, out: tensor, lse: tensor,
    first_key: tensor, window: tensor, scale: tensor,
    GROUP: constexpr, KV_HEADS: constexpr, DIM: constexpr, PADDED: constexpr, ROWS: constexpr,
    KEYS: constexpr, PAGE: constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of tokens, all the query heads of one KV head, and one split of the context."""
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    count = tl.load(pages + 3 * token + 2)
    if count > 0:
        position = tl.load(pages + 3 * token)
        table = tl.load(pages + 3 * token + 1)
        row = tl.arange(0, ROWS)
        d = tl.arange(0, PADDED)
        step = row // GROUP
        dim_mask = (d < DIM)[None, :]
        row_mask = step < count
        query = ((token + step).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        queries = tl.load(q + query[:, None] * DIM + d[None, :], row_mask[:, None] & dim_mask, 0.0)
        low = tl.maximum(first_key, position - window + 1)
        high = position + count
        split_keys = tl.cdiv(high - low, splits * KEYS) * KEYS
        start = low + split * split_keys
        stop = tl.minimum(high, start + split_keys)
        running_max = tl.full([ROWS], -1e30, tl.float32)  # not -inf, since a row may see no key of this split
        exp_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, PADDED], tl.float32)
        for first in range(start, stop, KEYS):
            key = first + tl.arange(0, KEYS)
            key_mask = key < stop
            slot = tl.load(blocks + table + key // PAGE, key_mask, 0).to(tl.int64) * PAGE + key % PAGE
            source = cache + (slot[:, None] * 2 * KV_HEADS + kv_head) * DIM + d[None, :]
            keys = tl.load(source, key_mask[:, None] & dim_mask, 0.0)
            values = tl.load(source + KV_HEADS * DIM, key_mask[:, None] & dim_mask, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            distance = (position + step)[:, None] - key[None, :]
            scores = tl.where(key_mask[None, :] & (distance >= 0) & (distance < window), scores, -float("inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(running_max - new_max)
            exp_sum = exp_sum * rescale + tl.sum(weights, 1)
            acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
            running_max = new_max
        exp_sum = tl.maximum(exp_sum, 1e-30)
        index = query * splits + split
        tl.store(out + index[:, None] * DIM + d[None, :], acc / exp_sum[:, None], row_mask[:, None] & dim_mask)
        tl.store(lse + index, running_max + tl.log(exp_sum), row_mask)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    split_out: tensor, lse: tensor, out: tensor, splits: tensor,
    DIM: constexpr, PADDED: constexpr, MAX_SPLITS: constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MAX_SPLITS)
    d = tl.arange(0, PADDED)
    index = query * splits + split
    split_mask = split < splits
    split_lse = tl.load(lse + index, split_mask, -float("inf"))
    weights = tl.exp(split_lse - tl.max(split_lse, 0))
    values = tl.load(split_out + index[:, None] * DIM + d[None, :], split_mask[:, None] & (d < DIM)[None, :], 0.0)
    tl.store(out + query * DIM + d, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), d < DIM)


def attend(window: int | None, q: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    tokens, heads, dim = q.shape
    kv_heads = cache.shape[1] // 2
    window = window or NO_WINDOW
    longest = min(layout.longest, window)
    splits = max(1, min(TARGET_PROGRAMS // (tokens * kv_heads), MAX_SPLITS, longest // MIN_SPLIT_KEYS))
    out = q.new_empty(tokens, heads * dim)
    lse = q.new_empty(tokens * heads * splits, dtype=torch.float32)
    split_out = out if splits == 1 else lse.new_empty(len(lse), dim)
    group = heads // kv_heads
    padded = max(16, triton.next_power_of_2(dim))  # `tl.dot` takes no dimension under 16
    rows = max(16, triton.next_power_of_2(TILE_TOKENS * group))
    tile_keys = 16 if q.dtype == torch.float32 else 64
    fused.launch(
        _attend, (tokens, kv_heads, splits), q.contiguous(), cache, *layout.pages, split_out, lse,
        layout.first_key, window, dim**-0.5,
        group, kv_heads, dim, padded, rows, tile_keys, BLOCK_TOKENS, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        fused.launch(_merge, (tokens * heads,), split_out, lse, out, splits, dim, padded, MAX_SPLITS)
    return out
