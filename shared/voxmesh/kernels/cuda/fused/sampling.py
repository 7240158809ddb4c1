"""The draws of `kernels/sampler.py`, without a sort. Top-k and top-p become one floor, found by bisection in registers.

One program does it all for a vocabulary that fits its registers. A larger one takes four launches: each chunk's top k,
the floor among those, the mass of each group of tokens, and the draw. Either way the logits are read twice, and one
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
def ordered(x: tensor) -> tensor:
    """An integer that sorts as the float32 does, and ends in as many zero bits."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_ordered(order: tensor) -> tensor:
    magnitude = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -magnitude, magnitude)


@triton.jit
def _midpoint(low: tensor, high: tensor, step: tensor) -> tensor:
    """Rounded up to a multiple of `step`, a power of two. The sum of the two could overflow."""
    return ((low | high) - ((low ^ high) >> 1) + step - 1) & -step


@triton.jit
def _settings(settings: tensor, row: tensor, SIZE: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """Whether the row is greedy, 1 / temperature, top-k and top-p. No top-k is one of SIZE, and greedy is one of 1."""
    temperature = tl.load(settings + 3 * row)
    top_k = tl.load(settings + 3 * row + 1)
    top_p = tl.load(settings + 3 * row + 2)
    greedy = temperature == 0
    top_k = tl.where(greedy, 1, tl.where((top_k > 0) & (top_k < SIZE), top_k, SIZE).to(tl.int32))
    return greedy, 1 / tl.where(greedy, 1.0, temperature), top_k, tl.where(greedy, 1.0, top_p)


@triton.jit
def _scores(logits: tensor, floor: tensor, best: tensor, heat: tensor) -> tensor:
    """Log-probabilities but for a constant. The best is 0 even if it is infinite."""
    return tl.where(logits >= floor, tl.where(logits == best, 0.0, (logits - best) * heat), -float("inf"))


@triton.jit
def _bisect(orders: tensor, weights: tensor, wanted: tensor, low: tensor, high: tensor, step: tensor) -> tensor:
    """The highest floor from `low` to `high` that keeps the `wanted` weight."""
    while low < high:
        middle = _midpoint(low, high, step)
        enough = tl.sum(tl.where(orders >= middle, weights, 0), 0) >= wanted
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - step)
    return low


@triton.jit
def _held_floor(logits: tensor, heat: tensor, top_k: tensor, top_p: tensor, SIZE: constexpr) -> tuple[tensor, tensor]:
    """The lowest of the logits in registers that may be drawn, and the highest."""
    orders = ordered(logits)
    high = tl.max(orders, 0)
    best = _from_ordered(high)
    # Logits that a 16-bit product made all end in zeros, and then the search takes half as many steps.
    marked = orders | 0x800000
    step = tl.min(marked & -marked, 0)
    low = ordered(tl.full([], -float("inf"), tl.float32))
    if top_k == 1:
        low = high
    elif top_k < SIZE:
        low = _bisect(orders, 1, top_k, low, high, step)
    if top_p < 1:  # logits that tie with the kth may be drawn, but only k count towards top-p
        kth = _from_ordered(low)
        weights = tl.exp(_scores(logits, kth, best, heat))
        ties = top_k - tl.sum((orders > low).to(tl.int32), 0)
        total = tl.sum(tl.where(orders > low, weights, 0.0), 0) + ties * tl.exp(_scores(kth, kth, best, heat))
        low = _bisect(orders, weights, top_p * total, low, high, step)
    return _from_ordered(low), best


