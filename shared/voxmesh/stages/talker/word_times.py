"""Where each written word lies in a clause's speech, from the durations of its phonemes."""

import unicodedata
from collections.abc import Iterable, Sequence

from voxmesh.v1.types_pb2 import Utterance

Span = tuple[int, int]  # the first frame, and the frame after the last


def is_phoneme(symbol: str) -> bool:
    """A letter, and not a space, punctuation, or a mark of stress or length."""
    return unicodedata.category(symbol[0]) in ("Ll", "Lu", "Lo")


def phoneme_spans(symbols: Iterable[str], durations: Iterable[int], start: int = 0) -> list[Span]:
    spans = []
    for symbol, frames in zip(symbols, durations, strict=True):
        if is_phoneme(symbol):
            spans.append((start, start + frames))
        start += frames
    return spans


def time_words(
    words: Sequence[str], num_phonemes: Sequence[int], spans: Sequence[Span], frame_samples: int
) -> list[Utterance]:
    """Each word, after the silence before it.

    A phonemizer joins and splits words. So each gets a share of the clause's phonemes, by how many it has alone.
    """
    scale = len(spans) / max(1, sum(num_phonemes))
    parts = []
    counted = 0
    frame = 0
    for word, count in zip(words, num_phonemes, strict=True):
        own = spans[round(counted * scale) : round((counted + count) * scale)]
        counted += count
        start = max(frame, own[0][0]) if own else frame
        end = max(start, own[-1][1]) if own else frame
        parts.append(Utterance(samples=(start - frame) * frame_samples))
        parts.append(Utterance(characters=len(word), samples=(end - start) * frame_samples))
        frame = end
    return parts
