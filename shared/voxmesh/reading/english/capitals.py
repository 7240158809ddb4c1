"""Text in capitals. espeak-ng reads a word in capitals as that word, except that it always spells IT and US."""

import re

CAPITALS = re.compile(r"(?:\b[A-Z]+(?:['’][A-Z]+)?\b[^\w.!?]*)+")
# No abbreviation looks like one of these, so a run of capitals that has one is a phrase.
COMMON_WORD = re.compile(
    r"\b(?:THE|TO|OF|FOR|WITH|FROM|IS|WAS|ARE|WERE|WILL|HAS|NOT|DO|DID|YOU|WE|THEY|HE|SHE|THIS|THAT|LET|GET|GOT|STOP"
    r"|TELL|TOLD|GIVE|JOIN|CALL|CONTACT|LOVE|MAKE|TRY|ABOUT|PLEASE)\b"
)
BEFORE_LETTERS = re.compile(r"(?i)\b(?:the|an|our|your|their|my)\s+$")
AFTER_LETTERS = re.compile(
    r"(?i)\s+(?:team|department|staff|support|services?|systems?|security|manager|desk|army|navy|government|president"
    r"|senate|congress|embassy|dollars?|citizens?|economy|markets?|troops|states?|GDP)\b"
)


def read_capitals(text: str, previous_clause: str) -> str:
    """Write IT and US in lower case where they are pronouns in a phrase that is all in capitals."""
    if not re.search(r"\b(?:IT|US)\b", text):
        return text
    context = f"{previous_clause} {text}"
    offset = len(context) - len(text)
    words = text.split()
    continues_shout = previous_clause.isupper() and len(previous_clause.split()) > 1
    is_shouted = text.isupper() and (continues_shout or (len(words) > 1 and "," not in text))
    phrases = [run.span() for run in CAPITALS.finditer(context) if COMMON_WORD.search(run[0])]

    def read(match: re.Match[str]) -> str:
        start = offset + match.start()
        is_in_phrase = is_shouted or any(first <= start < last for first, last in phrases)
        is_letters = BEFORE_LETTERS.search(context[:start]) or AFTER_LETTERS.match(text, match.end())
        return match[0].lower() if is_in_phrase and not is_letters else match[0]

    return re.sub(r"(?<![\w/-])(?:IT|US)\b(?![$/-])(?:['’][A-Z]+)?", read, text)
