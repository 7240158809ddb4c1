"""How many tokens to draft for each request: as many as are likely to repay their verification."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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

    def lengths(self, rows: Sequence[Acceptance]) -> np.ndarray:
        hits, trials, idle = np.array([(row.hits, row.trials, row.idle_steps) for row in rows]).reshape(-1, 3).T
        # The nth draft is kept with chance rate ** n. It pays if that beats the tokens a plain step makes per cost.
        break_even = len(rows) / (len(rows) + self.fixed_cost_tokens)
        kept = (hits / (trials + 0.25))[:, None] ** np.arange(1, self.max_drafts + 1)
        return np.maximum((kept > break_even).sum(1), idle >= PROBE_STEPS)
