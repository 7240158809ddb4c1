"""Clients of the gateway's gRPC API. A failed call raises a subclass of `MeshError`."""

import asyncio
import io
import os
import wave
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

import grpc

from voxmesh import errors
from voxmesh.core.limits import MAX_RECORDING_BYTES, OUTPUT_RATE, check_size
from voxmesh.v1.gateway_pb2 import (
    ChatRequest,
    MeshStatus,
    Reply,
    SpeakRequest,
    StatusRequest,
    TranscribeRequest,
    Transcription,
    UploadRequest,
)
from voxmesh.v1.gateway_pb2_grpc import GatewayStub
from voxmesh.v1.live_pb2 import LiveEvent, LiveRequest, LiveSettings
from voxmesh.v1.types_pb2 import Event, Hearing, Media, Message, Options, Part, Sampling

DEFAULT_ADDRESS = "127.0.0.1:50051"
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
UPLOAD_PIECE_BYTES = 2**20
LATE_STATUS_SECONDS = 0.02

File = bytes | str | os.PathLike[str]
Tls = bool | str | os.PathLike[str]
LiveInput = bytes | LiveRequest
Conversation = str | Sequence[Message | Mapping[str, str]]


def save_wav(path: str | os.PathLike[str], pcm: bytes) -> None:
    """Write the audio of a reply to a WAV file."""
    with open(path, "wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1, 2, OUTPUT_RATE, 0, "NONE", ""))
        file.writeframes(pcm)


def make_options(**options: Any) -> Options:
    """The fields of `Options`, with those of the thinker's `Sampling` given directly."""
    sampling = {name: options.pop(name) for name in Sampling.DESCRIPTOR.fields_by_name if name in options}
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
    for turn in [{"role": "user", "content": messages}] if isinstance(messages, str) else messages:
        if isinstance(turn, Message):
            request.messages.append(turn)
        else:
            request.messages.add(role=turn["role"], parts=[Part(text=turn["content"])] if turn["content"] else [])
    for kind, file in (
        ("video_with_audio" if use_audio_in_video else "video", video),
        ("image", image),
        ("audio", audio),
    ):
        if file is not None:
            if not request.messages or request.messages[-1].role != "user":
                request.messages.add(role="user")
            data = file if isinstance(file, bytes) else Path(file).read_bytes()
            request.messages[-1].parts.insert(0, Part(media=Media(kind=kind, file=data)))
    return request


def join_transcription(parts: Sequence[Transcription]) -> Transcription:
    """The whole, from all the parts that `transcribe_stream` gave."""
    whole = Transcription()
    whole.CopyFrom(parts[-1])
    whole.text = "".join(part.text for part in parts)
    del whole.segments[:]
    whole.segments.extend(segment for part in parts for segment in part.segments)
    return whole


def _transcribe_request(timestamps: str = "segment", **options: Any) -> TranscribeRequest:
    hearing = {name: options.pop(name) for name in Hearing.DESCRIPTOR.fields_by_name if name in options}
    if isinstance(hearing.get("keywords"), str):
        hearing["keywords"] = [hearing["keywords"]]
    return TranscribeRequest(options=Options(hearing=Hearing(timestamps=timestamps, **hearing), **options))


def _open_recording(file: File) -> IO[bytes]:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    check_size("the file", Path(file).stat().st_size, MAX_RECORDING_BYTES, "bytes")
    return open(file, "rb")


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    """A refused call closes the file while gRPC may still be reading it."""
    with suppress(ValueError):
        while piece := file.read(UPLOAD_PIECE_BYTES):
            yield piece


def _connect(flavour: Any, address: str, api_key: str, tls: Tls) -> tuple[Any, Any]:
    if tls:
        credentials = grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
        channel = flavour.secure_channel(address, credentials, CHANNEL_OPTIONS)
    else:
        channel = flavour.insecure_channel(address, CHANNEL_OPTIONS)
    metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
    calls = vars(GatewayStub(channel))
    return channel, SimpleNamespace(**{name: partial(call, metadata=metadata) for name, call in calls.items()})


def _live_settings(**arguments: Any) -> LiveRequest:
    own = {name: arguments.pop(name) for name in LiveSettings.DESCRIPTOR.fields_by_name if name in arguments}
    return LiveRequest(settings=LiveSettings(**{"options": make_options(**arguments), **own}))


def _wrapped(kind: Any, field: str, value: Any) -> Any:
    return value if isinstance(value, kind) else kind(**{field: value})


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        translated = errors.from_code(error.code().name, error.details() or "")
        trailers: Any = error.trailing_metadata() or ()
        for name, value in trailers:
            if name == errors.REASON_TRAILER:
                translated.reason = errors.Reason.__members__.get(str(value), errors.Reason.UNSPECIFIED)
        raise translated from None


def _result_of_ready(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("the call is done, so its status needs no wait")


@asynccontextmanager
async def _translated_async(call: Any) -> AsyncIterator[None]:
    """If a refusal crosses one of our writes, grpc.aio sets INTERNAL too, just before or after the true status.

    So each status is noted at the moment that it is set.
    """
    refusals = []

    def note_status(done: Any) -> None:
        code, trailers, details = map(_result_of_ready, (done.code(), done.trailing_metadata(), done.details()))
        if code not in (grpc.StatusCode.OK, grpc.StatusCode.INTERNAL):
            refusals.append(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details))

    call.add_done_callback(note_status)
    with _translated():
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INTERNAL:
                await asyncio.sleep(LATE_STATUS_SECONDS)
            raise refusals[0] if refusals else error from None


class Client:
    """Closing one of its iterators early cancels that request in every stage.

    `tls` is True to trust the usual authorities, or the PEM file of one of your own.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str = "", tls: Tls = False) -> None:
        self._channel, self._stub = _connect(grpc, address, api_key, tls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def chat(self, messages: Conversation = (), **arguments: Any) -> Iterator[Event]:
        """Stream a reply. The arguments are those of `make_request`."""
        return self._events(self._stub.Chat(make_request(messages, **arguments)))

    def upload(self, pieces: Iterable[bytes], messages: Conversation = (), **arguments: Any) -> Reply:
        """Send an audio file piece by piece, and wait for the whole reply."""
        first = UploadRequest(chat=make_request(messages, **arguments))

        def requests() -> Iterator[UploadRequest]:
            yield first
            yield from (UploadRequest(audio=piece) for piece in pieces)

        with _translated():
            return self._stub.Upload(requests())

    def speak(self, text: str | Iterable[str], **options: Any) -> Iterator[Event]:
        """Stream speech for a text, which may itself still be arriving."""
        first = SpeakRequest(options=make_options(**options))

        def requests() -> Iterator[SpeakRequest]:
            yield first
            yield from (SpeakRequest(text=piece) for piece in ([text] if isinstance(text, str) else text))

        return self._events(self._stub.Speak(requests()))

    def transcribe(self, file: File, **options: Any) -> Transcription:
        """The transcript of an audio or video file, given as bytes or a path.

        `options` holds fields of `Hearing` and of `Options`, such as `language`. `timestamps` is "segment" by default.
        """
        return join_transcription(list(self.transcribe_stream(file, **options)))

    def transcribe_stream(self, file: File, **options: Any) -> Iterator[Transcription]:
        """The same in parts, each as soon as it is heard."""
        first = _transcribe_request(**options)
        with _open_recording(file) as opened:
            requests = (TranscribeRequest(audio=piece) for piece in _pieces(opened))
            yield from self._events(self._stub.Transcribe(chain([first], requests)))

    def converse(self, inputs: Iterable[LiveInput], **settings: Any) -> Iterator[LiveEvent]:
        """Talk live. An input is a piece of 16-bit PCM or a `LiveRequest`; the last reply follows the last input.

        `settings` holds fields of `LiveSettings` and of `Options`.
        """
        requests = (_wrapped(LiveRequest, "audio", own) for own in inputs)
        return self._events(self._stub.Converse(chain([_live_settings(**settings)], requests)))

    def status(self, timeout: float = 10) -> MeshStatus:
        with _translated():
            return self._stub.Status(StatusRequest(), timeout=timeout)

    def _events(self, call: Any) -> Iterator[Any]:
        try:
            with _translated():
                yield from call
        finally:
            call.cancel()


class AsyncClient:
    """`Client` for asyncio. Streamed input may be a plain or an async iterable."""

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str = "", tls: Tls = False) -> None:
        self._channel, self._stub = _connect(grpc.aio, address, api_key, tls)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(None)

    def chat(self, messages: Conversation = (), **arguments: Any) -> AsyncIterator[Event]:
        return self._events(self._stub.Chat(make_request(messages, **arguments)))

    async def upload(
        self, pieces: Iterable[bytes] | AsyncIterable[bytes], messages: Conversation = (), **arguments: Any
    ) -> Reply:
        first = UploadRequest(chat=make_request(messages, **arguments))
        call = self._stub.Upload(_requests(first, "audio", pieces))
        async with _translated_async(call):
            return await call

    def speak(self, text: str | Iterable[str] | AsyncIterable[str], **options: Any) -> AsyncIterator[Event]:
        first = SpeakRequest(options=make_options(**options))
        return self._events(self._stub.Speak(_requests(first, "text", [text] if isinstance(text, str) else text)))

    async def transcribe(self, file: File, **options: Any) -> Transcription:
        return join_transcription([part async for part in self.transcribe_stream(file, **options)])

    async def transcribe_stream(self, file: File, **options: Any) -> AsyncIterator[Transcription]:
        first = _transcribe_request(**options)
        with _open_recording(file) as opened:
            call = self._stub.Transcribe(_requests(first, "audio", _pieces(opened)))
            async with aclosing(self._events(call)) as parts:
                async for part in parts:
                    yield part

    def converse(
        self, inputs: Iterable[LiveInput] | AsyncIterable[LiveInput], **settings: Any
    ) -> AsyncIterator[LiveEvent]:
        return self._events(self._stub.Converse(_requests(_live_settings(**settings), "audio", inputs)))

    async def status(self, timeout: float = 10) -> MeshStatus:
        with _translated():
            return await self._stub.Status(StatusRequest(), timeout=timeout)

    async def _events(self, call: Any) -> AsyncGenerator[Any, None]:
        try:
            async with _translated_async(call):
                async for event in call:
                    yield event
        finally:
            call.cancel()


async def _requests(first: Any, field: str, values: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    yield first
    if isinstance(values, AsyncIterable):
        async for value in values:
            yield _wrapped(type(first), field, value)
    else:
        for value in values:
            yield _wrapped(type(first), field, value)
