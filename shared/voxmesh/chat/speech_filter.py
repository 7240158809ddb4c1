"""Keeping out of speech what is left in a reply's text but is not meant for a listener.

That is reasoning after the answer has begun, and a tool call that nothing has taken for one: it is malformed, it is
in another model's form, or the request has no tools.
"""

import json
import re
from collections.abc import Sequence

from voxmesh.chat import harmony, tools
from voxmesh.chat.markers import before_partial_marker
from voxmesh.v1.types_pb2 import Tool

# Each marker that opens a silent span, and the one that closes it.
SPANS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    f"{harmony.CHANNEL}analysis": "<|end|>",
    tools.OPEN: tools.CLOSE,
    tools.XML_FUNCTION: "</function>",
    "<function_calls>": "</function_calls>",  # OLMo 3
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM2
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",  # DeepSeek
    "[TOOL_CALLS]": "</s>",  # Mistral
    tools.PYTHON_TAG: "<|eom_id|>",  # Llama 3
}
OPENING = re.compile("|".join(map(re.escape, SPANS)) + r'|\{(?=\s{0,20}")')
BLOCK_CHARACTERS = 1024  # Each span copies the rest of its block, so a long text is read in several.
OPEN_BRACE = re.compile(r"\{\s{0,20}\Z")
NAME = re.compile(r'"(?:name|tool|tool_name|function)"\s*:\s*("[^"]*")')
ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:')


class _Span:
    """Finds the end of a span: its closing marker, or without one the end of its JSON. A string may quote either."""

    def __init__(self, close: str = "") -> None:
        self.close = close
        self._is_json: bool | None = None  # unknown until the first character that is not white space
        self._syntax = re.compile(r'\\.|["{}]' + (f"|{re.escape(close)}" if close else ""), re.DOTALL)
        self._in_string = False
        self._depth = 0

    def scan(self, text: str) -> tuple[int, bool]:
        """Return how many characters are surely in the span, and whether it ends with them."""
        if self._is_json is None and text.strip():
            self._is_json = text.lstrip().startswith("{")
        if not self._is_json and self.close in text:
            return text.index(self.close) + len(self.close), True
        scanned = 0
        for found in self._syntax.finditer(text if self._is_json else ""):
            scanned = found.end()
            if found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (found[0] == "{") - (found[0] == "}")
                if found[0] == self.close or not (self.close or self._depth):
                    return scanned, True
        return scanned + len(before_partial_marker(text[scanned:], self.close, "\\")), False


class SpeechFilter:
    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self._tool_names = {json.dumps(tool.name, ensure_ascii=False) for tool in tools}
        self._held = ""
        self._span: _Span | None = None
        self._object: list[str] = []  # the pieces of an open JSON object, which may prove to be a call
        self.dropped_text = False  # some text was left out; `ReplyBuilder` resets this

    @property
    def holding(self) -> bool:
        return bool(self._held or self._span)

    def push(self, text: str, final: bool = False) -> str:
        """The text to speak that this text adds."""
        starts = range(0, len(text), BLOCK_CHARACTERS)
        spoken = "".join(self._read(text[start : start + BLOCK_CHARACTERS], final=False) for start in starts)
        return spoken + self._read("", final=True) if final else spoken

    def _read(self, text: str, final: bool) -> str:
        text = self._held + text
        spoken = ""
        while True:
            if self._span:
                length, has_ended = self._span.scan(text)
                if final and not has_ended:
                    length, has_ended = len(text), True
                if self._span.close:
                    self.dropped_text = True
                else:
                    self._object.append(text[:length])
                text = text[length:]
                if not has_ended:
                    self._held = text
                    return spoken
                spoken += self._end_span()
            opening = OPENING.search(text)
            if not opening:
                shown = text if final else OPEN_BRACE.sub("", before_partial_marker(text, *SPANS), count=1)
                self._held = text[len(shown) :]
                return spoken + shown
            spoken += text[: opening.start()]
            self._span = _Span(SPANS.get(opening[0], ""))
            text = text[opening.end() if self._span.close else opening.start() :]

    def _end_span(self) -> str:
        """Return the span's text if it was JSON that calls no tool."""
        written = "".join(self._object)
        self._object = []
        self._span = None
        names = NAME.findall(written)
        if names and (ARGUMENTS.search(written) or self._tool_names.intersection(names)):
            self.dropped_text = True
            return ""
        return written
