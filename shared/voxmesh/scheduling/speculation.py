"""How many tokens to draft for each request: as many as are likely to repay their verification."""

from collections.abc import Sequence
from dataclasses import dataclass

MEMORY = 0.85  # the weight that the past keeps at each verification
PROBE_STEPS = 16  # a request that has stopped drafting tries one token again after this many


@dataclass
class Acceptance:
    """A request's recent chance that a draft is accepted, given that those before it were."""

    hits: float = 2.0
    trials: float = 3.0
    idle_steps: int = 0

    def observe(self, drafted: int, accepted: int) -> None:
        self.idle_steps = 0 if drafted else self.idle_steps + 1
        if drafted:
            self.hits = MEMORY * self.hits + accepted
            self.trials = MEMORY * self.trials + min(accepted + 1, drafted)


@dataclass
class DraftPolicy:
    """A step takes as long as `fixed_cost_tokens` plus its own tokens. Load is the number of decoding rows."""

    max_drafts: int
    fixed_cost_tokens: float

    def lengths(self, rows: Sequence[Acceptance]) -> list[int]:
        break_even = len(rows) / (len(rows) + self.fixed_cost_tokens) if rows else 0
        return [self._length(row, break_even) for row in rows]

    def _length(self, row: Acceptance, break_even: float) -> int:
        """The nth draft is kept with chance rate ** n. It pays if that beats the tokens a plain step makes per cost."""
        rate = row.hits / (row.trials + 0.25)
        length = 0
        while length < self.max_drafts and rate ** (length + 1) > break_even:
            length += 1
        return max(length, int(row.idle_steps >= PROBE_STEPS))
