"""Drafters propose tokens, which the same step then verifies. They change a reply's speed and never its tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from voxmesh.kernels.layout import Layout
from voxmesh.scheduling.scheduler import Span, TokenSequence

NGRAM_LENGTHS = (12, 6, 4, 3)  # Suffixes of these lengths are looked up, in this order.


class Drafter(ABC):
    """A drafter's methods run on the compute thread, inside a step."""

    default_tokens: int

    @abstractmethod
    def propose(self, spans: Sequence[Span]) -> list[list[int]]:
        """Return up to `num_draft_slots` tokens to follow each decoding span."""

    def needs_token(self, span: Span) -> bool:
        """Whether a launch must wait for the token that the span awaits. If not, the span gets no drafts."""
        return True

    def observe(self, layout: Layout, hidden: Tensor) -> None:
        """See the last layer's output for every token of the step."""
        return


class NgramDrafter(Drafter):
    """This drafter finds the sequence's suffix earlier in the sequence, and proposes what followed it there."""

    default_tokens = 7

    def __init__(self) -> None:
        # Each sequence is kept as a string with one character a token, so that the search is `str.rfind`. All media
        # rows become character 0.
        self._strings: WeakKeyDictionary[TokenSequence, str] = WeakKeyDictionary()

    def propose(self, spans: Sequence[Span]) -> list[list[int]]:
        return [self._look_up(span) for span in spans]

    def needs_token(self, span: Span) -> bool:
        """Wait only if the tokens before the awaited one have a match, which that token is likely to continue."""
        if not span.num_draft_slots:
            return False
        sequence = span.sequence
        text = self._extend_string(sequence, sequence.tokens[len(self._strings.get(sequence, "")) :])
        return text.rfind(text[-NGRAM_LENGTHS[-1] :], 0, -1) >= 0

    def _extend_string(self, sequence: TokenSequence, new_tokens: Sequence[int]) -> str:
        text = self._strings.get(sequence, "") + "".join([chr(max(token + 1, 0)) for token in new_tokens])
        self._strings[sequence] = text
        return text

    def _look_up(self, span: Span) -> list[int]:
        text = self._extend_string(span.sequence, span.history(len(self._strings.get(span.sequence, ""))))
        for length in NGRAM_LENGTHS:
            if (match := text.rfind(text[-length:], 0, -1)) >= 0:
                start = match + length
                count = span.num_draft_slots
                # A match near the end has few tokens after it. The text is then looping, so they are repeated.
                following = (text[start : start + count] * count)[:count]
                before_media = following.partition("\0")[0]
                return [ord(character) - 1 for character in before_media]
        return []
