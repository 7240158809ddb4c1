"""Text to a Piper voice's phoneme ids."""

import unicodedata
from collections.abc import Container, Iterable
from typing import Any

from voxmesh.reading.espeak import phonemize

START, BLANK, END = "^_$"


def phoneme_ids(text: str, config: dict[str, Any]) -> list[int]:
    """Return no ids if the text has nothing to pronounce."""
    if config.get("phoneme_type") == "text":
        return ids_of_phonemes(_spell(text, config["phoneme_id_map"]), config)
    sentences = phonemize(text, config["espeak"]["voice"], config.get("vowel_clusters") or ())
    each_after_a_space = [phoneme for sentence in sentences for phoneme in (" ", *sentence)]
    return ids_of_phonemes(each_after_a_space[1:], config)


def _spell(text: str, alphabet: Container[str]) -> str:
    """Write each character in the first form that the voice's alphabet has. Many alphabets have only lower case."""

    def spell(character: str) -> str:
        cases = character, character.lower(), character.casefold(), character.upper()
        forms = [unicodedata.normalize(form, case) for case in cases for form in ("NFD", "NFC")]
        # Where the alphabet lacks an accent, the letter under it is still spoken.
        forms += [form[0] for form in forms]
        return next((form for form in forms if all(symbol in alphabet for symbol in form)), "")

    return "".join(map(spell, unicodedata.normalize("NFC", text)))


def ids_of_phonemes(phonemes: Iterable[str], config: dict[str, Any]) -> list[int]:
    id_map = config["phoneme_id_map"]
    kept = [phoneme for phoneme in phonemes if phoneme in id_map]
    if not any(map(str.isalpha, kept)):
        return []
    return [index for phoneme in (START, *kept) for index in id_map[phoneme] + id_map[BLANK]] + id_map[END]
