"""A transcript that grows while its speech goes on, and never takes a word back.

Each pass hears the last few seconds. A word is settled once two passes in a row agree on it. A pass starts a little
before the last settled word, as context, and the words that it hears again are dropped.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from voxmesh.v1.types_pb2 import HeardToken

CONTEXT_MS = 1500  # of settled words, at the start of a pass
MIN_SKIPPED_MS = 1500  # to skip less of the turn's start would save nothing
EDGE_MS = 500  # a word this near a pass's end may be cut off, and its punctuation is a guess
PATIENCE_MS = 5000  # a word this old is settled without agreement
COMPARED_WORDS = 4
MAX_SHIFT_WORDS = 6


class TimedWord(NamedTuple):
    """Its times are 0 from a recogniser that has none. Every pass then hears the whole turn."""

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


def words_after(context: Sequence[TimedWord], heard: Sequence[TimedWord]) -> list[TimedWord]:
    """`heard` starts with the speech of `context`, though perhaps in other words."""
    if not context:
        return list(heard)
    ending = _letters(context)
    end_ms = context[-1].end_ms

    def misfit(count: int) -> float:
        unlike = 1 - SequenceMatcher(None, ending, _letters(heard[:count])).ratio()
        heard_end_ms = heard[count - 1].end_ms if count else context[0].start_ms
        return unlike + abs(heard_end_ms - end_ms) / 1000 + 0.02 * abs(count - len(context))

    most = min(len(heard), len(context) + MAX_SHIFT_WORDS)
    return list(heard[min(range(most + 1), key=misfit) :])


class Agreement:
    def __init__(self, start_ms: float) -> None:
        self.settled: list[TimedWord] = []
        self._guesses: list[TimedWord] = []  # the last pass's other words
        self._start_ms = start_ms
        self._floor_ms = start_ms  # before it, nothing is left to hear

    def window(self) -> tuple[float, list[TimedWord]]:
        """Where the next pass starts, and the settled words that it will hear again."""
        context_ms = self.settled[-1].end_ms - CONTEXT_MS if self.settled else 0
        from_ms = max(self._floor_ms, context_ms)
        if from_ms < self._start_ms + MIN_SKIPPED_MS:
            return self._start_ms, list(self.settled)
        context = [word for word in self.settled if word.end_ms > from_ms]
        return (context[0].start_ms if context else from_ms), context

    def push(self, fresh: Sequence[TimedWord], end_ms: float) -> None:
        """Take the new words of a pass that ended at `end_ms`."""
        count = 0
        for index, word in enumerate(fresh):
            is_agreed = any(word.text == guess.text for guess in self._guesses[max(0, index - 1) : index + 2])
            is_inside = word.end_ms < end_ms - EDGE_MS and index + 1 < len(fresh)
            is_old = 0 < word.end_ms < end_ms - PATIENCE_MS
            if not (is_old or (is_agreed and is_inside)):
                break
            count += 1
        self.settled += fresh[:count]
        self._guesses = list(fresh[count:])
        has_times = all(word.end_ms for word in self.settled[-1:])
        if has_times and not self._guesses:
            self._floor_ms = max(self._floor_ms, end_ms - PATIENCE_MS)
