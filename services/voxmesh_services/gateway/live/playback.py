"""What the client has played, and how much of a reply's text lies before a moment of its audio."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from voxmesh.scheduling.playback import PlaybackClock
from voxmesh.v1.types_pb2 import Utterance
from voxmesh_services.gateway.live.microphone import Microphone
from voxmesh_services.gateway.routing.progress import CallProgress

CHARACTERS_PER_SECOND = 13  # the pace of ordinary speech, not counting white space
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
class ReplySpeech:
    progress: CallProgress | None = None
    text: str = ""  # all the text that was generated
    seconds: float = 0.0  # all the audio that was sent
    clock: PlaybackClock = field(default_factory=PlaybackClock)
    is_complete: bool = False

    @property
    def played_seconds(self) -> float:
        return max(0, self.seconds - self.clock.buffered_seconds(time.monotonic()))

    def played_text(self, seconds: float) -> str:
        """Return the words of which at least half lies in the first `seconds` of audio."""
        if self.is_complete and seconds >= self.seconds:
            return self.text
        return self._text_before(min(seconds, self.seconds))

    def _text_before(self, seconds: float) -> str:
        characters = self._characters(seconds)
        end = 0
        for word in WORD.finditer(self.text):
            if characters < (length := len(word[0].lstrip())) / 2:
                break
            characters -= length
            end = word.end()
        return self.text[:end]

    @property
    def is_at_question(self) -> bool:
        """Whether a question has just been asked, or is about to end."""
        if not self.seconds:  # the reply has no audio
            return bool(QUESTION_MARK.match(self.text.rstrip()[-1:]))
        start = len(self._text_before(self.played_seconds - AFTER_QUESTION_SECONDS))
        end = len(self._text_before(self.played_seconds + BEFORE_QUESTION_SECONDS))
        return bool(QUESTION_MARK.search(self.text, start, end))

    def _characters(self, seconds: float) -> float:
        if self.progress and self.progress.trail.utterances:
            parts = [part for utterance in self.progress.trail.utterances for part in _parts_of(utterance)]
            rate = self.progress.vocoder_rate
            # A talker may report an utterance only once it has ended, and so after much of its audio.
            unreported_samples = min(seconds, self.seconds) * rate - sum(part.samples for part in parts)
            unreported_characters = max(0, unreported_samples) / (rate or 1) * CHARACTERS_PER_SECOND
            return _characters_in(parts, seconds * rate) + unreported_characters
        return seconds * (len("".join(self.text.split())) / self.seconds if self.is_complete else CHARACTERS_PER_SECOND)


class ClientPlayer:
    """A model of the client's audio player, which plays each chunk at once, or after those that it has buffered."""

    def __init__(self, microphone: Microphone) -> None:
        self._microphone = microphone
        self.clock = PlaybackClock()
        self._uninterruptible_until = 0.0

    @property
    def is_playing(self) -> bool:
        return time.monotonic() < self.clock.ends_at

    @property
    def is_uninterruptible(self) -> bool:
        return time.monotonic() < self._uninterruptible_until

    def play(self, speech: ReplySpeech, pcm: bytes, rate: int, is_uninterruptible: bool) -> None:
        self._microphone.on_played(pcm, rate)
        seconds = len(pcm) / 2 / rate
        self.clock.add_audio(time.monotonic(), seconds)
        speech.clock.ends_at = self.clock.ends_at
        speech.seconds += seconds
        if is_uninterruptible:
            self._uninterruptible_until = self.clock.ends_at

    def stop(self) -> None:
        self._microphone.on_player_stopped()
        self.clock = PlaybackClock()
        self._uninterruptible_until = 0
