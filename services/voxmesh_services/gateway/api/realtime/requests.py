"""The client's events of OpenAI's Realtime protocol, and their translation to ours."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic_core import from_json

from voxmesh.core.limits import MAX_HISTORY_ITEMS, MAX_PROMPT_CHARACTERS, OUTPUT_RATE, check_size
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.media.formats import Format, decode_g711, make_encoder, rate_of
from voxmesh.v1.live_pb2 import Item, LiveSettings, TurnDetection
from voxmesh.v1.types_pb2 import Media, Message, Options, Part, ToolCall
from voxmesh_services.gateway.api.bodies import (
    LARGE_BYTES,
    Body,
    Extensions,
    Function,
    Int32,
    ReasoningConfig,
    ThinkerBody,
    ToolMode,
    TranscriptionConfig,
    Voice,
    tool_options,
)
from voxmesh_services.gateway.api.fetch import MediaFetcher, decode_base64
from voxmesh_services.gateway.live.history import new_id

MAX_SESSION_CHARACTERS = 3 * MAX_PROMPT_CHARACTERS  # the instructions, the tools, and as much for the rest
CLEARED_BY_NULL = ("turn_detection", "transcription", "noise_reduction", "include", "tracing", "reasoning")


class AudioFormat(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Int32 | None = None

    @property
    def name(self) -> Format:
        return "pcm" if self.type == "audio/pcm" else "pcmu" if self.type == "audio/pcmu" else "pcma"

    @property
    def samples_per_second(self) -> int:
        return rate_of(self.name, self.rate)

    def decode(self, what: str, text: str) -> bytes:
        data = decode_base64(what, text)
        return data if self.type == "audio/pcm" else decode_g711(self.name, data)


class TurnDetectionConfig(Body):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    create_response: bool = True
    interrupt_response: bool = True
    threshold: float = 0.5
    prefix_padding_ms: Int32 = 300
    silence_duration_ms: Int32 = 500
    idle_timeout_ms: Int32 | None = None
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"

    def to_rules(self, responds: bool) -> TurnDetection:
        return TurnDetection(
            threshold=self.threshold,
            prefix_padding_ms=self.prefix_padding_ms,
            silence_duration_ms=None if self.type == "semantic_vad" else self.silence_duration_ms,
            eagerness="" if self.eagerness == "auto" else self.eagerness,
            idle_timeout_ms=self.idle_timeout_ms,
            manual_reply=not (self.create_response and responds),
            uninterrupted=not self.interrupt_response,
        )


class NoiseReduction(Body):
    type: Literal["near_field", "far_field"] = "near_field"


class AudioInput(Body):
    format: AudioFormat = AudioFormat(rate=OUTPUT_RATE)
    noise_reduction: NoiseReduction | None = None
    transcription: TranscriptionConfig | None = None
    turn_detection: TurnDetectionConfig | None = None


class AudioOutput(Body):
    format: AudioFormat = AudioFormat(rate=OUTPUT_RATE)
    voice: Voice = ""
    speed: float = 1.0
    instructions: str = ""  # how to speak


class Audio(Body):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class RetentionRatio(Body):
    """This is an ignored hint: half of the history is always kept."""

    type: Literal["retention_ratio"]
    retention_ratio: float
    token_limits: dict[str, int | None] | None = None


class Session(ThinkerBody, Extensions):
    type: Literal["realtime", "transcription"] = "realtime"
    id: str = ""
    object: str = "realtime.session"
    model: str = ""
    instructions: str = ""
    output_modalities: Annotated[list[Literal["text", "audio"]], Field(min_length=1)] = ["audio"]
    audio: Audio = Audio()
    tools: list[Function] = []
    tool_choice: ToolMode | Function = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Int32 | Literal["inf"] = "inf"
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    include: list[Literal["item.input_audio_transcription.logprobs"]] = []
    timeline: bool = False
    reasoning: ReasoningConfig | None = None
    tracing: Literal["auto"] | dict[str, Any] | None = None  # hooks get its metadata
    expires_at: int | None = None  # accepted and ignored

    def _metadata(self) -> dict[str, str]:
        metadata = self.tracing.get("metadata") if isinstance(self.tracing, dict) else None
        fields = metadata.items() if isinstance(metadata, dict) else ()
        return {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields}

    def updated(self, changes: dict[str, Any]) -> "Session":
        text = json.dumps(_merged(self.model_dump(), changes), ensure_ascii=False)
        check_size("the session", len(text), MAX_SESSION_CHARACTERS, "characters")
        return Session.parse(text)

    def to_settings(self) -> LiveSettings:
        audio_in = self.audio.input
        audio_out = self.audio.output
        options = Options(
            max_tokens=None if self.max_output_tokens == "inf" else self.max_output_tokens,
            voice=audio_out.voice,
            speed=audio_out.speed,
            instructions=audio_out.instructions,
            sample_rate=audio_out.format.samples_per_second,
            language=audio_in.transcription.spoken_language if audio_in.transcription else "",
            hearing=audio_in.transcription.to_hearing() if audio_in.transcription else None,
            timeline=self.timeline,
            reasoning_effort=(self.reasoning and self.reasoning.effort) or "",
            **tool_options(self.tools, self.tool_choice, self.parallel_tool_calls),
            **self.thinker_options(),
            **self.extensions(),
        )
        if self.include:
            options.hearing.logprobs = True
        responds = self.type == "realtime"
        return LiveSettings(
            instructions=self.instructions,
            metadata=self._metadata(),
            options=options,
            text_only="audio" not in self.output_modalities or not responds,
            keep_history=self.truncation == "disabled",
            input_rate=audio_in.format.samples_per_second,
            noise_reduction=audio_in.noise_reduction.type if audio_in.noise_reduction else "",
            transcribe=audio_in.transcription is not None or not responds,
            turn_detection=audio_in.turn_detection.to_rules(responds)
            if audio_in.turn_detection
            else TurnDetection(off=True),
        )


def _merged(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(old)
    for name, value in changes.items():
        if name in ("audio", "input", "output") and isinstance(value, dict) and name in old:
            merged[name] = _merged(old[name], value)
        elif value is not None or name in CLEARED_BY_NULL:
            merged[name] = value
    return merged


class Content(Body):
    type: Literal["input_text", "output_text", "input_audio", "output_audio", "input_image", "input_file"]
    text: str = ""
    transcript: str = ""
    audio: str = ""
    image_url: str = ""
    detail: str = "auto"
    file_url: str = ""  # an extension, with `kind`: a whole file in any format
    kind: Literal["audio", "image", "video", "video_with_audio"] = "audio"

    async def to_part(self, audio_format: AudioFormat, fetcher: MediaFetcher) -> Part:
        if self.type == "input_audio" and self.audio:
            wav = make_encoder("wav", audio_format.samples_per_second)
            return Part(media=Media(kind="audio", file=wav.encode(audio_format.decode("audio", self.audio), last=True)))
        if self.type == "input_image":
            return Part(
                media=Media(kind="image", file=await fetcher.read("image_url", self.image_url), detail=self.detail)
            )
        if self.type == "input_file":
            return Part(
                media=Media(kind=self.kind, file=await fetcher.read("file_url", self.file_url), detail=self.detail)
            )
        return Part(text=self.text or self.transcript)


class ItemBody(Body):
    type: Literal["message", "function_call", "function_call_output", "item_reference"] = "message"
    id: str = ""
    object: str = "realtime.item"
    status: str = "completed"
    role: Literal["system", "user", "assistant"] = "user"
    content: Annotated[list[Content], Field(max_length=32)] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str = ""

    async def to_item(self, audio_format: AudioFormat, fetcher: MediaFetcher) -> Item:
        if self.type == "item_reference":
            return Item(id=self.id)
        if self.type == "function_call":
            if not self.name:
                raise InvalidInput("item.name: a function call needs one")
            call = ToolCall(id=self.call_id or new_id("call"), name=self.name, arguments=self.arguments)
            return Item(id=self.id, message=Message(role="assistant", tool_calls=[call]))
        if self.type == "function_call_output":
            return Item(
                id=self.id, message=Message(role="tool", parts=[Part(text=self.output)], tool_call_id=self.call_id)
            )
        parts = [await content.to_part(audio_format, fetcher) for content in self.content]
        return Item(id=self.id, message=Message(role=self.role, parts=parts))


class ResponseConfig(Body):
    """Its other fields are those of `Session`, for this response alone."""

    model_config = ConfigDict(extra="allow")
    conversation: Literal["auto", "none"] = "auto"
    input: Annotated[list[ItemBody], Field(max_length=MAX_HISTORY_ITEMS)] | None = None
    metadata: dict[str, Any] | None = None
    # These are extensions of voxmesh.
    say: str | None = None
    interruptible: bool = True


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=10, le=7200)] = 600


class ClientSecretBody(Body):
    expires_after: Expiry = Expiry()
    session: dict[str, Any] = {}  # changes to `Session`
    unlocked: list[str] = []  # an extension: the settings that the secret's holder may read and change


class EventEnvelope(Body):
    model_config = ConfigDict(extra="ignore")
    event_id: str | None = None


async def event_id_of(text: bytes | str) -> str | None:
    """Find the id of an event that may be invalid, so that its error can name it."""
    try:
        return (await EventEnvelope.parse_async(text)).event_id
    except (InvalidInput, TooLarge):
        return None


def appended_audio(text: bytes | str) -> str | None:
    """Return the audio of a plain `input_audio_buffer.append`, or None for whatever needs `ClientEvent`.

    A microphone sends fifty a second, and this takes a fraction of pydantic's time.
    """
    if len(text) > LARGE_BYTES:
        return None
    try:
        event = from_json(text, cache_strings="keys")
    except ValueError:
        return None
    if not (isinstance(event, dict) and event.get("type") == "input_audio_buffer.append"):
        return None
    audio = event.get("audio")
    is_plain = len(event) == 2 or (len(event) == 3 and isinstance(event.get("event_id"), str))
    return audio if is_plain and isinstance(audio, str) else None


class ClientEvent(Body):
    type: str
    event_id: str | None = None
    session: dict[str, Any] | None = None
    audio: str | None = None
    item: ItemBody | None = None
    previous_item_id: str | None = None
    item_id: str | None = None
    content_index: int = 0
    audio_end_ms: Int32 | None = None
    response: ResponseConfig | None = None
    response_id: str | None = None

    def require(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise InvalidInput(f"{self.type} needs {name}")
        return value
