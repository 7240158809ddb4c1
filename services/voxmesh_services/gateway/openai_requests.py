"""The bodies of OpenAI's requests, and their translation to ours. An option that is not here is refused."""

import base64
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from voxmesh.errors import InvalidInput
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.types_pb2 import Media, Message, Options, Part, Sampling, Tensor
from voxmesh_services.gateway.formats import Format

STOCK_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Voice = Annotated[str, BeforeValidator(lambda name: "" if name in STOCK_VOICES else name)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            problem = "this option is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise InvalidInput(
                f"{'.'.join(map(str, first['loc'])) or 'the body':.200}: {problem:.400}"
            ) from None


def _decode_base64(what: str, text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise InvalidInput(f"{what} is not valid base64") from None


class Url(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"

    def read(self, what: str) -> bytes:
        head, _, data = self.url.partition(";base64,")
        if not head.startswith("data:") or head == self.url:
            raise InvalidInput(f"{what} must be a base64 data: URL; the server opens no other")
        return _decode_base64(what, data)


class TextPart(Body):
    type: Literal["text"]
    text: str

    def to_part(self) -> Part:
        return Part(text=self.text)


class InputAudio(Body):
    data: str
    format: str = ""  # the file's own header decides


class AudioPart(Body):
    type: Literal["input_audio"]
    input_audio: InputAudio

    def to_part(self) -> Part:
        return Part(media=Media(kind="audio", file=_decode_base64("input_audio.data", self.input_audio.data)))


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Url

    def to_part(self) -> Part:
        return Part(media=Media(kind="image", file=self.image_url.read("image_url")))


class VideoPart(Body):
    type: Literal["video_url"]
    video_url: Url

    def to_part(self) -> Part:
        return Part(media=Media(kind="video", file=self.video_url.read("video_url")))


class Array(Body):
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]]
    data: str  # base64 of little-endian float32


class EmbeddingsPart(Body):
    type: Literal["audio_embeddings", "image_embeddings"]
    tensors: dict[str, Array]

    def to_part(self) -> Part:
        tensors = {
            name: Tensor(
                dtype="float32", shape=array.shape, data=_decode_base64(f"tensors.{name:.40}", array.data)
            )
            for name, array in self.tensors.items()
        }
        return Part(media=Media(kind=self.type, tensors=tensors))


class EarlierAudio(BaseModel):
    transcript: str  # replies are not stored, so an id alone cannot be looked up


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[
            Annotated[
                TextPart | AudioPart | ImagePart | VideoPart | EmbeddingsPart, Field(discriminator="type")
            ]
        ],
        BeforeValidator(
            lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content
        ),
    ] = []
    audio: EarlierAudio | None = None
    name: str = ""

    def to_message(self) -> Message:
        parts = [part.to_part() for part in self.content] or [
            Part(text=self.audio.transcript if self.audio else "")
        ]
        return Message(role="system" if self.role == "developer" else self.role, parts=parts)


class SamplingBody(Body):
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    def to_sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in SamplingBody.model_fields})


class Talker(SamplingBody):
    max_frames: Int32 | None = None


class AudioOutput(Body):
    voice: Voice = ""
    format: Format | None = None


class StreamOptions(Body):
    include_usage: bool = False


class ChatBody(SamplingBody):
    model: str = ""
    messages: list[ChatMessage]
    modalities: list[Literal["text", "audio"]] = ["text"]
    audio: AudioOutput = AudioOutput()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Seed | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    use_audio_in_video: bool = False
    talker: Talker = Talker()
    user: str = ""
    # Accepted at the value that changes nothing.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    store: Literal[False] = False
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0

    def to_request(self) -> ChatRequest:
        options = Options(
            seed=self.seed,
            thinker=self.to_sampling(),
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            ignore_eos=self.ignore_eos,
            voice=self.audio.voice,
            talker=self.talker.to_sampling(),
            max_frames=self.talker.max_frames,
        )
        messages = [message.to_message() for message in self.messages]
        for part in (part for message in messages for part in message.parts):
            if part.media.kind == "video" and self.use_audio_in_video:
                part.media.kind = "video_with_audio"
        return ChatRequest(messages=messages, options=options, text_only="audio" not in self.modalities)


class SpeechBody(Body):
    model: str = ""
    input: str
    voice: Voice = ""
    response_format: Format = "mp3"
    stream_format: Literal["audio"] = "audio"
    speed: Annotated[float, Field(ge=1, le=1)] = 1
    seed: Seed | None = None
    talker: Talker = Talker()

    def to_options(self) -> Options:
        return Options(
            seed=self.seed,
            voice=self.voice,
            talker=self.talker.to_sampling(),
            max_frames=self.talker.max_frames,
        )


class TranscriptionBody(Body):
    """The form's fields beside `file`."""

    model: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: Annotated[float, Field(ge=0, le=0)] = 0
