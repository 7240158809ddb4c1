"""Tokens to text, a token at a time, with stop strings."""

from collections.abc import Callable, Sequence

REPLACEMENT = "\ufffd"


class Detokenizer:
    """The pieces that it returns add up to one decode of all the tokens, cut before the first stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = decode, list(stops)
        # A token's text can depend on the one before, so those already read stay as context.
        self._window: list[int] = []
        self._read_tokens = 0
        self._read_characters = 0
        self._held = ""  # may be the start of a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(REPLACEMENT)  # the last character may lack bytes that are still to come
        fresh = whole[self._read_characters :]
        self._read_characters += len(fresh)
        if fresh and whole == text:
            del self._window[: self._read_tokens]
            self._read_tokens = len(self._window)
            self._read_characters = len(self._decode(self._window))
        return self._release(fresh, final=False)

    @property
    def holding(self) -> bool:
        """Some text is withheld, since it may begin a stop string."""
        return bool(self._held)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._decode(self._window)[self._read_characters :], True)

    def _release(self, fresh: str, final: bool) -> str:
        text = self._held + fresh
        if hits := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(hits)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = len(text) if final or not self._stops else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
