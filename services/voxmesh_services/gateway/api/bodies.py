"""What OpenAI's HTTP and Realtime requests share. An option that no class names is refused."""

import asyncio
import json
from collections.abc import Sequence
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)

from voxmesh.core.limits import MAX_RATE, MAX_TOP_LOGPROBS, MIN_RATE, check_json_values
from voxmesh.errors import InvalidInput
from voxmesh.v1 import types_pb2
from voxmesh.v1.types_pb2 import JsonFormat, Sampling, Tool, VoiceSample
from voxmesh_services.gateway.api.fetch import decode_base64

T = TypeVar("T")
Json = dict[str, Any]
LARGE_BYTES = 2**18
LARGE_COMMAS = 2048


def _voice(voice: Any) -> Any:
    return voice.get("id") if isinstance(voice, dict) else voice


def _base64_audio(text: Any) -> Any:
    return decode_base64("clone.audio", text.rpartition(";base64,")[2]) if isinstance(text, str) else text


Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Voice = Annotated[str, BeforeValidator(_voice, json_schema_input_type=str | dict[str, str])]
SampleRate = Annotated[int, Field(ge=MIN_RATE, le=MAX_RATE)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Language = Annotated[str, AfterValidator(lambda tag: tag.partition("-")[0].lower())]  # en-US is en


def _fail_fast(schema: Any) -> Any:
    """Make each list and map of a pydantic schema stop at its first bad item, since each error costs a kilobyte."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        _fail_fast(list(schema.values()))
    elif isinstance(schema, list):
        for child in schema:
            _fail_fast(child)
    return schema


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> Any:
        return _fail_fast(handler(source))

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls, body: bytes | str) -> Self:
        """All JSON from a client is parsed here."""
        check_json_values("the request", body.encode() if isinstance(body, str) else body)
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            deepest = max(problems, key=lambda details: len(details["loc"]))
            problem = "this option is not supported" if deepest["type"] == "extra_forbidden" else deepest["msg"]
            field = ".".join(str(step) for step in deepest["loc"] if "[" not in str(step)) or "the body"
            raise InvalidInput(f"{field:.200}: {problem:.400}") from None

    @classmethod
    async def parse_async(cls, body: bytes | str) -> Self:
        """A large body is parsed on a thread, so that it does not stall the event loop."""
        body = body.encode() if isinstance(body, str) else body
        is_large = len(body) > LARGE_BYTES or (len(body) > 2 * LARGE_COMMAS and body.count(b",") > LARGE_COMMAS)
        return await asyncio.to_thread(cls.parse, body) if is_large else cls.parse(body)


class SamplingBody(Body):
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    def to_sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in SamplingBody.model_fields})


class ThinkerBody(SamplingBody):
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    # These extensions are shared with other open servers.
    min_p: float | None = None
    ignore_eos: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def thinker_options(self) -> dict[str, Any]:
        """Return keyword arguments for `Options`."""
        return {
            "thinker": Sampling(**{name: getattr(self, name) for name in Sampling.DESCRIPTOR.fields_by_name}),
            "ignore_eos": self.ignore_eos,
            "chat_template_kwargs": json.dumps(self.chat_template_kwargs) if self.chat_template_kwargs else "",
        }


class ReasoningConfig(Body):
    """Its other keys, such as `summary`, are hints."""

    model_config = ConfigDict(extra="allow")

    effort: str | None = None


class IgnoredHints(Body):
    """These fields are accepted and ignored, since ignoring them cannot make a reply wrong."""

    user: str = ""  # a chat or a response sends it on to a server at --thinker-url
    safety_identifier: str = ""
    metadata: dict[str, str] = {}
    service_tier: str = "auto"
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}


class ContentPart(Body):
    """Its fields are hints: prefixes are reused without being marked."""

    prompt_cache_breakpoint: dict[str, Any] = {}
    cache_control: dict[str, Any] = {}


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class JsonSchema(Body):
    name: str = "reply"
    description: str = ""
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


def json_format(kind: str, requested: JsonSchema) -> JsonFormat | None:
    if kind == "text":
        return None
    schema = {"description": requested.description} | requested.schema_ if requested.description else requested.schema_
    return JsonFormat(schema=json.dumps(schema), strict=requested.strict)


class TalkerBody(SamplingBody):
    max_frames: Int32 | None = None


class CloneBody(Body):
    """A recording in whose voice to speak."""

    audio: Annotated[bytes, BeforeValidator(_base64_audio, json_schema_input_type=str)]
    transcript: str = ""
    transcribe: bool = False

    def to_sample(self) -> VoiceSample:
        return VoiceSample(audio=self.audio, transcript=self.transcript, transcribe=self.transcribe)


class Extensions(Body):
    """Every request that can speak takes these extensions."""

    seed: Seed | None = None
    talker: TalkerBody = TalkerBody()
    text_format: Literal["markdown", "plain"] = "markdown"
    timeout_seconds: float | None = None

    def extensions(self) -> dict[str, Any]:
        talker = {"talker": self.talker.to_sampling(), "max_frames": self.talker.max_frames}
        return {"seed": self.seed, "text_format": self.text_format, "timeout_seconds": self.timeout_seconds, **talker}


class TranscriptionConfig(Body):
    model: str = ""
    language: Language = ""
    languages: list[Language] = []  # with several, the language is detected among them
    prompt: str = ""
    keywords: list[str] = []
    delay: str | None = None  # an ignored hint

    def to_hearing(self) -> types_pb2.Hearing:
        return types_pb2.Hearing(prompt=self.prompt, keywords=self.keywords, languages=self.languages)

    @property
    def spoken_language(self) -> str:
        return self.language or (self.languages[0] if len(self.languages) == 1 else "")


class Function(Body):
    type: Literal["function"] = "function"
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    # These hints are accepted and ignored.
    output_schema: dict[str, Any] | None = None
    defer_loading: bool = False

    def to_tool(self) -> Tool:
        parameters = json.dumps(self.parameters)
        return Tool(name=self.name, description=self.description, parameters=parameters, strict=self.strict)


ToolMode = Literal["none", "auto", "required"]


class AllowedTools(Body, Generic[T]):
    mode: Literal["auto", "required"] = "auto"
    tools: list[T]


def tool_options(
    functions: Sequence[Function], choice: ToolMode | Function | AllowedTools[Function], parallel: bool
) -> dict[str, Any]:
    """Return keyword arguments for `Options`."""
    if isinstance(choice, AllowedTools):
        allowed = {function.name for function in choice.tools}
        if allowed - {function.name for function in functions}:
            raise InvalidInput("tool_choice allows a tool that is not among the tools")
        functions = [function for function in functions if function.name in allowed]
        choice = choice.mode
    tools = [function.to_tool() for function in functions]
    named = choice.name if isinstance(choice, Function) else ""
    return {
        "tools": [] if choice == "none" else tools,
        "tool_required": choice == "required",
        "required_tool": named,
        "single_tool_call": bool(named) or not parallel,
    }
