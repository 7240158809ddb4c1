"""The body of a request for a response, and its translation to ours."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from voxmesh.chat.messages import append_message
from voxmesh.core.limits import (
    MAX_MEDIA_ITEMS,
    MAX_MESSAGES,
    MAX_PROMPT_CHARACTERS,
    MAX_REQUEST_BYTES,
    MAX_TOOLS,
    check_size,
)
from voxmesh.errors import InvalidInput
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Media, Message, Options, Part, ToolCall
from voxmesh_services.gateway.api.bodies import (
    AllowedTools,
    Body,
    ContentPart,
    Function,
    IgnoredHints,
    Int32,
    JsonSchema,
    ReasoningConfig,
    Seed,
    ThinkerBody,
    ToolMode,
    TopLogprobs,
    as_parts,
    json_format,
    tool_options,
)
from voxmesh_services.gateway.api.fetch import MediaFetcher
from voxmesh_services.gateway.api.responses.store import ResponseStore

LOGPROBS = "message.output_text.logprobs"
MAX_REFERENCED_BYTES = 4 * MAX_PROMPT_CHARACTERS


class EchoedPart(ContentPart):
    """Clients send our output back with keys of their own."""

    model_config = ConfigDict(extra="ignore")


class OutputText(EchoedPart):
    type: Literal["output_text", "refusal"]
    text: str = ""
    refusal: str = ""

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        return Part(text=self.text or self.refusal)


class InputText(ContentPart):
    type: Literal["input_text", "text"]
    text: str

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        return Part(text=self.text)


class InputImage(ContentPart):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        return Part(media=Media(kind="image", file=await fetcher.read("image_url", self.image_url), detail=self.detail))


Parts = list[Annotated[InputText | InputImage | OutputText, Field(discriminator="type")]]
Content = Annotated[Parts, BeforeValidator(as_parts, json_schema_input_type=str | Parts)]


class MessageItem(EchoedPart):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(EchoedPart):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(EchoedPart):
    type: Literal["function_call_output"]
    call_id: str
    content: Content = Field(alias="output")


class ReasoningItem(EchoedPart):
    """The model does not see its earlier reasoning."""

    type: Literal["reasoning"]


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


def _as_items(items: Any) -> Any:
    if isinstance(items, str):
        return [{"type": "message", "role": "user", "content": items}]
    return list(map(_with_type, items)) if isinstance(items, list) else items


Item = Annotated[MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference, Field(discriminator="type")]


class InputItems(Body):
    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []

    async def append_to(self, messages: list[Message], fetcher: MediaFetcher, store: ResponseStore) -> None:
        check_size("the input", len(self.input), MAX_MESSAGES, "items")
        num_media = sum(isinstance(part, InputImage) for item in self.input for part in getattr(item, "content", ()))
        check_size("the prompt", num_media, MAX_MEDIA_ITEMS, "media items")  # before any is fetched
        references = (item for item in self.input if isinstance(item, ItemReference))
        referenced_bytes = sum(len(store.get_item(item.id)) for item in references)
        check_size("the text of the referenced items", referenced_bytes, MAX_REFERENCED_BYTES, "bytes")
        for item in self.input:
            if isinstance(item, ItemReference):
                [item] = InputItems.model_validate({"input": [json.loads(store.get_item(item.id))]}).input
            if isinstance(item, CallItem):
                call = ToolCall(id=item.call_id, name=item.name, arguments=item.arguments)
                append_message(messages, Message(role="assistant", tool_calls=[call]))
            elif isinstance(item, CallOutputItem):
                parts = [await part.to_part(fetcher) for part in item.content]
                messages.append(Message(role="tool", parts=parts, tool_call_id=item.call_id))
            elif isinstance(item, MessageItem):
                parts = [await part.to_part(fetcher) for part in item.content]
                messages.append(Message(role="system" if item.role == "developer" else item.role, parts=parts))


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextConfig(Body):
    format: TextFormat = TextFormat()
    verbosity: str | None = None


class AllowedFunctions(AllowedTools[Function]):
    type: Literal["allowed_tools"]


class ResponseBody(InputItems, ThinkerBody, IgnoredHints):
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Int32 | None = None
    text: TextConfig = TextConfig()
    tools: list[Function] = []
    tool_choice: ToolMode | Function | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []  # only LOGPROBS counts; other values name data that no response here has
    top_logprobs: TopLogprobs = 0
    background: Literal[False] = False
    reasoning: ReasoningConfig = ReasoningConfig()
    # These hints are accepted and ignored.
    max_tool_calls: int | None = None  # it counts only built-in tools
    stream_options: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    # These are extensions of voxmesh.
    seed: Seed | None = None
    timeout_seconds: float | None = None

    @model_validator(mode="after")
    def _check_echoed_fields(self) -> Self:
        """A response repeats and stores these, even those that the thinker is not given."""
        check_size("tools", len(self.tools), MAX_TOOLS, "tools")
        for name in self.model_fields_set & {"tools", "tool_choice", "text", "metadata"}:
            text = self.model_dump_json(include={name}, exclude_unset=True)
            check_size(name, len(text), MAX_PROMPT_CHARACTERS, "characters")
        return self

    async def to_conversation(self, fetcher: MediaFetcher, store: ResponseStore) -> list[Message]:
        messages = store.get(self.previous_response_id).messages if self.previous_response_id else []
        await self.append_to(messages, fetcher, store)
        if not messages:
            raise InvalidInput("input must not be empty")
        check_size("the conversation", sum(message.ByteSize() for message in messages), MAX_REQUEST_BYTES, "bytes")
        return messages

    def to_request(self, conversation: Sequence[Message]) -> ChatRequest:
        options = Options(
            max_tokens=self.max_output_tokens,
            json_format=json_format(self.text.format.type, self.text.format),
            logprobs=self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None,
            seed=self.seed,
            timeout_seconds=self.timeout_seconds,
            reasoning_effort=self.reasoning.effort or "",
            user=self.user,
            batch=not self.stream,
            **self.thinker_options(),
            **tool_options(self.tools, self.tool_choice, self.parallel_tool_calls),
        )
        system = [Message(role="system", parts=[Part(text=self.instructions)])] if self.instructions else []
        return ChatRequest(messages=[*system, *conversation], options=options, text_only=True)

    def echo(self) -> dict[str, Any]:
        """Return the fields that a response repeats."""
        names = "instructions previous_response_id max_output_tokens temperature top_p metadata parallel_tool_calls"
        fields = self.model_dump(include={*names.split(), "store", "top_logprobs", "tools"})
        given = json.loads(self.model_dump_json(include={"text", "tool_choice"}, exclude_unset=True, by_alias=True))
        if self.text.format.type == "json_schema":
            given["text"]["format"]["name"] = self.text.format.name
        return fields | {"text": {"format": {"type": "text"}}, "tool_choice": "auto"} | given
