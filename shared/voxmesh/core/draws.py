"""Random draws as a pure function of (seed, stream, position), so that a result does not depend on its batch."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

Integers = Sequence[int] | np.ndarray
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Stream(IntEnum):
    THINKER = 1
    TALKER = 2
    DURATIONS = 3
    LATENTS = 4
    TRANSCRIPT = 5


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def keys(seeds: Integers, stream: Stream, positions: Integers) -> np.ndarray:
    """An int64 key for each row, which is all that the row's draws depend on. Seeds and positions broadcast."""
    key = _mix(_mix(np.array(seeds, np.int64).view(np.uint64) + GOLDEN) + np.uint64(stream))
    return _mix(key + np.array(positions, np.int64).view(np.uint64) * GOLDEN).view(np.int64)


def gumbel(keys: np.ndarray, count: int) -> np.ndarray:
    """Gumbel noise of shape [rows, count]. The CUDA sampling kernel computes the same values."""
    bits = _mix(keys.view(np.uint64)[:, None] + np.arange(1, count + 1, dtype=np.uint64) * GOLDEN)
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # in the open interval (0, 1)
    return (-np.log(-np.log(uniform))).astype(np.float32)


def normal(seed: int, stream: Stream, position: int, *shape: int) -> np.ndarray:
    key = [seed % 2**64, int(stream), position]
    return np.random.Generator(np.random.PCG64(key)).standard_normal(shape, np.float32)
