"""A transcript with one speaker a channel: merging the channels by time, and labelling them."""

import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from string import ascii_uppercase

from voxmesh.media.channels import MAX_SEPARATE_CHANNELS
from voxmesh.transcripts.segments import split_segment
from voxmesh.v1.types_pb2 import Segment

UNKNOWN_SPEAKER = "unknown"
# A sentence is another channel's echo if it has this many words, starts this close to it, and is this much alike.
MIN_ECHO_WORDS = 4
MAX_ECHO_SECONDS = 1
ECHO_SIMILARITY = 0.75


def speaker_label(channel: int) -> str:
    return ascii_uppercase[channel - 1] if channel else UNKNOWN_SPEAKER


def has_several_speakers(segments: Iterable[Segment]) -> bool:
    return len({segment.channel for segment in segments} - {0}) > 1


class ChannelMerger:
    """Orders the sentences of all channels by their starts. Overlapping sentences stay whole."""

    def __init__(self) -> None:
        self._held: list[Segment] = []
        self._recent: deque[Segment] = deque(maxlen=MAX_SEPARATE_CHANNELS)

    def add(self, segments: Iterable[Segment]) -> None:
        self._held += (sentence for segment in segments for sentence in split_segment(segment))

    def take(self, before_seconds: float = math.inf) -> list[Segment]:
        """Remove and return the sentences that start before this time, without the echoes."""
        due = [sentence for sentence in self._held if sentence.start_seconds < before_seconds]
        self._held = [sentence for sentence in self._held if sentence.start_seconds >= before_seconds]
        taken = []
        for sentence in sorted(due, key=lambda sentence: sentence.start_seconds):
            if not any(_is_echo(sentence, earlier) for earlier in self._recent):
                self._recent.append(sentence)
                taken.append(sentence)
        return taken


def _is_echo(sentence: Segment, earlier: Segment) -> bool:
    if sentence.channel == earlier.channel or sentence.start_seconds - earlier.start_seconds > MAX_ECHO_SECONDS:
        return False
    words, earlier_words = (re.findall(r"\w+", segment.text.casefold()) for segment in (sentence, earlier))
    return len(words) >= MIN_ECHO_WORDS and SequenceMatcher(None, words, earlier_words).ratio() >= ECHO_SIMILARITY


def join_texts(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()


def to_dialogue(segments: Sequence[Segment]) -> str:
    """Write a line for each turn, after its speaker's label."""
    turns = groupby(segments, lambda segment: segment.channel)
    return "\n".join(f"{speaker_label(channel)}: {join_texts(turn)}" for channel, turn in turns)
