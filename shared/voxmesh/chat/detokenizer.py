"""Tokens to text, a token at a time, with stop strings."""

from collections.abc import Sequence

from voxmesh.chat.template import Template

REPLACEMENT = "\ufffd"


class Detokenizer:
    """The returned texts add up to one decode of all the tokens, cut before the first stop string."""

    def __init__(self, template: Template, stops: Sequence[str] = ()) -> None:
        self._template = template
        self._stops = list(stops)
        self._held = ""  # text that may be the start of a stop string
        self.stopped = False
        self._start_stream()

    def _start_stream(self) -> None:
        self._step = self._template.decode_stream()
        self._tokens: list[int] = []
        self._num_characters = 0

    def push(self, token: int) -> str:
        try:
            new_text = self._step(token)
        except Exception:  # tokenizers raises a bare Exception when broken UTF-8 changes text already returned
            if not self._tokens:
                raise
            self._start_stream()
            return self._release(REPLACEMENT, final=False) + ("" if self.stopped else self.push(token))
        self._tokens.append(token)
        self._num_characters += len(new_text)
        return self._release(new_text, final=False)

    @property
    def holding(self) -> bool:
        """Whether some text is withheld, since it may begin a stop string."""
        return bool(self._held)

    def flush(self) -> str:
        """Return the remaining text, with any last character that lacks some of its bytes."""
        if self.stopped:
            return ""
        return self._release(self._template.decode(self._tokens)[self._num_characters :], final=True)

    def _release(self, new_text: str, final: bool) -> str:
        text = self._held + new_text
        if hits := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            self._held = ""
            return text[: min(hits)]
        starts = (index for index in range(len(text)) if any(stop.startswith(text[index:]) for stop in self._stops))
        cut = len(text) if final or not self._stops else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
