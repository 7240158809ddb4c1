"""The body of a request for a chat completion, and its translation to a `ChatRequest`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from voxmesh.core.limits import MAX_CHOICES, MAX_MEDIA_ITEMS, MAX_MESSAGES, check_size
from voxmesh.errors import InvalidInput
from voxmesh.media.formats import Format, rate_of
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Media, Message, Options, Part, Tensor, ToolCall
from voxmesh_services.gateway.api.bodies import (
    AllowedTools,
    Body,
    CloneBody,
    ContentPart,
    Extensions,
    Function,
    IgnoredHints,
    Int32,
    JsonSchema,
    SampleRate,
    ThinkerBody,
    ToolMode,
    TopLogprobs,
    Voice,
    as_parts,
    json_format,
    tool_options,
)
from voxmesh_services.gateway.api.fetch import MediaFetcher, decode_base64


class Url(Body):
    url: str
    detail: str = "auto"


class RefusalPart(ContentPart):
    type: Literal["refusal"]
    refusal: str

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        return Part(text=self.refusal)


class TextPart(ContentPart):
    type: Literal["text"]
    text: str
    annotations: list[Any] = []

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        return Part(text=self.text)


class InputAudio(Body):
    data: str
    format: str = ""  # the file's own header decides


class AudioPart(ContentPart):
    type: Literal["input_audio"]
    input_audio: InputAudio

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        return Part(media=Media(kind="audio", file=decode_base64("input_audio.data", self.input_audio.data)))


class UrlPart(ContentPart):
    type: Literal["image_url", "video_url", "audio_url"]
    image_url: Url | None = None
    video_url: Url | None = None
    audio_url: Url | None = None

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        if self.model_fields_set - ContentPart.model_fields.keys() != {"type", self.type}:
            raise InvalidInput(f"a part of type {self.type} holds {self.type} and nothing else")
        source = getattr(self, self.type)
        file = await fetcher.read(self.type, source.url)
        return Part(media=Media(kind=self.type.removesuffix("_url"), file=file, detail=source.detail))


class Array(Body):
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]]
    data: str  # base64 of little-endian float32


class EmbeddingsPart(Body):
    type: Literal["audio_embeddings", "image_embeddings"]
    tensors: dict[str, Array]

    async def to_part(self, fetcher: MediaFetcher) -> Part:
        tensors = {
            name: Tensor(dtype="float32", shape=array.shape, data=decode_base64(f"tensors.{name:.40}", array.data))
            for name, array in self.tensors.items()
        }
        return Part(media=Media(kind=self.type, tensors=tensors))


class EarlierAudio(BaseModel):
    id: str = ""
    transcript: str | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str


class EarlierCall(BaseModel):
    id: str
    function: CalledFunction


ContentParts = list[
    Annotated[TextPart | RefusalPart | AudioPart | UrlPart | EmbeddingsPart, Field(discriminator="type")]
]


class ChatMessage(ContentPart):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[ContentParts, BeforeValidator(as_parts, json_schema_input_type=str | ContentParts)] = []
    audio: EarlierAudio | None = None
    tool_calls: list[EarlierCall] = []
    tool_call_id: str = ""
    name: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_echoed_keys(cls, data: Any) -> Any:
        """Clients send replies back with keys of their own, such as `annotations` and `reasoning_content`."""
        if not isinstance(data, dict) or data.get("role") not in ("assistant", "tool"):
            return data
        return {key: value for key, value in data.items() if key in cls.model_fields or key == "function_call"}

    async def to_message(self, fetcher: MediaFetcher, transcripts: Mapping[str, str]) -> Message:
        text: str | None = self.refusal
        if self.audio and not self.content:
            text = transcripts.get(self.audio.id) if self.audio.transcript is None else self.audio.transcript
            if text is None:
                raise InvalidInput(f"audio.id {self.audio.id!r:.60} is unknown or expired; send the reply's transcript")
        return Message(
            role="system" if self.role == "developer" else self.role,
            parts=[await part.to_part(fetcher) for part in self.content] or [Part(text=text or "")],
            tool_calls=[ToolCall(id=call.id, **call.function.model_dump()) for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


class ChatTool(Body):
    type: Literal["function"]
    function: Function


class AllowedChatTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools[ChatTool]


class AudioOutput(Body):
    voice: Voice = ""
    clone: CloneBody | None = None
    instructions: str = ""  # how to speak
    format: Format | None = None
    speed: float | None = None
    sample_rate: SampleRate | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False  # a hint


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != ("json_schema" in self.model_fields_set):
            raise InvalidInput("response_format holds a json_schema if, and only if, that is its type")
        return self


class ChatBody(ThinkerBody, Extensions, IgnoredHints):
    model: str = ""
    messages: list[ChatMessage]
    modalities: list[Literal["text", "audio"]] = ["text"]
    audio: AudioOutput = AudioOutput()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    stop: str | list[str] = []
    tools: list[ChatTool] = []
    tool_choice: ToolMode | ChatTool | AllowedChatTools = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    use_audio_in_video: bool = False
    reasoning_effort: str = ""
    # These hints are accepted and ignored.
    store: bool = False
    verbosity: str = ""
    prediction: dict[str, Any] = {}

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        if self.n > 1 and "audio" in self.modalities:
            raise InvalidInput("n must be 1 for a reply with audio")
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("top_logprobs needs logprobs: true")
        return self

    @property
    def audio_format(self) -> Format:
        return self.audio.format or ("pcm16" if self.stream else "wav")

    def _tool_choice(self) -> ToolMode | Function | AllowedTools[Function]:
        choice = self.tool_choice
        if isinstance(choice, AllowedChatTools):
            functions = [tool.function for tool in choice.allowed_tools.tools]
            return AllowedTools[Function](mode=choice.allowed_tools.mode, tools=functions)
        return choice.function if isinstance(choice, ChatTool) else choice

    async def to_request(self, fetcher: MediaFetcher, transcripts: Mapping[str, str]) -> ChatRequest:
        check_size("the conversation", len(self.messages), MAX_MESSAGES, "messages")
        options = Options(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            logprobs=self.top_logprobs if self.logprobs else None,
            json_format=json_format(self.response_format.type, self.response_format.json_schema),
            voice=self.audio.voice,
            clone=self.audio.clone.to_sample() if self.audio.clone else None,
            instructions=self.audio.instructions,
            speed=self.audio.speed,
            sample_rate=rate_of(self.audio_format, self.audio.sample_rate),
            reasoning_effort=self.reasoning_effort,
            user=self.user,
            batch=not self.stream,
            **tool_options([tool.function for tool in self.tools], self._tool_choice(), self.parallel_tool_calls),
            **self.thinker_options(),
            **self.extensions(),
        )
        num_media = sum(part.type not in ("text", "refusal") for message in self.messages for part in message.content)
        check_size("the prompt", num_media, MAX_MEDIA_ITEMS, "media items")  # before any is fetched
        messages = [await message.to_message(fetcher, transcripts) for message in self.messages]
        for part in (part for message in messages for part in message.parts):
            if part.media.kind == "video" and self.use_audio_in_video:
                part.media.kind = "video_with_audio"
        return ChatRequest(messages=messages, options=options, text_only="audio" not in self.modalities)
