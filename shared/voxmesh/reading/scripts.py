"""Which writing systems a voice can read. In any other, espeak-ng only names each letter: "Chinese letter"."""

import re
import unicodedata
from collections.abc import Iterator

LATIN = "LATIN"  # Every voice reads Latin letters. A script that is not listed below counts as Latin.
# Each script goes by the first word of its letters' Unicode names, and maps to the languages that are written in it.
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
    return script == LATIN or language.partition("-")[0] in LANGUAGES[script].split()


def script_runs(text: str) -> Iterator[tuple[str, str]]:
    """Yield (script, text) for each run of one script. A non-letter joins the run before it, or the first run."""
    script = None
    start = 0
    masked = re.sub(r"\[\[.*?\]\]", lambda match: "a" * len(match[0]), text)  # [[IPA]] counts as Latin.
    for index, character in enumerate(masked):
        if not character.isalpha():
            continue
        letter_script = _script_of(character)
        neighbours = text[index - 1 : index] + text[index + 1 : index + 2]
        is_math_symbol = letter_script == "GREEK" and not neighbours.strip(" 0123456789")
        if letter_script == script or (is_math_symbol and script is not None):
            continue
        if script is not None:
            yield script, text[start:index]
            start = index
        script = letter_script
    yield script or LATIN, text[start:]


def _script_of(letter: str) -> str:
    name = unicodedata.name(letter, "").replace("-", " ").replace("IDEOGRAPHIC", "CJK").removeprefix("HALFWIDTH ")
    script = name.partition(" ")[0]
    return script if script in LANGUAGES else LATIN
