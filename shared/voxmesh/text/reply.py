"""A reply as it grows: where it ends, what of it can be shown, and what can be spoken."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from voxmesh.text.detokenizer import Detokenizer
from voxmesh.text.template import Template
from voxmesh.text.tools import ToolCallReader
from voxmesh.v1.types_pb2 import Options, ToolCall


@dataclass
class Update:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # all since the last update that had text
    spoken_text: str = ""  # it lacks a malformed tool call, which `text` has
    spoken: list[int] = field(default_factory=list)  # for a talker that takes tokens
    tool_calls: list[ToolCall] = field(default_factory=list)
    reason: str = ""  # why the reply ended, if it did


class Reply:
    def __init__(
        self, template: Template, options: Options, eos_tokens: Collection[int | None], max_tokens: int
    ) -> None:
        self._template = template
        self._max_tokens = max_tokens
        self._options = options
        self._eos_tokens = () if options.ignore_eos else eos_tokens
        self._detokenizer = Detokenizer(template, options.stop)
        self._reader = ToolCallReader()  # it is given text only if there are tools
        self.length = self._calls = 0
        self._unshown: list[int] = []
        # The tokens that may begin a stop string or a tool call, and the part of their text that does not.
        self._unspoken: list[int] = []
        self._unspoken_text = ""

    def extend(self, tokens: Sequence[int]) -> Update:
        """Take tokens up to the first that ends the reply."""
        update = Update()
        detokenizer = self._detokenizer
        reader = self._reader
        for token in tokens:
            self.length += 1
            self._unshown.append(token)
            ended = token in self._eos_tokens
            piece = "" if ended else detokenizer.push(token)
            if ended or detokenizer.stopped or self.length == self._max_tokens:
                piece += detokenizer.flush()
                update.reason = "stop" if ended or detokenizer.stopped else "length"
            spoken = self._show(piece, update)
            self._unspoken_text += spoken
            # As in transformers, the talker never gets a reply's last token, unless it is the only one.
            if not update.reason or (update.reason == "length" and self.length == 1):
                self._unspoken.append(token)
            if detokenizer.stopped or reader.swallowed:
                self._unspoken = self._template.encode_text(self._unspoken_text)
                reader.swallowed = False
            if not (detokenizer.holding or reader.holding):
                update.spoken += self._unspoken
                self._unspoken = []
                self._unspoken_text = ""
            if update.reason:
                break
        if update.text or update.reason:
            update.tokens = self._unshown
            self._unshown = []
        return update

    def _show(self, piece: str, update: Update) -> str:
        """Add the piece to the update, and return the part that is spoken."""
        spoken, calls = self._reader.push(piece, bool(update.reason)) if self._options.tools else (piece, [])
        update.spoken_text += spoken
        update.text += spoken + "".join(call for call in calls if isinstance(call, str))
        update.tool_calls += (made := [call for call in calls if isinstance(call, ToolCall)])
        self._calls += len(made)
        if self._calls and (update.reason == "stop" or self._options.single_tool_call):
            update.reason = "tool_calls"
        return spoken
