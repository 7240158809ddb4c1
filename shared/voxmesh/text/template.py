"""A conversation to prompt tokens, through the checkpoint's chat template."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jinja2
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from voxmesh.errors import InvalidInput, StartupError
from voxmesh.text.tools import CLOSE, OPEN, describe_tool
from voxmesh.v1.types_pb2 import Message, Tool
from voxmesh.weights.checkpoint import Checkpoint

Turn = dict[str, Any]  # role, and content as a string or as a list of typed parts


def make_turn(message: Message, content: str | list[dict[str, str]]) -> Turn:
    turn: Turn = {"role": message.role, "content": content}
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.loads(call.arguments or "{}")},
            }
            for call in message.tool_calls
        ]
    return turn


class Template(Protocol):
    eos_token: int | None
    tool_call_tokens: Sequence[int]  # those that open a call; none if the template has no tools

    def decode(self, tokens: list[int]) -> str: ...

    def decode_stream(self) -> Callable[[int], str]:
        """A function from each next token to the whole characters that it adds."""

    def encode_text(self, text: str) -> list[int]: ...

    def encode(self, turns: Sequence[Turn], tools: Sequence[Tool] = ()) -> list[int]: ...


class ChatTemplate:
    """Text that spells a control token, such as <|im_end|>, is tokenized as ordinary text."""

    def __init__(self, checkpoint: Checkpoint, **variables: object) -> None:
        self._variables = variables
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
        if checkpoint.has("chat_template.json"):  # where a multimodal checkpoint's processor keeps it
            self._tokenizer.chat_template = checkpoint.json("chat_template.json")["chat_template"]
        if not self._tokenizer.chat_template:
            raise StartupError(f"{checkpoint.name} has no chat template; use the model's instruct version")
        self.eos_token: int | None = self._tokenizer.eos_token_id
        self._full: Tokenizer = self._tokenizer.backend_tokenizer
        self._full.no_truncation()
        self._full.no_padding()
        self._plain = Tokenizer(self._full.model)  # the same, but without added tokens
        self._plain.normalizer = self._full.normalizer
        self._plain.pre_tokenizer = self._full.pre_tokenizer
        added = self._full.get_added_tokens_decoder().values()
        self._controls = sorted((t.content for t in added if t.special or t.content[0] in "<["), key=len)[::-1]
        self._control = re.compile("|".join(map(re.escape, self._controls)) or "(?!)")
        self._unshown = {
            token
            for token, own in self._full.get_added_tokens_decoder().items()
            if own.special and own.content not in (OPEN, CLOSE)
        }
        has_tools = OPEN in self._tokenizer.get_chat_template(tools=[])
        self.tool_call_tokens: Sequence[int] = self._full.encode(OPEN, add_special_tokens=False).ids * has_tools

    def decode(self, tokens: list[int]) -> str:
        return self._full.decode([t for t in tokens if t not in self._unshown], skip_special_tokens=False)

    def decode_stream(self) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=False)
        return lambda token: "" if token in self._unshown else stream.step(self._full, token) or ""

    def encode_text(self, text: str) -> list[int]:
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode(self, turns: Sequence[Turn], tools: Sequence[Tool] = ()) -> list[int]:
        if not self.tool_call_tokens and (tools or any(t["role"] == "tool" or "tool_calls" in t for t in turns)):
            raise InvalidInput(f"tools are not supported: the model's chat template has no {OPEN} form")
        mark = secrets.token_hex(16)

        def disguise(value: Any) -> Any:
            if isinstance(value, dict):
                return {disguise(key): disguise(item) for key, item in value.items()}
            if isinstance(value, list):
                return [disguise(item) for item in value]
            if isinstance(value, str):
                return self._control.sub(lambda found: f"{mark}{self._controls.index(found[0])}{mark}", value)
            return value

        try:
            rendered = self._tokenizer.apply_chat_template(
                disguise(list(turns)),
                tools=disguise([describe_tool(tool) for tool in tools]) or None,
                tokenize=False,
                add_generation_prompt=True,
                **self._variables,
            )
        except jinja2.TemplateError as error:
            raise InvalidInput(f"the model's chat template refused the messages: {error}") from None
        pieces = rendered.split(mark)
        # The batch call releases the GIL, so a long prompt does not hold up the event loop.
        encoded = self._full.encode_batch_fast(pieces[::2], add_special_tokens=False)
        tokens: list[int] = encoded[0].ids
        for index, following in zip(pieces[1::2], encoded[1:], strict=True):
            tokens += self.encode_text(self._controls[int(index)]) + following.ids
        return tokens
