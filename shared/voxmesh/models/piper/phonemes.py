"""Text to phoneme ids. The only module that imports piper-tts, which is GPL-3.0, as espeak-ng is."""

from functools import cache
from typing import Any

from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer


@cache
def _espeak() -> EspeakPhonemizer:
    return EspeakPhonemizer()


def phoneme_ids(text: str, config: dict[str, Any]) -> list[int]:
    """Empty if the text has nothing to pronounce. espeak-ng has global state: call this from one thread."""
    known = config["phoneme_id_map"]
    sentences = _espeak().phonemize(config["espeak"]["voice"], text)
    phonemes = [phoneme for sentence in sentences for phoneme in (" ", *sentence) if phoneme in known][1:]
    return phonemes_to_ids(phonemes, known) if any(map(str.isalpha, phonemes)) else []
