"""Drafters propose tokens, which the same step then verifies. They change its speed and never its result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from voxmesh.kernels.layout import Layout
from voxmesh.scheduling.scheduler import Span, TokenSequence

MATCH_TOKENS = (12, 6, 4, 3)  # the lengths of suffix that are looked for, in this order


class Drafter(ABC):
    """Its methods run on the compute thread, inside a step."""

    default_tokens: int

    @abstractmethod
    def propose(self, spans: Sequence[Span]) -> list[list[int]]:
        """For each decoding span, up to `room` tokens to follow it."""

    def needs_token(self, span: Span) -> bool:
        """Whether a launch must wait for the token that the span awaits. If not, the span gets no drafts."""
        return True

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

    def needs_token(self, span: Span) -> bool:
        """Only if the tokens before it have a match, which it is likely to continue."""
        if not span.num_draft_slots:
            return False
        sequence = span.sequence
        text = self._spell(sequence, sequence.tokens[len(self._spelled.get(sequence, "")) :])
        return text.rfind(text[-MATCH_TOKENS[-1] :], 0, -1) >= 0

    def _spell(self, sequence: TokenSequence, new_tokens: Sequence[int]) -> str:
        text = self._spelled.get(sequence, "") + "".join([chr(max(token + 1, 0)) for token in new_tokens])
        self._spelled[sequence] = text
        return text

    def _look_up(self, span: Span) -> list[int]:
        text = self._spell(span.sequence, span.history(len(self._spelled.get(span.sequence, ""))))
        for length in MATCH_TOKENS:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                following = (
                    text[at + length : at + length + span.num_draft_slots] * span.num_draft_slots
                )  # near the end, it is a loop
                return [ord(character) - 1 for character in following[: span.num_draft_slots].partition("\0")[0]]
        return []
