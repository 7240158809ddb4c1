"""A clause's Markdown, as the words and the pauses that it stands for. Only what is certainly markup is dropped."""

import re
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt

from voxmesh.core.limits import MAX_PAUSE_SECONDS
from voxmesh.reading.citations import without_citations
from voxmesh.reading.german import MONTH as GERMAN_MONTH
from voxmesh.reading.html_tags import is_tag
from voxmesh.reading.mathematics import read_latex
from voxmesh.reading.rules import Rule, apply_rules
from voxmesh.reading.vocabulary import word_for

PARSER = MarkdownIt("commonmark")
BREAK = re.compile(r"(?i)<break\b(?:[^>]*\btime=[\"']?(\d+(?:\.\d+)?|\.\d+) ?(ms|s))?")
DEFAULT_BREAK_SECONDS = 0.5
CODE_SPAN = re.compile(r"((?<!`)`+[^`]+`+)")
# A link's target has the marks of an address or a file name. In "f[x](y)", the y is no target.
LINK_TARGET = re.compile(r"[/#?]|\w[.:]\w|^(?:LICEN[CS]E|COPYING|NOTICE|AUTHORS|README|CHANGE)")
# A clause that starts a line starts with a newline.
BLOCK_RULES: list[Rule] = [
    (r"\n(?: *>)+(?![=\d])", "\n"),
    (r"^\n+[\s|:=*_~#`-]*$", ""),  # This drops a horizontal rule, or the line under a table's header.
    (r"^\n+ *\[[^\[\]]+\]: *<?(?:\w+://|[#/.]|mailto:|[\w-]+[./]\w)\S*(?: +[\"'(].*[\"')])?\s*$", ""),
    (r"^\n+ *\[\^[\w-]+\]:", "\n"),
    (r"^\n+ *#{1,6}\s(.*?)(?: #+)?(\s*)$", r"\1\2"),
    (r"^\n+ *(?:[-*+•]\s+)+", "\n"),
    (rf"^\n+ *(\d{{1,3}})[.)]\s+(?!{GERMAN_MONTH})", r"\n\1, "),
]
# The label of [text][label] is dropped if it cannot be a word of the sentence.
REFERENCE_LINK = r"(?i)(?<![\w\]])!?\[(?![\d, –-]+\])([^\[\]]+)\]\[(?:\1|[^\[\]\s]*[\d_-][^\[\]\s]*)?\]"


def without_block_marks(clause: str) -> str:
    return apply_rules(BLOCK_RULES, clause)


def rewrite_extensions(text: str, language: str, previous_text: str) -> str:
    """Put in words what CommonMark lacks: task boxes, strike-through and formulas. Citation marks are dropped."""
    checked = word_for("checked", language)
    unchecked = word_for("unchecked", language)
    crossed_out = word_for("crossed out", language)
    rules: list[Rule] = [
        (
            r"(?:^\s*|(?<=[,;:.] )|(?<=\d, ))\[[xX]\](?!\S)" if "[ ]" not in text else r"(?<!\S)\[[xX]\](?![\w(\[])",
            f"{checked}:",
        ),
        (r"(?<!\S)\[ \](?![\w(\[])", f"{unchecked}:"),
        (r"(?<!~)~~(?=[^\s~])([^~]*[^\s~])~~(?!~)", r" \1</del>"),
        (r"(?<=[^\s~(\[*_])~~(?![\w~])", "</del>"),  # Its opening mark was in an earlier clause.
        (r"([.,;:!?]?)</(?:del|s|strike)>([.,;:!?]|\s*$)?", lambda m: f", {crossed_out}{m[1] or m[2] or ', '}"),
        (REFERENCE_LINK, r"\1"),
    ]

    def rewrite(part: str, before: str) -> str:
        return without_citations(apply_rules(rules, read_latex(part, language)), before)

    return _outside_code(rewrite, text, previous_text)


def _outside_code(rewrite: Callable[[str, str], str], text: str, previous_text: str) -> str:
    result = ""
    for index, part in enumerate(CODE_SPAN.split(text)):
        result += part if index % 2 else rewrite(part, previous_text + result)
    return result


def read_inline(text: str) -> Iterator[str | float]:
    """Yield text, and the seconds of each <break>."""
    after_link = ""
    [line] = PARSER.parseInline(text.strip())
    previous = previous_type = ""
    for token in line.children or ():
        item: str | float = ""
        if token.type == "text":
            follows_code = previous_type == "code_inline" and re.match(r"[^\W\d_]{2}(?<!ed|es)", token.content)
            item = f" {token.content}" if follows_code else token.content
        elif token.type == "code_inline":
            item = f" {token.content}" if previous[-1:].isalnum() else token.content
        elif token.type == "link_open":
            target = str(token.attrs["href"])
            is_link = LINK_TARGET.search(target)
            item = "" if is_link else " "
            after_link = "" if is_link else f" {PARSER.normalizeLinkText(target)} {token.attrs.get('title', '')} "
        elif token.type == "link_close":
            item = after_link
        elif token.type == "image":
            source = str(token.attrs["src"])
            item = " " if LINK_TARGET.search(source) else f"! {token.content} {PARSER.normalizeLinkText(source)} "
        elif token.type == "html_inline":
            item = _read_html(token.content, text)
        elif token.type in ("softbreak", "hardbreak"):
            item = " "
        if isinstance(item, str) and previous[-1:].isdigit() and item[:1].isdigit():
            yield " "  # Removing a mark must not join two numbers.
        if item != "":
            previous = str(item)
            previous_type = token.type
            yield item


def _read_html(candidate: str, clause: str) -> str | float:
    if match := BREAK.match(candidate):
        number, unit = match.groups()
        if number:
            return min(float(number) / (1000 if unit.lower() == "ms" else 1), MAX_PAUSE_SECONDS)
        if candidate.endswith("/>") or is_tag(candidate, clause):
            return DEFAULT_BREAK_SECONDS
    if is_tag(candidate, clause) or candidate.lower() == "<!doctype html>":
        return " "
    return f" {candidate.strip('<!/->')} "
