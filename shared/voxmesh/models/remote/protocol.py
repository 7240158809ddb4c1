"""OpenAI's chat completions, from the client's side: the request that we send, and the chunks that we read."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from voxmesh.chat.history import HistoryRules, fit_history
from voxmesh.chat.instructions import without_tool_turns
from voxmesh.chat.tools import describe_tool
from voxmesh.chat.turns import Turn
from voxmesh.core.sampling import MIN_LOGPROB
from voxmesh.v1.types_pb2 import JsonFormat, Message, Options, TokenLogprob, Tool, Usage

Json = dict[str, Any]
TokenCount = Annotated[int, Field(ge=0, le=10**9)] | None  # two of them must add up within 32 bits
OPENAI_RULES = HistoryRules(takes_unanswered_call=False, takes_detached_result=False)
STRICT_RULES = HistoryRules(**{rule.name: rule.name == "takes_system" for rule in fields(HistoryRules)})


def arrangements(messages: Sequence[Message], texts: Sequence[str]) -> Iterator[list[Turn]]:
    """The conversation as OpenAI's API demands it, then in ever stricter orders for a server that refuses it."""
    turns = [_message(message, text) for message, text in zip(messages, texts, strict=True)]
    paired = fit_history(turns, OPENAI_RULES)
    yield paired
    if (strict := fit_history(turns, STRICT_RULES)) != paired:
        yield strict
    plain = without_tool_turns(turns)
    if (alternating := fit_history(plain, replace(STRICT_RULES, takes_system=False))) != strict:
        yield alternating


def request_options(options: Options) -> Json:
    """Only what the caller set is sent, so the server's own defaults hold and a strict one has nothing to refuse."""
    body: Json = {"stream": True, "stream_options": {"include_usage": True}}
    for field, value in options.thinker.ListFields():
        body[field.name] = value
    if "logit_bias" in body:
        body["logit_bias"] = dict(body["logit_bias"])
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body["repetition_penalty"]  # llama.cpp's name
    if options.HasField("seed"):
        body["seed"] = options.seed
    if options.HasField("max_tokens"):
        body["max_tokens"] = options.max_tokens
    if options.stop:
        body["stop"] = list(options.stop)
    if options.reasoning_effort:
        body["reasoning_effort"] = options.reasoning_effort
    if options.user:
        body["user"] = options.user
    if options.ignore_eos:
        body["ignore_eos"] = True
    if options.HasField("logprobs"):
        body |= {"logprobs": True, "top_logprobs": options.logprobs}
    if options.HasField("json_format"):
        body["response_format"] = _response_format(options.json_format)
    if options.chat_template_kwargs:
        body["chat_template_kwargs"] = json.loads(options.chat_template_kwargs)
    if options.tools:
        # llama.cpp and Ollama ignore a tool_choice that names a tool, so a required tool is sent as the only one.
        body["tools"] = [_tool(tool) for tool in options.tools if options.required_tool in ("", tool.name)]
        if options.required_tool or options.tool_required:
            body["tool_choice"] = "required"
        if options.single_tool_call:
            body["parallel_tool_calls"] = False
    return body


def _response_format(json_format: JsonFormat) -> Json:
    schema = json.loads(json_format.schema or "{}")
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": json_format.strict}}


def _tool(tool: Tool) -> Json:
    described = describe_tool(tool)
    if tool.strict:
        described["function"]["strict"] = True
    return described


def _message(message: Message, text: str) -> Turn:
    turn: Turn = {"role": message.role, "content": text}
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

    @property
    def name(self) -> str:
        return (self.function and self.function.name) or ""

    @property
    def arguments(self) -> str:
        arguments = (self.function and self.function.arguments) or ""
        return arguments if isinstance(arguments, str) else json.dumps(arguments)


class Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # other servers' name for reasoning_content; a few send something other than text
    tool_calls: list[ToolCallDelta] | None = None

    @property
    def text(self) -> str:
        return self.content or self.refusal or ""

    @property
    def reasoning_text(self) -> str:
        return self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")


class Logprob(BaseModel):
    token: str = ""
    logprob: float | None = None
    bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = None

    def to_proto(self) -> TokenLogprob:
        token = bytes(self.bytes) if self.bytes else self.token.encode()
        is_usable = self.logprob is not None and self.logprob > MIN_LOGPROB  # NaN and -inf are not
        return TokenLogprob(token=token, logprob=min(self.logprob or 0, 0) if is_usable else MIN_LOGPROB)


class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob] | None = None

    def to_proto(self) -> TokenLogprob:
        proto = super().to_proto()
        proto.top.extend(alternative.to_proto() for alternative in self.top_logprobs or ())
        return proto


class Logprobs(BaseModel):
    content: list[ChosenLogprob] | None = None


class ChunkChoice(BaseModel):
    logprobs: Logprobs | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class PromptDetails(BaseModel):
    cached_tokens: TokenCount = None


class CompletionDetails(BaseModel):
    reasoning_tokens: TokenCount = None


class ChunkUsage(BaseModel):
    prompt_tokens: TokenCount = None
    completion_tokens: TokenCount = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None

    def to_proto(self) -> Usage:
        details = self.prompt_tokens_details or PromptDetails()
        return Usage(
            prompt_tokens=self.prompt_tokens or 0,
            completion_tokens=self.completion_tokens or 0,
            cached_tokens=details.cached_tokens or 0,
            reasoning_tokens=(self.completion_tokens_details or CompletionDetails()).reasoning_tokens or 0,
        )


class CompletionChunk(BaseModel):
    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    error: Json | str | None = None

    @property
    def num_characters(self) -> int:
        """How much the chunk adds to the reply. A keep-alive adds nothing."""
        deltas = [choice.delta for choice in self.choices or () if choice.delta]
        calls = [call for delta in deltas for call in delta.tool_calls or ()]
        num_in_calls = sum(max(1, len(call.id or "") + len(call.name) + len(call.arguments)) for call in calls)
        return num_in_calls + sum(len(delta.text) + len(delta.reasoning_text) for delta in deltas)


class ListedModel(BaseModel):
    id: Annotated[str, Field(min_length=1, max_length=1000)]


class ModelList(BaseModel):
    data: Annotated[list[ListedModel], Field(min_length=1)]
