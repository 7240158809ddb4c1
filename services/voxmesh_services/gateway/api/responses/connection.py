"""Starting a response, and the WebSocket that serves a series of them."""

import asyncio
from contextlib import aclosing, suppress
from typing import Literal

from aiohttp import web

from voxmesh.errors import MeshError, NotFound, TimedOut, Unavailable
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.fetch import MediaFetcher
from voxmesh_services.gateway.api.responses.events import ResponseBuilder, error_event
from voxmesh_services.gateway.api.responses.requests import ResponseBody
from voxmesh_services.gateway.api.responses.store import ResponseStore
from voxmesh_services.gateway.api.websocket import close_socket, make_socket, messages_of
from voxmesh_services.gateway.routing.events import Events
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.rpc import with_idle_timeout


class CreateEvent(ResponseBody):
    type: Literal["response.create"]


async def begin_response(body: ResponseBody, mesh: Mesh, store: ResponseStore) -> tuple[ResponseBuilder, Events]:
    conversation = await body.to_conversation(MediaFetcher(mesh.settings.media_hosts), store)
    events = mesh.chat(body.to_request(conversation))
    return ResponseBuilder(body, mesh.model, conversation, store), events


async def serve_responses(request: web.Request, mesh: Mesh, store: ResponseStore) -> web.WebSocketResponse:
    socket = make_socket()
    with mesh.limits.admit("conversations"), suppress(ConnectionError, TimeoutError):
        await socket.prepare(request)
        connection = ResponsesConnection(socket, mesh, store)
        try:
            with suppress(TimedOut):
                async with mesh.drain.hang_up_when_idle(lambda: connection.is_responding):
                    async for text in with_idle_timeout(messages_of(socket), mesh.settings.idle_seconds):
                        connection.is_responding = True
                        await connection.respond(text)
                        connection.is_responding = False
        except Unavailable as error:
            await connection.send_error(error)
        finally:
            connection.forget_unstored()
        await close_socket(socket, mesh)
    return socket


class ResponsesConnection:
    """Responses run one at a time. Until the socket closes, the last can be continued even with `store` off."""

    def __init__(self, socket: web.WebSocketResponse, mesh: Mesh, store: ResponseStore) -> None:
        self._socket = socket
        self._mesh = mesh
        self._store = store
        self._unstored_id = ""
        self.is_responding = False

    async def _send(self, event: Json) -> None:
        async with asyncio.timeout(self._mesh.settings.stall_seconds):
            await self._socket.send_json(event)

    async def send_error(self, error: MeshError) -> None:
        await self._send(error_event(error) | {"status": error.http_status})

    async def respond(self, text: bytes) -> None:
        try:
            body = await CreateEvent.parse_async(text)
            body.stream = True
            response, events = await begin_response(body, self._mesh, self._store)
            async with aclosing(response.stream(events)) as stream:
                async for event in stream:
                    await self._send(event)
        except MeshError as error:
            return await self.send_error(error)
        self.forget_unstored()
        if not body.store:
            response.store()
            self._unstored_id = response.json["id"]

    def forget_unstored(self) -> None:
        with suppress(NotFound):
            self._store.pop(self._unstored_id)
