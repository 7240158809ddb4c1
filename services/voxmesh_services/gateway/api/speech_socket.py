"""The WebSocket at /v1/audio/speech: text streams in while its speech streams out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

from aiohttp import web
from pydantic import ConfigDict, Field

from voxmesh.core.limits import MAX_SPEECH_CHARACTERS, check_size
from voxmesh.core.tasks import internal_error
from voxmesh.errors import Conflict, MeshError, TimedOut, TooLarge, Unavailable
from voxmesh.media.formats import Format, make_encoder
from voxmesh_services.gateway.api.bodies import Body, Json
from voxmesh_services.gateway.api.speech import SpeechSettings, speech_events
from voxmesh_services.gateway.api.to_json import error_body
from voxmesh_services.gateway.api.websocket import close_socket, make_socket, messages_of
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.rpc import with_idle_timeout

SpeechId = Annotated[str, Field(max_length=128)]


class SpeechEnvelope(Body):
    model_config = ConfigDict(extra="ignore")
    type: Literal["speech.start", "speech.text", "speech.end", "speech.cancel"]
    id: SpeechId | None = None


class SpeechStart(SpeechSettings):
    type: Literal["speech.start"]
    id: SpeechId | None = None  # the client's own, which each event of this speech repeats
    response_format: Format = "pcm"


class SpeechText(Body):
    type: Literal["speech.text", "speech.end", "speech.cancel"]
    id: SpeechId | None = None
    text: str = ""


async def serve_speech(request: web.Request, mesh: Mesh) -> web.WebSocketResponse:
    mesh.replicas.describe("talker")  # refuses while the mesh loads, or if it does not speak
    socket = make_socket()
    with mesh.limits.admit("conversations"), suppress(ConnectionError):
        await socket.prepare(request)
        connection = SpeechConnection(socket, mesh)
        try:
            async with mesh.drain.hang_up_when_idle(connection.is_speaking):
                idle_seconds = mesh.settings.idle_seconds
                async for message in with_idle_timeout(messages_of(socket), idle_seconds, connection.is_speaking):
                    await connection.receive(message)
                    await asyncio.sleep(0)  # buffered messages come without a wait, and other clients need their turn
        except (TimedOut, Unavailable) as error:
            await connection.stop_speech()
            await connection.send_error(error)
        finally:
            await connection.stop_speech()
        await close_socket(socket, mesh)
    return socket


class Speech:
    """The text of one speech, between the socket and the mesh."""

    def __init__(self, speech_id: str | None) -> None:
        self.id = speech_id
        self.has_all_text = False
        self._num_characters = 0
        self._texts: asyncio.Queue[str | None] = asyncio.Queue()

    def add(self, text: str, is_last: bool) -> None:
        if self.has_all_text:
            raise Conflict("the text of this speech has ended")
        self._num_characters += len(text)
        check_size("the text", self._num_characters, MAX_SPEECH_CHARACTERS, "characters")
        if text:
            self._texts.put_nowait(text)
        if is_last:
            self.has_all_text = True
            self._texts.put_nowait(None)

    async def texts(self) -> AsyncIterator[str]:
        while text := await self._texts.get():
            yield text


class SpeechConnection:
    """Speeches run one at a time. Each ends with one of `speech.audio.done`, `speech.cancelled` and `speech.failed`."""

    def __init__(self, socket: web.WebSocketResponse, mesh: Mesh) -> None:
        self._socket = socket
        self._mesh = mesh
        self._speech: Speech | None = None  # the latest, even once it has ended
        self._task: asyncio.Task[None] | None = None

    def is_speaking(self) -> bool:
        return self._task is not None

    async def receive(self, message: bytes) -> None:
        speech_id = None
        try:
            envelope = await SpeechEnvelope.parse_async(message)
            speech_id = envelope.id
            if envelope.type == "speech.start":
                self._start(speech_id, message)
            else:
                await self._continue(await SpeechText.parse_async(message))
        except MeshError as error:
            await self.send_error(error, speech_id)

    def _start(self, speech_id: str | None, message: bytes) -> None:
        if self.is_speaking():
            raise Conflict("a speech is in progress: wait for its end, or send speech.cancel")
        self._speech = Speech(speech_id)
        self._task = asyncio.create_task(self._speak(self._speech, message))

    async def _continue(self, event: SpeechText) -> None:
        speech = self._speech
        if speech is None or event.id not in (None, speech.id):
            raise Conflict("that speech is not in progress; one begins with speech.start")
        if not self.is_speaking():  # the client sent this before it saw the speech's last event
            return
        if event.type == "speech.cancel":
            await self.stop_speech()
            return await self._send({"type": "speech.cancelled"}, speech.id)
        try:
            speech.add(event.text, is_last=event.type == "speech.end")
        except TooLarge as error:
            await self.stop_speech()
            await self._send({"type": "speech.failed"} | error_body(error), speech.id)

    async def _speak(self, speech: Speech, start_message: bytes) -> None:
        with suppress(ConnectionError):
            try:
                settings = await SpeechStart.parse_async(start_message)
                encoder = make_encoder(settings.response_format, settings.sample_rate)
                events = speech_events(encoder, self._mesh.speak(settings.to_options(), speech.texts()))
                async with aclosing(events):
                    async for last_event in events:
                        if last_event["type"] != "speech.audio.done":
                            await self._send(last_event, speech.id)
            except ConnectionError:
                raise
            except Exception as error:
                failure = error if isinstance(error, MeshError) else internal_error("the speech", error)
                last_event = {"type": "speech.failed"} | error_body(failure)
            self._task = None  # the client may start the next speech as soon as it has this event
            await self._send(last_event, speech.id)

    async def stop_speech(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.wait([task])

    async def send_error(self, error: MeshError, speech_id: str | None = None) -> None:
        await self._send({"type": "error"} | error_body(error), speech_id)

    async def _send(self, event: Json, speech_id: str | None) -> None:
        try:
            async with asyncio.timeout(self._mesh.settings.stall_seconds):
                await self._socket.send_json(event if speech_id is None else event | {"id": speech_id})
        except TimeoutError:
            await self._socket.close(drain=False)
            raise ConnectionResetError("the client read nothing") from None
