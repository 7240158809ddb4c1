"""Tool calls, in the forms that models write them, cut out of streamed text."""

import json
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from voxmesh.chat.markers import before_partial_marker
from voxmesh.v1.types_pb2 import Tool, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"
JSON_UP_TO_CLOSE = re.compile(rf'(?:"(?:\\.|[^"\\])*+"|[^"])*?(?={CLOSE})', re.DOTALL)  # a string may quote CLOSE
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
XML_FUNCTION = "<function="
XML_RESPONSE_TEMPLATE = {
    "start_anchor": OPEN,
    "fields": {
        "tool_calls": {
            "open_pattern": rf"{XML_FUNCTION}(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*\Z",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


class CallForm(Enum):
    JSON = auto()  # Qwen and Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>
    XML = auto()  # Qwen3-Coder: <tool_call><function=NAME><parameter=KEY>...</parameter></function></tool_call>
    BARE_JSON = auto()  # Llama 3: the whole reply is {"name": ..., "parameters": {...}}
    PROMPTED = auto()  # the chat template has none of these, so the system prompt teaches the first


def describe_tool(tool: Tool) -> dict[str, Any]:
    """A tool in the form that OpenAI's API and chat templates share."""
    function = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": function | {"parameters": json.loads(tool.parameters or "{}")}}


class ToolCallReader:
    """Reads calls between OPEN and CLOSE. The tools' schemas give the types of arguments in XML."""

    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self._tools = tools
        self._held = ""  # an open call, or what may begin one
        self._after_call = False
        self.dropped_text = False  # some text was left out of the answer; `ReplyBuilder` resets this

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, final: bool) -> tuple[str, list[ToolCall | str]]:
        """The text outside calls, and the calls that it completes. One that is malformed stays a string."""
        self._held += text
        outside = ""
        calls: list[ToolCall | str] = []
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self.dropped_text = True
                self._after_call = not self._held
            before, opened, rest = self._held.partition(OPEN)
            if not opened:
                shown = before if final else before_partial_marker(before, OPEN)
                self._held = before[len(shown) :]
                return outside + shown, calls
            outside += before
            self._held = opened + rest
            body, closed, after = _split_at_close(rest)
            if not (closed or final):
                return outside, calls
            is_xml = self._tools and body.lstrip().startswith(XML_FUNCTION)
            call = _parse_xml(body, self._tools) if is_xml else _parse_json(body)
            calls.append(call or opened + body + closed)
            self._held = after
            self._after_call = True


class BareCallReader(ToolCallReader):
    """Reads a reply that is one call in JSON. The call is recognized by its opening, which names one of the tools."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        super().__init__(tools)
        self._is_text = False
        self._openings = [
            _without_spaces(f'{{{kind}"name":{json.dumps(tool.name, ensure_ascii=False)},"{key}"')
            for tool in tools
            for kind in ("", '"type":"function",')
            for key in ("parameters", "arguments")
        ]

    def push(self, text: str, final: bool) -> tuple[str, list[ToolCall | str]]:
        if self._is_text:
            return text, []
        self._held += text
        written = _without_spaces(self._held)
        is_call = any(written.startswith(opening) for opening in self._openings)
        if not final and (is_call or any(opening.startswith(written) for opening in self._openings)):
            return "", []
        held = self._held
        self._held = ""
        self._is_text = not is_call
        self.dropped_text = is_call
        return ("", [_parse_json(held) or held]) if is_call else (held, [])


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _split_at_close(text: str) -> tuple[str, str, str]:
    if not (CLOSE in text and text.lstrip().startswith("{")):
        return text.partition(CLOSE)
    body = JSON_UP_TO_CLOSE.match(text)
    return (body[0], CLOSE, text[body.end() + len(CLOSE) :]) if body else (text, "", "")


def _parse_json(body: str) -> ToolCall | None:
    try:
        call = json.loads(body)
        arguments = call.get("arguments") or call.get("parameters") or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return ToolCall(name=call["name"], arguments=arguments) if call["name"] else None
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return None


def _parse_xml(body: str, tools: Sequence[Tool]) -> ToolCall | None:
    from transformers.utils.chat_parsing import parse_response  # imported late: the gateway loads no transformers

    if not body.rstrip().endswith("</function>"):
        return None
    try:
        message = parse_response(body, XML_RESPONSE_TEMPLATE, prefix="", tools=[describe_tool(t) for t in tools])
        function = message["tool_calls"][0]["function"]
        return ToolCall(name=function["name"], arguments=json.dumps(function["arguments"], ensure_ascii=False))
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        return None
