"""Marks that mean something in any text, Markdown or not: a phone's keys, and ticks and crosses."""

import re

from voxmesh.reading.rules import Rule, apply_rules
from voxmesh.reading.vocabulary import word_for

TICKS = "✅✔✓☑🗸"
CROSSES = "❌✗✘❎☒"
TICK_OR_CROSS = re.compile(rf"[{TICKS}{CROSSES}]|(?<!\d)(?<!\d )✖")
PRESS = r"(?i:\b(?:press(?:ing|es|ed)?|dial(?:l?ing)?|hit|tap|enter|drücken? Sie|composez|marque|pulse))"


def read_keys(text: str, language: str, previous_clause: str = "") -> str:
    """Name each # and * that stands alone, or is among the digits to dial. Between numbers, * is "times"."""

    def name(mark: str) -> str:
        return f" {word_for(f'{mark} key', language)} "

    def name_each(match: re.Match[str]) -> str:
        return re.sub(r"[#*]|\d(?=\d)", lambda m: f"{m[0]} " if m[0].isdigit() else name(m[0]), match[0])

    if re.search(rf"{PRESS}\s*$", previous_clause):
        text = re.sub(r"^\s*[#*]+\d[\d#*]*(?<!\*)(?![\w*])", name_each, text)
    rules: list[Rule] = [
        (rf"({PRESS}\s)([#*]+\d[\d#*]*(?<!\*))(?![\w*])", lambda m: m[1] + read_keys(m[2], language, m[1])),
        (r"(?<![\w&])[#*]*\d[\d*]*#(?![\w#])", name_each),
        (r"(?:(?<=[\d)])|(?<=\b[A-Za-z])) \* (?=[\d(]|[A-Za-z]\b)|(?<=\d)\*(?=\d)", f" {word_for('×', language)} "),
        (r"(?<=\*\*)#(?=\*\*)|(?<=\*\*)\\\*(?=\*\*)", lambda m: name(m[0][-1]).strip()),
        (r"(?<!\S)#(?= of\b)" if language.startswith("en") else "(?!)", "number"),
        (r"(?<!\S)# (?=\d)", "#" if not re.search(PRESS, text) else name("#")),
        (r"(?<![^\s\"'“‘(\[`<«])\\?([#*])(?=[\"'”’)\]`>».,;:!?]*(?:\s|$)|-[^\W\d])", lambda m: name(m[1])),
    ]
    return apply_rules(rules, text)


def read_ticks(text: str, language: str, previous_clause: str) -> str:
    """A tick is read as yes and a cross as no, unless it only decorates an exclamation or is the whole text."""
    is_alone = not any(map(str.isalnum, text))

    def read(match: re.Match[str]) -> str:
        word = word_for("yes" if match[0] in TICKS else "no", language)
        before = (previous_clause + text[: match.start()]).rstrip(" ")
        after = text[match.end() :].lstrip(" \ufe0f*")
        is_decoration = (is_alone and not previous_clause) or before.endswith("!") or after.startswith("!")
        if is_decoration or re.match(rf"(?i){word}\b", after):
            return " "
        comma_before = "," if text[: match.start()].rstrip()[-1:].isalnum() else ""
        comma_after = "," if re.match(r"[\w(`\[]", after) else ""
        return f"{comma_before} {word}{comma_after} "

    return TICK_OR_CROSS.sub(read, text)
