"""A conversation to prompt tokens, through the checkpoint's chat template."""

import inspect
import json
import re
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import jinja2
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from voxmesh.chat import harmony
from voxmesh.chat.history import fit_history
from voxmesh.chat.history_probes import find_rules
from voxmesh.chat.instructions import ask_for_json, with_instructions, with_tools, without_tool_turns
from voxmesh.chat.reasoning import HARMONY, ReasoningForm, find_reasoning_form
from voxmesh.chat.speech_filter import SPANS
from voxmesh.chat.tools import OPEN, PYTHON_TAG, CallForm, describe_tool
from voxmesh.chat.turns import Turn
from voxmesh.core.text_files import read_text
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.v1.types_pb2 import Message, Options, Tool, ToolCall
from voxmesh.weights.checkpoint import Checkpoint

# The readers need these, even where they are special tokens. Others end a turn in some model, and stay hidden.
MARKERS = {*SPANS, *SPANS.values()} - {PYTHON_TAG, "<|eom_id|>", "<|end|>", "</s>"}
NO_OPTIONS = Options()
# A call that is rendered at start-up, and what shows each form in the result.
PROBE_TOOL = Tool(name="probe", description="A probe.", parameters='{"properties": {"key": {"type": "string"}}}')
PROBE_CALL = ToolCall(id="123456789", name="probe", arguments='{"key": "value"}')
CALL_FORMS = {
    CallForm.XML: rf"{OPEN}\s*<function=probe>",
    CallForm.JSON: rf'{OPEN}\s*{{\s*"(name":\s*"probe|arguments":\s*{{\s*"key)"',
    CallForm.BARE_JSON: r'{"name": "probe", "parameters": {\s*"key"',
}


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
    controls: Sequence[str]  # the texts of its control tokens
    call_form: CallForm
    reasoning_form: ReasoningForm | None  # the one that the template mentions

    def tokenizer_json(self) -> str: ...

    def added_token(self, text: str) -> int | None: ...

    def decode(self, tokens: list[int]) -> str: ...

    def decode_stream(self) -> Callable[[int], str]:
        """A function from each next token to the whole characters that it adds."""

    def encode_text(self, text: str) -> list[int]: ...

    def encode(self, turns: Sequence[Turn], options: Options = NO_OPTIONS) -> list[int]: ...


def without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Return the same tokenizer, for which a control token's name is plain text."""
    plain = Tokenizer(tokenizer.model)
    plain.normalizer = tokenizer.normalizer
    plain.pre_tokenizer = tokenizer.pre_tokenizer
    return plain


