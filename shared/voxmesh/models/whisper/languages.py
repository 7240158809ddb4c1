"""Choosing the language of each phrase. Only strong evidence brings in a new language, since an accent misleads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MIXED_PROB = 0.08  # a window may hold several languages if its second likeliest has this probability
# Speech that is decoded in the wrong language gives a run of improbable tokens.
GARBLED_TOKENS = 10
GARBLED_LOGPROB = -1.2
MIN_PHRASE_SPEECH_SECONDS = 1.5
MIN_SURE_SECONDS = 2.5
# A phrase is sure of a language that has SURE_PROB among the allowed ones, and MAJORITY_PROB among all.
SURE_PROB = 0.9
MAJORITY_PROB = 0.5
RULED_OUT_PROB = 0.01  # a window that is sure of nothing keeps the previous language, unless that has less than this
MIN_RULING_SECONDS = 4


class Stretch(NamedTuple):
    start_seconds: float
    end_seconds: float
    language: str


def may_be_mixed(probs: np.ndarray) -> bool:
    return int(np.count_nonzero(probs >= MIXED_PROB)) > 1


def is_garbled(logprobs: Sequence[float]) -> bool:
    if len(logprobs) < GARBLED_TOKENS:
        return False
    return bool(sliding_window_view(np.array(logprobs), GARBLED_TOKENS).mean(1).min() < GARBLED_LOGPROB)


def choose_languages(
    window_probs: np.ndarray, phrase_probs: np.ndarray, seconds: Sequence[float], previous: int | None
) -> list[int]:
    """Return a column for each row of `phrase_probs`, which is [phrases, allowed languages].

    Each phrase takes its likeliest among the previous language and those that some phrase is sure of.
    """
    candidates = {
        int(probs.argmax())
        for probs, length in zip(phrase_probs, seconds, strict=True)
        if length >= MIN_SURE_SECONDS and probs.max() >= max(MAJORITY_PROB, SURE_PROB * probs.sum())
    }
    if previous is not None:
        is_ruled_out = window_probs[previous] < RULED_OUT_PROB * window_probs.sum()
        if not (is_ruled_out and sum(seconds) >= MIN_RULING_SECONDS):
            candidates.add(previous)
    columns = sorted(candidates) or [int(window_probs.argmax())]
    return [columns[index] for index in phrase_probs[:, columns].argmax(1)]
