"""A request's sampling parameters."""

import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxmesh.v1.types_pb2 import Options, Sampling

GREEDY_BELOW = 1e-5
MIN_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def with_overrides(self, sampling: Sampling, seed: int) -> "SamplingParams":
        return replace(self, seed=seed, **{descriptor.name: value for descriptor, value in sampling.ListFields()})

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.min_p or self.frequency_penalty or self.presence_penalty or self.logit_bias)


class SeenTokens:
    """The distinct tokens of a growing sequence, for the repetition penalty. Media rows are negative, and left out."""

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._distinct = array("q")
        self._num_read = 0

    def update(self, tokens: Sequence[int]) -> "array[int]":
        """Return a copy of the distinct tokens. Only the tokens that are new since the last call are read."""
        for token in tokens[self._num_read :]:
            if token >= 0 and token not in self._known:
                self._known.add(token)
                self._distinct.append(token)
        self._num_read = len(tokens)
        return self._distinct[:]


def seed_of(options: Options) -> int:
    return options.seed if options.HasField("seed") else secrets.randbits(63)


def sampling_settings(params: Sequence[SamplingParams]) -> np.ndarray:
    """[rows, 3]: temperature, top-k and top-p. A temperature of 0 is greedy, whatever the others."""
    rows = [(0, 0, 1) if row.greedy else (row.temperature, row.top_k, row.top_p) for row in params]
    return np.array(rows, np.float32)
