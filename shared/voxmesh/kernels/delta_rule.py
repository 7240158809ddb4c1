"""The gated delta rule, in closed form for a chunk of tokens at a time.

For each token and head, with a state S of [key dim, value dim]:

    S = decay * S
    S += outer(k, rate * (v - k @ S))
    output = q @ S
"""

from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_TOKENS = 64


class DeltaInputs(NamedTuple):
    """Each is float32, [heads, tokens, its own width]."""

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
    log_kept = log_decay.cumsum(1)
    kept = log_kept.exp()  # of the first state, at each token
    kept_between = (log_kept - log_kept.mT).tril().exp().tril()  # of token j's update, at token i
    # Each token's update depends on those before it, which makes a triangular system.
    overlaps = rate * kept_between * (k @ k.mT)
    errors = rate * (v - kept * (k @ state))
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    outputs = kept * (q @ state) + (kept_between * (q @ k.mT)) @ updates
    return outputs, kept[:, -1:] * state + (k.mT * kept_between[:, -1:]) @ updates
