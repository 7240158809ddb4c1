"""Batched sampling in which each row depends on its own logits, seed and position alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.core import draws
from voxmesh.core.sampling import SamplingParams
from voxmesh.kernels.transfer import upload

TOP_P_CANDIDATES = 512  # candidates tried before a top-p row sorts the whole vocabulary


def penalize(logits: Tensor, params: Sequence[SamplingParams], seen: Sequence[Sequence[int]]) -> None:
    """Apply the repetition penalty, in place, to the tokens that each row has seen."""
    counts = [len(tokens) for tokens in seen]
    if not any(counts):
        return
    rows = upload(np.repeat(np.arange(len(seen)), counts), logits.device)
    tokens = upload(np.concatenate([np.asarray(row, np.int64) for row in seen]), logits.device)
    penalty = upload(np.array([row.repetition_penalty for row in params], np.float32), logits.device)
    logits[rows, tokens] = penalized(logits[rows, tokens], penalty[rows])


def penalized(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)


def grid_side(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def likeliest(logits: Tensor) -> Tensor:
    """The argmax of each row. On a CPU, NumPy's is ten times as fast as PyTorch's."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


class Sampler:
    """Draws for a fixed batch of rows, given their `sampling_settings`."""

    def __init__(self, settings: Tensor) -> None:
        drawing = [(int(top_k), top_p) for temperature, top_k, top_p in settings.tolist() if temperature]
        self._all_greedy = not drawing
        if self._all_greedy:
            return
        self._has_filters = any(top_k or top_p < 1 for top_k, top_p in drawing)
        self._has_top_p_alone = any(top_p < 1 and not top_k for top_k, top_p in drawing)
        self._num_candidates = max(top_k or TOP_P_CANDIDATES for top_k, _ in drawing)
        temperature, top_k, self._top_p = settings.split(1, 1)
        self._greedy = temperature[:, 0] == 0
        self._top_k = top_k.long()
        self._temperature = temperature.masked_fill(temperature == 0, 1)

    def __call__(self, logits: Tensor, keys: Tensor) -> Tensor:
        """One token for each row of float32 logits [rows, vocabulary], from its `draws.keys`."""
        if self._all_greedy:
            return likeliest(logits)
        scores = logits / self._temperature
        if self._has_filters:
            scores = scores.masked_fill(scores < self._cutoff(scores, self._num_candidates), -torch.inf)
        return torch.where(self._greedy, likeliest(logits), self._draw(scores, keys))

    def _cutoff(self, scores: Tensor, width: int) -> Tensor:
        """The lowest score that survives top-k and then top-p."""
        width = min(width, scores.shape[1])
        best = scores.topk(width).values
        has_top_k = self._top_k > 0
        within_k = ~has_top_k | (torch.arange(width, device=scores.device) < self._top_k)
        best_k = best.masked_fill(~within_k, -torch.inf)
        total = torch.where(has_top_k, best_k.logsumexp(1, True), scores.logsumexp(1, True))
        mass = (best_k - total).exp().cumsum(1)
        may_need_more = self._has_top_p_alone and width < scores.shape[1]
        if may_need_more and (~has_top_k & (self._top_p < 1) & (mass[:, -1:] < self._top_p)).any():
            return self._cutoff(scores, scores.shape[1])
        last = ((mass < self._top_p) | (self._top_p >= 1)).sum(1, True).minimum(within_k.sum(1, True) - 1)
        return best.gather(1, last).masked_fill(~has_top_k & (self._top_p >= 1), -torch.inf)

    def _draw(self, scores: Tensor, keys: Tensor) -> Tensor:
        """Gumbel-max in two levels: a group of tokens by its total mass, then a token within it.

        The method is exact, and needs 2 * sqrt(vocabulary) draws. Unlike inverting the cumulative distribution,
        it rarely picks another token when a logit's last bit changes.
        """
        rows, vocabulary = scores.shape
        side = grid_side(vocabulary)
        grid = F.pad(scores, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
        noise = upload(draws.gumbel(keys.cpu().numpy(), 2 * side), grid.device)
        group = (grid.logsumexp(2) + noise[:, :side]).argmax(1)
        within = grid[torch.arange(rows, device=grid.device), group]
        return group * side + (within + noise[:, side:]).argmax(1)
