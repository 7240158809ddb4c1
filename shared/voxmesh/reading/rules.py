"""Rewriting text by a list of patterns."""

import re
from collections.abc import Callable, Iterable

Rule = tuple[str, str | Callable[[re.Match[str]], str]]
ROMAN = {"I": 1, "V": 5, "X": 10, "L": 50}


def apply_rules(rules: Iterable[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches any of the words, and tries the longest first."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


def roman_value(numeral: str) -> int:
    values = [ROMAN[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
