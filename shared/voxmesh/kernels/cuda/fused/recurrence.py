"""The gated delta rule, a token at a time, with each head's state in registers.

Both kernels take a table of independent runs, as `Layout.state_runs` has them. A run's rows of inputs are the history
in its source slot, with the tokens to replay, and then its tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.delta_rule import UNIT_EPS, DeltaRecurrence
from voxmesh.kernels.layout import Layout
from voxmesh.scheduling.states import MAX_DRAFTS

HISTORY_COLUMNS = 256  # the columns of a history that one program saves


@triton.jit
def _read(
    history: tensor, tokens: tensor, row: tensor, column: tensor, mask: tensor, num_old: tensor, has_source: tensor,
    INPUTS: constexpr, PROJECTED: constexpr,
) -> tensor:  # fmt: skip
    old = tl.load(history + row * INPUTS + column, mask & (row < num_old) & has_source, 0.0)
    return old + tl.load(tokens + (row - num_old) * PROJECTED + column, mask & (row >= num_old), 0.0).to(tl.float32)


@triton.jit
def _convolved(
    history: tensor, tokens: tensor, taps: tensor, tap: tensor, first: tensor, column: tensor, mask: tensor,
    num_old: tensor, has_source: tensor, TAPS: constexpr, CHANNELS: constexpr, INPUTS: constexpr, PROJECTED: constexpr,
) -> tensor:  # fmt: skip
    """The taps are loaded as one tile. As separate vectors, each would be loaded by every thread that needs it."""
    mask = mask[None, :] & (tap < TAPS)
    values = _read(history, tokens, first + tap, column[None, :], mask, num_old, has_source, INPUTS, PROJECTED)
    y = tl.sum(values * tl.load(taps + tap * CHANNELS + column[None, :], mask, 0.0), 0)
    return y * tl.sigmoid(y)


@triton.jit
def _delta_rule(
    projected: tensor, cache: tensor, runs: tensor, taps: tensor, decay_speed: tensor, decay_bias: tensor,
    norm_weight: tensor, out: tensor, eps: tensor, unit_eps: tensor, query_scale: tensor,
    HEADS: constexpr, KEY_HEADS: constexpr, KEY_DIM: constexpr, VALUE_DIM: constexpr, TAPS: constexpr,
    SLOT: constexpr, PADDED_TAPS: constexpr, PADDED_KEY: constexpr, PADDED_VALUE: constexpr,
) -> None:  # fmt: skip
    """A program takes one head of one run: its convolution, its recurrence, and its gated norm."""
    CHANNELS: constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    INPUTS: constexpr = CHANNELS + 2 * HEADS
    PROJECTED: constexpr = INPUTS + HEADS * VALUE_DIM
    run = runs + 6 * tl.program_id(0)
    count = tl.load(run + 3)
    if count > 0:
        head = tl.program_id(1)
        source = tl.load(run).to(tl.int64)
        target = tl.load(run + 1).to(tl.int64)
        first = tl.load(run + 2).to(tl.int64)
        num_replayed = tl.load(run + 4)
        num_committed = num_replayed + count - tl.load(run + 5)
        num_old = TAPS - 1 + num_replayed
        has_source = source >= 0
        history = cache + source * SLOT + HEADS * KEY_DIM * VALUE_DIM
        tokens = projected + first * PROJECTED
        tap = tl.arange(0, PADDED_TAPS)[:, None]
        key = tl.arange(0, PADDED_KEY)
        value = tl.arange(0, PADDED_VALUE)
        is_key = key < KEY_DIM
        is_value = value < VALUE_DIM
        q_at = head // (HEADS // KEY_HEADS) * KEY_DIM + key
        k_at = KEY_HEADS * KEY_DIM + q_at
        v_at = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value
        state_at = (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
        state_mask = is_key[:, None] & is_value[None, :]
        state = tl.load(cache + source * SLOT + state_at, state_mask & has_source, 0.0)
        for step in range(num_replayed + count):
            q = _convolved(
                history, tokens, taps, tap, step, q_at, is_key, num_old, has_source, TAPS, CHANNELS, INPUTS, PROJECTED
            )
            k = _convolved(
                history, tokens, taps, tap, step, k_at, is_key, num_old, has_source, TAPS, CHANNELS, INPUTS, PROJECTED
            )
            v = _convolved(
                history, tokens, taps, tap, step, v_at, is_value, num_old, has_source, TAPS, CHANNELS, INPUTS, PROJECTED
            )
            q *= tl.rsqrt(tl.sum(q * q, 0) + unit_eps) * query_scale
            k *= tl.rsqrt(tl.sum(k * k, 0) + unit_eps)
            row = step + TAPS - 1
            rate = _read(history, tokens, row, CHANNELS + head, count > 0, num_old, has_source, INPUTS, PROJECTED)
            decay = _read(
                history, tokens, row, CHANNELS + HEADS + head, count > 0, num_old, has_source, INPUTS, PROJECTED
            )
            decay += tl.load(decay_bias + head)
            softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
            state *= tl.exp(-tl.load(decay_speed + head) * softplus)
            state += k[:, None] * (tl.sigmoid(rate) * (v - tl.sum(k[:, None] * state, 0)))[None, :]
            if step == num_committed - 1:  # drafts never change a slot's state
                tl.store(cache + target * SLOT + state_at, state, state_mask)
            token = step - num_replayed
            is_output = is_value & (token >= 0)
            y = tl.sum(q[:, None] * state, 0)
            y *= tl.rsqrt(tl.sum(y * y, 0) / VALUE_DIM + eps) * tl.load(norm_weight + value, is_value, 0.0)
            gates = tokens + token * PROJECTED + INPUTS
            gate = tl.load(gates + head * VALUE_DIM + value, is_output, 0.0).to(tl.float32)
            tl.store(out + ((first + token) * HEADS + head) * VALUE_DIM + value, y * gate * tl.sigmoid(gate), is_output)


@triton.jit
def _save_history(
    projected: tensor, cache: tensor, runs: tensor,
    HISTORY_ROWS: constexpr, STATE: constexpr, INPUTS: constexpr, PROJECTED: constexpr, SLOT: constexpr,
    ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """This is a separate launch after `_delta_rule`, all of whose heads read the history that it may overwrite."""
    run = runs + 6 * tl.program_id(0)
    count = tl.load(run + 3)
    if count > 0:
        source = tl.load(run).to(tl.int64)
        num_replayed = tl.load(run + 4)
        num_drafts = tl.load(run + 5)
        row = tl.arange(0, ROWS)[:, None]
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        mask = (row < HISTORY_ROWS + num_drafts) & (column < INPUTS)
        values = _read(
            cache + source * SLOT + STATE, projected + tl.load(run + 2).to(tl.int64) * PROJECTED,
            num_replayed + count - num_drafts + row, column, mask, HISTORY_ROWS + num_replayed, source >= 0,
            INPUTS, PROJECTED,
        )  # fmt: skip
        tl.debug_barrier()  # rows move up within a slot, so every thread reads before any writes
        tl.store(cache + tl.load(run + 1).to(tl.int64) * SLOT + STATE + row * INPUTS + column, values, mask)


def recur(net: DeltaRecurrence, projected: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    assert projected.is_contiguous() and cache.is_contiguous() and cache.dtype == torch.float32
    out = projected.new_zeros(len(projected), net.heads * net.value_dim)
    history_rows = len(net.taps) - 1
    for runs in layout.state_waves:
        fused.launch(
            _delta_rule, (len(runs), net.heads), projected, cache, runs, net.taps, net.decay_speed, net.decay_bias,
            net.norm_weight, out, net.eps, UNIT_EPS, net.key_dim**-0.5,
            net.heads, net.key_heads, net.key_dim, net.value_dim, len(net.taps), cache.shape[1],
            *map(triton.next_power_of_2, (len(net.taps), net.key_dim, net.value_dim)), num_warps=8,
        )  # fmt: skip
        fused.launch(
            _save_history, (len(runs), triton.cdiv(net.input_width, HISTORY_COLUMNS)), projected, cache, runs,
            history_rows, net.state_floats, net.input_width, projected.shape[1], cache.shape[1],
            triton.next_power_of_2(history_rows + MAX_DRAFTS), HISTORY_COLUMNS,
        )  # fmt: skip
    return out
