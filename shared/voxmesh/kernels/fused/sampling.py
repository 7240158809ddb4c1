"""The draws of `kernels/sampler.py` in one kernel. It finds top-k and top-p by bisection, without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels import fused
from voxmesh.kernels.sampler import grid_side

MAX_BLOCK = 8192


@triton.jit
def _gumbel(key: tensor, index: tensor) -> tensor:
    """Column `index` of `draws.gumbel`."""
    x = key.to(tl.uint64, bitcast=True) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    uniform = (((x ^ (x >> 31)) >> 12).to(tl.float64) + 0.5) / 4503599627370496
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _ordered(bits: tensor) -> tensor:
    """Between a float's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _mass(row: tensor, floor: tensor, best: tensor, heat: tensor, SIZE: constexpr, BLOCK: constexpr) -> tensor:
    """The sum of exp((logit - best) * heat) over the logits from `floor` up. A heat of 0 counts them."""
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        logits = tl.load(row + at, at < SIZE, -float("inf"))
        sums += tl.where(logits >= floor, tl.exp(tl.maximum(logits - best, -1e30) * heat), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _cutoff(
    row: tensor, floor: tensor, best: tensor, heat: tensor, wanted: tensor, SIZE: constexpr, BLOCK: constexpr
) -> tensor:
    """The highest floor that keeps the `wanted` mass."""
    low = _ordered(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _ordered(best.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        trial = _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        enough = _mass(row, trial, best, heat, SIZE, BLOCK) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["keys", "key_stride"])
def _sample(
    logits: tensor, settings: tensor, keys: tensor, out: tensor, key_stride: tensor,
    SIZE: constexpr, BLOCK: constexpr, SIDE: constexpr, PADDED: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * SIZE, settings + 3 * index
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    best, token = tl.full([], -float("inf"), tl.float32), 0
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(row + at, at < SIZE, -float("inf"))
        top = tl.max(block, 0)
        token, best = tl.where(top > best, first + tl.argmax(block, 0), token), tl.maximum(top, best)
    if temperature > 0:
        key, heat, floor = tl.load(keys + index * key_stride), 1 / temperature, tl.full([], -3e38, tl.float32)
        cold, ties = tl.full([], 0.0, tl.float32), tl.full([], 0.0, tl.float32)
        if top_k > 0:
            floor = _cutoff(row, floor, best, cold, top_k, SIZE, BLOCK)
            ties = tl.maximum(_mass(row, floor, best, cold, SIZE, BLOCK) - top_k, 0.0)
        if top_p < 1:  # logits that tie with the kth may be drawn, but only k count towards top-p
            total = _mass(row, floor, best, heat, SIZE, BLOCK) - ties * tl.exp(tl.maximum(floor - best, -1e30) * heat)
            floor = _cutoff(row, floor, best, heat, top_p * total, SIZE, BLOCK)
        member = tl.arange(0, PADDED)
        winner, lead = 0, tl.full([], -float("inf"), tl.float32)
        for first_group in range(0, SIDE, GROUPS):
            group = first_group + tl.arange(0, GROUPS)
            cell = group[:, None] * SIDE + member[None, :]
            grid = tl.load(row + cell, (member < SIDE)[None, :] & (cell < SIZE), -float("inf"))
            masses = tl.sum(tl.where(grid >= floor, tl.exp((grid - best) * heat), 0.0), 1)
            scores = tl.log(masses) + _gumbel(key, group)
            most = tl.max(scores, 0)
            winner, lead = (tl.where(most > lead, first_group + tl.argmax(scores, 0), winner), tl.maximum(most, lead))
        place = winner * SIDE + member
        within = tl.load(row + place, (member < SIDE) & (place < SIZE), -float("inf"))
        within = tl.where(within >= floor, (within - best) * heat, -float("inf"))
        token = winner * SIDE + tl.argmax(within + _gumbel(key, SIDE + member), 0)
    tl.store(out + index, tl.minimum(token, SIZE - 1))  # even NaN must give a token that can be embedded


def sample(settings: Tensor, logits: Tensor, keys: Tensor) -> Tensor:
    rows, size = logits.shape
    out, side = logits.new_empty(rows, dtype=torch.int64), grid_side(size)
    block, padded = min(MAX_BLOCK, triton.next_power_of_2(size)), triton.next_power_of_2(side)
    fused.launch(
        _sample, (rows,), logits.contiguous(), settings.contiguous(), keys, out, keys.stride(0),
        size, block, side, padded, max(2, block // padded), num_warps=16 if block == MAX_BLOCK else 4,
    )  # fmt: skip
    return out
