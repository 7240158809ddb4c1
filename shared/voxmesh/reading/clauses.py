"""Cutting streamed text into clauses. The cuts depend on the text alone, never on how it arrives."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from voxmesh.reading import german, wrapping
from voxmesh.reading.blocks import MAX_LINE_CHARACTERS, Block, BlockFinder, CodeLine, LeftOutCode, UnspokenText
from voxmesh.reading.citations import TRAILING_CITATIONS
from voxmesh.reading.html_tags import OPEN_TAG
from voxmesh.reading.mathematics import has_open_formula
from voxmesh.reading.tables import TableTracker
from voxmesh.reading.words import WordCutter, ends_word, visible
from voxmesh.reading.wrapping import BLOCK_MARK

__all__ = ["ClauseCutter", "ClauseLengths", "UnspokenText"]

MAX_CLAUSE_CHARACTERS = 400
MAX_EXTRA_WORDS = 8  # A clause may pass its word limit by this many, so as not to split a number or a name.

CLOSERS = "\"'”’)]*_`~"
OPENERS = "\"'“‘([*_~"
SENTENCE_ENDS = (*".!?…。！？",)
ABBREVIATION = re.compile(
    r"(?i:mrs?|ms|dr|prof|st|mt|jr|sr|vs|approx|dept|fig|inc|ltd|corp|gen|capt|sgt|rev|ave|blvd|rd|ln|apt|ste|ext"
    r"|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|thu|thurs?|fri)\.|[A-HJ-Z]\.|(?:[A-Za-z]{1,2}\.){2,}"
    r"|(?:[adpuz]|ca|bzw|Nr|Mio|Mrd|Okt|Dez|Sra|Srta|Dra|janv|févr|avr|juil|déc)\."  # German, French and Spanish
)
NUMBER_WITH_STOP = re.compile(r"\d{1,3}\.|\d\d?\.\d\d?\.|\d\d?\.[-–]\d\d?\.")
HTML_ENTITY = re.compile(r"&#?\w+;$")
BADGE_END = re.compile(r"(?:\)\]\([^()\s]*\)|</a>|/>|\">)\s$")
OPEN_LINK = re.compile(r"\[[^\[\]]*$|\]\([^)]*$")
# A clause that has no punctuation is best cut before one of these.
CONJUNCTIONS = {"and", "but", "or", "so", "because", "that", "which", "who", "when", "where", "while", "if", "with"}
# A clause that reaches its word limit is not cut after one of these, since they belong with the next word.
NO_CUT_AFTER = {"a", "an", "the", "your", "my", "is", "was", "as", "at", "in", "of", "on", "to", "h", *"|+=*×<>#"}


class ClauseLengths(NamedTuple):
    """A short first clause starts speech soon. A later one is as long as can be made while earlier ones play."""

    first_words: int = 8
    min_words_before_comma: int = 1
    base_words: int = 4
    growth_factor: int = 2
    max_words: int = 48

    def word_limit(self, num_earlier_words: int) -> int:
        if not num_earlier_words:
            return self.first_words
        return min(self.base_words + self.growth_factor * num_earlier_words, self.max_words)


class ClauseCutter:
    """A clause keeps its Markdown. It starts with a newline if it starts a line, and with two after a blank line.

    It ends with a newline if it ends a line that is not wrapped. Its type says if it is a `Block` or `TableText`.
    """

    def __init__(self, lengths: ClauseLengths = ClauseLengths(), markdown: bool = True) -> None:  # noqa: B008
        self._lengths = lengths
        self._markdown = markdown
        self._words = WordCutter()
        self._blocks = BlockFinder()
        self._tables = TableTracker()
        self._clauses: list[str] = []  # These are cut, and not yet returned.
        self._clause = "\n"
        self._num_words = 0
        self._num_earlier_words = 0
        self._line = ""  # This holds the current line so far, up to MAX_LINE_CHARACTERS.
        self._last_words = ("", "")
        # The next word settles each of these two.
        self._line_that_may_wrap = ""
        self._may_be_ordinal = False

    def push(self, text: str) -> list[str]:
        tokens = self._words.push(text)
        self._add(self._blocks.push(tokens) if self._markdown else tokens)
        return self._take_clauses()

    def flush(self) -> list[str]:
        tokens = self._words.flush()
        self._add(self._blocks.push(tokens) + self._blocks.flush() if self._markdown else tokens)
        self._cut()
        return self._take_clauses()

    def _take_clauses(self) -> list[str]:
        clauses = self._clauses
        self._clauses = []
        return clauses

    def _add(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            if isinstance(piece, Block):
                self._add_block(piece)
            else:
                self._add_token(piece)

    def _add_block(self, block: Block) -> None:
        self._end_unwrapped_line()
        self._cut()
        if isinstance(block, CodeLine):
            self._num_earlier_words += len(block.split())
            self._clauses += [CodeLine(f"\n{' '.join(block.split())}\n")] if block.strip() else []
        else:
            for start in range(0, len(block), MAX_CLAUSE_CHARACTERS):
                kind = UnspokenText if isinstance(block, LeftOutCode) and start else type(block)
                part = block[start : start + MAX_CLAUSE_CHARACTERS]
                self._clauses += [kind(part)] if part.strip() else []
        if block.endswith("\n"):
            self._line = ""
            self._clause = "\n"

    def _add_token(self, token: str) -> None:
        word = visible(token).strip()
        starts_line = not self._line.strip(" \t\r>")
        self._line = (self._line + visible(token))[:MAX_LINE_CHARACTERS]
        if starts_line and token == "\n" and self._clause.rstrip(" \t\r>")[-1:] in ("", "\n"):
            self._end_unwrapped_line()  # This is a blank line.
            self._cut()
            self._clause = "\n\n"
        else:
            if word and not (starts_line and word == ">"):
                self._cut_before(word, starts_line)
                self._num_words += 1
                self._last_words = (self._last_words[1], word)
            self._clause += token
            self._cut_after(token, word, starts_line)
        if token.endswith("\n"):
            self._tables.end_line(self._line)
            self._line = ""

    def _cut_before(self, word: str, starts_line: bool) -> None:
        if self._may_be_ordinal and not (word[0].islower() or german.AFTER_ORDINAL.match(word)):
            self._cut()
        self._may_be_ordinal = False
        if starts_line and self._line_that_may_wrap:
            if not wrapping.continues(self._line_that_may_wrap, self._line):
                self._end_unwrapped_line()
            self._line_that_may_wrap = ""
        elif starts_line and BLOCK_MARK.fullmatch(word) and not has_open_formula(self._clause):
            self._cut()
        if word in CONJUNCTIONS and 2 * self._num_words > self._word_limit and not self._has_open_markup():
            self._cut(is_wrapped=True)

    def _cut_after(self, token: str, word: str, starts_line: bool) -> None:
        if len(self._clause) >= MAX_CLAUSE_CHARACTERS or self._ends_long_markup():
            self._cut()
        elif token.endswith("\n"):
            self._end_line(word)
        elif not (word and ends_word(token)):
            return
        elif NUMBER_WITH_STOP.fullmatch(word.lstrip(OPENERS)):
            self._cut_after_number(starts_line)
        elif self._ends_clause(word):
            self._cut()

    def _ends_long_markup(self) -> bool:
        """A row of badges is cut between two of them, before it can reach the limit in the middle of one."""
        if 3 * len(self._clause) < MAX_CLAUSE_CHARACTERS or not (self._markdown and BADGE_END.search(self._clause)):
            return False
        return not self._has_open_markup()

    def _cut_after_number(self, starts_line: bool) -> None:
        """The full stop after a number may make it a list's number or a German ordinal, and so end no sentence."""
        before = self._last_words[0].lstrip(OPENERS)
        is_english = before.lower() in ("am", "die") and re.search(r"(?i)\b(?:I|will|to) \w+ \S+\s*$", self._clause)
        if starts_line or self._has_open_markup() or (german.BEFORE_ORDINAL.fullmatch(before) and not is_english):
            return
        if self._num_words == 1 or before.endswith((",", ":", ".")) or german.BEFORE_DATE.fullmatch(before):
            self._may_be_ordinal = True
        else:
            self._cut()

    def _end_line(self, word: str) -> None:
        last_word = self._last_words[1]
        is_row = self._markdown and "|" in self._line
        self._line_that_may_wrap = ""
        is_in_markup = self._markdown and (OPEN_TAG.search(self._clause) or has_open_formula(self._clause))
        if is_in_markup and not (is_row or last_word.endswith(SENTENCE_ENDS)):
            return
        is_ordinal = NUMBER_WITH_STOP.fullmatch(last_word) and german.BEFORE_ORDINAL.fullmatch(self._last_words[0])
        is_finished = _bare(last_word).endswith((*SENTENCE_ENDS, ":")) and not ABBREVIATION.fullmatch(_bare(last_word))
        if is_row or not wrapping.may_wrap(self._line) or (is_finished and not is_ordinal):
            self._cut()
            return
        self._line_that_may_wrap = self._line
        # Prose does not wait for the next line. An item of a list does, since it usually ends here.
        if word and not (is_ordinal or BLOCK_MARK.fullmatch(self._line.split()[0])) and self._ends_clause(word):
            self._cut(is_wrapped=True)
        elif not self._clause.strip():
            self._clause = ""

    def _end_unwrapped_line(self) -> None:
        if self._line_that_may_wrap:
            self._line_that_may_wrap = ""
            head, newline, next_line = self._clause.rpartition("\n")
            self._clause = head + newline
            self._cut()
            self._clause = "\n" + next_line

    @property
    def _word_limit(self) -> int:
        return self._lengths.word_limit(self._num_earlier_words)

    def _has_open_markup(self) -> bool:
        if not self._markdown:
            return False
        clause = visible(self._clause)
        return bool(OPEN_LINK.search(clause) or OPEN_TAG.search(clause))

    def _ends_clause(self, word: str) -> bool:
        bare = _bare(word)
        word_limit = self._word_limit
        if self._has_open_markup() or ABBREVIATION.fullmatch(bare) or (bare == "No." and self._num_words > 1):
            return False
        if self._markdown and has_open_formula(self._clause):
            return bare.endswith(".") and bare[-3:-1].isalpha() and "\\" not in bare  # It was no formula after all.
        if bare.endswith(SENTENCE_ENDS) or self._num_words >= word_limit + MAX_EXTRA_WORDS:
            return True
        if self._markdown and self._num_earlier_words and self._clause.count("`") == 1:  # A code span is open.
            return False
        # A date, an address or a phone number goes on after a digit or a name.
        if bare.isascii() and (any(map(str.isdigit, bare)) or (self._num_words > 1 and bare[:1].isupper())):
            return False
        if (
            bare.endswith((*",;:—，；",))
            and self._num_words >= self._lengths.min_words_before_comma
            and not HTML_ENTITY.search(bare)
        ):
            is_early = self._num_earlier_words < self._lengths.first_words
            if is_early or 3 * self._num_words > word_limit:
                return True
        return self._num_words >= word_limit and bare not in NO_CUT_AFTER

    def _cut(self, is_wrapped: bool = False) -> None:
        clause = self._clause
        self._may_be_ordinal = False
        if not clause.strip():
            self._clause = re.sub(r"[^\n]", "", clause)[:2]
            return
        if is_wrapped:
            clause = clause.rstrip() + " "
        self._num_earlier_words += self._num_words
        self._num_words = 0
        self._clause = "\n" if clause.endswith("\n") else ""
        self._clauses.append(self._tables.annotate(clause, self._line) if self._markdown else clause)


def _bare(word: str) -> str:
    return TRAILING_CITATIONS.sub("", word).rstrip(CLOSERS + "$").lstrip(OPENERS)
