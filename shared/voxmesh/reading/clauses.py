"""Cutting streamed text into clauses. The cuts depend on the text alone, never on how it arrives."""

import re
from typing import NamedTuple

MAX_WORD_CHARACTERS = 60
MAX_CLAUSE_CHARACTERS = 400
MAX_EXTRA_WORDS = 8  # past a clause's limit, so as not to split a number or a name
WRAPPED_LINE_CHARACTERS = 55  # a line of prose this long that ends in mid-sentence goes on in the next
WIDE_STOPS = "。！？，；"  # no space follows them

WORD = re.compile(rf"[^\s{WIDE_STOPS}]{{0,{MAX_WORD_CHARACTERS - 1}}}.", re.DOTALL)
CLOSERS = "\"'”’)]*_`"
OPENERS = "\"'“‘([*_"
ABBREVIATION = re.compile(
    r"(?i:mrs?|ms|dr|prof|st|mt|jr|sr|vs|approx|dept|fig|inc|ltd|corp|gen|capt|sgt|rev|ave|blvd|rd|ln|apt|ste|ext"
    r"|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|thu|thurs?|fri)\.|[A-HJ-Z]\.|(?:[A-Za-z]{1,2}\.){2,}"
)
LIST_NUMBER = re.compile(r"\d{1,3}\.")
BLOCK_MARK = re.compile(r"#{1,6}|>+|[-*+•]|\d{1,3}[.)]|\|.*|\[.*\]:|[-=*_]{3,}")  # as a line's first word
FENCE = re.compile(r"```[^`]*|`{4,}|~~~.*")
HTML_ENTITY = re.compile(r"&#?\w+;$")
OPEN_MARKUP = re.compile(r"\[[^\]]*$|\]\([^)]*$|</?[a-zA-Z][^>]*$")
# A clause that has no punctuation is best cut before one of these.
JOINTS = {"and", "but", "or", "so", "because", "that", "which", "who", "when", "where", "while", "if", "with"}
# And never after one of these, which belong to the word after them.
LEADERS = {"a", "an", "the", "your", "my", "is", "was", "as", "at", "in", "of", "on", "to"}


class Pace(NamedTuple):
    """A short first clause starts speech soon. A later one is as long as can be made while those before it play."""

    first_words: int = 8
    least_words: int = 1  # before a comma that ends a clause
    slack_words: int = 4
    growth: int = 2  # words, for each one before
    most_words: int = 48


class Muted(str):
    """Text that is not read aloud: a code block, a comment or front matter."""


