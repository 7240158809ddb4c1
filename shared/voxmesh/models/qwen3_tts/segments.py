"""Cutting streamed text into segments, which the talker speaks one at a time. The cuts depend on the text alone.

A segment's attention starts afresh, so time and memory per frame do not grow with the text. Lengths are in UTF-8 bytes,
of which English and Chinese alike speak about 14 a second.
"""

import re
from collections import deque
from dataclasses import dataclass, field

import emoji

from voxmesh.reading.clauses import CLOSERS, SENTENCE_ENDS, ClauseCutter, ClauseLengths, UnspokenText
from voxmesh.reading.spoken import TextNormalizer
from voxmesh.reading.wrapping import BLOCK_MARK
from voxmesh.stages.talker.skipped_text import utterance_in_place_of, whole_utterance
from voxmesh.v1.types_pb2 import Utterance

MIN_SEGMENT_BYTES = 400  # A segment ends with the first sentence that passes this length,
MAX_SEGMENT_BYTES = 800  # or else with the first clause that passes this one.
MAX_CUT_CHARACTERS = 500  # Cutting runs on the event loop, so it takes only this much text at a time.
# The talker reads across clauses, so their cuts are not heard. Short ones let speech follow a thinker closely.
CLAUSE_LENGTHS = ClauseLengths(first_words=3, base_words=2, growth_factor=1, max_words=12)
SILENT_MARKS = " .,;:!?…-–—\"'“”‘’()。，！？"  # Given only these, the model would have to invent speech.
MAY_BE_MARKUP = re.compile(r"[*_`~\[\]<>|#\\]|\$[^\d\s]|[^\d\s]\$|https?://|&#?\w+;|\w\s*\n\Z")


@dataclass
class Segment:
    clauses: list[str] = field(default_factory=list)  # These are as they were written.
    text: str = ""  # This is what the talker reads. It only grows.
    is_complete: bool = False

    def utterance(self) -> Utterance:
        if isinstance(self.clauses[0], UnspokenText):
            return utterance_in_place_of(self.clauses[0], self.text)
        return whole_utterance("".join(self.clauses))


class SegmentCutter:
    """The last of `segments` is still growing, until the text has ended. Its owner removes those that it has spoken.

    With `starts_short`, the first segment is one sentence, and each later one is as long as all before it.
    """

    def __init__(self, normalizer: TextNormalizer, starts_short: bool = False) -> None:
        self.segments = deque([Segment()])
        self.uncut_text = ""
        self.has_ended = False
        self._normalizer = normalizer
        self._clause_cutter = ClauseCutter(CLAUSE_LENGTHS, normalizer.markdown)
        self._previous_clause = ""
        self._min_bytes = 1 if starts_short else MIN_SEGMENT_BYTES

    def cut_more(self, input_has_ended: bool) -> None:
        clauses = self._clause_cutter.push(self.uncut_text[:MAX_CUT_CHARACTERS])
        self.uncut_text = self.uncut_text[MAX_CUT_CHARACTERS:]
        self.has_ended = input_has_ended and not self.uncut_text
        if self.has_ended:
            clauses += self._clause_cutter.flush()
        for clause in clauses:
            self._add(clause)
        if self.has_ended:
            self._end_segment()
            self.segments.pop()

    def _add(self, clause: str) -> None:
        is_unspoken = isinstance(clause, UnspokenText)
        if is_unspoken:  # Its utterance reports what was skipped, so it shares that with no other text.
            self._end_segment()
        segment = self.segments[-1]
        segment.clauses.append(clause)
        reading = self._read(clause)
        if reading and (segment.text or reading.strip(SILENT_MARKS)):
            needs_space = clause[0].isspace() and segment.text[-1:] not in ("", " ")
            segment.text += " " * needs_space + reading + " " * clause[-1].isspace()
        self._previous_clause = clause
        length = len(segment.text.encode())
        ends_sentence = segment.text.rstrip(" " + CLOSERS).endswith(SENTENCE_ENDS)
        if is_unspoken or length >= (self._min_bytes if ends_sentence else MAX_SEGMENT_BYTES):
            self._end_segment()

    def _end_segment(self) -> None:
        segment = self.segments[-1]
        if segment.clauses:
            segment.is_complete = True
            self._min_bytes = min(self._min_bytes + len(segment.text.encode()), MIN_SEGMENT_BYTES)
            self.segments.append(Segment())

    def _read(self, clause: str) -> str:
        """The model reads numbers and punctuation itself, so plain prose reaches it as it was written."""
        words = clause.split()
        written = " ".join(words)
        lexicon = self._normalizer.lexicon
        is_prose = type(clause) is str and written.isprintable() and not emoji.emoji_count(written)
        has_markup = MAY_BE_MARKUP.search(clause) or (words and clause[0] == "\n" and BLOCK_MARK.fullmatch(words[0]))
        if is_prose and not has_markup and not (lexicon and lexicon.pattern.search(written)):
            return written
        items = self._normalizer.normalize(clause, self._previous_clause)
        return " ".join(item for item in items if isinstance(item, str))
