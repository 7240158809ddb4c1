"""How many tokens to draft for each request: as many as are likely to repay their verification."""

from collections.abc import Sequence
from dataclasses import dataclass

DECAY = 0.85  # Each verification multiplies the earlier counts by this.
PROBE_STEPS = 16  # A request that has stopped drafting tries one draft again after this many steps.


@dataclass
class AcceptanceRate:
    """A request's recent chance that a draft is accepted, given that those before it were."""

    hits: float = 2.0
    trials: float = 3.0
    idle_steps: int = 0

    def observe(self, num_drafts: int, num_accepted: int) -> None:
        self.idle_steps = 0 if num_drafts else self.idle_steps + 1
        if num_drafts:
            self.hits = DECAY * self.hits + num_accepted
            self.trials = DECAY * self.trials + min(num_accepted + 1, num_drafts)


@dataclass
class DraftPolicy:
    """The policy assumes that a step's time is proportional to `fixed_cost_tokens` plus the step's tokens."""

    max_drafts: int
    fixed_cost_tokens: float

    def lengths(self, rows: Sequence[AcceptanceRate]) -> list[int]:
        break_even = len(rows) / (len(rows) + self.fixed_cost_tokens) if rows else 0
        return [self._length(row, break_even) for row in rows]

    def _length(self, row: AcceptanceRate, break_even: float) -> int:
        """Draft n is accepted with chance rate ** n.

        It pays off if that beats a plain step's tokens per unit of cost.
        """
        rate = row.hits / (row.trials + 0.25)
        length = 0
        while length < self.max_drafts and rate ** (length + 1) > break_even:
            length += 1
        return max(length, int(row.idle_steps >= PROBE_STEPS))
