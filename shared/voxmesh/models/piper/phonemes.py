"""Text to a Piper voice's phoneme ids."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from voxmesh.reading.espeak import phonemize

START, BLANK, END = "^_$"


def phoneme_ids(text: str, config: dict[str, Any]) -> list[int]:
    """Return no ids if the text has nothing to pronounce."""
    if config.get("phoneme_type") == "text":
        return ids_of_phonemes(unicodedata.normalize("NFD", text), config)
    sentences = phonemize(text, config["espeak"]["voice"], config.get("vowel_clusters") or ())
    each_after_a_space = [phoneme for sentence in sentences for phoneme in (" ", *sentence)]
    return ids_of_phonemes(each_after_a_space[1:], config)


def ids_of_phonemes(phonemes: Iterable[str], config: dict[str, Any]) -> list[int]:
    id_map = config["phoneme_id_map"]
    kept = [phoneme for phoneme in phonemes if phoneme in id_map]
    if not any(map(str.isalpha, kept)):
        return []
    return [index for phoneme in (START, *kept) for index in id_map[phoneme] + id_map[BLANK]] + id_map[END]
