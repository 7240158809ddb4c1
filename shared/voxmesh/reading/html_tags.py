"""Telling an HTML tag from words in angle brackets, such as <Enter> or <a good idea>."""

import re

ELEMENTS = (
    "a|abbr|b|big|blockquote|br|caption|center|cite|code|col|colgroup|dd|del|details|dfn|div|dl|dt|em|figcaption|figure"
    "|font|h[1-6]|hr|html|i|iframe|img|ins|kbd|li|mark|meta|nav|ol|p|picture|pre|q|s|samp|small|span|strike|strong|sub"
    "|summary|sup|svg|table|tbody|td|tfoot|th|thead|tr|tt|u|ul|var|wbr|speak|break|emphasis|prosody|say-as"
)
# These are also common as placeholders, as in "cp <source> <target>", so a bare opening tag of theirs is not certain.
AMBIGUOUS_ELEMENTS = (
    "address|article|aside|audio|body|button|footer|form|head|header|input|label|link|main|menu|option|output|path"
    "|script|section|select|source|style|time|title|video|voice|phoneme"
)
ATTRIBUTE = (
    r"\s+(?:[\w:-]+\s*=\s*(?:\"[^\"]*\"|'[^']*'|[^\s\"'>]+)|open|controls|checked|disabled|hidden|allowfullscreen)"
)
TAG = re.compile(rf"(?i)<(/?)(?:({ELEMENTS})|({AMBIGUOUS_ELEMENTS}))((?:{ATTRIBUTE})*)\s*/?>")
# The tag's first attribute shows that it is one before it closes.
OPEN_TAG = re.compile(rf"<(?:{ELEMENTS}|{AMBIGUOUS_ELEMENTS})(?:\s*|\s+[\w:-]+=[^<>]*)$")


def is_tag(candidate: str, clause: str) -> bool:
    if not (match := TAG.fullmatch(candidate)):
        return False
    is_closing, element, ambiguous_element, attributes = match.groups()
    name = element or ambiguous_element
    if is_closing or "=" in attributes or f"</{name}>" in clause:
        return True
    if name.lower() in ("br", "hr"):
        return True
    # A tag starts a line or touches its content. <Del> and <B> are keys, and "the <table> element" names one.
    is_placed_as_tag = clause.startswith(candidate) or re.search(rf"{re.escape(candidate)}(?:[^\s.,;:!?]|$)", clause)
    return bool(element and name.islower() and is_placed_as_tag)
