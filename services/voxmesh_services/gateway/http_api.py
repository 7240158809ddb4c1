"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.json_format import MessageToDict

from voxmesh.errors import InvalidInput, MeshError, NotFound, TimedOut, TooLarge
from voxmesh.limits import MAX_REQUEST_BYTES, check_size
from voxmesh_services.gateway.formats import PcmEncoder, make_encoder
from voxmesh_services.gateway.mesh import Events, Mesh, each, gather_reply
from voxmesh_services.gateway.openai_replies import Completion, Json, error_body
from voxmesh_services.gateway.openai_requests import ChatBody, SpeechBody, TranscriptionBody

T = TypeVar("T")
Pieces = AsyncGenerator[bytes, None]


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except MeshError as error:
        return web.json_response(error_body(error), status=error.http_status)
    except web.HTTPClientError as error:
        kind = {404: NotFound, 413: TooLarge}.get(error.status, InvalidInput)
        return web.json_response(
            error_body(kind(f"{request.method} {request.path}: {error.text}")), status=error.status
        )


class HttpApi:
    def __init__(self, mesh: Mesh, grpc_port: int, stall_seconds: float) -> None:
        self._mesh, self._grpc_port, self._stall_seconds = mesh, grpc_port, stall_seconds
        self._created = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[errors_as_json], client_max_size=MAX_REQUEST_BYTES)
        application.add_routes(
            [
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/audio/speech", self._speech),
                web.post("/v1/audio/transcriptions", self._transcription),
                web.get("/v1/models", self._models),
                web.get("/v1/status", self._status),
                web.get("/healthz", self._alive),
                web.get("/readyz", self._ready),
            ]
        )
        return application

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = ChatBody.parse(await self._receive(request, request.read))
        completion, events = Completion(body, self._mesh.model), self._mesh.chat(body.to_request())
        if body.stream:
            return await self._stream(request, "text/event-stream", _server_sent(completion, events))
        return web.json_response(await asyncio.to_thread(completion.whole, await gather_reply(events)))

    async def _speech(self, request: web.Request) -> web.StreamResponse:
        body = SpeechBody.parse(await self._receive(request, request.read))
        encoder = make_encoder(body.response_format)
        events = self._mesh.speak(body.to_options(), each([body.input]))
        return await self._stream(request, encoder.content_type, _encoded(encoder, events))

    async def _transcription(self, request: web.Request) -> web.Response:
        form = dict(await self._receive(request, request.post))
        file = form.pop("file", None)
        if not isinstance(file, web.FileField):
            raise InvalidInput("send a multipart form with the audio as its file field")
        body = TranscriptionBody.parse(json.dumps(form, default=str).encode())
        text = await self._mesh.transcribe(await asyncio.to_thread(file.file.read))
        return (
            web.Response(text=text) if body.response_format == "text" else web.json_response({"text": text})
        )

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._mesh.model, "object": "model", "created": self._created, "owned_by": "voxmesh"}
        return web.json_response({"object": "list", "data": [model]})

    async def _status(self, _: web.Request) -> web.Response:
        status = await self._mesh.replicas.status()
        body = MessageToDict(
            status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for entry, replica in zip(body["stages"], status.stages, strict=True):
            entry["gauges"] = dict(replica.gauges)  # protobuf's JSON quotes 64-bit numbers
        return web.json_response(body | {"grpc_port": self._grpc_port})

    async def _alive(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def _ready(self, _: web.Request) -> web.Response:
        waiting = self._mesh.replicas.waiting_for
        return web.json_response(
            {"ready": not waiting, "waiting_for": waiting}, status=503 if waiting else 200
        )

    async def _receive(self, request: web.Request, read: Callable[[], Awaitable[T]]) -> T:
        check_size("the request", request.content_length or 0, MAX_REQUEST_BYTES, "bytes")
        self._mesh.caller.check_room()
        try:
            return await asyncio.wait_for(read(), self._stall_seconds)
        except (ValueError, LookupError) as error:
            raise InvalidInput(f"the form is malformed: {error}") from None
        except TimeoutError:
            raise TimedOut(f"the request's body did not arrive in {self._stall_seconds:g} s") from None

    async def _stream(self, request: web.Request, content_type: str, pieces: Pieces) -> web.StreamResponse:
        """The status waits for the first piece, so that what can be refused is refused with its own."""
        response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
        async with aclosing(pieces):
            first = await anext(pieces)
            try:
                await response.prepare(request)
                await response.write(first)
                async for piece in pieces:
                    async with asyncio.timeout(self._stall_seconds):
                        await response.write(piece)
            except (MeshError, TimeoutError, ConnectionError):
                if request.transport:
                    request.transport.abort()  # the body stays unfinished, so the client raises
        return response


def _event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


async def _server_sent(completion: Completion, events: Events) -> Pieces:
    opening = _event(completion.opening())
    try:
        async with aclosing(events):
            async for event in events:
                if piece := b"".join(map(_event, completion.chunks(event))):
                    yield opening + piece
                    opening = b""
    except MeshError as error:
        if opening:
            raise
        yield _event(error_body(error))
    else:
        yield b"data: [DONE]\n\n"


async def _encoded(encoder: PcmEncoder, events: Events) -> Pieces:
    async with aclosing(events):
        async for event in events:
            if piece := encoder.encode(event.audio, last=event.HasField("finish")):
                yield piece
