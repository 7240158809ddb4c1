"""A transcript as SubRip or WebVTT subtitles."""

import html
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from voxmesh.transcripts.segments import seconds_of, split_to_fit, text_of
from voxmesh.transcripts.speakers import speaker_label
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


def to_srt(segments: Iterable[Segment], label_speakers: bool = False) -> str:
    cues = enumerate(_cues(segments, label_speakers), 1)
    return "".join(f"{number}\n{_times(cue, ',')}\n{cue.text}\n\n" for number, cue in cues)


def to_vtt(segments: Iterable[Segment], label_speakers: bool = False) -> str:
    cues = _cues(segments, label_speakers)
    return "WEBVTT\n\n" + "".join(f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in cues)


def _cues(segments: Iterable[Segment], label_speakers: bool) -> list[Cue]:
    """The cues of one channel never overlap. Those of two do, where both speak at once."""
    parts_by_channel: dict[int, list[Sequence[Word]]] = {}
    for segment in segments:
        if words := _words(segment):
            label = f"{speaker_label(segment.channel)}:" if label_speakers and segment.channel else ""
            parts = split_to_fit(words, partial(_fits_cue, label))
            parts_by_channel.setdefault(segment.channel, []).extend(_labelled(label, part) for part in parts)
    cues = []
    for parts in parts_by_channel.values():
        for index, words in enumerate(parts):
            start_seconds = words[0].start_seconds
            end_seconds = max(words[-1].end_seconds, start_seconds + MIN_CUE_SECONDS)
            if index + 1 < len(parts):
                end_seconds = min(end_seconds, parts[index + 1][0].start_seconds)
            cues.append(Cue(start_seconds, end_seconds, "\n".join(_lines(words))))
    return sorted(cues, key=lambda cue: cue.start_seconds)


def _labelled(label: str, words: Sequence[Word]) -> Sequence[Word]:
    """The label joins the first word, so that it counts towards the line's length and never stands alone."""
    first = words[0]
    text = f"{label} {first.text}"
    return [Word(text=text, start_seconds=first.start_seconds, end_seconds=first.end_seconds), *words[1:]]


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


def _fits_cue(label: str, words: Sequence[Word]) -> bool:
    return seconds_of(words) <= MAX_CUE_SECONDS and len(_lines(_labelled(label, words))) <= MAX_LINES


def _times(cue: Cue, decimal_mark: str) -> str:
    def timestamp(seconds: float) -> str:
        whole_seconds, ms = divmod(round(1000 * seconds), 1000)
        minutes, whole_seconds = divmod(whole_seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{whole_seconds:02}{decimal_mark}{ms:03}"

    return f"{timestamp(cue.start_seconds)} --> {timestamp(cue.end_seconds)}"
