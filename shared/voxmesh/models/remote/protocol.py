"""OpenAI's chat completions, from the client's side: the request that we send, and the chunks that we read."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from voxmesh.text.tools import describe_tool
from voxmesh.v1.types_pb2 import Message, Options, Usage

Json = dict[str, Any]


def request_body(messages: Sequence[Message], texts: Sequence[str], options: Options) -> Json:
    """Only what the caller set is sent, so the server's own defaults hold and a strict one has nothing to refuse."""
    body: Json = {
        "messages": [_message(message, text) for message, text in zip(messages, texts, strict=True)],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    for field, value in options.thinker.ListFields():
        body[field.name] = value
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body["repetition_penalty"]  # llama.cpp's name
    if options.HasField("seed"):
        body["seed"] = options.seed
    if options.HasField("max_tokens"):
        body["max_tokens"] = options.max_tokens
    if options.stop:
        body["stop"] = list(options.stop)
    if options.ignore_eos:
        body["ignore_eos"] = True
    if options.tools:
        body["tools"] = [describe_tool(tool) for tool in options.tools]
        if options.required_tool:
            # A choice of one function among one, since llama.cpp and Ollama ignore a choice by name.
            body["tools"] = [describe_tool(tool) for tool in options.tools if tool.name == options.required_tool]
        if options.required_tool or options.tool_required:
            body["tool_choice"] = "required"
        if options.single_tool_call:
            body["parallel_tool_calls"] = False
    return body


def _message(message: Message, text: str) -> Json:
    turn: Json = {"role": message.role, "content": text}
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments or "{}"}}
            for call in message.tool_calls
        ]
    return turn


class FunctionDelta(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None


class ToolCallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None


class Delta(BaseModel):
    """`reasoning` and `reasoning_content` are not read, so they are neither shown nor spoken."""

    content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class Choice(BaseModel):
    delta: Delta | None = None
    finish_reason: str | None = None


class PromptDetails(BaseModel):
    cached_tokens: int | None = None


class ChunkUsage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None

    def to_proto(self) -> Usage:
        details = self.prompt_tokens_details or PromptDetails()
        return Usage(
            prompt_tokens=self.prompt_tokens or 0,
            completion_tokens=self.completion_tokens or 0,
            cached_tokens=details.cached_tokens or 0,
        )


class CompletionChunk(BaseModel):
    choices: list[Choice] | None = None
    usage: ChunkUsage | None = None
    error: Json | str | None = None
