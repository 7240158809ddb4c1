"""Citation marks, such as [1], which are not read. The same brackets may hold a list or an index, which is."""

import re

NUMBERS = r"[1-9]\d{0,2}(?:(?:, ?|[-–])[1-9]\d{0,2})*"
CITATION = (
    rf"\[\[{NUMBERS}\]\]\([^\s()]*\)|\[{NUMBERS}\](?!\()"
    r"|\[\^[\w-]+\]|\[(?:citation needed|note \d+)\]|【[\d:]+†[^【】]*】"
)
CITATIONS = re.compile(rf"(?:{CITATION})+")
TRAILING_CITATIONS = re.compile(rf"(?<=\S)(?:{CITATION})+$")
# After one of these, the brackets are a part of the sentence.
NEEDS_VALUE = re.compile(
    r"(?i)(?:\b(?:is|are|be|was|the|an?|in|of|to|by|on|at|from|as|like|and|or|see|press|select|choose|type|enter|option"
    r"|step|item|list|array|vector|interval|range|set|shape|index|input|output|returns?|gives?|gets?|prints?|becomes?)"
    r"\s+|[=:|(\[]\s*|(?<!['’])\b[a-z]|_[^\W_]+|\b(?:arr|array|list|args|argv|items|row))$"
)
CONTEXT_CHARACTERS = 24


def without_citations(text: str, previous_text: str) -> str:
    """`previous_text` is what comes before `text` on its line."""

    def remove(match: re.Match[str]) -> str:
        before = (previous_text + text[: match.start()])[-CONTEXT_CHARACTERS:]
        is_numbers = re.fullmatch(r"[][\d, –-]+", match[0])
        return match[0] if is_numbers and (not before.strip() or NEEDS_VALUE.search(before)) else " "

    return CITATIONS.sub(remove, text)
