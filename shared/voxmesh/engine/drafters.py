"""Drafters propose tokens, which the same step then verifies. They change its speed and never its result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from voxmesh.kernels.layout import Layout
from voxmesh.scheduling.scheduler import Span, TokenSequence

MATCH_TOKENS = (12, 6, 4, 3)  # the lengths of suffix that are looked for, in this order


class Drafter(ABC):
    """Both methods run on the compute thread, inside a step."""

    default_tokens: int

    @abstractmethod
    def propose(self, spans: Sequence[Span]) -> list[list[int]]:
        """For each decoding span, up to `room` tokens to follow it."""

    def observe(self, layout: Layout, hidden: Tensor) -> None:
        """See the last layer's output for every token of the step."""
        return


class NgramDrafter(Drafter):
    """Proposes what followed the last time that the sequence ended as it does now."""

    default_tokens = 7

    def __init__(self) -> None:
        # A token is a character, so that the search is str.rfind. Media rows are all character 0.
        self._spelled: WeakKeyDictionary[TokenSequence, str] = WeakKeyDictionary()

    def propose(self, spans: Sequence[Span]) -> list[list[int]]:
        return [self._look_up(span) for span in spans]

    def _look_up(self, span: Span) -> list[int]:
        text = self._spelled.get(span.sequence, "")
        text += "".join(chr(max(token + 1, 0)) for token in span.sequence.tokens[len(text) : span.end])
        self._spelled[span.sequence] = text
        for length in MATCH_TOKENS:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                following = text[at + length : at + length + span.room] * span.room  # near the end, it is a loop
                return [ord(character) - 1 for character in following[: span.room].partition("\0")[0]]
        return []
