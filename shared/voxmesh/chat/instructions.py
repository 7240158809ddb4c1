"""Instructions added to a conversation where its chat template has none: tools, and the JSON to answer in."""

import json
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from voxmesh.chat.tools import CLOSE, OPEN
from voxmesh.chat.turns import Turn, join_contents

TOOLS = (
    "You have these tools:\n{tools}\n\n"
    "To use a tool, reply with only:\n{form}\n"
    "You will then get its result. If no tool is needed, answer in words. "
    "The first exchanges are examples, in which no tool was really used."
)
RESULT = "The tool's result: {result}\nTell me that in words."  # else a small model repeats its call
MAX_EXAMPLES = 4
# The examples alternate between these values for each type, since a model copies a value that never changes.
EXAMPLE_VALUES: list[dict[str, Any]] = [
    {"string": "...", "integer": 3, "number": 3, "boolean": True, "array": [], "object": {}},
    {"string": "?", "integer": 12, "number": 12, "boolean": False, "array": [], "object": {}},
]
WITHOUT_TOOL = [
    {"role": "user", "content": "Who painted the Mona Lisa?"},
    {"role": "assistant", "content": "Leonardo da Vinci painted it."},
]


def ask_for_json(schema: dict[str, Any]) -> str:
    if schema == {"type": "object"}:  # a small model would answer with the schema itself
        return "Answer with a JSON object."
    return f"Answer with JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"


def with_tools(turns: Sequence[Turn], tools: Sequence[dict[str, Any]], takes_system: bool) -> list[Turn]:
    """A small model seldom calls a tool that it is only told of, so it is also shown calls of the first few."""
    functions = [tool["function"] for tool in tools]
    shown = functions[:MAX_EXAMPLES]
    examples = []
    if len(shown) == 1:  # after one example a model misses most calls, and after only calls it makes too many
        shown *= 2
        examples += WITHOUT_TOOL
    for function, values in zip(shown, cycle(EXAMPLE_VALUES)):
        examples += _example(function, values)
    start = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns) - 1)
    text = TOOLS.format(
        tools="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
        form=f'{OPEN}\n{{"name": "TOOL", "arguments": {{...}}}}\n{CLOSE}',
    )
    return with_instructions([*turns[:start], *examples, *turns[start:]], text, takes_system)


def _example(function: dict[str, Any], values: dict[str, Any]) -> list[Turn]:
    schema = function["parameters"]
    properties = schema.get("properties") if isinstance(schema, dict) else None
    arguments = {
        name: values.get(str(parameter.get("type")), values["string"])
        for name, parameter in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(parameter, dict)
    }
    return [
        {"role": "user", "content": function["description"].partition("\n")[0] or f"Use {function['name']}."},
        {"role": "assistant", "content": _call_text({"name": function["name"], "arguments": arguments})},
        {"role": "user", "content": RESULT.format(result="Done.")},
        {"role": "assistant", "content": "Done."},
    ]


def _call_text(call: dict[str, Any]) -> str:
    return f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}"


def with_instructions(turns: Sequence[Turn], text: str, takes_system: bool) -> list[Turn]:
    first, *rest = turns
    if first["role"] == "system":
        return [first | {"content": join_contents(first["content"], text)}, *rest]
    if takes_system:
        return [{"role": "system", "content": text}, *turns]
    return [first | {"content": join_contents(text, first["content"])}, *rest]


def without_tool_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Calls become the assistant's words and results the user's. Roles still alternate, as some templates demand."""
    plain: list[Turn] = []
    after_result = False
    for turn in turns:
        role = turn["role"]
        content = turn["content"]
        if calls := turn.get("tool_calls"):
            content = join_contents(content, *(_call_text(call["function"]) for call in calls))
        if role == "tool":
            content = RESULT.format(result=content) if isinstance(content, str) else content
        if after_result and role in ("tool", "user"):
            content = join_contents(plain.pop()["content"], content)
        plain.append({"role": "user" if role == "tool" else role, "content": content})
        after_result = role == "tool"
    return plain
