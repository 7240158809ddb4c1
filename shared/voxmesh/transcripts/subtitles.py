"""A transcript as SubRip or WebVTT subtitles."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from voxmesh.transcripts.segments import seconds_of, split_to_fit, text_of
from voxmesh.v1.types_pb2 import Segment, Word

LINE_CHARACTERS = 42
MAX_LINES = 2
MAX_CUE_SECONDS = 7
MIN_CUE_SECONDS = 1  # a shorter cue stays on the screen this long, or until the next one starts
WIDE_CHARACTER = re.compile(r"[\u3000-\u9fff\uac00-\ud7af\uff00-\uff60]")  # these take two columns


class Cue(NamedTuple):
    start_seconds: float
    end_seconds: float
    text: str


def to_srt(segments: Iterable[Segment]) -> str:
    return "".join(f"{number}\n{_times(cue, ',')}\n{cue.text}\n\n" for number, cue in enumerate(_cues(segments), 1))


def to_vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(segments))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: Iterable[Segment]) -> Iterator[Cue]:
    parts: list[Sequence[Word]] = []
    for segment in segments:
        if words := _words(segment):
            parts += split_to_fit(words, _fits_cue)
    for index, words in enumerate(parts):
        start_seconds = words[0].start_seconds
        end_seconds = max(words[-1].end_seconds, start_seconds + MIN_CUE_SECONDS)
        if index + 1 < len(parts):
            end_seconds = min(end_seconds, parts[index + 1][0].start_seconds)
        yield Cue(start_seconds, end_seconds, "\n".join(_lines(words)))


def _words(segment: Segment) -> Sequence[Word]:
    """If the recogniser gave no word times, the segment's time is divided evenly among its words."""
    if segment.words:
        return segment.words
    texts = segment.text.split()
    seconds = (segment.end_seconds - segment.start_seconds) / max(1, len(texts))
    starts = [segment.start_seconds + index * seconds for index in range(len(texts) + 1)]
    return [Word(text=f" {text}", start_seconds=starts[i], end_seconds=starts[i + 1]) for i, text in enumerate(texts)]


def _line(words: Sequence[Word]) -> str:
    return " ".join(text_of(words).replace("-->", "→").split())


def _fits_line(words: Sequence[Word]) -> bool:
    line = _line(words)
    return len(line) + len(WIDE_CHARACTER.findall(line)) <= LINE_CHARACTERS


def _lines(words: Sequence[Word]) -> list[str]:
    return [_line(part) for part in split_to_fit(words, _fits_line)]


def _fits_cue(words: Sequence[Word]) -> bool:
    return seconds_of(words) <= MAX_CUE_SECONDS and len(_lines(words)) <= MAX_LINES


def _times(cue: Cue, decimal_mark: str) -> str:
    def timestamp(seconds: float) -> str:
        whole_seconds, ms = divmod(round(1000 * seconds), 1000)
        minutes, whole_seconds = divmod(whole_seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{whole_seconds:02}{decimal_mark}{ms:03}"

    return f"{timestamp(cue.start_seconds)} --> {timestamp(cue.end_seconds)}"
