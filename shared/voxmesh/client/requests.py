"""The request messages of each call, built from a client's arguments."""

import io
import os
from collections.abc import (
    AsyncIterable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from voxmesh.client.resumption import LiveResumption, ReplyResumption, Resumption
from voxmesh.core.limits import MAX_RECORDING_BYTES, check_size, check_voice_sample_bytes
from voxmesh.v1.gateway_pb2 import (
    ChatRequest,
    SpeakRequest,
    StatusRequest,
    TranscribeRequest,
    UploadRequest,
)
from voxmesh.v1.live_pb2 import LiveRequest, LiveSettings
from voxmesh.v1.types_pb2 import Hearing, Media, Message, Options, Part, Sampling, VoiceSample

UPLOAD_CHUNK_BYTES = 2**20

File = bytes | str | os.PathLike[str]
LiveInput = bytes | LiveRequest
Conversation = str | Sequence[Message | Mapping[str, str]]


class Rpc(NamedTuple):
    """One call of the gateway's service: its method, its first message, and the messages that follow that."""

    method: str
    first: Any
    inputs: Any = ()
    resumption: type[Resumption] = Resumption
    timeout_seconds: float | None = None

    @property
    def streams_requests(self) -> bool:
        return self.method not in ("Chat", "Status")

    @property
    def streams_responses(self) -> bool:
        return self.method not in ("Upload", "Status")


def _pop_fields(message_type: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments that are fields of a message type, and return them."""
    return {name: arguments.pop(name) for name in message_type.DESCRIPTOR.fields_by_name if name in arguments}


def _read_file(file: File) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()


def _voice_sample(clone: File | Mapping[str, Any] | VoiceSample) -> VoiceSample:
    if isinstance(clone, VoiceSample):
        return clone
    fields: dict[str, Any] = dict(clone) if isinstance(clone, Mapping) else {"audio": clone}
    audio = fields.pop("audio")
    check_voice_sample_bytes(len(audio) if isinstance(audio, bytes) else Path(audio).stat().st_size)
    return VoiceSample(audio=_read_file(audio), **fields)


def make_options(**options: Any) -> Options:
    """The fields of `Options`, with those of the thinker's `Sampling` given directly.

    `clone` is a file, as bytes or a path, or a dictionary with that as `audio`, and `transcript` or `transcribe`.
    """
    if options.get("clone") is not None:
        options["clone"] = _voice_sample(options["clone"])
    sampling = _pop_fields(Sampling, options)
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    return Options(**{"thinker": Sampling(**sampling), **options})


def make_request(
    messages: Conversation = (),
    *,
    audio: File | None = None,
    image: File | None = None,
    video: File | None = None,
    use_audio_in_video: bool = False,
    text_only: bool = False,
    **options: Any,
) -> ChatRequest:
    """`messages` is the user's text, or a list of `Message`s or of {"role", "content"} dictionaries.

    `audio`, `image` and `video` are files, as bytes or paths. They join the last user turn.
    """
    request = ChatRequest(options=make_options(**options), text_only=text_only)
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    for turn in messages:
        if isinstance(turn, Message):
            request.messages.append(turn)
        else:
            request.messages.add(role=turn["role"], parts=[Part(text=turn["content"])] if turn["content"] else [])
    video_kind = "video_with_audio" if use_audio_in_video else "video"
    for kind, file in ((video_kind, video), ("image", image), ("audio", audio)):
        if file is not None:
            if not request.messages or request.messages[-1].role != "user":
                request.messages.add(role="user")
            request.messages[-1].parts.insert(0, Part(media=Media(kind=kind, file=_read_file(file))))
    return request


def open_recording(file: File) -> IO[bytes]:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    check_size("the file", Path(file).stat().st_size, MAX_RECORDING_BYTES, "bytes")
    return open(file, "rb")


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with suppress(ValueError):  # a refused call closes the file while gRPC may still be reading it
        while chunk := file.read(UPLOAD_CHUNK_BYTES):
            yield chunk


def _as_messages(message_type: Any, field: str, values: Iterable[Any] | AsyncIterable[Any]) -> Any:
    """Put each value in that field of a message, unless it is such a message already."""

    def wrap(value: Any) -> Any:
        return value if isinstance(value, message_type) else message_type(**{field: value})

    if isinstance(values, AsyncIterable):
        return (wrap(value) async for value in values)
    return map(wrap, values)


def chat_rpc(messages: Conversation, arguments: dict[str, Any]) -> Rpc:
    return Rpc("Chat", make_request(messages, **arguments), resumption=ReplyResumption)


def upload_rpc(chunks: Any, messages: Conversation, arguments: dict[str, Any]) -> Rpc:
    first = UploadRequest(chat=make_request(messages, **arguments))
    return Rpc("Upload", first, _as_messages(UploadRequest, "audio", chunks))


def speak_rpc(text: Any, options: dict[str, Any]) -> Rpc:
    first = SpeakRequest(options=make_options(**options))
    if not isinstance(text, str):
        return Rpc("Speak", first, _as_messages(SpeakRequest, "text", text), ReplyResumption)
    first.text = text
    first.is_whole_text = True
    return Rpc("Speak", first, resumption=ReplyResumption)


def transcribe_rpc(file: IO[bytes], options: dict[str, Any]) -> Rpc:
    hearing: dict[str, Any] = {"timestamps": "segment"} | _pop_fields(Hearing, options)
    if isinstance(hearing.get("keywords"), str):
        hearing["keywords"] = [hearing["keywords"]]
    first = TranscribeRequest(options=Options(hearing=Hearing(**hearing), **options))
    return Rpc("Transcribe", first, _as_messages(TranscribeRequest, "audio", _read_chunks(file)))


def converse_rpc(inputs: Any, arguments: dict[str, Any]) -> Rpc:
    settings = _pop_fields(LiveSettings, arguments)
    first = LiveRequest(settings=LiveSettings(**{"options": make_options(**arguments), **settings}))
    return Rpc("Converse", first, _as_messages(LiveRequest, "audio", inputs), LiveResumption)


def status_rpc(timeout_seconds: float) -> Rpc:
    return Rpc("Status", StatusRequest(), timeout_seconds=timeout_seconds)
