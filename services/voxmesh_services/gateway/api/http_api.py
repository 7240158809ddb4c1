"""The HTTP routes."""

import asyncio
import io
import json
import logging
import time
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler
from google.protobuf.json_format import MessageToDict

from voxmesh.core.limits import FREE_INFLATED_BYTES, MAX_INFLATION, MAX_RECORDING_BYTES, MAX_REQUEST_BYTES, check_size
from voxmesh.core.metrics import REFUSED
from voxmesh.errors import Cancelled, ClientTimedOut, InvalidInput, MeshError, NotFound, TooLarge
from voxmesh.media.formats import make_encoder
from voxmesh.reading.scripts import script_name
from voxmesh_services.gateway.api.access import SECRET_SESSION, AccessControl
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.chat.events import Completion, TranscriptStore
from voxmesh_services.gateway.api.chat.requests import ChatBody
from voxmesh_services.gateway.api.fetch import MediaFetcher
from voxmesh_services.gateway.api.forms import MAX_FIELD_BYTES
from voxmesh_services.gateway.api.openapi import openapi_document
from voxmesh_services.gateway.api.realtime.connection import create_client_secret, serve_realtime
from voxmesh_services.gateway.api.realtime.requests import ClientSecretBody
from voxmesh_services.gateway.api.realtime.webrtc.calls import Calls
from voxmesh_services.gateway.api.responses.connection import begin_response, serve_responses
from voxmesh_services.gateway.api.responses.requests import ResponseBody
from voxmesh_services.gateway.api.responses.store import ResponseStore
from voxmesh_services.gateway.api.speech import SpeechBody, speech_audio, speech_events
from voxmesh_services.gateway.api.speech_socket import serve_speech
from voxmesh_services.gateway.api.spool import SpooledUpload
from voxmesh_services.gateway.api.to_json import error_body
from voxmesh_services.gateway.api.transcriptions.form import read_form
from voxmesh_services.gateway.api.voices import (
    VoiceBody,
    built_in_voice_json,
    create_voice,
    read_voice_form,
    stored_voice_json,
)
from voxmesh_services.gateway.routing.callers import CALLER
from voxmesh_services.gateway.routing.choices import chat_choices
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request_log import HANDLER_LOG, RequestLog, recording_errors
from voxmesh_services.gateway.routing.speech_voice import unreadable_scripts
from voxmesh_services.host.monitoring import merged_metrics
from voxmesh_services.host.timeout import ReusableTimeout

T = TypeVar("T")
ByteStream = AsyncGenerator[bytes, None]
PLAYGROUND = Path(__file__).with_name("playground")
IGNORED = "voxmesh.ignored"  # a request's key for the hints that its recogniser cannot take
SKIPPED = "voxmesh.skipped"  # a request's key for the scripts in its text that no voice reads
EVENT_STREAM = "text/event-stream"
SWITCHING_PROTOCOLS = 101
DONE = b"data: [DONE]\n\n"


def server_log() -> logging.Logger:
    """aiohttp logs a traceback, which may quote the request, for each one that it cannot parse. We count those."""

    def is_our_fault(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError):
            REFUSED.labels("http", "malformed").inc()
            return False
        return True

    log = logging.getLogger(__name__)
    log.addFilter(is_our_fault)
    return log


