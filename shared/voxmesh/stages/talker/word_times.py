"""Word timestamps for a clause's speech, computed from the durations of its phonemes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from voxmesh.v1.types_pb2 import Utterance, Word, WordTimes

FrameSpan = tuple[int, int]  # A span is its first frame and the frame after its last.
MAY_BE_MARKUP = re.compile(r"[#*<>|=`~_\\\[\]]|^\W+$")


def is_phoneme(symbol: str) -> bool:
    """Only letters are phonemes. Spaces, punctuation and marks of stress or length are not."""
    return unicodedata.category(symbol[0]) in ("Ll", "Lu", "Lo")


def phoneme_spans(symbols: Iterable[str], durations: Iterable[int], start: int = 0) -> list[FrameSpan]:
    spans = []
    for symbol, frames in zip(symbols, durations, strict=True):
        if is_phoneme(symbol):
            spans.append((start, start + frames))
        start += frames
    return spans


def words_also_in(text: str, other_text: str) -> str:
    others = set(re.findall(r"\w+", other_text.casefold()))
    return " ".join(word for word in re.findall(r"\w+", text) if word.casefold() in others)


def time_words(
    words: Sequence[str], num_phonemes: Sequence[int], spans: Sequence[FrameSpan], frame_samples: int
) -> list[Utterance]:
    """Return two parts for each word: the silence before it, and then the word.

    A phonemizer joins and splits words, so the clause's phonemes are divided among the words in proportion to
    `num_phonemes`, which counts each word's phonemes when it is read alone.
    """
    scale = len(spans) / max(1, sum(num_phonemes))
    parts = []
    phonemes_before = 0
    previous_end = 0
    for word, count in zip(words, num_phonemes, strict=True):
        word_spans = spans[round(phonemes_before * scale) : round((phonemes_before + count) * scale)]
        phonemes_before += count
        start = max(previous_end, word_spans[0][0]) if word_spans else previous_end
        end = max(start, word_spans[-1][1]) if word_spans else previous_end
        parts.append(Utterance(samples=(start - previous_end) * frame_samples))
        parts.append(Utterance(characters=len(word), samples=(end - start) * frame_samples))
        previous_end = end
    return parts


def words_in_seconds(words: Sequence[str], utterance: Utterance, start_samples: int, rate: int) -> WordTimes:
    """Return the times of the words in the utterance's `parts`, without the marks and the words that were cut off."""
    times = WordTimes()
    position = 0
    for word, silence, part in zip(words, utterance.parts[::2], utterance.parts[1::2], strict=True):
        start = position + silence.samples
        position = start + part.samples
        end = min(position, utterance.samples)
        if start < end or (start < utterance.samples and not MAY_BE_MARKUP.search(word)):
            start_seconds, end_seconds = (round((start_samples + samples) / rate, 3) for samples in (start, end))
            times.words.append(Word(text=f" {word}", start_seconds=start_seconds, end_seconds=end_seconds))
    return times
