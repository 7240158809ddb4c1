"""Dividing a step's tokens among the sequences, so that its cost is bounded and the most urgent go first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxmesh.scheduling.speculation import AcceptanceRate, DraftPolicy


@dataclass(frozen=True)
class Budget:
    """The limits of one step. A token at position p counts as 1 + p / `attention_tokens` tokens.

    A step is made for the urgent sequences. The others may piggyback on it to decode, since a few more rows cost little
    while the weights are being read anyway.
    """

    max_tokens: int
    max_rows: int
    piggyback_tokens: float = math.inf
    attention_tokens: float = math.inf
    max_drafts: float = math.inf  # This limits the drafts of all sequences together.


@dataclass(slots=True)
class Allocation:
    """What a sequence asks of a step, and what it gets."""

    position: int
    num_pending_tokens: int
    max_drafts: int
    acceptance: AcceptanceRate
    is_urgent: bool
    num_tokens: int = 0
    num_drafts: int = 0


class _TokenBudget:
    """The part of a `Budget` that is not yet allocated."""

    def __init__(self, budget: Budget) -> None:
        self._attention_tokens = budget.attention_tokens
        self.tokens: float = budget.max_tokens
        self.rows = budget.max_rows

    def allocate(self, position: int, wanted: int, reserved: float = 0) -> int:
        """Allocate up to `wanted` tokens, and leave `reserved`. The last may overdraw, so one fits at any position."""
        cost = 1 + position / self._attention_tokens
        count = max(0, min(wanted, math.ceil((self.tokens - reserved) / cost)))
        self.tokens -= count * cost
        return count

    def allocate_rows(self, allocations: Sequence[Allocation], reserved: float = 0) -> None:
        for allocation in allocations:
            if self.rows:
                allocation.num_tokens = self.allocate(allocation.position, allocation.num_pending_tokens, reserved)
                self.rows -= allocation.num_tokens > 0


def divide_budget(budget: Budget, rows: Sequence[Allocation], policy: DraftPolicy | None) -> None:
    """Fill in each row's allocation. The rows are given most urgent first.

    Urgent decodes are served first, then piggybacked decodes, drafts, and urgent prefills. While there are prefills,
    the urgent decodes leave half the budget, and the next two leave half of what then remains.
    """
    remaining = _TokenBudget(budget)
    decodes = [row for row in rows if row.num_pending_tokens == 1]
    prefills = [row for row in rows if row.num_pending_tokens > 1 and row.is_urgent]
    prefill_rows = min(len(prefills), budget.max_rows // 2)
    remaining.rows -= prefill_rows

    reserved = budget.max_tokens // 2 if prefills else 0
    remaining.allocate_rows([row for row in decodes if row.is_urgent], reserved)

    prefill_tokens = math.ceil(remaining.tokens / 2) if prefills else 0
    piggybacked = [row for row in decodes if not row.is_urgent]
    remaining.allocate_rows(piggybacked, reserved=max(prefill_tokens, remaining.tokens - budget.piggyback_tokens))

    if policy:
        scheduled = [row for row in decodes if row.num_tokens]
        not_for_drafts = max(prefill_tokens, remaining.tokens - budget.max_drafts)
        for row, wanted in zip(scheduled, policy.lengths([row.acceptance for row in scheduled]), strict=True):
            if wanted:
                row.num_drafts = remaining.allocate(row.position, min(wanted, row.max_drafts), not_for_drafts)

    remaining.rows += prefill_rows
    remaining.allocate_rows(prefills)