class HttpApi:
    def __init__(self, mesh: Mesh, grpc_port: int) -> None:
        self._mesh = mesh
        self._grpc_port = grpc_port
        self._stall_seconds = mesh.settings.stall_seconds
        self._access = AccessControl(mesh.settings, mesh.keys)
        self._transcripts = TranscriptStore()
        self._responses = ResponseStore()
        self._calls = Calls(mesh)
        self._created = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._log_request], client_max_size=MAX_REQUEST_BYTES)
        application.on_response_prepare.extend([self._access.add_headers, _add_headers])
        application.on_shutdown.append(self._calls.hang_up_all)
        routes = [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/responses", self._respond),
            web.get("/v1/responses", self._responses_socket),
            web.get("/v1", self._responses_socket),  # LiveKit adds nothing to its base URL
            web.get("/v1/responses/{id}", self._stored_response),
            web.delete("/v1/responses/{id}", self._delete_response),
            web.post("/v1/audio/speech", self._speech),
            web.get("/v1/audio/speech", self._speech_socket),
            web.post("/v1/audio/transcriptions", self._transcription),
            web.post("/v1/audio/translations", self._transcription),
            web.get("/v1/realtime", self._realtime),
            web.post("/v1/realtime/client_secrets", self._client_secret),
            web.post("/v1/realtime/calls", self._call),
            web.post("/v1/realtime/calls/{id}/hangup", self._hang_up),
            web.get("/v1/audio/voices", self._voices),
            web.post("/v1/audio/voices", self._create_voice),
            web.get("/v1/audio/voices/{id}", self._voice),
            web.delete("/v1/audio/voices/{id}", self._delete_voice),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._models),
            web.get("/v1/status", self._status),
            web.get("/healthz", self._alive),
            web.get("/readyz", self._ready),
            web.get("/metrics", self._metrics),
        ]
        document = cache(lambda: openapi_document(routes))

        async def openapi(_: web.Request) -> web.Response:
            return web.json_response(await asyncio.to_thread(document))

        pages = [
            web.get("/openapi.json", openapi),
            web.get("/", partial(_send_file, PLAYGROUND / "index.html")),
            *_playground_files(),
        ]
        application.add_routes([*routes, *pages])
        return application

    @web.middleware
    async def _log_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = f"{request.method} {resource.canonical}" if resource else "an unknown route"
        request_log = RequestLog(route, request.headers.get("X-Request-Id", ""), request.headers.get("traceparent", ""))
        HANDLER_LOG.set(request_log)
        try:
            with recording_errors(request_log):
                response = await self._handle(request, handler, request_log)
            request_log.http_status = response.status
            if self._mesh.drain.has_begun:  # a load balancer gives the client's next connection to another gateway
                response.force_close()
            return response
        finally:
            is_websocket = request_log.http_status == SWITCHING_PROTOCOLS
            if request_log.error or is_websocket or request.method in ("POST", "DELETE"):
                request_log.write()

    async def _handle(self, request: web.Request, handler: Handler, request_log: RequestLog) -> web.StreamResponse:
        try:
            self._access.check(request)
            if request.method != "POST" or request.match_info.handler == self._hang_up:  # it must work in a drain too
                return web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
            with self._mesh.limits.admit("calls"):
                return await handler(request)
        except MeshError as error:
            request_log.error = error
            retry_seconds = error.retry_after_seconds or (1 if error.http_status in (429, 503) else 0)
            retry = {"Retry-After": str(retry_seconds)} if retry_seconds else None
            return web.json_response(error_body(error), status=error.http_status, headers=retry)
        except web.HTTPClientError as error:
            kind = {404: NotFound, 413: TooLarge}.get(error.status, InvalidInput)
            request_log.error = kind(f"{request.method} {request.path:.200}: {error.text}")
            return web.json_response(error_body(request_log.error), status=error.status)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        """A reply in text or speech, whole or streamed."""
        body = await ChatBody.parse_async(await self._read_body(request))
        completion = Completion(body, self._mesh.model, self._transcripts)
        chat = await body.to_request(MediaFetcher(self._mesh.settings.media_hosts), self._transcripts)
        choices = chat_choices(self._mesh, chat, body.n)
        if body.stream:
            return await self._stream(request, EVENT_STREAM, _server_sent(completion.chunks(choices), error_body, DONE))
        return web.json_response(await completion.whole(choices))

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        """A response in text, whole or streamed."""
        body = await ResponseBody.parse_async(await self._read_body(request))
        response, events = await begin_response(body, self._mesh, self._responses)
        if body.stream:
            chunks = _server_sent(response.stream(events), response.error_event, is_named=True)
            return await self._stream(request, EVENT_STREAM, chunks)
        return web.json_response(await response.whole(events))

    async def _responses_socket(self, request: web.Request) -> web.WebSocketResponse:
        """A WebSocket on which each `response.create` event gets a streamed response."""
        return await serve_responses(request, self._mesh, self._responses)

    async def _stored_response(self, request: web.Request) -> web.Response:
        """A response that this gateway still holds."""
        if request.query.get("stream") == "true":
            raise InvalidInput("stream: a stored response comes only whole")
        return web.json_response(self._responses.get(request.match_info["id"]).response)

    async def _delete_response(self, request: web.Request) -> web.Response:
        """Forget a response."""
        self._responses.pop(request.match_info["id"])
        return web.json_response({"id": request.match_info["id"], "object": "response", "deleted": True})

    async def _speech(self, request: web.Request) -> web.StreamResponse:
        """Speech for a text, streamed."""
        body = await SpeechBody.parse_async(await self._read_body(request))
        encoder = make_encoder(body.response_format, body.sample_rate)
        options = body.to_options()
        events = self._mesh.speak(options, body.input)
        request[SKIPPED] = unreadable_scripts(self._mesh.replicas.describe("talker"), options.voice, body.input)
        if body.stream_format == "sse":
            return await self._stream(request, EVENT_STREAM, _server_sent(speech_events(encoder, events)))
        return await self._stream(request, encoder.content_type, speech_audio(encoder, events))

    async def _speech_socket(self, request: web.Request) -> web.WebSocketResponse:
        """A WebSocket that speaks text as it arrives. The client sends `SpeechStart`, and then `SpeechText`s."""
        return await serve_speech(request, self._mesh)

    async def _transcription(self, request: web.Request) -> web.StreamResponse:
        """The transcript of a recording, or its translation into English."""
        translate = request.path.endswith("/translations")
        check_size("the file", request.content_length or 0, MAX_RECORDING_BYTES + MAX_FIELD_BYTES, "bytes")
        with SpooledUpload() as upload:
            body = await read_form(request, partial(self._receive, request), upload)
            recording = self._mesh.transcriber.recording(body.to_options(translate))
            request[IGNORED] = recording.ignored
            if body.stream:
                events = body.events(recording.parts(upload.file))
                return await self._stream(request, EVENT_STREAM, _server_sent(events))
            whole = await recording.whole(upload.file)
        return await asyncio.to_thread(body.respond, whole, translate)

    async def _realtime(self, request: web.Request) -> web.WebSocketResponse:
        """A WebSocket for a live conversation. The client sends `ClientEvent`s."""
        return await serve_realtime(request, self._mesh, request.get(SECRET_SESSION, {}))

    async def _call(self, request: web.Request) -> web.Response:
        """A live conversation over WebRTC. The body holds the SDP offer, and the response is the answer."""
        return await self._calls.create(request, partial(self._receive, request), request.get(SECRET_SESSION, {}))

    async def _hang_up(self, request: web.Request) -> web.Response:
        """End a WebRTC call."""
        await self._calls.hang_up(request.match_info["id"])
        return web.Response()

    async def _client_secret(self, request: web.Request) -> web.Response:
        """A short-lived key that opens live conversations and nothing else."""
        body = await ClientSecretBody.parse_async(await self._read_body(request) or b"{}")
        return web.json_response(await create_client_secret(body, self._mesh, self._access.secrets))

    async def _models(self, request: web.Request) -> web.Response:
        """The mesh's model, under any name."""
        model = {"id": self._mesh.model, "object": "model", "created": self._created, "owned_by": "voxmesh"}
        return web.json_response(model if request.match_info else {"object": "list", "data": [model]})

    async def _voices(self, _: web.Request) -> web.Response:
        """The model's voices with their languages, and then the caller's stored voices."""
        talker = self._mesh.replicas.describe("talker")
        data = [built_in_voice_json(name, talker) for name in talker.voices]
        data += map(stored_voice_json, await self._mesh.voices.stored())
        return web.json_response({"object": "list", "data": data, "voices": data})

    async def _create_voice(self, request: web.Request) -> web.Response:
        """Store a voice, cloned from a recording or designed from a prompt."""
        if request.content_type == "multipart/form-data":
            body, file = await read_voice_form(request, partial(self._receive, request))
        else:
            body, file = await VoiceBody.parse_async(await self._read_body(request)), None
        return web.json_response(await create_voice(self._mesh, body, file))

    async def _voice(self, request: web.Request) -> web.Response:
        """A voice, by its id or name."""
        talker = self._mesh.replicas.describe("talker")
        if (name := request.match_info["id"]) in talker.voices:
            return web.json_response(built_in_voice_json(name, talker))
        return web.json_response(stored_voice_json(await self._mesh.voices.get(name)))

    async def _delete_voice(self, request: web.Request) -> web.Response:
        """Delete a stored voice and its recording."""
        voice_id = await self._mesh.voices.delete(request.match_info["id"])
        return web.json_response({"id": voice_id, "object": "audio.voice.deleted", "deleted": True})

    async def _status(self, _: web.Request) -> web.Response:
        """Each replica of each stage."""
        status = await self._mesh.status()
        body = MessageToDict(status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        for entry, replica in zip(body["stages"], status.stages, strict=True):
            entry["gauges"] = dict(replica.gauges)  # protobuf's JSON quotes 64-bit numbers
        return web.json_response(body | {"grpc_port": self._grpc_port})

    async def _alive(self, _: web.Request) -> web.Response:
        """200 while the gateway runs."""
        return web.json_response({"status": "alive"})

    async def _ready(self, _: web.Request) -> web.Response:
        """200 once every stage can serve."""
        waiting = ["gateway"] if self._mesh.drain.has_begun else self._mesh.replicas.waiting_for
        body: dict[str, object] = {"ready": not waiting, "waiting_for": waiting}
        if mismatches := self._mesh.replicas.version_mismatches():
            body["version_mismatches"] = mismatches
        return web.json_response(body, status=503 if waiting else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        """Prometheus metrics."""
        pages = await self._mesh.replicas.refresh(with_metrics=True)
        by_address = {replica.address: page for replica, page in pages.items()}
        text = await asyncio.to_thread(merged_metrics, by_address, CALLER.get().name)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _read_body(self, request: web.Request) -> bytes:
        check_size("the request", request.content_length or 0, MAX_REQUEST_BYTES, "bytes")
        return await self._receive(request, partial(_read_whole, request))

    async def _receive(self, request: web.Request, read: Callable[[], Awaitable[T]]) -> T:
        _check_inflation(request)
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await read()
        except TimeoutError:
            raise ClientTimedOut(f"the request's body did not arrive in {self._stall_seconds:g} s") from None
        except ConnectionError:
            raise Cancelled("the client hung up") from None
        except web.RequestPayloadError:
            raise InvalidInput("the body does not match its Content-Encoding or its length") from None
        except HttpProcessingError as error:
            raise InvalidInput(f"the body is malformed: {error.message:.200}") from None
        except (ValueError, LookupError, RuntimeError, AssertionError, zlib.error) as error:  # from the form's parser
            raise InvalidInput(f"the form is malformed: {error!s:.200}") from None

    async def _stream(self, request: web.Request, content_type: str, chunks: ByteStream) -> web.StreamResponse:
        """The headers wait for the first chunk, so that an error before it still gets its HTTP status."""
        headers = {"Content-Type": content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        async with aclosing(chunks):
            first = await anext(chunks)
            try:
                await response.prepare(request)
                await response.write(first)
                with closing(ReusableTimeout(self._stall_seconds, "the client read nothing")) as limit:
                    async for chunk in chunks:
                        with limit:
                            await response.write(chunk)
            except (MeshError, TimeoutError, ConnectionError):
                if request.transport:
                    request.transport.abort()  # the body stays unfinished, so the client raises
        return response


def _playground_files() -> list[web.RouteDef]:
    """Each file has a route, so that no path from a client reaches the file system."""
    return [web.get(f"/playground/{path.name}", partial(_send_file, path)) for path in PLAYGROUND.iterdir()]


async def _send_file(path: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(path)


async def _read_whole(request: web.Request) -> bytes:
    body = io.BytesIO()
    async for chunk in request.content.iter_any():
        body.write(chunk)
        check_size("the request", body.tell(), MAX_REQUEST_BYTES, "bytes")
        _check_inflation(request)
    return body.getvalue()


def _check_inflation(request: web.Request) -> None:
    body = request.content
    if request.body_exists and body.total_bytes > FREE_INFLATED_BYTES + MAX_INFLATION * body.total_raw_bytes:
        limit = f"{FREE_INFLATED_BYTES:,} bytes and {MAX_INFLATION} times its size"
        raise TooLarge(f"the compressed body inflates past the limit of {limit}; send it without Content-Encoding")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if request_log := HANDLER_LOG.get():
        response.headers["X-Request-Id"] = request_log.id
    if ignored := request.get(IGNORED):
        response.headers["X-Ignored-Options"] = ", ".join(ignored)
    if scripts := request.get(SKIPPED):
        response.headers["X-Skipped-Scripts"] = ", ".join(map(script_name, scripts))


async def _server_sent(
    items: AsyncGenerator[Json, None],
    error_event: Callable[[MeshError], Json] | None = None,
    terminator: bytes = b"",
    is_named: bool = False,
) -> ByteStream:
    """Without `error_event`, the client sees an error only as a closed connection."""

    def encode(item: Json) -> bytes:
        name = f"event: {item['type']}\n" if is_named else ""
        return f"{name}data: {json.dumps(item)}\n\n".encode()

    started = False
    try:
        async with aclosing(items):
            async for item in items:
                started = True
                yield encode(item)
    except MeshError as error:
        if not (started and error_event):
            raise
        yield encode(error_event(error))
    else:
        if terminator:
            yield terminator
