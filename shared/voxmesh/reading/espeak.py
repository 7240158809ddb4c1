"""Text to IPA. The only module that imports piper-tts, which is GPL-3.0, as espeak-ng is."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from piper.phonemize_espeak import EspeakPhonemizer

FIXED = re.compile(r"\[\[(.*?)\]\]([.,;:!?]?)")
TASKEEN_THRESHOLD = 0.8  # as Piper's own runtime has it


@cache
def _espeak() -> EspeakPhonemizer:
    return EspeakPhonemizer()


@cache
def _diacritizer() -> Any:
    from piper.tashkeel import TashkeelDiacritizer

    return TashkeelDiacritizer()


def phonemize(text: str, language: str, vowel_clusters: Collection[Sequence[str]] = ()) -> list[list[str]]:
    """The phonemes of each sentence, and of each [[fixed pronunciation]].

    espeak-ng has global state: call this from one thread.
    """
    clusters = {tuple(cluster) for cluster in vowel_clusters}
    sentences = []
    plain, *rest = FIXED.split(text)
    while True:
        if language == "ar":  # it is written without its short vowels
            plain = _diacritizer()(plain, taskeen_threshold=TASKEEN_THRESHOLD)
        sentences += _espeak().phonemize(language, plain, clusters)
        if not rest:
            return [sentence for sentence in sentences if sentence]
        fixed, mark, plain, *rest = rest
        sentences.append(list(unicodedata.normalize("NFD", fixed + mark)))
