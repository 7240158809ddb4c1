"""A reply's text without what its talker skipped."""

import re
from contextlib import aclosing
from itertools import islice

from voxmesh.reading.scripts import is_written_in, script_of
from voxmesh.v1.types_pb2 import Event, Trail, Utterance
from voxmesh_services.gateway.routing.events import Events

CHARACTER = re.compile(r"\S")
MAY_START_MARKUP = re.compile(r"[`~<]|\A-")  # a code block, a comment or front matter


def _end_of(num_characters: int, text: str, start: int = 0) -> int | None:
    """Return the index after this many characters that are not white space, or None if the text has fewer."""
    if not num_characters:
        return start
    last = next(islice(CHARACTER.finditer(text, start), num_characters - 1, None), None)
    return last.end() if last else None


class SpokenTranscript:
    """Text that is sent cannot be taken back.

    So it passes at once only until something comes that the talker might skip. From there on, each clause waits for
    its utterance, which says what was spoken.
    """

    def __init__(self, trail: Trail, language: str | None) -> None:
        """`trail` grows with the reply, and `language` is its voice's.

        With "" the voice reads every script, and with None no utterances will come.
        """
        self._trail = trail
        self._language = language
        self._text = ""
        self._is_holding = False
        self._sent_end = 0  # an index in `_text`
        self._clause_start = 0  # the same
        self._num_utterances = 0

    async def filter(self, events: Events, known_text: str = "") -> Events:
        """`known_text` is the text of a reply that has no thinker."""
        async with aclosing(events):
            if text := self.push(known_text):
                yield Event(text=text)
            async for event in events:
                text = self.push(event.text)
                if not self._is_holding:
                    yield event
                    continue
                if event.HasField("finish") and event.finish.reason != "length":  # the rest had nothing to pronounce
                    text += self._text[self._sent_end :]
                if text:
                    yield Event(text=text)
                if not event.HasField("text"):
                    yield event

    def push(self, text: str) -> str:
        """Return the text that is now known to be spoken."""
        self._text += text
        self._is_holding = self._is_holding or self._may_be_skipped(text)
        if not self._is_holding:
            self._sent_end = len(self._text)
            return text
        spoken = ""
        for utterance in self._trail.utterances[self._num_utterances :]:
            num_characters = utterance.written_characters or utterance.characters
            if (end := _end_of(num_characters, self._text, self._clause_start)) is None:
                break  # the talker's report has overtaken the thinker's
            spoken += self._unsent_text(utterance, end)
            self._clause_start = end
            self._sent_end = max(self._sent_end, end)
            self._num_utterances += 1
        return spoken

    def _may_be_skipped(self, text: str) -> bool:
        if self._language is None:
            return False
        if MAY_START_MARKUP.search(self._text, len(self._text) - len(text)):
            return True
        letters = filter(str.isalpha, set(text) if self._language else ())
        return any(not is_written_in(self._language, script_of(letter)) for letter in letters)

    def _unsent_text(self, utterance: Utterance, end: int) -> str:
        unsent = self._text[self._sent_end : end]
        if not (unsent and utterance.HasField("skipped")):
            return unsent
        num_sent = len("".join(self._text[self._clause_start : self._sent_end].split()))
        start = _end_of(num_sent, utterance.transcript)
        rest = "" if start is None else utterance.transcript[start:]
        if not num_sent and (rest or not self._text[end : end + 1].isspace()):  # the space before it is still needed
            rest = unsent[: -len(unsent.lstrip())] + rest
        return rest.lstrip() if num_sent and self._text[self._sent_end - 1].isspace() else rest
