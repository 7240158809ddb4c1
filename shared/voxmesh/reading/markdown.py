"""A clause's Markdown, as the words and the pauses that it stands for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from voxmesh.core.limits import MAX_PAUSE_SECONDS
from voxmesh.reading.rules import Rule, apply_rules

PARSER = MarkdownIt("commonmark").enable("strikethrough").disable(["code", "html_block", "lheading"])
BREAK = re.compile(r"(?i)<break\b(?:[^>]*\btime=[\"']?(\d+(?:\.\d+)?|\.\d+) ?(ms|s))?")
DEFAULT_BREAK_SECONDS = 0.5
# These rules handle the markup that the parser cannot recognise in a single line, or would misread.
BEFORE_PARSING: list[Rule] = [
    (r"^\n+[\s|:=*_-]*$", ""),  # This drops a horizontal rule, or the line under a table's header.
    (r"^\s*\||\|\s*$", "\n"),
    (r"\s*\|", ","),
    (r"(?<=\d)\*(?=\d)", "×"),
    (r"\[\^\w+\]:?|(?<=\s)\[[ xX]\](?=\s)", ""),  # This drops a footnote's mark or a task's checkbox.
]


class AnyLinkReference(dict[str, Any]):
    """Every link label counts as defined, since its target may come much later and is never read aloud."""

    def get(self, label: str, default: Any = None) -> Any:
        return {"href": "", "title": ""}


def read_markdown(clause: str) -> Iterator[str | float]:
    """Yield text, and the seconds of each <break>. A clause that starts with a newline starts a line."""
    text = apply_rules(BEFORE_PARSING, clause)
    parse = PARSER.parse if clause.startswith("\n") else PARSER.parseInline
    for token in parse(text.strip(), {"references": AnyLinkReference()}):
        if token.type == "list_item_open" and token.info:
            yield f"{token.info}, "
        yield from _read_inline(token.children or ())


def _read_inline(tokens: Sequence[Token]) -> Iterator[str | float]:
    for token in tokens:
        if token.type in ("text", "code_inline"):
            yield token.content
        elif token.type == "html_inline" and (match := BREAK.match(token.content)):
            number, unit = match.groups()
            if number:
                yield min(float(number) / (1000 if unit.lower() == "ms" else 1), MAX_PAUSE_SECONDS)
            else:
                yield DEFAULT_BREAK_SECONDS
        elif token.type in ("html_inline", "softbreak", "hardbreak", "image"):
            yield " "
