"""Text to IPA. This is the only module that imports piper-tts, which is GPL-3.0, as espeak-ng is."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from piper.phonemize_espeak import EspeakPhonemizer

INLINE_PHONEMES = re.compile(r"\[\[(.*?)\]\]([.,;:!?]?)")
TASKEEN_THRESHOLD = 0.8  # Piper's runtime uses this value for Arabic diacritics.


@cache
def _espeak() -> EspeakPhonemizer:
    return EspeakPhonemizer()


@cache
def _diacritizer() -> Any:
    from piper.tashkeel import TashkeelDiacritizer

    return TashkeelDiacritizer()


def phonemize(text: str, language: str, vowel_clusters: Collection[Sequence[str]] = ()) -> list[list[str]]:
    """Return the phonemes of each sentence, and of each [[inline pronunciation]].

    espeak-ng has global state, so call this from one thread.
    """
    clusters = {tuple(cluster) for cluster in vowel_clusters}
    sentences = []
    plain, *rest = INLINE_PHONEMES.split(text)
    while True:
        if language == "ar":  # Arabic is written without its short vowels.
            plain = _diacritizer()(plain, taskeen_threshold=TASKEEN_THRESHOLD)
        sentences += _espeak().phonemize(language, plain, clusters)
        if not rest:
            return [sentence for sentence in sentences if sentence]
        phonemes, punctuation, plain, *rest = rest
        sentences.append(list(unicodedata.normalize("NFD", phonemes + punctuation)))
