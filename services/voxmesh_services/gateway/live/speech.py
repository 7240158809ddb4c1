"""What the client has played, and how much of a reply's text lies before a moment of its audio."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from voxmesh.v1.types_pb2 import Utterance
from voxmesh_services.gateway.routing.progress import Progress

CHARACTERS_PER_SECOND = 13  # of ordinary speech, without white space
WORD = re.compile(r"\s*(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff]+)")  # Chinese and Japanese have no spaces
QUESTION_MARK = re.compile("[?？؟]")
BEFORE_QUESTION_SECONDS = 1.0  # an answer may start this long before the question's end
AFTER_QUESTION_SECONDS = 2.0


def _parts_of(utterance: Utterance) -> list[Utterance]:
    if not utterance.parts:
        return [utterance]
    return [*utterance.parts, Utterance(samples=utterance.samples - sum(part.samples for part in utterance.parts))]


def _characters_in(utterances: Sequence[Utterance], samples: float) -> float:
    characters = 0.0
    for utterance in utterances:
        if samples <= 0:
            break
        characters += utterance.characters * min(1, samples / max(1, utterance.samples))
        samples -= utterance.samples
    return characters


@dataclass
class Speech:
    progress: Progress | None = None
    text: str = ""  # all that was written
    seconds: float = 0.0  # all that was sent
    dry_at: float = 0.0  # when the player will have played it
    whole: bool = False

    @property
    def played_seconds(self) -> float:
        return max(0, self.seconds - max(0, self.dry_at - time.monotonic()))

    def heard(self, seconds: float) -> str:
        """The words of which at least half was played."""
        if self.whole and seconds >= self.seconds:
            return self.text
        return self._text_before(min(seconds, self.seconds))

    def _text_before(self, seconds: float) -> str:
        characters = self._characters(seconds)
        end = 0
        for word in WORD.finditer(self.text):
            if characters < (length := len(word[0].lstrip())) / 2:
                break
            characters = characters - length
            end = word.end()
        return self.text[:end]

    @property
    def is_at_question(self) -> bool:
        """Whether one has just been asked, or is about to end."""
        if not self.seconds:  # it is text alone
            return bool(QUESTION_MARK.match(self.text.rstrip()[-1:]))
        start = len(self._text_before(self.played_seconds - AFTER_QUESTION_SECONDS))
        end = len(self._text_before(self.played_seconds + BEFORE_QUESTION_SECONDS))
        return bool(QUESTION_MARK.search(self.text, start, end))

    def _characters(self, seconds: float) -> float:
        if self.progress and self.progress.trail.utterances:
            parts = [part for utterance in self.progress.trail.utterances for part in _parts_of(utterance)]
            return _characters_in(parts, seconds * self.progress.rate)
        return seconds * (len("".join(self.text.split())) / self.seconds if self.whole else CHARACTERS_PER_SECOND)


class Player:
    """The client's, as far as we can tell. It plays each piece at once, or after those that it holds."""

    def __init__(self) -> None:
        self.dry_at = 0.0
        self._protected_until = 0.0

    @property
    def is_playing(self) -> bool:
        return time.monotonic() < self.dry_at

    @property
    def is_protected(self) -> bool:
        return time.monotonic() < self._protected_until

    def play(self, speech: Speech, seconds: float, is_protected: bool) -> None:
        self.dry_at = speech.dry_at = max(self.dry_at, time.monotonic()) + seconds
        speech.seconds += seconds
        if is_protected:
            self._protected_until = self.dry_at

    def stop(self) -> None:
        self.dry_at = 0
        self._protected_until = 0
