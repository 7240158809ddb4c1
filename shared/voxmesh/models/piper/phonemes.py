"""Text to a Piper voice's phoneme ids."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from voxmesh.reading.espeak import phonemize

START, BLANK, END = "^_$"


def phoneme_ids(text: str, config: dict[str, Any]) -> list[int]:
    """Empty if the text has nothing to pronounce."""
    if config.get("phoneme_type") == "text":
        return ids_of(unicodedata.normalize("NFD", text), config)
    sentences = phonemize(text, config["espeak"]["voice"], config.get("vowel_clusters") or ())
    return ids_of([phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:], config)


def ids_of(phonemes: Iterable[str], config: dict[str, Any]) -> list[int]:
    known = config["phoneme_id_map"]
    kept = [phoneme for phoneme in phonemes if phoneme in known]
    if not any(map(str.isalpha, kept)):
        return []
    return [index for phoneme in (START, *kept) for index in known[phoneme] + known[BLANK]] + known[END]
