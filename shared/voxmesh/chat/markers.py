"""Markers such as <think>, which streamed text may hold only the start of."""


def before_partial_marker(text: str, marker: str) -> str:
    """The text without an ending that may begin the marker."""
    length = next((n for n in range(len(marker), 0, -1) if text.endswith(marker[:n])), 0)
    return text[: len(text) - length]
