"""A message in the form that chat templates and OpenAI's API share."""

from itertools import groupby
from typing import Any

Turn = dict[str, Any]  # role and content, and perhaps tool_calls or tool_call_id
Content = str | list[dict[str, str]]  # a text, or typed parts if it holds media


def join_contents(*contents: Content) -> Content:
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "\n\n".join(filter(None, texts))
    parts: list[dict[str, str]] = []
    for content in contents:
        if isinstance(content, str):
            content = [{"type": "text", "text": f"\n{content}\n"}]
        elif parts and content and parts[-1]["type"] == content[0]["type"] == "text":
            parts.append({"type": "text", "text": "" if parts[-1]["text"].endswith("\n") else "\n"})
        parts += content
    # A template may trim each part, and then two adjacent texts could spell a control token.
    joined: list[dict[str, str]] = []
    for kind, group in groupby(parts, lambda part: part["type"]):
        run = list(group)
        joined += [{"type": "text", "text": "".join(part["text"] for part in run)}] if kind == "text" else run
    return joined
