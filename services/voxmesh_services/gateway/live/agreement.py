"""A transcript that grows while its speech goes on, and never takes a word back.

This is the LocalAgreement policy. Each pass transcribes the last few seconds, and a word is confirmed once two passes
in a row agree on it. A pass starts a little before the last confirmed word, as context, and the repeated words are
dropped.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from voxmesh.v1.types_pb2 import HeardToken

CONTEXT_MS = 1500  # a pass starts with this much confirmed speech
MIN_SKIPPED_MS = 1500  # to skip less of the turn's start would save nothing
EDGE_MS = 500  # a word this near a pass's end may be cut off, and its punctuation is a guess
FORCE_CONFIRM_MS = 5000  # a word this old is confirmed without agreement
COMPARED_WORDS = 4
MAX_SHIFT_WORDS = 6


class TimedWord(NamedTuple):
    """The times are 0 if the recogniser gives none. Every pass then covers the whole turn."""

    text: str  # with the space before it
    start_ms: float = 0
    end_ms: float = 0
    tokens: Sequence[HeardToken] = ()


def text_of(words: Sequence[TimedWord]) -> str:
    return "".join(word.text for word in words)


def tokens_of(words: Sequence[TimedWord]) -> list[HeardToken]:
    return [token for word in words for token in word.tokens]


def _letters(words: Sequence[TimedWord]) -> str:
    return re.sub(r"\W", "", text_of(words[-COMPARED_WORDS:]).lower())


def words_after(context: Sequence[TimedWord], words: Sequence[TimedWord]) -> list[TimedWord]:
    """Drop the start of `words` that repeats `context`, although it may be transcribed differently."""
    if not context:
        return list(words)
    ending = _letters(context)
    end_ms = context[-1].end_ms

    def alignment_cost(count: int) -> float:
        text_distance = 1 - SequenceMatcher(None, ending, _letters(words[:count])).ratio()
        overlap_end_ms = words[count - 1].end_ms if count else context[0].start_ms
        return text_distance + abs(overlap_end_ms - end_ms) / 1000 + 0.02 * abs(count - len(context))

    max_count = min(len(words), len(context) + MAX_SHIFT_WORDS)
    return list(words[min(range(max_count + 1), key=alignment_cost) :])


class LocalAgreement:
    def __init__(self, start_ms: float) -> None:
        self.confirmed: list[TimedWord] = []
        self._unconfirmed: list[TimedWord] = []  # the last pass's other words
        self._start_ms = start_ms
        self._floor_ms = start_ms  # no speech is left to transcribe before this

    def window(self) -> tuple[float, list[TimedWord]]:
        """Return where the next pass starts, and the confirmed words that it will repeat."""
        context_ms = self.confirmed[-1].end_ms - CONTEXT_MS if self.confirmed else 0
        from_ms = max(self._floor_ms, context_ms)
        if from_ms < self._start_ms + MIN_SKIPPED_MS:
            return self._start_ms, list(self.confirmed)
        context = [word for word in self.confirmed if word.end_ms > from_ms]
        return (context[0].start_ms if context else from_ms), context

    def push(self, new_words: Sequence[TimedWord], end_ms: float) -> None:
        """Take the new words of a pass that ended at `end_ms`."""
        count = 0
        for index, word in enumerate(new_words):
            is_agreed = any(word.text == earlier.text for earlier in self._unconfirmed[max(0, index - 1) : index + 2])
            is_inside = word.end_ms < end_ms - EDGE_MS and index + 1 < len(new_words)
            is_old = 0 < word.end_ms < end_ms - FORCE_CONFIRM_MS
            if not (is_old or (is_agreed and is_inside)):
                break
            count += 1
        self.confirmed += new_words[:count]
        self._unconfirmed = list(new_words[count:])
        has_times = all(word.end_ms for word in self.confirmed[-1:])
        if has_times and not self._unconfirmed:
            self._floor_ms = max(self._floor_ms, end_ms - FORCE_CONFIRM_MS)
