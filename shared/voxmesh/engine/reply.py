"""A reply as it grows: where it ends, what of it can be shown, and what can be spoken."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from voxmesh.engine.detokenizer import Detokenizer
from voxmesh.engine.template import Template


@dataclass
class Update:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # all since the last update that had text
    spoken: list[int] = field(default_factory=list)  # for a talker that takes tokens
    reason: str = ""  # why the reply ended, if it did


class Reply:
    def __init__(
        self, template: Template, stops: Sequence[str], eos_tokens: Collection[int | None], max_tokens: int
    ) -> None:
        self._template, self._eos_tokens, self._max_tokens = template, eos_tokens, max_tokens
        self._detokenizer = Detokenizer(template.decode, stops)
        self.length = 0
        self._unshown: list[int] = []
        # The tokens that may begin a stop string, and the part of their text that does not.
        self._unspoken: list[int] = []
        self._unspoken_text = ""

    def extend(self, tokens: Sequence[int]) -> Update:
        """Take tokens up to the first that ends the reply."""
        update, detokenizer = Update(), self._detokenizer
        for token in tokens:
            self.length += 1
            self._unshown.append(token)
            ended = token in self._eos_tokens
            piece = "" if ended else detokenizer.push(token)
            if ended or detokenizer.stopped or self.length == self._max_tokens:
                piece += detokenizer.flush()
                update.reason = "stop" if ended or detokenizer.stopped else "length"
            update.text += piece
            self._unspoken_text += piece
            # As in transformers, the talker never gets a reply's last token, unless it is the only one.
            if not update.reason or (update.reason == "length" and self.length == 1):
                self._unspoken.append(token)
            if detokenizer.stopped:
                self._unspoken = self._template.encode_text(self._unspoken_text)
            if not detokenizer.holding:
                update.spoken += self._unspoken
                self._unspoken, self._unspoken_text = [], ""
            if update.reason:
                break
        if update.text or update.reason:
            update.tokens, self._unshown = self._unshown, []
        return update
