"""Telling a line break that only wraps a sentence from one that ends a heading, an item or a line of an address."""

import re

MIN_WRAPPED_CHARACTERS = 18  # A shorter line always ends at its line break.
MIN_COLUMNS = 30
MIN_COLUMNS_BEFORE_CAPITAL = 38
# A line whose first word is one of these starts a Markdown block.
BLOCK_MARK = re.compile(r"#{1,6}|>+|[-*+•]|\d{1,3}[.)]|\|.*|\[.*\]:|[-=*_~]{3,}.*|```.*")
LIST_MARK = re.compile(r"[-*+•]|\d{1,3}[.)]")
HTML_LINE = re.compile(r"\s*<.*>\s*")
# A sentence rarely ends with one of these.
UNFINISHED = re.compile(r"(?i:an?|the|of|to|in|at|for|with|from|by|and|or|but|as|than|is|are|was|were|my|your|our)")
# With a capital, one of these starts a sentence, and is no name.
SENTENCE_OPENER = re.compile(r"The|This|That|These|There|It|We|You|He|She|They|An?|In|If|When|Please|Your|Our|My")


def may_wrap(line: str) -> bool:
    """Return whether the next line's first word has to be seen before the line can end a clause."""
    words = line.split()
    if (
        len(line.rstrip()) < MIN_WRAPPED_CHARACTERS
        or not words
        or words[0].startswith("|")
        or HTML_LINE.fullmatch(line)
    ):
        return False
    is_heading_or_rule = BLOCK_MARK.fullmatch(words[0]) and not (LIST_MARK.fullmatch(words[0]) or ">" in words[0])
    return not is_heading_or_rule


def continues(line: str, next_line: str) -> bool:
    """`next_line` ends with its first word, not counting the marks of a quotation."""
    words = line.split()
    next_word = next_line.split()[-1]
    if next_word in ("*", "#") and words[-1].lower() in ("press", "the"):
        return True
    if BLOCK_MARK.fullmatch(next_word):
        return False
    columns = len(line.rstrip()) + 1 + len(next_word)  # The line would be this long if the word had fitted.
    if UNFINISHED.fullmatch(words[-1]) or words[-1].endswith(","):
        return True
    if next_word.lstrip("\"'“‘([*_`")[:1].islower():
        return columns > MIN_COLUMNS
    if LIST_MARK.fullmatch(words[0]):
        return next_line[0].isspace()
    is_title = all(word.istitle() or UNFINISHED.fullmatch(word) for word in words)
    is_label = next_word.endswith(":") and words[0].endswith(":")
    return columns > MIN_COLUMNS_BEFORE_CAPITAL and not (is_title or is_label or SENTENCE_OPENER.fullmatch(next_word))
