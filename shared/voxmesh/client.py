"""Clients of the gateway's gRPC API. A failed call raises a subclass of `MeshError`."""

import asyncio
import io
import os
import time
import wave
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import grpc

from voxmesh import errors
from voxmesh.core.limits import MAX_RECORDING_BYTES, OUTPUT_RATE, check_size
from voxmesh.failover import Addresses, Gateways, LiveResumption, ReplyResumption, Resumption, Tls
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
from voxmesh.v1.live_pb2 import LiveEvent, LiveRequest, LiveSettings
from voxmesh.v1.types_pb2 import Event, Hearing, Media, Message, Options, Part, Sampling

WHOLE_REQUESTS = ("Chat", "Status")
WHOLE_REPLIES = ("Upload", "Status")
DEFAULT_ADDRESS = "127.0.0.1:50051"
UPLOAD_PIECE_BYTES = 2**20
LATE_STATUS_SECONDS = 0.02

File = bytes | str | os.PathLike[str]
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


def _each(field: str, kind: Any, values: Iterable[Any] | AsyncIterable[Any]) -> Any:
    """The values as messages of that kind."""
    if isinstance(values, AsyncIterable):
        return (_wrapped(kind, field, value) async for value in values)
    return (_wrapped(kind, field, value) for value in values)


class Plan(NamedTuple):
    """One call of the gateway's service."""

    method: str
    first: Any
    inputs: Any = ()
    resumption: type[Resumption] = Resumption
    timeout: float | None = None


def _chat(messages: Conversation, arguments: dict[str, Any]) -> Plan:
    return Plan("Chat", make_request(messages, **arguments), (), ReplyResumption)


def _upload(pieces: Any, messages: Conversation, arguments: dict[str, Any]) -> Plan:
    return Plan(
        "Upload", UploadRequest(chat=make_request(messages, **arguments)), _each("audio", UploadRequest, pieces)
    )


def _speak(text: Any, options: dict[str, Any]) -> Plan:
    pieces = _each("text", SpeakRequest, [text] if isinstance(text, str) else text)
    return Plan("Speak", SpeakRequest(options=make_options(**options)), pieces, ReplyResumption)


def _transcribe(file: IO[bytes], options: dict[str, Any]) -> Plan:
    return Plan("Transcribe", _transcribe_request(**options), _each("audio", TranscribeRequest, _pieces(file)))


def _converse(inputs: Any, settings: dict[str, Any]) -> Plan:
    return Plan("Converse", _live_settings(**settings), _each("audio", LiveRequest, inputs), LiveResumption)


