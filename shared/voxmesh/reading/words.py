"""Cutting streamed text into whole words, so that nothing after it depends on how the text arrived."""

import re

MAX_WORD_CHARACTERS = 60
FULLWIDTH_PUNCTUATION = "。！？，；"  # These marks end a word, since no space follows them.
# A token is a word with the character that ends it, or that character alone.
TOKEN = re.compile(rf"[^\s{FULLWIDTH_PUNCTUATION}]{{0,{MAX_WORD_CHARACTERS - 1}}}.", re.DOTALL)
# These sequences set a terminal's colours, its cursor or its character set, or give the target of a link.
TERMINAL_CODE = re.compile(r"(?:\x1b\[|\x9b)[\d;:?]*[A-Za-z]|\x1b\([AB0]|\x1b\]8;[^\s\x07\x1b]*(?:\x07|\x1b\\)")


def ends_word(token: str) -> bool:
    return token[-1].isspace() or token[-1] in FULLWIDTH_PUNCTUATION


def visible(text: str) -> str:
    """Return the text without terminal codes and byte order marks."""
    return TERMINAL_CODE.sub("", text).replace("\ufeff", "")


class WordCutter:
    def __init__(self) -> None:
        self._partial_word = ""

    def push(self, text: str) -> list[str]:
        text = self._partial_word + text
        tokens = []
        position = 0
        while match := TOKEN.match(text, position):
            if not (ends_word(match[0]) or len(match[0]) == MAX_WORD_CHARACTERS):
                break  # The word may continue in the next push.
            tokens.append(match[0])
            position = match.end()
        self._partial_word = text[position:]
        return tokens

    def flush(self) -> list[str]:
        rest = self._partial_word
        self._partial_word = ""
        return [rest] if rest else []
