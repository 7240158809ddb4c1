"""Cutting streamed text into sentences. The cuts depend on the text alone, and the sentences add up to it.

A filter sees one sentence at a time, so no cut falls inside a number or at a line break that only wraps a sentence.
"""

import re

from voxmesh.reading.clauses import ABBREVIATION, CLOSERS

MAX_SENTENCE_CHARACTERS = 1000
# A line break ends a sentence if a blank line, a list's item, a heading or a table's row follows.
END = re.compile(rf"[.!?…][{re.escape(CLOSERS)}]*\s|[。！？]|\n(?=[ \t\r]*(?:[\n|]|[-*+•#]+ |\d+[.)] ))")
DIGIT = r"(?:\d|\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine)\b)"
# A number is digits with only punctuation and white space between them. At the end of the text so far, it includes
# whatever may still lead to another digit.
NUMBER = re.compile(rf"{DIGIT}(?:[\W_]*{DIGIT})*(?:[\W_]*[a-z]{{0,4}}\Z)?", re.IGNORECASE)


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
        # Each number becomes as many zeros, which hides the stops and spaces inside it.
        text = NUMBER.sub(lambda number: "0" * len(number[0]), self._buffer[:MAX_SENTENCE_CHARACTERS])
        for match in END.finditer(text):
            if match[0] != ". " or not ABBREVIATION.fullmatch(text[: match.end()].split()[-1]):
                return match.end()
        if len(text) < MAX_SENTENCE_CHARACTERS:
            return 0
        return text.rfind(" ") + 1 or len(text.rstrip("0")) or len(text)
