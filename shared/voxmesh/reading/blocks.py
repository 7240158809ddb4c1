"""Finding the code blocks, comments and front matter in streamed Markdown.

Each is certain only once it closes, so its tokens are held until then. One that never closes is ordinary text.
"""

import re
from collections.abc import Callable, Iterable

from ruamel.yaml import YAML, YAMLError

MAX_HELD_CHARACTERS = 16_000
MAX_FRONT_MATTER_CHARACTERS = 4000
MAX_FRONT_MATTER_BRACKETS = 40  # The YAML parser takes quadratic time in their depth.
MAX_LINE_CHARACTERS = 1000  # Only this much of a line is remembered.
MAX_SHORT_CODE_LINES = 4
MAX_SHORT_CODE_CHARACTERS = 200
MIN_PROSE_WORD_SHARE = 0.9

FENCE_START = re.compile(r"`{3,}[^`]*|~{3,}[^~]*")
# A fence may name a language, and give attributes such as title="a.py" or {1,3}.
OPENING_FENCE = re.compile(r"(`{3,}|~{3,}) *+([\w+#.:/-]*+)(?: *\{[^}]*\}| +[\w-]+=(?:\"[^\"]*\"|[^\s\"]+))*")
FENCE_AFTER_TEXT = re.compile(r"[^`]+```[\w+#-]+")
PROSE_LANGUAGES = ("", "text", "txt", "plain", "plaintext", "md", "markdown")
PROSE_WORD = re.compile(r"[\"“‘'*]*(?:[^\W_]+(?:['’,-][^\W_]+)*|[-—#]+)[.,;:!?…\"”’'*]*")
FIRST_YAML_KEY = re.compile(r"(?:[a-z_][\w-]*|Title|Author|Date):")


class Block(str):
    """Text of this type is not prose. It is never joined to the text around it."""


class UnspokenText(Block):
    """This is a comment, front matter, or a code block that is left out."""


class Fence(Block):
    """This is a fence of a block that is read. Like any other mark, it is silent."""


class CodeLine(Block):
    """This is a line of a short code block, which is read as plain text."""


class LeftOutCode(UnspokenText):
    """This is the opening fence of a long code block. An announcement is spoken in its place."""


