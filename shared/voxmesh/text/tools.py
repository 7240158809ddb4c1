"""Tool calls in the form <tool_call>{"name": ..., "arguments": {...}}</tool_call>, cut out of streamed text."""

import json
from typing import Any

from voxmesh.v1.types_pb2 import Options, Tool, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def describe_tool(tool: Tool) -> dict[str, Any]:
    """In the form that OpenAI's API and chat templates share."""
    function = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": function | {"parameters": json.loads(tool.parameters or "{}")}}


def required_opening(options: Options) -> str:
    """What follows OPEN at the start of a reply that must be a call."""
    if options.required_tool:
        return f'\n{{"name": {json.dumps(options.required_tool)}, "arguments":'
    return '\n{"name": "' if options.tool_required else ""


class ToolCallReader:
    def __init__(self) -> None:
        self._held = ""  # an open call, or what may begin one
        self._after_call = False
        self.swallowed = False  # its owner clears this

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str, final: bool) -> tuple[str, list[ToolCall | str]]:
        """The text outside calls, and the calls that it completes. One that is malformed stays a string."""
        self._held += text
        outside = ""
        calls = list[ToolCall | str]()
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self.swallowed = True
                self._after_call = not self._held
            before, opened, rest = self._held.partition(OPEN)
            if not opened:
                kept = next((n for n in range(len(OPEN), 0, -1) if before.endswith(OPEN[:n])), 0)
                cut = len(before) - (0 if final else kept)
                self._held = before[cut:]
                return outside + before[:cut], calls
            outside = outside + before
            self._held = opened + rest
            body, closed, after = rest.partition(CLOSE)
            if not (closed or final):
                return outside, calls
            calls.append(_parse(body) or opened + body + closed)
            self._held = after
            self._after_call = True


def _parse(body: str) -> ToolCall | None:
    try:
        call = json.loads(body)
        arguments = call.get("arguments") or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return ToolCall(name=call["name"], arguments=arguments) if call["name"] else None
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        return None