class Client:
    """Closing one of its iterators early cancels that request in every stage.

    With several addresses, a call goes on at the next gateway when one is lost. `tls` is True to trust the usual
    authorities, or the PEM file of one of your own.
    """

    def __init__(self, address: Addresses = DEFAULT_ADDRESS, api_key: str = "", tls: Tls = False) -> None:
        self._gateways = Gateways(grpc, address, api_key, tls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._gateways.channels:
            channel.close()

    def chat(self, messages: Conversation = (), **arguments: Any) -> Iterator[Event]:
        """Stream a reply. The arguments are those of `make_request`."""
        return self._run(_chat(messages, arguments))

    def upload(self, pieces: Iterable[bytes], messages: Conversation = (), **arguments: Any) -> Reply:
        """Send an audio file piece by piece, and wait for the whole reply."""
        [reply] = self._run(_upload(pieces, messages, arguments))
        return reply

    def speak(self, text: str | Iterable[str], **options: Any) -> Iterator[Event]:
        """Stream speech for a text, which may itself still be arriving."""
        return self._run(_speak(text, options))

    def transcribe(self, file: File, **options: Any) -> Transcription:
        """The transcript of an audio or video file, given as bytes or a path.

        `options` holds fields of `Hearing` and of `Options`, such as `language`. `timestamps` is "segment" by default.
        """
        return join_transcription(list(self.transcribe_stream(file, **options)))

    def transcribe_stream(self, file: File, **options: Any) -> Iterator[Transcription]:
        """The same in parts, each as soon as it is heard."""
        with _open_recording(file) as opened:
            yield from self._run(_transcribe(opened, options))

    def converse(self, inputs: Iterable[LiveInput], **settings: Any) -> Iterator[LiveEvent]:
        """Talk live. An input is a piece of 16-bit PCM or a `LiveRequest`; the last reply follows the last input.

        `settings` holds fields of `LiveSettings` and of `Options`.
        """
        return self._run(_converse(inputs, settings))

    def status(self, timeout: float = 10) -> MeshStatus:
        [status] = self._run(Plan("Status", StatusRequest(), timeout=timeout))
        return status

    def _run(self, plan: Plan) -> Iterator[Any]:
        """The call begins at once, and not at the first read."""
        if not self._gateways.has_spare:
            return self._attempt(plan, [plan.first], plan.inputs)
        kept = plan.resumption(plan.first, plan.inputs)
        return self._resuming(
            plan, kept, self._gateways.current, self._attempt(plan, kept.opening(), kept.inputs.read())
        )

    def _attempt(self, plan: Plan, opening: list[Any], inputs: Iterable[Any]) -> Generator[Any, None, None]:
        request = opening[0] if plan.method in WHOLE_REQUESTS else chain(opening, inputs)
        begin = partial(self._gateways.call, plan.method, request, timeout=plan.timeout)
        return self._whole_reply(begin) if plan.method in WHOLE_REPLIES else self._events(begin())

    def _whole_reply(self, begin: Callable[[], Any]) -> Generator[Any, None, None]:
        with _translated():
            yield begin()

    def _events(self, call: Any) -> Generator[Any, None, None]:
        try:
            with _translated():
                yield from call
        finally:
            call.cancel()

    def _resuming(
        self, plan: Plan, kept: Resumption, gateway: int, attempt: Generator[Any, None, None]
    ) -> Iterator[Any]:
        num_fruitless = 0
        while True:
            try:
                with closing(attempt):
                    for message in attempt:
                        for delivered in kept.receive(message):
                            num_fruitless = 0
                            yield delivered
                return
            except errors.MeshError as error:
                num_fruitless += 1
                pause_seconds = self._gateways.leave(gateway, error, num_fruitless)
                if (notices := kept.interrupt(error)) is None:
                    return
            yield from notices
            time.sleep(pause_seconds)
            gateway = self._gateways.current
            attempt = self._attempt(plan, kept.opening(), kept.inputs.read())


class AsyncClient:
    """`Client` for asyncio. Streamed input may be a plain or an async iterable."""

    def __init__(self, address: Addresses = DEFAULT_ADDRESS, api_key: str = "", tls: Tls = False) -> None:
        self._gateways = Gateways(grpc.aio, address, api_key, tls)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._gateways.channels:
            await channel.close(None)

    def chat(self, messages: Conversation = (), **arguments: Any) -> AsyncIterator[Event]:
        return self._run(_chat(messages, arguments))

    async def upload(
        self, pieces: Iterable[bytes] | AsyncIterable[bytes], messages: Conversation = (), **arguments: Any
    ) -> Reply:
        [reply] = [own async for own in self._run(_upload(pieces, messages, arguments))]
        return reply

    def speak(self, text: str | Iterable[str] | AsyncIterable[str], **options: Any) -> AsyncIterator[Event]:
        return self._run(_speak(text, options))

    async def transcribe(self, file: File, **options: Any) -> Transcription:
        return join_transcription([part async for part in self.transcribe_stream(file, **options)])

    async def transcribe_stream(self, file: File, **options: Any) -> AsyncIterator[Transcription]:
        with _open_recording(file) as opened:
            async with aclosing(self._run(_transcribe(opened, options))) as parts:
                async for part in parts:
                    yield part

    def converse(
        self, inputs: Iterable[LiveInput] | AsyncIterable[LiveInput], **settings: Any
    ) -> AsyncIterator[LiveEvent]:
        return self._run(_converse(inputs, settings))

    async def status(self, timeout: float = 10) -> MeshStatus:
        [status] = [own async for own in self._run(Plan("Status", StatusRequest(), timeout=timeout))]
        return status

    def _run(self, plan: Plan) -> AsyncGenerator[Any, None]:
        if not self._gateways.has_spare:
            return self._attempt(plan, [plan.first], plan.inputs)
        kept = plan.resumption(plan.first, plan.inputs)
        attempt = self._attempt(plan, kept.opening(), kept.inputs.read_async())
        return self._resuming(plan, kept, self._gateways.current, attempt)

    def _attempt(self, plan: Plan, opening: list[Any], inputs: Any) -> AsyncGenerator[Any, None]:
        request = opening[0] if plan.method in WHOLE_REQUESTS else _requests(opening, inputs)
        call = self._gateways.call(plan.method, request, timeout=plan.timeout)
        return self._events(call, is_whole=plan.method in WHOLE_REPLIES)

    async def _events(self, call: Any, is_whole: bool) -> AsyncGenerator[Any, None]:
        try:
            async with _translated_async(call):
                if is_whole:
                    yield await call
                else:
                    async for event in call:
                        yield event
        finally:
            call.cancel()

    async def _resuming(
        self, plan: Plan, kept: Resumption, gateway: int, attempt: AsyncGenerator[Any, None]
    ) -> AsyncGenerator[Any, None]:
        num_fruitless = 0
        with closing(kept.inputs):
            while True:
                try:
                    async with aclosing(attempt):
                        async for message in attempt:
                            for delivered in kept.receive(message):
                                num_fruitless = 0
                                yield delivered
                    return
                except errors.MeshError as error:
                    num_fruitless += 1
                    pause_seconds = self._gateways.leave(gateway, error, num_fruitless)
                    if (notices := kept.interrupt(error)) is None:
                        return
                for notice in notices:
                    yield notice
                await asyncio.sleep(pause_seconds)
                gateway = self._gateways.current
                attempt = self._attempt(plan, kept.opening(), kept.inputs.read_async())


async def _requests(opening: list[Any], inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    for request in opening:
        yield request
    if isinstance(inputs, AsyncIterable):
        async for request in inputs:
            yield request
    else:
        for request in inputs:
            yield request