class BlockFinder:
    """Tokens go in, and tokens and blocks come out. What comes out adds up to what went in."""

    def __init__(self) -> None:
        self._state: Callable[[str], list[str]] = self._at_start
        self._held: list[str] = []
        self._num_held_characters = 0
        self._line = ""  # This is the current line, up to and including the token at hand.
        self._previous_line = ""
        self._fence = ""  # This is the fence that is open, whether its block is being held or spoken.
        self._comment_is_inline = False

    def push(self, tokens: Iterable[str]) -> list[str]:
        pieces = []
        for token in tokens:
            self._line = (self._line + token)[:MAX_LINE_CHARACTERS]
            pieces += self._state(token)
            if token.endswith("\n") and self._line:
                self._previous_line = self._line
                self._line = ""
        return pieces

    def flush(self) -> list[str]:
        pieces = []
        while self._held:
            if self._state == self._in_code:
                pieces += self._end_code() if self._is_closing_fence() else self._release()
            elif self._state == self._in_front_matter and self._line.strip() == "---" and self._previous_line:
                pieces += self._end_front_matter()
            else:
                pieces += self._release() if self._state == self._in_opening_fence else self._scan_again()
        return pieces

    def _hold(self, token: str, state: Callable[[str], list[str]]) -> list[str]:
        self._state = state
        self._held.append(token)
        self._num_held_characters += len(token)
        return []

    def _release(self) -> list[str]:
        tokens = self._held
        self._held = []
        self._num_held_characters = 0
        self._state = self._in_prose
        return tokens

    def _scan_again(self) -> list[str]:
        """What was held is not the block that it seemed to be, but another block may start inside it."""
        first, *rest = self._release()
        self._line = "" if first.endswith("\n") else first
        return [first, *self.push(rest)]

    def _at_start(self, token: str) -> list[str]:
        word = token.strip().lstrip("\ufeff")
        if word == "---":
            return self._hold(token, self._before_first_key)
        if word:
            self._state = self._in_prose
        return self._in_prose(token)

    def _before_first_key(self, token: str) -> list[str]:
        self._hold(token, self._before_first_key)
        if token.strip() == self._line.strip() and FIRST_YAML_KEY.fullmatch(token.strip()):
            self._state = self._in_front_matter
        elif token.strip() or self._num_held_characters > MAX_FRONT_MATTER_CHARACTERS:
            return self._scan_again()
        return []

    def _in_front_matter(self, token: str) -> list[str]:
        self._hold(token, self._in_front_matter)
        if self._num_held_characters > MAX_FRONT_MATTER_CHARACTERS:
            return self._scan_again()
        return self._end_front_matter() if token.endswith("\n") and self._line.rstrip() in ("---", "...") else []

    def _end_front_matter(self) -> list[str]:
        text = "".join(self._held)
        if not _is_yaml_mapping(text.strip().lstrip("\ufeff")[3:-3]):
            return self._scan_again()
        self._release()
        return [UnspokenText(text)]

    def _in_prose(self, token: str) -> list[str]:
        word = token.strip()
        if self._fence:
            if token.endswith("\n") and self._is_closing_fence():
                self._fence = ""
            return [token]
        if word == self._line.strip() and FENCE_START.fullmatch(word) and not self._is_underline(word):
            return self._in_opening_fence(token)
        if token.endswith("\n") and FENCE_AFTER_TEXT.fullmatch(self._line.strip()):
            # Markdown has no fence here, but the fence that closes this block must not open another.
            self._fence = "```"
        before, opener, after = token.partition("<!--")
        line_before = self._line.removesuffix(opener + after)
        if not opener or line_before.count("`") % 2:
            return [token]
        self._comment_is_inline = bool(line_before.strip())
        self._hold(opener, self._in_comment)
        return [*filter(None, [before]), *self._in_comment(after)]

    def _is_underline(self, word: str) -> bool:
        """reStructuredText underlines a heading with tildes."""
        return not word.strip("~") and 0 < len(self._previous_line.strip()) <= len(word)

    def _in_comment(self, token: str) -> list[str]:
        inside, closer, after = token.partition("-->")
        ends_paragraph = token == "\n" and not self._line.strip()
        if "<!--" in inside or self._num_held_characters > MAX_HELD_CHARACTERS:
            pieces = self._scan_again()
            return pieces + self.push([token])
        if token:
            self._hold(inside + closer, self._in_comment)
        if closer:
            return [UnspokenText("".join(self._release())), *(self._in_prose(after) if after else [])]
        return self._scan_again() if ends_paragraph and self._comment_is_inline else []

    def _in_opening_fence(self, token: str) -> list[str]:
        self._hold(token, self._in_opening_fence)
        if self._num_held_characters >= MAX_LINE_CHARACTERS:
            return self._release()
        if not token.endswith("\n"):
            return []
        if not (match := OPENING_FENCE.fullmatch(self._line.strip())):
            return self._release()
        self._fence = match[1]
        self._state = self._in_code
        return []

    def _in_code(self, token: str) -> list[str]:
        self._hold(token, self._in_code)
        ends_line = token.endswith("\n")
        if ends_line and self._is_closing_fence():
            return self._end_code()
        match = OPENING_FENCE.fullmatch(self._line.strip()) if ends_line else None
        if match and match[1] == self._fence:  # Another block opens, so the one before it never closed.
            start = len(self._held) - 1
            while not self._held[start - 1].endswith("\n"):
                start -= 1
            tokens = self._release()
            for fence_token in tokens[start:]:
                self._hold(fence_token, self._in_code)
            return tokens[:start]
        return self._release() if self._num_held_characters > MAX_HELD_CHARACTERS else []

    def _is_closing_fence(self) -> bool:
        """Language models sometimes close a block at the end of its last line."""
        line = self._line.strip()
        return line.endswith(self._fence) and self._fence not in line.rstrip(self._fence[0])

    def _end_code(self) -> list[str]:
        tokens = self._release()
        opening, _, rest = "".join(tokens).partition("\n")
        code = rest.rstrip().rstrip(self._fence[0])
        closing = Fence(rest[len(code) :])
        self._fence = ""
        match = OPENING_FENCE.fullmatch(opening.strip())
        language = match[2] if match else ""
        lines = code.splitlines(keepends=True)
        is_short = sum(not line.isspace() for line in lines) <= MAX_SHORT_CODE_LINES
        if is_short and len(" ".join(code.split())) <= MAX_SHORT_CODE_CHARACTERS:
            return [Fence(opening + "\n"), *map(CodeLine, lines), closing]
        if language in PROSE_LANGUAGES and _is_prose(code):
            start = next(index for index, token in enumerate(tokens) if token.endswith("\n")) + 1
            return [Fence(opening + "\n"), *tokens[start:]]
        return [LeftOutCode(opening + "\n"), UnspokenText(rest)]


def _is_yaml_mapping(text: str) -> bool:
    if text.count("[") + text.count("{") > MAX_FRONT_MATTER_BRACKETS:
        return False
    try:
        return isinstance(YAML(typ="base", pure=True).load(text), dict)
    except (YAMLError, RecursionError, TypeError, ValueError):
        return False


def _is_prose(text: str) -> bool:
    """Fences also surround poems and letters, and a line of tildes may only separate two scenes."""
    words = text.split()
    return sum(bool(PROSE_WORD.fullmatch(word)) for word in words) >= MIN_PROSE_WORD_SHARE * len(words)
