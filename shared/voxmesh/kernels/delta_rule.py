"""The gated delta rule, in closed form for a chunk of tokens at a time.

For each token and head, with a state S of [key dim, value dim]:

    S = decay * S
    S += outer(k, rate * (v - k @ S))
    output = q @ S
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels.layout import Layout
from voxmesh.scheduling.states import EMPTY

CHUNK_TOKENS = 64
UNIT_EPS = 1e-6

Recurrence = Callable[[Tensor, Tensor, Layout], Tensor]  # the signature of `DeltaRecurrence.__call__`


class DeltaInputs(NamedTuple):
    """Each field is float32, [heads, tokens, its own width]."""

    q: Tensor
    k: Tensor
    v: Tensor
    rate: Tensor
    log_decay: Tensor

    def between(self, start: int, end: int) -> "DeltaInputs":
        return DeltaInputs(*(tensor[:, start:end] for tensor in self))


def delta_rule(state: Tensor, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after the last token. `state` is [heads, key dim, value dim], and is not changed."""
    outputs = []
    for start in range(0, inputs.q.shape[1], CHUNK_TOKENS):
        output, state = _chunk(state, inputs.between(start, start + CHUNK_TOKENS))
        outputs.append(output)
    return torch.cat(outputs, 1), state


def _chunk(state: Tensor, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    q, k, v, rate, log_decay = inputs
    log_decay_sums = log_decay.cumsum(1)
    decay_from_start = log_decay_sums.exp()  # how much of the initial state is left at each token
    decay_between = (
        (log_decay_sums - log_decay_sums.mT).tril().exp().tril()
    )  # how much of token j's update is left at token i
    # Each token's update depends on those before it, which makes a triangular system.
    overlaps = rate * decay_between * (k @ k.mT)
    errors = rate * (v - decay_from_start * (k @ state))
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    outputs = decay_from_start * (q @ state) + (decay_between * (q @ k.mT)) @ updates
    return outputs, decay_from_start[:, -1:] * state + (k.mT * decay_between[:, -1:]) @ updates


@dataclass
class DeltaRecurrence:
    """All that lies between the two projections of a Gated DeltaNet. Its weights and its cache are float32.

    The cache is [slots, `sizes.state_slot_floats`]. A slot holds each head's state, and then a history of inputs: those
    that the convolution reaches back to, and those of the last drafts. A token's inputs are its q, k and v before the
    convolution, its rates and its decays.
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: Tensor  # [taps, the channels of q, k and v]
    decay_speed: Tensor
    decay_bias: Tensor
    norm_weight: Tensor
    eps: float

    @property
    def state_floats(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    @property
    def input_width(self) -> int:
        return self.taps.shape[1] + 2 * self.heads

    @property
    def _history_rows(self) -> int:
        return len(self.taps) - 1

    def __call__(self, projected: Tensor, cache: Tensor, layout: Layout) -> Tensor:
        """From each token's inputs and output gate to [tokens, heads * value dim]. Padding tokens give zeros."""
        inputs = projected[:, : self.input_width].float()
        attended = inputs.new_zeros(len(inputs), self.heads, self.value_dim)
        for source, target, first, count, num_replayed, num_drafts in layout.state_runs.tolist():
            before = torch.zeros_like(cache[0]) if source == EMPTY else cache[source]
            outputs = self._run(before, cache[target], inputs[first : first + count], num_replayed, num_drafts)
            attended[first : first + count] = outputs.transpose(0, 1)
        normed = torch.rms_norm(attended, [self.value_dim], self.norm_weight, self.eps).flatten(1)
        return (normed * F.silu(projected[:, self.input_width :].float())).to(projected.dtype)

    def _split_slot(self, slot: Tensor) -> tuple[Tensor, Tensor]:
        state = slot[: self.state_floats].view(self.heads, self.key_dim, self.value_dim)
        return state, slot[self.state_floats :].view(-1, self.input_width)

    def _run(self, source: Tensor, target: Tensor, rows: Tensor, num_replayed: int, num_drafts: int) -> Tensor:
        """Compute one `StateRun`. Returns [heads, tokens, value dim]."""
        state, history = self._split_slot(source)
        rows = torch.cat([history[: self._history_rows + num_replayed], rows])
        inputs = self._prepare(rows)
        num_committed = len(rows) - self._history_rows - num_drafts
        outputs, state = delta_rule(state, inputs.between(0, num_committed))
        if num_drafts:
            drafted, _ = delta_rule(state, inputs.between(num_committed, num_committed + num_drafts))
            outputs = torch.cat([outputs, drafted], 1)
        new_state, new_history = self._split_slot(target)
        new_state.copy_(state)
        new_history[: self._history_rows + num_drafts] = rows[num_committed:]
        return outputs[:, num_replayed:]

    def _prepare(self, rows: Tensor) -> DeltaInputs:
        """The delta rule's inputs for all but the first rows, which only the convolution reads."""
        channels = self.taps.shape[1]
        windows = rows[:, :channels].unfold(0, len(self.taps), 1)
        convolved = F.silu((windows * self.taps.T).sum(2))
        keys = self.key_heads * self.key_dim
        q, k, v = convolved.split([keys, keys, channels - 2 * keys], 1)
        rate, decay = rows[self._history_rows :, channels:].chunk(2, 1)
        log_decay = -self.decay_speed * F.softplus(decay + self.decay_bias)
        return DeltaInputs(
            q=self._l2_normalized_heads(q) * self.key_dim**-0.5,
            k=self._l2_normalized_heads(k),
            v=v.unflatten(1, (self.heads, -1)).transpose(0, 1),
            rate=rate.sigmoid().T[:, :, None],
            log_decay=log_decay.T[:, :, None],
        )

    def _l2_normalized_heads(self, x: Tensor) -> Tensor:
        x = x.unflatten(1, (self.key_heads, -1)).transpose(0, 1)
        x = x * (x.square().sum(2, keepdim=True) + UNIT_EPS).rsqrt()
        return x.repeat_interleave(self.heads // self.key_heads, 0)
