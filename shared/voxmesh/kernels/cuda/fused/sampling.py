"""The draws of `kernels/sampler.py`, without a sort. Top-k and top-p become one cutoff, found by bisection.

One program does it all for a vocabulary that fits its registers. A larger one takes four launches: each chunk's top k,
the cutoff among those, the mass of each group of tokens, and the draw. Either way the logits are read twice, and one
group of them a third time. Only a large vocabulary with top-p alone, or with a top-k in the hundreds, is read again
for each step of the bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.sampler import grid_side

MAX_HELD = 4096  # the logits, or the candidates from all chunks, that one program searches
CHUNK = 8192
GROUPS_PER_PROGRAM = 8
WARPS = 4
CHUNK_WARPS = 8


@triton.jit
def _gumbel(key: tensor, index: tensor) -> tensor:
    """Column `index` of `draws.gumbel`."""
    x = key.to(tl.uint64, bitcast=True) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    uniform = (((x ^ (x >> 31)) >> 12).to(tl.float64) + 0.5) / 4503599627370496
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def ordered_int(x: tensor) -> tensor:
    """An integer that sorts as the float32 does, and ends in as many zero bits."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_ordered_int(order: tensor) -> tensor:
    magnitude = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -magnitude, magnitude)


@triton.jit
def _midpoint(low: tensor, high: tensor, step: tensor) -> tensor:
    """The midpoint, rounded up to a multiple of `step`, a power of two. It avoids low + high, which could overflow."""
    return ((low | high) - ((low ^ high) >> 1) + step - 1) & -step


@triton.jit
def _settings(settings: tensor, row: tensor, SIZE: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """Whether the row is greedy, 1 / temperature, top-k and top-p. Top-k is SIZE if it is off, and 1 if greedy."""
    temperature = tl.load(settings + 3 * row)
    top_k = tl.load(settings + 3 * row + 1)
    top_p = tl.load(settings + 3 * row + 2)
    greedy = temperature == 0
    top_k = tl.where(greedy, 1, tl.where((top_k > 0) & (top_k < SIZE), top_k, SIZE).to(tl.int32))
    return greedy, 1 / tl.where(greedy, 1.0, temperature), top_k, tl.where(greedy, 1.0, top_p)


@triton.jit
def _scores(logits: tensor, cutoff: tensor, max_logit: tensor, inv_temp: tensor) -> tensor:
    """Log-probabilities up to a constant. The largest logit scores 0 even if it is infinite."""
    return tl.where(
        logits >= cutoff, tl.where(logits == max_logit, 0.0, (logits - max_logit) * inv_temp), -float("inf")
    )


@triton.jit
def _bisect(sort_keys: tensor, weights: tensor, target: tensor, low: tensor, high: tensor, step: tensor) -> tensor:
    """The highest cutoff from `low` to `high` that keeps at least the `target` weight."""
    while low < high:
        middle = _midpoint(low, high, step)
        enough = tl.sum(tl.where(sort_keys >= middle, weights, 0), 0) >= target
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - step)
    return low


@triton.jit
def _cutoff_in_registers(
    logits: tensor, inv_temp: tensor, top_k: tensor, top_p: tensor, SIZE: constexpr
) -> tuple[tensor, tensor]:
    """Among logits held in registers, the lowest that may be drawn, and the highest."""
    sort_keys = ordered_int(logits)
    high = tl.max(sort_keys, 0)
    max_logit = _from_ordered_int(high)
    # Logits that a 16-bit product made all end in zeros, and then the search takes half as many steps.
    capped_bits = sort_keys | 0x800000
    step = tl.min(capped_bits & -capped_bits, 0)
    low = ordered_int(tl.full([], -float("inf"), tl.float32))
    if top_k == 1:
        low = high
    elif top_k < SIZE:
        low = _bisect(sort_keys, 1, top_k, low, high, step)
    if top_p < 1:  # logits that tie with the kth may be drawn, but only k count towards top-p
        kth = _from_ordered_int(low)
        weights = tl.exp(_scores(logits, kth, max_logit, inv_temp))
        ties = top_k - tl.sum((sort_keys > low).to(tl.int32), 0)
        total = tl.sum(tl.where(sort_keys > low, weights, 0.0), 0) + ties * tl.exp(
            _scores(kth, kth, max_logit, inv_temp)
        )
        low = _bisect(sort_keys, weights, top_p * total, low, high, step)
    return _from_ordered_int(low), max_logit


