"""Batched sampling in which each row depends on its own logits, seed and position alone."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh import draws
from voxmesh.v1.types_pb2 import Options, Sampling

GREEDY_BELOW = 1e-5
NUCLEUS_GUESS = 512  # candidates tried before a top-p row sorts the whole vocabulary


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def overridden(self, sampling: Sampling, seed: int) -> "SamplingParams":
        return replace(self, seed=seed, **{field.name: value for field, value in sampling.ListFields()})

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


def seed_of(options: Options) -> int:
    return options.seed if options.HasField("seed") else secrets.randbits(63)


def penalize(logits: Tensor, params: Sequence[SamplingParams], seen: Sequence[Sequence[int]]) -> None:
    """Apply the repetition penalty, in place, to the tokens that each row has seen."""
    counts = [len(tokens) for tokens in seen]
    if not any(counts):
        return
    rows = torch.as_tensor(np.repeat(np.arange(len(seen)), counts), device=logits.device)
    tokens = torch.tensor([token for row in seen for token in row], device=logits.device)
    penalty = logits.new_tensor([row.repetition_penalty for row in params])[rows]
    scores = logits[rows, tokens]
    logits[rows, tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)


class Sampler:
    """Draws for a fixed batch of rows."""

    def __init__(self, params: Sequence[SamplingParams], stream: draws.Stream, device: torch.device) -> None:
        self._stream, self._seeds = stream, np.array([row.seed for row in params])
        self._all_greedy = all(row.greedy for row in params)
        if self._all_greedy:
            return
        greedy = [row.greedy for row in params]
        params = [SamplingParams(1.0) if row.greedy else row for row in params]
        self._filters = any(row.top_k or row.top_p < 1 for row in params)
        self._open_ended = any(row.top_p < 1 and not row.top_k for row in params)
        self._width = max(row.top_k or NUCLEUS_GUESS for row in params)
        self._greedy = torch.tensor(greedy, device=device)
        self._temperature = torch.tensor([[row.temperature] for row in params], device=device)
        self._top_k = torch.tensor([[row.top_k] for row in params], device=device)
        self._top_p = torch.tensor([[row.top_p] for row in params], device=device)

    def __call__(self, logits: Tensor, positions: draws.Integers) -> Tensor:
        """One token for each row of float32 logits [rows, vocabulary]."""
        if self._all_greedy:
            return logits.argmax(-1)
        scores = logits / self._temperature
        if self._filters:
            scores = scores.masked_fill(scores < self._cutoff(scores, self._width), -torch.inf)
        return torch.where(self._greedy, logits.argmax(-1), self._draw(scores, positions))

    def _cutoff(self, scores: Tensor, width: int) -> Tensor:
        """The lowest score that survives top-k and then top-p."""
        width = min(width, scores.shape[1])
        best = scores.topk(width).values
        limited = self._top_k > 0
        within_k = ~limited | (torch.arange(width, device=scores.device) < self._top_k)
        best_k = best.masked_fill(~within_k, -torch.inf)
        total = torch.where(limited, best_k.logsumexp(1, True), scores.logsumexp(1, True))
        mass = (best_k - total).exp().cumsum(1)
        unsure = self._open_ended and width < scores.shape[1]
        if unsure and (~limited & (self._top_p < 1) & (mass[:, -1:] < self._top_p)).any():
            return self._cutoff(scores, scores.shape[1])
        last = ((mass < self._top_p) | (self._top_p >= 1)).sum(1, True).minimum(within_k.sum(1, True) - 1)
        return best.gather(1, last).masked_fill(~limited & (self._top_p >= 1), -torch.inf)

    def _draw(self, scores: Tensor, positions: draws.Integers) -> Tensor:
        """Gumbel-max in two levels: a group of tokens by its total mass, then a token within it.

        That is exact, and needs 2 * sqrt(vocabulary) draws. Unlike inverting the cumulative distribution,
        it rarely changes its mind when a logit's last bit does.
        """
        rows, vocabulary = scores.shape
        side = math.isqrt(vocabulary - 1) + 1
        grid = F.pad(scores, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
        noise = torch.as_tensor(
            draws.gumbel(self._seeds, self._stream, positions, 2 * side), device=grid.device
        )
        group = (grid.logsumexp(2) + noise[:, :side]).argmax(1)
        within = grid[torch.arange(rows, device=grid.device), group]
        return group * side + (within + noise[:, side:]).argmax(1)
