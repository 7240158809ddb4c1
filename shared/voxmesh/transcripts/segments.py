"""A transcript's words and sentences."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from voxmesh.v1.types_pb2 import Segment, Word

# These writing systems put no spaces between words, so each token counts as a word.
UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
SENTENCE_END = re.compile(r"[.!?…。！？؟।][\"'”’»)\]]*$")
CLAUSE_END = re.compile(r"[,;:，、；：،]$")
TITLE = re.compile(r"\s*(Mr|Mrs|Ms|Dr|St|Prof|[A-Z])\.$")
PAUSE_SECONDS = 0.8
MAX_SEGMENT_SECONDS = 15


class Token(NamedTuple):
    """A transcribed token. Its times count from its window's start, and are 0 unless timestamps were asked for."""

    id: int
    text: str
    logprob: float
    start_seconds: float = 0
    end_seconds: float = 0


def words_of(tokens: Sequence[Token]) -> list[Word]:
    """Group tokens into words. Punctuation joins the word before it, and takes no time."""
    groups: list[list[Token]] = []
    pending: list[Token] = []  # white space, and parts of a character
    for token in tokens:
        pending.append(token)
        text = "".join(part.text for part in pending)
        if not text.strip():
            continue
        if not groups or (text[0].isspace() and _is_spoken(groups[-1])) or UNSPACED_SCRIPT.match(text):
            groups.append([])
        groups[-1] += pending
        pending = []
    if groups:
        groups[-1] += pending
    return [_word(group) for group in groups]


def _is_spoken(tokens: Sequence[Token]) -> bool:
    return any(character.isalnum() for token in tokens for character in token.text)


def _word(tokens: Sequence[Token]) -> Word:
    last_spoken = next((token for token in reversed(tokens) if _is_spoken([token])), tokens[-1])
    return Word(
        text="".join(token.text for token in tokens),
        start_seconds=tokens[0].start_seconds,
        end_seconds=last_spoken.end_seconds,
        num_tokens=len(tokens),
    )


def text_of(words: Sequence[Word]) -> str:
    return "".join(word.text for word in words)


def with_space_before(text: str) -> str:
    """Prepare a text to follow another."""
    return f" {text}" if text and not UNSPACED_SCRIPT.match(text) else text


def seconds_of(words: Sequence[Word]) -> float:
    return words[-1].end_seconds - words[0].start_seconds


def split_to_fit(words: Sequence[Word], fits: Callable[[Sequence[Word]], bool]) -> list[Sequence[Word]]:
    """Halve the words until each part fits. A cut prefers a comma, a pause, and the middle."""
    if len(words) == 1 or fits(words):
        return [words]

    def score(cut: int) -> float:
        pause_seconds = words[cut].start_seconds - words[cut - 1].end_seconds
        imbalance = abs(cut / len(words) - 0.5)
        return 0.3 * bool(CLAUSE_END.search(words[cut - 1].text)) + min(pause_seconds, 0.3) - imbalance

    cut = max(range(1, len(words)), key=score)
    return split_to_fit(words[:cut], fits) + split_to_fit(words[cut:], fits)


def _sentences(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    first = 0
    for index in range(1, len(words)):
        before = words[index - 1]
        ends_sentence = SENTENCE_END.search(before.text) and not TITLE.match(before.text)
        if ends_sentence or words[index].start_seconds - before.end_seconds >= PAUSE_SECONDS:
            yield words[first:index]
            first = index
    yield words[first:]


def split_segment(segment: Segment) -> Iterator[Segment]:
    """Split a segment at the ends of sentences and at pauses. A segment without words stays whole."""
    if not segment.words:
        yield segment
        return
    first_token = 0
    for sentence in _sentences(segment.words):
        for words in split_to_fit(sentence, lambda part: seconds_of(part) <= MAX_SEGMENT_SECONDS):
            end_token = first_token + sum(word.num_tokens for word in words)
            yield Segment(
                text=text_of(words),
                start_seconds=words[0].start_seconds,
                end_seconds=words[-1].end_seconds,
                words=words,
                tokens=segment.tokens[first_token:end_token],
                temperature=segment.temperature,
                no_speech_prob=segment.no_speech_prob,
                language=segment.language,
                channel=segment.channel,
            )
            first_token = end_token


def compression_ratio(text: str) -> float:
    """Whisper's measure of repetition."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))
