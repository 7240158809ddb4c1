"""Cutting streamed text into clauses. The cuts depend on the text alone, never on how it arrives."""

import re

# A short first clause starts speech soon. A later one may have SLACK_WORDS plus twice the words before it,
# which play for long enough to make it.
FIRST_WORDS, SLACK_WORDS, MOST_WORDS = 8, 4, 48
MAX_WORD_CHARACTERS = 60
MAX_CLAUSE_CHARACTERS = 400
WIDE_STOPS = "。！？，；"  # no space follows them

WORD = re.compile(rf"[^\s{WIDE_STOPS}]{{0,{MAX_WORD_CHARACTERS - 1}}}.", re.DOTALL)
CLOSERS = "\"'”’)]*_`"
ABBREVIATION = re.compile(
    r"(?i:mrs?|ms|dr|prof|st|mt|jr|sr|vs|approx|dept|fig|inc|ltd|gen|capt|sgt|rev|ave|blvd"
    r"|jan|feb|apr|aug|sept?|oct|nov|dec)\.|[A-HJ-Z]\.|(?:[A-Za-z]{1,2}\.){2,}"
)
LIST_NUMBER = re.compile(r"\d{1,3}\.")
# A clause that has no punctuation is best cut before one of these.
JOINTS = {"and", "but", "or", "so", "because", "that", "which", "who", "when", "where", "while", "if", "with"}


class ClauseCutter:
    """A clause keeps its Markdown. It starts with a newline if it starts a line."""

    def __init__(self) -> None:
        self._unread = ""
        self._clause = "\n"
        self._words = 0
        self._words_before = 0

    def push(self, text: str) -> list[str]:
        self._unread += text
        clauses = []
        position = 0
        while match := WORD.match(self._unread, position):
            word = match[0]
            if not (word[-1].isspace() or word[-1] in WIDE_STOPS or len(word) == MAX_WORD_CHARACTERS):
                break  # it may go on
            position = match.end()
            clauses += self._add(word)
        self._unread = self._unread[position:]
        return clauses

    def flush(self) -> list[str]:
        self._clause += self._unread
        self._unread = ""
        return self._cut()

    def _add(self, spaced: str) -> list[str]:
        word = spaced.strip()
        limit = min(SLACK_WORDS + 2 * self._words_before, MOST_WORDS) if self._words_before else FIRST_WORDS
        clauses = self._cut() if word in JOINTS and 2 * self._words > limit else []
        starts_list = self._clause.rstrip(" \t") == "\n" and LIST_NUMBER.fullmatch(word)
        self._clause += spaced
        self._words += bool(word)
        bare = word.rstrip(CLOSERS).lstrip("\"'“‘([*_")
        sentence = bare.endswith((*".!?…。！？",)) and not starts_list and not ABBREVIATION.fullmatch(bare)
        pause = bare.endswith((*",;:—，；",)) and (self._words_before < FIRST_WORDS or 3 * self._words > limit)
        full = (self._words >= limit and not bare.endswith(".")) or len(self._clause) >= MAX_CLAUSE_CHARACTERS
        if sentence or pause or full or spaced.endswith("\n"):
            clauses += self._cut()
        return clauses

    def _cut(self) -> list[str]:
        self._words_before += self._words
        clause = self._clause
        self._words = 0
        self._clause = "\n" if clause.endswith("\n") else ""
        return [clause] if clause.strip() else []
