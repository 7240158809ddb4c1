"""Which writing systems a voice can read. espeak-ng names each letter of any other: "Chinese letter"."""

import re
import unicodedata
from collections.abc import Iterator

# By the first word of their letters' Unicode names. Every voice reads Latin letters.
LANGUAGES = {
    "ARABIC": "ar fa ur sd ug ps ku",
    "ARMENIAN": "hy hyw",
    "BENGALI": "bn as bpy",
    "CJK": "cmn zh yue hak ja",
    "CYRILLIC": "ru uk bg sr mk be kk ky tt ba cv mn",
    "DEVANAGARI": "hi mr ne kok",
    "ETHIOPIC": "am ti",
    "GEORGIAN": "ka",
    "GREEK": "el grc",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "KANNADA": "kn",
    "KATAKANA": "ja",
    "KHMER": "km",
    "LAO": "lo",
    "MALAYALAM": "ml",
    "MYANMAR": "my shn",
    "ORIYA": "or",
    "SINHALA": "si",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
    "TIBETAN": "bo",
}


def can_read(language: str, script: str) -> bool:
    return not script or language.partition("-")[0] in LANGUAGES[script].split()


def script_runs(text: str) -> Iterator[tuple[str, str]]:
    """(script, text), where "" is Latin. What is not a letter stays with the letters before it, or else after it."""
    script = None
    start = 0
    for index, character in enumerate(re.sub(r"\[\[.*?\]\]", lambda match: "a" * len(match[0]), text)):  # IPA
        if not character.isalpha():
            continue
        own = _script_of(character)
        is_symbol = own == "GREEK" and not (text[index - 1 : index] + text[index + 1 : index + 2]).strip(" 0123456789")
        if own == script or (is_symbol and script is not None):
            continue
        if script is not None:
            yield script, text[start:index]
            start = index
        script = own
    yield script or "", text[start:]


def _script_of(letter: str) -> str:
    name = unicodedata.name(letter, "").replace("-", " ").replace("IDEOGRAPHIC", "CJK").removeprefix("HALFWIDTH ")
    script = name.partition(" ")[0]
    return script if script in LANGUAGES else ""
