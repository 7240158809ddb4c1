"""Markers such as <think>, which streamed text may hold only the start of."""

import re

MARKER = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


def before_partial_marker(text: str, *markers: str) -> str:
    """The text without an ending that may begin one of the markers."""
    for start in range(max(0, len(text) - max(map(len, markers))), len(text)):
        ending = text[start:]
        if any(marker.startswith(ending) for marker in markers):
            return text[:start]
    return text


def split_markup(markup: str) -> list[str]:
    """The markers, each of which may be one token, and the text between them."""
    return [piece for piece in MARKER.split(markup) if piece]