class ClauseCutter:
    """A clause keeps its Markdown. It starts with a newline if it starts a line, and with two after a blank line."""

    def __init__(self, pace: Pace = Pace()) -> None:  # noqa: B008
        self._pace = pace
        self._unread = ""
        self._clause = "\n"
        self._words = 0
        self._words_before = 0
        self._line = ""  # its start
        self._num_lines = 0
        self._muted_until = ""  # a fence, the end of a comment, or a newline
        self._in_front_matter = False

    def push(self, text: str) -> list[str]:
        self._unread += text
        clauses = []
        position = 0
        while match := WORD.match(self._unread, position):
            word = match[0]
            if not (word[-1].isspace() or word[-1] in WIDE_STOPS or len(word) == MAX_WORD_CHARACTERS):
                break  # it may go on
            position = match.end()
            clauses += self._take(word)
        self._unread = self._unread[position:]
        return clauses

    def flush(self) -> list[str]:
        clauses = self._take(self._unread) if self._unread else []
        self._unread = ""
        return clauses + self._cut()

    def _take(self, spaced: str) -> list[str]:
        """`spaced` is a word with the character that ends it, or that character alone."""
        clauses = self._add_muted(spaced) if self._muted_until else self._begin_muted(spaced)
        if clauses is None:
            clauses = self._add(spaced)
        self._line = (self._line + spaced)[:MAX_CLAUSE_CHARACTERS]
        if spaced.endswith("\n"):
            if self._line.strip() == "---":
                self._in_front_matter = self._num_lines == 0
            self._num_lines += 1
            self._line = ""
        return clauses

    def _begin_muted(self, spaced: str) -> list[str] | None:
        word = spaced.strip()
        starts_line = bool(word) and not self._line.strip()
        if starts_line and self._in_front_matter:  # unless it was only a rule
            self._in_front_matter = bool(re.fullmatch(r"[a-z][\w-]*:", word) or self._line or self._num_lines > 1)
        if starts_line and self._in_front_matter and word != "---":
            until = "\n"
        elif starts_line and FENCE.fullmatch(word):
            until = word[:3]
        elif "<!--" in word:
            until = "-->"
            self._clause += spaced[: spaced.index("<!--")]
            spaced = spaced[spaced.index("<!--") :]
        else:
            return None
        clauses = self._cut()
        self._muted_until = until
        if until == word[:3]:
            self._clause += spaced
            return clauses
        return clauses + self._add_muted(spaced)

    def _add_muted(self, spaced: str) -> list[str]:
        until = self._muted_until
        head, end, rest = spaced.partition(until)
        if until in ("```", "~~~"):
            is_closed = bool(end) and not (head + self._line).strip()
            head, end, rest = (spaced, "", "")
        else:
            is_closed = bool(end)
        self._clause += head + end
        clauses = self._cut() if is_closed or len(self._clause) >= MAX_CLAUSE_CHARACTERS else []
        if is_closed:
            self._muted_until = ""
        return clauses + (self._add(rest) if rest else [])

    def _add(self, spaced: str) -> list[str]:
        word = spaced.strip()
        pace = self._pace
        limit = pace.first_words
        if self._words_before:
            limit = min(pace.slack_words + pace.growth * self._words_before, pace.most_words)
        starts_line = not self._line.strip()
        if starts_line and (spaced.endswith("\n") if not word else BLOCK_MARK.fullmatch(word)):
            clauses = self._cut()  # the wrapped line before it was a block's last
            if not word:
                self._clause = "\n\n"
                return clauses
        elif word in JOINTS and 2 * self._words > limit and not OPEN_MARKUP.search(self._clause):
            clauses = self._cut()
        else:
            clauses = []
        self._clause += spaced
        self._words += bool(word)
        if len(self._clause) >= MAX_CLAUSE_CHARACTERS:
            return clauses + self._cut()
        if spaced.endswith("\n") and not self._is_wrapped(self._line + spaced):
            return clauses + self._cut()
        is_list_number = starts_line and LIST_NUMBER.fullmatch(word)
        is_whole = spaced[-1].isspace() or spaced[-1] in WIDE_STOPS
        if word and is_whole and not is_list_number and self._ends_clause(word, limit):
            clauses += self._cut()
        return clauses

    def _is_wrapped(self, line: str) -> bool:
        words = line.split()
        return (
            len(line) > WRAPPED_LINE_CHARACTERS
            and bool(words)
            and words[-1][-1].isalnum()
            and not BLOCK_MARK.fullmatch(words[0])
        )

    def _ends_clause(self, word: str, limit: int) -> bool:
        bare = word.rstrip(CLOSERS).lstrip(OPENERS)
        if OPEN_MARKUP.search(self._clause) or ABBREVIATION.fullmatch(bare) or (bare == "No." and self._words > 1):
            return False
        if bare.endswith((*".!?…。！？",)) or self._words >= limit + MAX_EXTRA_WORDS:
            return True
        # A date, an address or a phone number goes on after a digit or a name.
        if bare.isascii() and (any(map(str.isdigit, bare)) or (self._words > 1 and bare[:1].isupper())):
            return False
        if bare.endswith((*",;:—，；",)) and self._words >= self._pace.least_words and not HTML_ENTITY.search(bare):
            is_early = self._words_before < self._pace.first_words
            if is_early or 3 * self._words > limit:
                return True
        return self._words >= limit and bare not in LEADERS

    def _cut(self) -> list[str]:
        clause = self._clause
        if not clause.strip():
            self._clause = re.sub(r"[^\n]", "", clause)[:2]
            return []
        self._words_before += self._words
        self._words = 0
        self._clause = "\n" if clause.endswith("\n") else ""
        return [Muted(clause) if self._muted_until else clause]
