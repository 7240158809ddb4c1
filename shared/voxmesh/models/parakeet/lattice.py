"""What a search needs from a head: the scores of the next step, and where each token leads."""

from typing import Any, NamedTuple, Protocol

import numpy as np


class Emission(NamedTuple):
    token: int
    logprob: float
    start_frame: int
    end_frame: int
    text: str | None = None  # a keyword's spelling, which replaces the token's


class Hypothesis(NamedTuple):
    frame: int
    emissions: tuple[Emission, ...]
    state: Any  # the head's own


class Step(NamedTuple):
    logprobs: np.ndarray  # of the tokens and the blank
    duration: int  # in frames


class Lattice(Protocol):
    """One window's paths through a head."""

    blank: int
    num_frames: int
    start: Hypothesis

    def step(self, hypothesis: Hypothesis) -> Step: ...

    def extend(self, hypothesis: Hypothesis, step: Step, token: int) -> Hypothesis: ...
