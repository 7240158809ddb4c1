"""How much of a reply's text lies before a moment of its audio."""

import re
import time
from dataclasses import dataclass

from voxmesh_services.gateway.routing.progress import Progress

CHARACTERS_PER_SECOND = 13  # of ordinary speech, without white space
WORD = re.compile(r"\s*(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff]+)")  # Chinese and Japanese have no spaces


@dataclass
class Speech:
    progress: Progress | None = None
    text: str = ""  # all that was written
    seconds: float = 0.0  # all that was sent
    dry_at: float = 0.0  # when a player that started at once will have played it
    whole: bool = False

    def sent(self, seconds: float) -> None:
        self.seconds += seconds
        self.dry_at = max(self.dry_at, time.monotonic()) + seconds

    @property
    def played_seconds(self) -> float:
        return self.seconds - max(0, self.dry_at - time.monotonic())

    def heard(self, seconds: float) -> str:
        """The words of which at least half was played."""
        if self.whole and seconds >= self.seconds:
            return self.text
        characters = self._characters(min(seconds, self.seconds))
        end = 0
        for word in WORD.finditer(self.text):
            if characters < (length := len(word[0].lstrip())) / 2:
                break
            characters = characters - length
            end = word.end()
        return self.text[:end]

    def _characters(self, seconds: float) -> float:
        if self.progress and self.progress.trail.utterances:
            characters = 0.0
            samples = seconds * self.progress.rate
            for utterance in self.progress.trail.utterances:
                if samples <= 0:
                    break
                characters += utterance.characters * min(1, samples / max(1, utterance.samples))
                samples -= utterance.samples
            return characters
        return seconds * (len("".join(self.text.split())) / self.seconds if self.whole else CHARACTERS_PER_SECOND)
