"""Dividing a step's tokens among the sequences, so that its cost is bounded and the most urgent go first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from voxmesh.scheduling.speculation import Acceptance, DraftPolicy


@dataclass(frozen=True)
class Budget:
    """In tokens at the start of a context. One at position p costs 1 + p / `attention_tokens` of them.

    A step is for its leaders, the sequences that are about as urgent as the first. The others may join as riders,
    to decode: a few more rows cost little while the weights are being read anyway.
    """

    max_tokens: int
    max_rows: int
    rider_tokens: float = math.inf
    attention_tokens: float = math.inf


@dataclass
class Share:
    """What a sequence asks of a step, and what it gets."""

    position: int
    num_pending_tokens: int
    max_drafts: int
    acceptance: Acceptance
    leads: bool
    num_tokens: int = 0
    num_drafts: int = 0


class _Purse:
    def __init__(self, budget: Budget) -> None:
        self._attention_tokens = budget.attention_tokens
        self.tokens: float = budget.max_tokens
        self.rows = budget.max_rows

    def buy(self, position: int, wanted: int, keep: float = 0) -> int:
        """As many as leave `keep` tokens. The last may overdraw, so that any position can be afforded."""
        price = 1 + position / self._attention_tokens
        count = max(0, min(wanted, math.ceil((self.tokens - keep) / price)))
        self.tokens -= count * price
        return count

    def serve(self, shares: Sequence[Share], keep: float = 0) -> None:
        for share in shares:
            if self.rows:
                share.num_tokens = self.buy(share.position, share.num_pending_tokens, keep)
                self.rows -= share.num_tokens > 0


def divide(budget: Budget, shares: Sequence[Share], policy: DraftPolicy | None) -> None:
    """Fill in the shares, given most urgent first: the leaders' decodes, riders, drafts, then the leaders' prefills.

    While there are prefills, each of the others leaves them half of what there is.
    """
    purse = _Purse(budget)
    decodes = [share for share in shares if share.num_pending_tokens == 1]
    prefills = [share for share in shares if share.num_pending_tokens > 1 and share.leads]
    prefill_rows = min(len(prefills), budget.max_rows // 2)
    purse.rows -= prefill_rows
    purse.serve([share for share in decodes if share.leads], keep=budget.max_tokens // 2 if prefills else 0)
    prefill_tokens = math.ceil(purse.tokens / 2) if prefills else 0
    rider_floor = max(prefill_tokens, purse.tokens - budget.rider_tokens)
    purse.serve([share for share in decodes if not share.leads], keep=rider_floor)
    purse.rows += prefill_rows
    if policy:
        served = [share for share in decodes if share.num_tokens]
        for share, wanted in zip(served, policy.lengths([share.acceptance for share in served]), strict=True):
            share.num_drafts = purse.buy(share.position, min(wanted, share.max_drafts), keep=prefill_tokens)
    purse.serve(prefills)
