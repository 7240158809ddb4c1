"""From espeak-ng's IPA to the symbols that Kokoro was trained on, in which a diphthong or an affricate is one."""

import re
import unicodedata

from voxmesh.reading.espeak import phonemize

SYLLABIC = "\u0329"
JOINED = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "ɔɪ": "Y", "oʊ": "O", "əʊ": "Q", "dʒ": "ʤ", "tʃ": "ʧ"}
ENGLISH = JOINED | {"ɚ": "əɹ", "r": "ɹ", "x": "k", "ç": "k", "ɬ": "l", "ʲ": "", "\u0303": "", "ɾ": "T", "ʔ": "t"}
ENGLISH |= {f"n{SYLLABIC}": "n", f"l{SYLLABIC}": "ᵊl", "o": "ɔ"}
SYMBOLS = {
    "en-us": ENGLISH | {"ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ɪə": "iə", "ː": ""},
    "en-gb-x-rp": ENGLISH | {"eə": "ɛː", "iə": "ɪə", "æ": "a"},
    "it": JOINED | {"dz": "ʣ", "ts": "ʦ", "ss": "S"},
}


def symbols_of(text: str, language: str) -> str:
    """Phonemes that the text spells out may already be Kokoro's."""
    table = SYMBOLS.get(language, JOINED)
    ipa = " ".join("".join(sentence).strip() for sentence in phonemize(text, language))
    ipa = ipa.replace(unicodedata.normalize("NFD", "ç"), "ç").replace("g", "ɡ")
    return re.sub("|".join(sorted(table, key=len, reverse=True)), lambda match: table[match[0]], ipa)
