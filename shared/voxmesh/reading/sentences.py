"""Cutting streamed text into sentences. The cuts depend on the text alone, and the sentences add up to it."""

import re

from voxmesh.reading.clauses import ABBREVIATION, CLOSERS

MAX_SENTENCE_CHARACTERS = 1000
END = re.compile(rf"[.!?…][{re.escape(CLOSERS)}]*\s|[。！？\n]")


class SentenceCutter:
    def __init__(self) -> None:
        self._buffer = ""

    def push(self, text: str) -> list[str]:
        self._buffer += text
        sentences = []
        while end := self._find_end():
            sentences.append(self._buffer[:end])
            self._buffer = self._buffer[end:]
        return sentences

    def flush(self) -> list[str]:
        rest = self._buffer
        self._buffer = ""
        return [rest] if rest else []

    def _find_end(self) -> int:
        """Return where the first sentence ends, or 0 if it may continue."""
        text = self._buffer[:MAX_SENTENCE_CHARACTERS]
        for match in END.finditer(text):
            if match[0] != ". " or not ABBREVIATION.fullmatch(text[: match.end()].split()[-1]):
                return match.end()
        if len(text) < MAX_SENTENCE_CHARACTERS:
            return 0
        return text.rfind(" ") + 1 or len(text)