class ChatTemplate:
    """Text that spells a control token, such as <|im_end|>, is tokenized as ordinary text."""

    def __init__(self, checkpoint: Checkpoint, file: str = "", **variables: object) -> None:
        """`file` holds a template to use in place of the checkpoint's."""
        self._variables = variables
        # What to write in place of a control token, where a model's processor adds text that joins with its neighbours.
        self.expansions: dict[str, str] = {}
        self._name = checkpoint.name
        with checkpoint.reading("tokenizer.json"):
            self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
        if file:
            self._tokenizer.chat_template = _read_template(file)
        elif checkpoint.has("chat_template.json"):  # where a multimodal checkpoint's processor keeps it
            self._tokenizer.chat_template = checkpoint.json("chat_template.json").get("chat_template")
        if not self._tokenizer.chat_template:
            raise StartupError(f"{checkpoint.name} has no chat template; use its instruct version, or --chat-template")
        self.eos_token: int | None = self._tokenizer.eos_token_id
        self._full: Tokenizer = self._tokenizer.backend_tokenizer
        self._full.no_truncation()
        self._full.no_padding()
        self._plain = without_added_tokens(self._full)
        added = self._full.get_added_tokens_decoder()
        self._added = {entry.content: token for token, entry in added.items()}
        self.reasoning_form = find_reasoning_form(self._tokenizer.get_chat_template(tools=[]))
        shown = {*MARKERS, *harmony.MARKERS} if self.reasoning_form == HARMONY else MARKERS
        self._hidden_tokens = {token for token, entry in added.items() if entry.special and entry.content not in shown}
        controls = [entry.content for entry in added.values() if entry.special or entry.content[0] in "<["]
        self.controls: Sequence[str] = sorted(controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, self.controls)) or "(?!)")
        question = {"role": "user", "content": "A question."}
        self._needs_parts = False  # a multimodal template may take a content only as a list of typed parts
        if question["content"] not in self._try_render([question]):
            self._needs_parts = question["content"] in self._try_render([_with_parts(question)])
        self._check_renders(f"--chat-template {file}" if file else f"the chat template of {checkpoint.name}", question)
        self.call_form = self._find_call_form(question)
        has_tool_turns = self.call_form != CallForm.PROMPTED
        self.rules = self._rules_with_tools = find_rules(self._try_render, has_tool_turns)
        if has_tool_turns:  # Llama 3's template, for one, writes the tools into the first user turn.
            render_with_tools = partial(self._try_render, tools=[describe_tool(PROBE_TOOL)])
            self._rules_with_tools = find_rules(render_with_tools, has_tool_turns)

    def _check_renders(self, source: str, question: Turn) -> None:
        try:
            if question["content"] not in self._render([question]):
                raise InvalidInput("it leaves out the messages")
        except InvalidInput as error:
            raise StartupError(f"{source}: {error}") from None

    def _find_call_form(self, question: Turn) -> CallForm:
        call = make_turn(Message(role="assistant", tool_calls=[PROBE_CALL]), "")
        result = make_turn(Message(role="tool", tool_call_id=PROBE_CALL.id), "A result.")
        rendered = self._try_render([question, call, result], [describe_tool(PROBE_TOOL)])
        if PROBE_TOOL.description in rendered and result["content"] in rendered:
            for form, pattern in CALL_FORMS.items():
                if re.search(pattern, rendered):
                    return form
        return CallForm.PROMPTED

    def _try_render(self, turns: Sequence[Turn], tools: Sequence[Any] = ()) -> str:
        try:
            return self._render(turns, tools)
        except InvalidInput:
            return ""

    def _render(self, turns: Sequence[Turn], tools: Sequence[Any] = (), variables: dict[str, Any] | None = None) -> str:
        if self._needs_parts:
            turns = [_with_parts(turn) for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(
                turns,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=True,
                **self._variables | (variables or {}),
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InvalidInput(f"the model's chat template refused the messages: {error}") from None

    def tokenizer_json(self) -> str:
        return self._full.to_str()

    def added_token(self, text: str) -> int | None:
        return self._added.get(text)

    def named_token(self, name: str) -> str:
        """The text of a special token that the tokenizer's config names, such as image_token."""
        if not (text := getattr(self._tokenizer, name, None)):
            raise StartupError(f"{self._name}: its tokenizer names no {name}")
        return text

    def decode(self, tokens: list[int]) -> str:
        return self._full.decode([t for t in tokens if t not in self._hidden_tokens], skip_special_tokens=False)

    def decode_stream(self) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=False)
        return lambda token: "" if token in self._hidden_tokens else stream.step(self._full, token) or ""

    def encode_text(self, text: str) -> list[int]:
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_markup(self, markup: str) -> list[int]:
        """Control tokens are recognized here, so this must never be given a user's text."""
        return self._full.encode_batch_fast([markup], add_special_tokens=False)[0].ids

    def encode(self, turns: Sequence[Turn], options: Options = NO_OPTIONS) -> list[int]:
        # A control token in the caller's text is replaced by its index between two random marks until it is tokenized.
        mark = secrets.token_hex(16)

        def escape_controls(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape_controls(key): escape_controls(item) for key, item in value.items()}
            if isinstance(value, list):
                return [escape_controls(item) for item in value]
            if isinstance(value, str):
                return self._control.sub(lambda found: f"{mark}{self.controls.index(found[0])}{mark}", value)
            return value

        turns = escape_controls(list(turns))
        tools = escape_controls([describe_tool(tool) for tool in options.tools])
        if self.call_form == CallForm.PROMPTED:
            turns = without_tool_turns(turns)
            if tools:
                turns = with_tools(turns, tools, self.rules.takes_system)
            tools = []
        if options.HasField("json_format"):
            schema = escape_controls(json.loads(options.json_format.schema or "{}"))
            turns = with_instructions(turns, ask_for_json(schema), self.rules.takes_system)
        turns = fit_history(turns, self._rules_with_tools if tools else self.rules)
        rendered = self._render(turns, tools, escape_controls(self._variables_of(options)))
        for control, expansion in self.expansions.items():
            rendered = rendered.replace(control, expansion)
        segments = rendered.split(mark)
        # The batch call releases the GIL, so a long prompt does not hold up the event loop.
        encoded = self._full.encode_batch_fast(segments[::2], add_special_tokens=False)
        tokens: list[int] = encoded[0].ids
        for index, following in zip(segments[1::2], encoded[1:], strict=True):
            tokens += self.encode_text(self.controls[int(index)]) + following.ids
        return tokens

    def _variables_of(self, options: Options) -> dict[str, Any]:
        """transformers takes variables among its own arguments, one of which is the template itself."""
        variables = json.loads(options.chat_template_kwargs or "{}")
        if variables:
            reserved = {"self", "messages"}
            for function in (self._tokenizer.apply_chat_template, render_jinja_template):
                reserved.update(inspect.signature(function).parameters)
            if names := variables.keys() & reserved - {"documents"}:
                raise InvalidInput(f"chat_template_kwargs: {min(names)} is not a variable that a request may set")
        return variables


def _with_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _read_template(file: str) -> str:
    """A Jinja file, or a checkpoint's JSON file with one as its `chat_template`."""
    path = Path(file)
    try:
        template = read_text(path)
        if path.suffix == ".json":
            template = json.loads(template)["chat_template"]
    except StartupError as error:
        raise StartupError(f"--chat-template {error}") from None
    except (ValueError, LookupError, TypeError):
        raise StartupError(f"--chat-template {file}: expected JSON with the key chat_template") from None
    if not template:
        raise StartupError(f"--chat-template {file}: the file is empty")
    return template