@triton.jit
def _mass_in_memory(
    logits: tensor, cutoff: tensor, max_logit: tensor, inv_temp: tensor, SIZE: constexpr, BLOCK: constexpr
) -> tensor:
    """The softmax numerators of the logits from `cutoff` up, summed. An `inv_temp` of 0 counts those logits."""
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        block = tl.load(logits + token, token < SIZE, -float("inf")).to(tl.float32)
        sums += tl.where(block >= cutoff, tl.exp(tl.maximum(block - max_logit, -1e30) * inv_temp), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _bisect_in_memory(
    logits: tensor,
    cutoff: tensor,
    max_logit: tensor,
    inv_temp: tensor,
    target: tensor,
    SIZE: constexpr,
    BLOCK: constexpr,
) -> tensor:
    low = ordered_int(cutoff)
    high = ordered_int(max_logit)
    while low < high:
        middle = _midpoint(low, high, 1)
        enough = _mass_in_memory(logits, _from_ordered_int(middle), max_logit, inv_temp, SIZE, BLOCK) >= target
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
    return _from_ordered_int(low)


@triton.jit
def _cutoff_in_memory(
    logits: tensor, max_logit: tensor, inv_temp: tensor, top_k: tensor, top_p: tensor, SIZE: constexpr, BLOCK: constexpr
) -> tensor:
    """The cutoff of `_cutoff_in_registers`, for logits that stay in memory."""
    cutoff = tl.full([], -3e38, tl.float32)
    ties = tl.full([], 0.0, tl.float32)
    if top_k < SIZE:
        cutoff = _bisect_in_memory(logits, cutoff, max_logit, 0.0, top_k, SIZE, BLOCK)
        ties = tl.maximum(_mass_in_memory(logits, cutoff, max_logit, 0.0, SIZE, BLOCK) - top_k, 0.0)
    if top_p < 1:
        total = _mass_in_memory(logits, cutoff, max_logit, inv_temp, SIZE, BLOCK)
        total -= ties * tl.exp(_scores(cutoff, cutoff, max_logit, inv_temp))
        cutoff = _bisect_in_memory(logits, cutoff, max_logit, inv_temp, top_p * total, SIZE, BLOCK)
    return cutoff


@triton.jit
def _load_groups(logits: tensor, group: tensor, SIZE: constexpr, SIDE: constexpr, PADDED: constexpr) -> tensor:
    member = tl.arange(0, PADDED)[None, :]
    token = group[:, None] * SIDE + member
    return tl.load(logits + token, (member < SIDE) & (token < SIZE), -float("inf")).to(tl.float32)


@triton.jit
def _draw(
    logits: tensor, masses: tensor, key: tensor, greedy: tensor, cutoff: tensor, max_logit: tensor, inv_temp: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr,
) -> tensor:  # fmt: skip
    """Draw a group by its mass, then a token within it. A greedy row takes the first of each that is left."""
    index = tl.arange(0, PADDED)
    group = tl.argmax(tl.where(greedy, tl.minimum(masses, 1.0), tl.log(masses) + _gumbel(key, index)), 0)
    token = group * SIDE + index
    members = tl.load(logits + token, (index < SIDE) & (token < SIZE), -float("inf")).to(tl.float32)
    member = tl.argmax(
        _scores(members, cutoff, max_logit, inv_temp) + tl.where(greedy, 0.0, _gumbel(key, SIDE + index)), 0
    )
    return tl.minimum(group * SIDE + member, SIZE - 1)  # even NaN must give a token that can be embedded


@triton.jit
def _store_token(token: tensor, row: tensor, out: tensor, table: tensor, embedded: tensor, WIDTH: constexpr) -> None:
    tl.store(out + row, token)
    if table is not None:
        for first in tl.static_range(0, WIDTH, 1024):
            column = first + tl.arange(0, 1024)
            values = tl.load(table + token.to(tl.int64) * WIDTH + column, column < WIDTH)
            tl.store(embedded + row * WIDTH + column, values.to(tl.float32), column < WIDTH)


@triton.jit(do_not_specialize=["keys", "key_stride"])
def _sample(
    logits: tensor, settings: tensor, keys: tensor, key_stride: tensor, out: tensor, table: tensor, embedded: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr, WIDTH: constexpr, HELD: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    token = tl.arange(0, HELD)
    loaded = tl.load(logits + token, token < SIZE, -float("inf")).to(tl.float32)
    key = tl.load(keys + row * key_stride)
    greedy, inv_temp, top_k, top_p = _settings(settings, row, SIZE)
    cutoff, max_logit = _cutoff_in_registers(loaded, inv_temp, top_k, top_p, SIZE)
    groups = _load_groups(logits, tl.arange(0, PADDED), SIZE, SIDE, PADDED)
    masses = tl.sum(tl.exp(_scores(groups, cutoff, max_logit, inv_temp)), 1)
    # This moves one mass to each thread. Otherwise each would compute the noise of all the groups that it summed.
    masses = tl.gather(masses, tl.arange(0, PADDED), 0)
    drawn = _draw(logits, masses, key, greedy, cutoff, max_logit, inv_temp, SIZE, SIDE, PADDED)
    _store_token(drawn, row, out, table, embedded, WIDTH)


@triton.jit
def _chunk_top_k(
    logits: tensor, settings: tensor, candidates: tensor,
    SIZE: constexpr, CHUNK: constexpr, KEPT: constexpr, HELD: constexpr,
) -> None:  # fmt: skip
    """Fill a chunk's KEPT candidates with its top k, unordered, and then -inf. If k > KEPT, only its largest counts."""
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    loaded = tl.load(logits + row * SIZE + token, token < SIZE, -float("inf")).to(tl.float32)
    _greedy, inv_temp, top_k, _top_p = _settings(settings, row, SIZE)
    top_k = tl.where(top_k <= KEPT, top_k, 1)
    kth, _best = _cutoff_in_registers(loaded, inv_temp, top_k, tl.full([], 1.0, tl.float32), SIZE)
    candidates += row * HELD + chunk * KEPT
    above = ordered_int(loaded) > ordered_int(kth)  # compared as in the search, so even NaN leaves fewer than k
    tl.store(candidates + tl.cumsum(above.to(tl.int32), 0) - 1, loaded, above)
    num_above = tl.sum(above.to(tl.int32), 0)
    for first in tl.static_range(0, KEPT, 256):
        slot = first + tl.arange(0, 256)
        tl.store(candidates + slot, tl.where(slot < top_k, kth, -float("inf")), (slot >= num_above) & (slot < KEPT))


@triton.jit
def _find_cutoff(
    logits: tensor, settings: tensor, candidates: tensor, bounds: tensor,
    SIZE: constexpr, CHUNK: constexpr, KEPT: constexpr, HELD: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.arange(0, HELD)
    loaded = tl.load(candidates + row * HELD + slot, slot < (SIZE + CHUNK - 1) // CHUNK * KEPT, -float("inf"))
    _greedy, inv_temp, top_k, top_p = _settings(settings, row, SIZE)
    if top_k <= KEPT:
        cutoff, max_logit = _cutoff_in_registers(loaded, inv_temp, top_k, top_p, SIZE)
    else:
        max_logit = tl.max(loaded, 0)
        cutoff = _cutoff_in_memory(logits + row * SIZE, max_logit, inv_temp, top_k, top_p, SIZE, CHUNK)
    tl.store(bounds + 2 * row, cutoff)
    tl.store(bounds + 2 * row + 1, max_logit)


@triton.jit
def _group_masses(
    logits: tensor, settings: tensor, bounds: tensor, masses: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    row = tl.program_id(1).to(tl.int64)
    groups = _load_groups(logits + row * SIZE, group, SIZE, SIDE, PADDED)
    inv_temp = _settings(settings, row, SIZE)[1]
    scores = _scores(groups, tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1), inv_temp)
    tl.store(masses + row * SIDE + group, tl.sum(tl.exp(scores), 1), group < SIDE)


@triton.jit(do_not_specialize=["keys", "key_stride"])
def _sample_from_masses(
    logits: tensor, settings: tensor, keys: tensor, key_stride: tensor, out: tensor, table: tensor, embedded: tensor,
    bounds: tensor, masses: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, PADDED)
    loaded = tl.load(masses + row * SIDE + group, group < SIDE, 0.0)
    key = tl.load(keys + row * key_stride)
    cutoff = tl.load(bounds + 2 * row)
    max_logit = tl.load(bounds + 2 * row + 1)
    greedy, inv_temp, _top_k, _top_p = _settings(settings, row, SIZE)
    drawn = _draw(logits + row * SIZE, loaded, key, greedy, cutoff, max_logit, inv_temp, SIZE, SIDE, PADDED)
    _store_token(drawn, row, out, table, embedded, WIDTH)


def sample(
    settings: Tensor, logits: Tensor, keys: Tensor, table: Tensor | None = None, embedded: Tensor | None = None
) -> Tensor:
    """A token for each row of logits, of any float type. With a `table`, their rows of it are written to `embedded`."""
    rows, size = logits.shape
    logits = logits.contiguous()
    settings = settings.contiguous()
    out = logits.new_empty(rows, dtype=torch.int64)
    side = grid_side(size)
    grid_sizes = (size, side, triton.next_power_of_2(side))
    width = 0 if table is None else table.shape[1]
    common = (logits, settings, keys, keys.stride(0), out, table, embedded)
    if size <= MAX_HELD:
        fused.launch(_sample, (rows,), *common, *grid_sizes, width, triton.next_power_of_2(size), num_warps=WARPS)
        return out
    chunks = triton.cdiv(size, CHUNK)
    chunk_sizes = (size, CHUNK, MAX_HELD // chunks, MAX_HELD)
    candidates, bounds, masses = (logits.new_empty(rows, count, dtype=torch.float32) for count in (MAX_HELD, 2, side))
    fused.launch(_chunk_top_k, (chunks, rows), logits, settings, candidates, *chunk_sizes, num_warps=CHUNK_WARPS)
    fused.launch(_find_cutoff, (rows,), logits, settings, candidates, bounds, *chunk_sizes, num_warps=CHUNK_WARPS)
    grid = (triton.cdiv(side, GROUPS_PER_PROGRAM), rows)
    fused.launch(_group_masses, grid, logits, settings, bounds, masses, *grid_sizes, GROUPS_PER_PROGRAM)
    fused.launch(_sample_from_masses, (rows,), *common, bounds, masses, *grid_sizes, width, num_warps=8)
    return out
