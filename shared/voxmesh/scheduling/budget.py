"""Dividing a step's tokens among the sequences, so that its cost is bounded and the most urgent go first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxmesh.scheduling.speculation import Acceptance, DraftPolicy


@dataclass(frozen=True)
class Budget:
    """In tokens at the start of a context. One at position p costs 1 + p / `attention_tokens` of them.

    A step is for the urgent sequences. The others may piggyback on it to decode, since a few more rows cost little
    while the weights are being read anyway.
    """

    max_tokens: int
    max_rows: int
    piggyback_tokens: float = math.inf
    attention_tokens: float = math.inf
    max_drafts: float = math.inf  # of all the sequences together


@dataclass(slots=True)
class Share:
    """What a sequence asks of a step, and what it gets."""

    position: int
    num_pending_tokens: int
    max_drafts: int
    acceptance: Acceptance
    is_urgent: bool
    num_tokens: int = 0
    num_drafts: int = 0


class _TokenBudget:
    """What is left of a `Budget`."""

    def __init__(self, budget: Budget) -> None:
        self._attention_tokens = budget.attention_tokens
        self.tokens: float = budget.max_tokens
        self.rows = budget.max_rows

    def allocate(self, position: int, wanted: int, keep: float = 0) -> int:
        """As many as leave `keep` tokens. The last may overdraw, so that a token fits at any position."""
        cost = 1 + position / self._attention_tokens
        count = max(0, min(wanted, math.ceil((self.tokens - keep) / cost)))
        self.tokens -= count * cost
        return count

    def serve(self, shares: Sequence[Share], keep: float = 0) -> None:
        for share in shares:
            if self.rows:
                share.num_tokens = self.allocate(share.position, share.num_pending_tokens, keep)
                self.rows -= share.num_tokens > 0


def divide(budget: Budget, shares: Sequence[Share], policy: DraftPolicy | None) -> None:
    """Fill in the shares, given most urgent first: urgent decodes, piggybacked ones, drafts, then urgent prefills.

    While there are prefills, each of the others leaves them half of what there is.
    """
    left = _TokenBudget(budget)
    decodes = [share for share in shares if share.num_pending_tokens == 1]
    prefills = [share for share in shares if share.num_pending_tokens > 1 and share.is_urgent]
    prefill_rows = min(len(prefills), budget.max_rows // 2)
    left.rows -= prefill_rows
    left.serve([share for share in decodes if share.is_urgent], keep=budget.max_tokens // 2 if prefills else 0)
    prefill_tokens = math.ceil(left.tokens / 2) if prefills else 0
    piggyback_floor = max(prefill_tokens, left.tokens - budget.piggyback_tokens)
    left.serve([share for share in decodes if not share.is_urgent], keep=piggyback_floor)
    left.rows += prefill_rows
    if policy:
        served = [share for share in decodes if share.num_tokens]
        floor = max(prefill_tokens, left.tokens - budget.max_drafts)
        for share, wanted in zip(served, policy.lengths([share.acceptance for share in served]), strict=True):
            if wanted:
                share.num_drafts = left.allocate(share.position, min(wanted, share.max_drafts), keep=floor)
    left.serve(prefills)
