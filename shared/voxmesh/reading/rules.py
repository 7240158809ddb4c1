"""Rewriting text by a list of patterns."""

import re
from collections.abc import Callable, Iterable

Rule = tuple[str, str | Callable[[re.Match[str]], str]]


def apply_rules(rules: Iterable[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches any of the words, and tries the longest first."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