@triton.jit
def _streamed_mass(
    logits: tensor, floor: tensor, best: tensor, heat: tensor, SIZE: constexpr, BLOCK: constexpr
) -> tensor:
    """The sum of exp((logit - best) * heat) over the logits from `floor` up. A heat of 0 counts them."""
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        block = tl.load(logits + token, token < SIZE, -float("inf")).to(tl.float32)
        sums += tl.where(block >= floor, tl.exp(tl.maximum(block - best, -1e30) * heat), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _streamed_bisect(
    logits: tensor, floor: tensor, best: tensor, heat: tensor, wanted: tensor, SIZE: constexpr, BLOCK: constexpr
) -> tensor:
    low = ordered(floor)
    high = ordered(best)
    while low < high:
        middle = _midpoint(low, high, 1)
        enough = _streamed_mass(logits, _from_ordered(middle), best, heat, SIZE, BLOCK) >= wanted
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
    return _from_ordered(low)


@triton.jit
def _streamed_floor(
    logits: tensor, best: tensor, heat: tensor, top_k: tensor, top_p: tensor, SIZE: constexpr, BLOCK: constexpr
) -> tensor:
    """The floor of `_held_floor`, for logits that stay in memory."""
    floor = tl.full([], -3e38, tl.float32)
    ties = tl.full([], 0.0, tl.float32)
    if top_k < SIZE:
        floor = _streamed_bisect(logits, floor, best, 0.0, top_k, SIZE, BLOCK)
        ties = tl.maximum(_streamed_mass(logits, floor, best, 0.0, SIZE, BLOCK) - top_k, 0.0)
    if top_p < 1:
        total = _streamed_mass(logits, floor, best, heat, SIZE, BLOCK)
        total -= ties * tl.exp(_scores(floor, floor, best, heat))
        floor = _streamed_bisect(logits, floor, best, heat, top_p * total, SIZE, BLOCK)
    return floor


@triton.jit
def _load_groups(logits: tensor, group: tensor, SIZE: constexpr, SIDE: constexpr, PADDED: constexpr) -> tensor:
    member = tl.arange(0, PADDED)[None, :]
    token = group[:, None] * SIDE + member
    return tl.load(logits + token, (member < SIDE) & (token < SIZE), -float("inf")).to(tl.float32)


@triton.jit
def _draw(
    logits: tensor, masses: tensor, key: tensor, greedy: tensor, floor: tensor, best: tensor, heat: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr,
) -> tensor:  # fmt: skip
    """A group by its mass, then a token within it. A greedy row takes the first of each that is left."""
    index = tl.arange(0, PADDED)
    group = tl.argmax(tl.where(greedy, tl.minimum(masses, 1.0), tl.log(masses) + _gumbel(key, index)), 0)
    token = group * SIDE + index
    members = tl.load(logits + token, (index < SIDE) & (token < SIZE), -float("inf")).to(tl.float32)
    member = tl.argmax(_scores(members, floor, best, heat) + tl.where(greedy, 0.0, _gumbel(key, SIDE + index)), 0)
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
    held = tl.load(logits + token, token < SIZE, -float("inf")).to(tl.float32)
    key = tl.load(keys + row * key_stride)
    greedy, heat, top_k, top_p = _settings(settings, row, SIZE)
    floor, best = _held_floor(held, heat, top_k, top_p, SIZE)
    groups = _load_groups(logits, tl.arange(0, PADDED), SIZE, SIDE, PADDED)
    masses = tl.sum(tl.exp(_scores(groups, floor, best, heat)), 1)
    # This moves one mass to each thread. Otherwise each would compute the noise of all the groups that it summed.
    masses = tl.gather(masses, tl.arange(0, PADDED), 0)
    drawn = _draw(logits, masses, key, greedy, floor, best, heat, SIZE, SIDE, PADDED)
    _store_token(drawn, row, out, table, embedded, WIDTH)


@triton.jit
def _chunk_top_k(
    logits: tensor, settings: tensor, candidates: tensor,
    SIZE: constexpr, CHUNK: constexpr, KEPT: constexpr, HELD: constexpr,
) -> None:  # fmt: skip
    """Fills a chunk's KEPT places with its top k, in no order, and -inf. If those do not fit, with its best alone."""
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    held = tl.load(logits + row * SIZE + token, token < SIZE, -float("inf")).to(tl.float32)
    _greedy, heat, top_k, _top_p = _settings(settings, row, SIZE)
    top_k = tl.where(top_k <= KEPT, top_k, 1)
    kth, _best = _held_floor(held, heat, top_k, tl.full([], 1.0, tl.float32), SIZE)
    candidates += row * HELD + chunk * KEPT
    above = ordered(held) > ordered(kth)  # as the search compared them, so that even NaN leaves fewer than k
    tl.store(candidates + tl.cumsum(above.to(tl.int32), 0) - 1, held, above)
    num_above = tl.sum(above.to(tl.int32), 0)
    for first in tl.static_range(0, KEPT, 256):
        place = first + tl.arange(0, 256)
        tl.store(candidates + place, tl.where(place < top_k, kth, -float("inf")), (place >= num_above) & (place < KEPT))


@triton.jit
def _find_floor(
    logits: tensor, settings: tensor, candidates: tensor, bounds: tensor,
    SIZE: constexpr, CHUNK: constexpr, KEPT: constexpr, HELD: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, HELD)
    held = tl.load(candidates + row * HELD + place, place < (SIZE + CHUNK - 1) // CHUNK * KEPT, -float("inf"))
    _greedy, heat, top_k, top_p = _settings(settings, row, SIZE)
    if top_k <= KEPT:
        floor, best = _held_floor(held, heat, top_k, top_p, SIZE)
    else:
        best = tl.max(held, 0)
        floor = _streamed_floor(logits + row * SIZE, best, heat, top_k, top_p, SIZE, CHUNK)
    tl.store(bounds + 2 * row, floor)
    tl.store(bounds + 2 * row + 1, best)


@triton.jit
def _group_masses(
    logits: tensor, settings: tensor, bounds: tensor, masses: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    row = tl.program_id(1).to(tl.int64)
    groups = _load_groups(logits + row * SIZE, group, SIZE, SIDE, PADDED)
    heat = _settings(settings, row, SIZE)[1]
    scores = _scores(groups, tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1), heat)
    tl.store(masses + row * SIDE + group, tl.sum(tl.exp(scores), 1), group < SIDE)


@triton.jit(do_not_specialize=["keys", "key_stride"])
def _sample_from_masses(
    logits: tensor, settings: tensor, keys: tensor, key_stride: tensor, out: tensor, table: tensor, embedded: tensor,
    bounds: tensor, masses: tensor,
    SIZE: constexpr, SIDE: constexpr, PADDED: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, PADDED)
    held = tl.load(masses + row * SIDE + group, group < SIDE, 0.0)
    key = tl.load(keys + row * key_stride)
    floor = tl.load(bounds + 2 * row)
    best = tl.load(bounds + 2 * row + 1)
    greedy, heat, _top_k, _top_p = _settings(settings, row, SIZE)
    drawn = _draw(logits + row * SIZE, held, key, greedy, floor, best, heat, SIZE, SIDE, PADDED)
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
    fused.launch(_find_floor, (rows,), logits, settings, candidates, bounds, *chunk_sizes, num_warps=CHUNK_WARPS)
    grid = (triton.cdiv(side, GROUPS_PER_PROGRAM), rows)
    fused.launch(_group_masses, grid, logits, settings, bounds, masses, *grid_sizes, GROUPS_PER_PROGRAM)
    fused.launch(_sample_from_masses, (rows,), *common, bounds, masses, *grid_sizes, width, num_warps=8)
    return out
