"""Detecting a decoder that loops. When it is the speaker who repeats, attention keeps advancing through the audio."""

import math
from collections.abc import Sequence

from torch import Tensor

MIN_REPEATED_TOKENS = 8
MIN_FRAMES_PER_TOKEN = 3.0  # 17 tokens a second


def repeated_tail(tokens: Sequence[int]) -> tuple[int, int]:
    """Return the period and the length of a suspicious repetition at the end of the tokens, or (0, 0)."""
    for period in range(1, len(tokens) // 2 + 1):
        if tokens[-1] != tokens[-1 - period]:
            continue
        repeats = max(2, math.ceil(MIN_REPEATED_TOKENS / period))
        length = period * repeats
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return period, length
    return 0, 0


def attention_advances(attention: Tensor, period: int) -> bool:
    """Whether tokens attend well past those one `period` before them. `attention` is [heads, tokens, frames]."""
    frames = attention.mean(0).argmax(1).float()
    advance = (frames[period:] - frames[:-period]).median()
    return bool(advance >= period * MIN_FRAMES_PER_TOKEN)
