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
BREAK_SECONDS = 0.5  # of one that gives no time
# What the parser cannot see in one line, or would misread.
BEFORE_PARSING: list[Rule] = [
    (r"^\n+[\s|:=*_-]*$", ""),  # a rule, or the line under a table's head
    (r"^\s*\||\|\s*$", "\n"),
    (r"\s*\|", ","),
    (r"(?<=\d)\*(?=\d)", "×"),
    (r"\[\^\w+\]:?|(?<=\s)\[[ xX]\](?=\s)", ""),  # a footnote's mark, or a task's box
]


class EveryReference(dict[str, Any]):
    """A link's target may be defined far below it, and is never read anyway."""

    def get(self, label: str, default: Any = None) -> Any:
        return {"href": "", "title": ""}


def read_markdown(clause: str) -> Iterator[str | float]:
    """Text, and the seconds of each <break>. A clause that starts with a newline starts a line."""
    text = apply_rules(BEFORE_PARSING, clause)
    parse = PARSER.parse if clause.startswith("\n") else PARSER.parseInline
    for token in parse(text.strip(), {"references": EveryReference()}):
        if token.type == "list_item_open" and token.info:
            yield f"{token.info}, "
        yield from _read_inline(token.children or ())


def _read_inline(tokens: Sequence[Token]) -> Iterator[str | float]:
    for token in tokens:
        if token.type in ("text", "code_inline"):
            yield token.content
        elif token.type == "html_inline" and (match := BREAK.match(token.content)):
            seconds = float(match[1]) / (1000 if match[2].lower() == "ms" else 1) if match[1] else BREAK_SECONDS
            yield min(seconds, MAX_PAUSE_SECONDS)
        elif token.type in ("html_inline", "softbreak", "hardbreak", "image"):
            yield " "
