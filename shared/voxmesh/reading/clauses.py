"""Cutting streamed text into clauses. The cuts depend on the text alone, never on how it arrives."""

import re
from typing import NamedTuple

MAX_WORD_CHARACTERS = 60
MAX_CLAUSE_CHARACTERS = 400
MAX_EXTRA_WORDS = 8  # A clause may pass its word limit by this many, so as not to split a number or a name.
WRAPPED_LINE_CHARACTERS = 55  # A longer line of prose that ends in mid-sentence continues on the next line.
FULLWIDTH_PUNCTUATION = "。！？，；"  # These marks end a word, since no space follows them.

# A token is a word with the character that ends it, or that character alone.
TOKEN = re.compile(rf"[^\s{FULLWIDTH_PUNCTUATION}]{{0,{MAX_WORD_CHARACTERS - 1}}}.", re.DOTALL)
CLOSERS = "\"'”’)]*_`"
OPENERS = "\"'“‘([*_"
ABBREVIATION = re.compile(
    r"(?i:mrs?|ms|dr|prof|st|mt|jr|sr|vs|approx|dept|fig|inc|ltd|corp|gen|capt|sgt|rev|ave|blvd|rd|ln|apt|ste|ext"
    r"|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|mon|tues?|thu|thurs?|fri)\.|[A-HJ-Z]\.|(?:[A-Za-z]{1,2}\.){2,}"
)
LIST_NUMBER = re.compile(r"\d{1,3}\.")
# A line whose first word is one of these starts a Markdown block.
BLOCK_MARK = re.compile(r"#{1,6}|>+|[-*+•]|\d{1,3}[.)]|\|.*|\[.*\]:|[-=*_]{3,}")
FENCE = re.compile(r"```[^`]*|`{4,}|~~~.*")
HTML_ENTITY = re.compile(r"&#?\w+;$")
OPEN_MARKUP = re.compile(r"\[[^\]]*$|\]\([^)]*$|</?[a-zA-Z][^>]*$")
# A clause that has no punctuation is best cut before one of these.
CONJUNCTIONS = {"and", "but", "or", "so", "because", "that", "which", "who", "when", "where", "while", "if", "with"}
# A clause that reaches its word limit is not cut after one of these, since they belong with the next word.
NO_CUT_AFTER = {"a", "an", "the", "your", "my", "is", "was", "as", "at", "in", "of", "on", "to"}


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


class UnspokenText(str):
    """A clause of this type is not read aloud: it is a code block, a comment or front matter."""


def _ends_word(token: str) -> bool:
    return token[-1].isspace() or token[-1] in FULLWIDTH_PUNCTUATION


