"""Which writing systems a voice can read. In any other, espeak-ng only names each letter: "Chinese letter"."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from voxmesh.core.voices import base_language

LATIN = "LATIN"  # Every voice reads Latin letters. A script that is not listed below counts as Latin.
# Each script goes by the first word of its letters' Unicode names, and maps to the languages that are written in it.
LANGUAGES = {
    "ARABIC": "ar fa ur sd ug ps ku",
    "ARMENIAN": "hy hyw",
    "BENGALI": "bn as bpy",
    "BOPOMOFO": "",
    "CHEROKEE": "chr",
    "CJK": "zh yue hak ja",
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
    "MONGOLIAN": "",
    "MYANMAR": "my shn",
    "ORIYA": "or",
    "SINHALA": "si",
    "SYRIAC": "",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAANA": "dv",
    "THAI": "th",
    "TIBETAN": "bo",
    "TIFINAGH": "",
}


# The scripts whose name is not the key in title case.
NAMES = {"CJK": "Chinese"}
EXAMPLE_VOICES = {
    "ARABIC": "ar_JO-kareem-medium",
    "CJK": "zh_CN-huayan-medium",
    "CYRILLIC": "ru_RU-irina-medium",
    "DEVANAGARI": "hi_IN-pratham-medium",
    "GEORGIAN": "ka_GE-natia-medium",
    "GREEK": "el_GR-rapunzelina-low",
    "MALAYALAM": "ml_IN-meera-medium",
    "TELUGU": "te_IN-maya-medium",
}
# Every voice reads [[IPA]], and a Greek letter that stands alone, as in 2π or μm.
IPA = re.compile(r"\[\[[^\[\]]*\]\]")
GREEK_SYMBOL = re.compile(r"(?<![\u0370-\u03ff\u1f00-\u1fff])[\u0370-\u03ff](?![\u0300-\u03ff\u1f00-\u1fff])")
URL = re.compile(r"https?://\S+")


def is_written_in(language: str, script: str) -> bool:
    base = base_language(language)
    if script == LATIN:
        return not any(base in languages.split() for languages in LANGUAGES.values())
    return base in LANGUAGES[script].split()


def can_read(language: str, script: str) -> bool:
    return script == LATIN or is_written_in(language, script)


@lru_cache(4096)
def script_of(letter: str) -> str:
    name = unicodedata.name(letter, "").replace("-", " ").replace("IDEOGRAPHIC", "CJK").removeprefix("HALFWIDTH ")
    script = name.partition(" ")[0]
    return script if script in LANGUAGES else LATIN


def script_name(script: str) -> str:
    return NAMES.get(script, script.title())


def script_runs(text: str) -> Iterator[tuple[str, str]]:
    """Yield (script, text) for each run of one script. A non-letter joins the run before it, or the first run."""
    script = None
    start = 0
    for index, character in enumerate(_mask_symbols(text)):
        if not character.isalpha() or script_of(character) == script:
            continue
        if script is not None:
            yield script, text[start:index]
            start = index
        script = script_of(character)
    yield script or LATIN, text[start:]


def script_shares(text: str) -> Counter[str]:
    """Return each script's share of the text in UTF-8 bytes, since a Chinese character says more than a letter."""
    shares: Counter[str] = Counter()
    for character, count in Counter(_mask_symbols(URL.sub("", text))).items():
        if character.isalpha():
            shares[script_of(character)] += count * len(character.encode())
    return shares


def main_script(text: str) -> str:
    shares = script_shares(text)
    return max(shares, key=shares.__getitem__, default=LATIN)


def _mask_symbols(text: str) -> str:
    return GREEK_SYMBOL.sub(" ", IPA.sub(lambda match: "a" * len(match[0]), text))


def stand_in_voice(
    script: str, rate: int, voices: Sequence[str], languages: Mapping[str, str], rates: Mapping[str, int]
) -> str | None:
    """Return the first voice that reads the script at this sample rate, since a reply has only one."""
    readers = (name for name in voices if can_read(languages[name], script))
    return next((name for name in readers if rates.get(name) == rate), None)


def unreadable_message(names: Sequence[str], voice: str) -> str:
    """Return the error message for a text in the scripts of these names."""
    problem = f"the voice {voice} cannot read {' or '.join(names)} script, and no other voice can take its place"
    for script, example in EXAMPLE_VOICES.items():
        if script_name(script) in names:
            return f"{problem}; load one that reads it, such as Piper's with --voice {example}"
    return f"{problem}; `voxmesh voices` lists the voices and their languages"
