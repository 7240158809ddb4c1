"""From espeak-ng's IPA to the symbols that Kokoro was trained on, in which a diphthong or an affricate is one."""

import re
import unicodedata

from voxmesh.reading.espeak import phonemize

SYLLABIC = "\u0329"
DIGRAPHS = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "ɔɪ": "Y", "oʊ": "O", "əʊ": "Q", "dʒ": "ʤ", "tʃ": "ʧ"}
ENGLISH = DIGRAPHS | {"ɚ": "əɹ", "r": "ɹ", "x": "k", "ç": "k", "ɬ": "l", "ʲ": "", "\u0303": "", "ɾ": "T", "ʔ": "t"}
ENGLISH |= {f"n{SYLLABIC}": "n", f"l{SYLLABIC}": "ᵊl", "o": "ɔ"}
SYMBOLS = {
    "en-us": ENGLISH | {"ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ɪə": "iə", "ː": ""},
    "en-gb-x-rp": ENGLISH | {"eə": "ɛː", "iə": "ɪə", "æ": "a"},
    "it": DIGRAPHS | {"dz": "ʣ", "ts": "ʦ", "ss": "S"},
}
# The model was trained on "I" and "I'm" with a secondary stress, and swallows the word without one.
UNSTRESSED_PRONOUN = re.compile(r"(?<!\w)I(?![^\Wˈˌ]*[ˈˌ])")


def symbols_of(text: str, language: str) -> str:
    """Return the text in Kokoro's symbols. Its [[inline phonemes]] may be IPA, or those symbols already."""
    table = SYMBOLS.get(language, DIGRAPHS)
    ipa = " ".join("".join(sentence).strip() for sentence in phonemize(text, language))
    ipa = ipa.replace(unicodedata.normalize("NFD", "ç"), "ç").replace("g", "ɡ")
    symbols = re.sub("|".join(sorted(table, key=len, reverse=True)), lambda match: table[match[0]], ipa)
    return UNSTRESSED_PRONOUN.sub("ˌI", symbols) if language.startswith("en") else symbols