class ClauseCutter:
    """A clause keeps its Markdown. It starts with a newline if it starts a line, and with two after a blank line."""

    def __init__(self, lengths: ClauseLengths = ClauseLengths(), markdown: bool = True) -> None:  # noqa: B008
        self._markdown = markdown
        self._lengths = lengths
        self._partial_word = ""
        self._clause = "\n"
        self._num_words = 0
        self._num_earlier_words = 0
        self._line = ""  # This holds the current line so far, up to MAX_CLAUSE_CHARACTERS.
        self._num_lines = 0
        self._unspoken_until = ""  # Inside unspoken text, this is what ends it: a fence, "-->" or a newline.
        self._in_front_matter = False

    def push(self, text: str) -> list[str]:
        self._partial_word += text
        clauses = []
        position = 0
        while match := TOKEN.match(self._partial_word, position):
            token = match[0]
            if not (_ends_word(token) or len(token) == MAX_WORD_CHARACTERS):
                break  # The word may continue in the next push.
            position = match.end()
            clauses += self._push_token(token)
        self._partial_word = self._partial_word[position:]
        return clauses

    def flush(self) -> list[str]:
        clauses = self._push_token(self._partial_word) if self._partial_word else []
        self._partial_word = ""
        return clauses + self._cut()

    def _push_token(self, token: str) -> list[str]:
        clauses = self._add_unspoken(token) if self._unspoken_until else self._try_begin_unspoken(token)
        if clauses is None:
            clauses = self._add_spoken(token)
        self._line = (self._line + token)[:MAX_CLAUSE_CHARACTERS]
        if token.endswith("\n"):
            if self._line.strip() == "---":
                self._in_front_matter = self._num_lines == 0
            self._num_lines += 1
            self._line = ""
        return clauses

    def _try_begin_unspoken(self, token: str) -> list[str] | None:
        """Take a token that starts unspoken text and return the clauses that end, or return None for any other."""
        if not self._markdown:
            return None
        word = token.strip()
        starts_line = bool(word) and not self._line.strip()
        if starts_line and self._in_front_matter:
            # A first line of "---" was only a horizontal rule, unless a YAML key follows it.
            self._in_front_matter = bool(re.fullmatch(r"[a-z][\w-]*:", word) or self._line or self._num_lines > 1)
        if starts_line and self._in_front_matter and word != "---":
            terminator = "\n"
        elif starts_line and FENCE.fullmatch(word):
            terminator = word[:3]
        elif "<!--" in word:
            terminator = "-->"
            self._clause += token[: token.index("<!--")]
            token = token[token.index("<!--") :]
        else:
            return None
        clauses = self._cut()
        self._unspoken_until = terminator
        if terminator == word[:3]:  # An opening fence must not be taken for the closing one.
            self._clause += token
            return clauses
        return clauses + self._add_unspoken(token)

    def _add_unspoken(self, token: str) -> list[str]:
        terminator = self._unspoken_until
        head, end, rest = token.partition(terminator)
        if terminator in ("```", "~~~"):
            is_closed = bool(end) and not (head + self._line).strip()
            head, end, rest = (token, "", "")
        else:
            is_closed = bool(end)
        self._clause += head + end
        clauses = self._cut() if is_closed or len(self._clause) >= MAX_CLAUSE_CHARACTERS else []
        if is_closed:
            self._unspoken_until = ""
        return clauses + (self._add_spoken(rest) if rest else [])

    def _add_spoken(self, token: str) -> list[str]:
        word = token.strip()
        word_limit = self._lengths.word_limit(self._num_earlier_words)
        starts_line = not self._line.strip()
        if starts_line and (token.endswith("\n") if not word else BLOCK_MARK.fullmatch(word)):
            clauses = self._cut()  # A blank line or a new block ends any wrapped line before it.
            if not word:
                self._clause = "\n\n"
                return clauses
        elif word in CONJUNCTIONS and 2 * self._num_words > word_limit and not OPEN_MARKUP.search(self._clause):
            clauses = self._cut()
        else:
            clauses = []
        self._clause += token
        self._num_words += bool(word)
        if len(self._clause) >= MAX_CLAUSE_CHARACTERS:
            return clauses + self._cut()
        if token.endswith("\n") and not self._is_wrapped(self._line + token):
            return clauses + self._cut()
        is_list_number = starts_line and LIST_NUMBER.fullmatch(word)
        if word and _ends_word(token) and not is_list_number and self._ends_clause(word, word_limit):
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

    def _ends_clause(self, word: str, word_limit: int) -> bool:
        bare = word.rstrip(CLOSERS).lstrip(OPENERS)
        if OPEN_MARKUP.search(self._clause) or ABBREVIATION.fullmatch(bare) or (bare == "No." and self._num_words > 1):
            return False
        if bare.endswith((*".!?…。！？",)) or self._num_words >= word_limit + MAX_EXTRA_WORDS:
            return True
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

    def _cut(self) -> list[str]:
        clause = self._clause
        if not clause.strip():
            self._clause = re.sub(r"[^\n]", "", clause)[:2]
            return []
        self._num_earlier_words += self._num_words
        self._num_words = 0
        self._clause = "\n" if clause.endswith("\n") else ""
        return [UnspokenText(clause) if self._unspoken_until else clause]
