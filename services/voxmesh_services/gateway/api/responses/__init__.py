"""/v1/responses: OpenAI's Responses API, on the same request as chat. It is served over HTTP and on a WebSocket."""

import asyncio
from contextlib import aclosing, suppress
from typing import Literal

from aiohttp import web

from voxmesh.errors import MeshError, NotFound, TimedOut
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.fetch import Fetcher
from voxmesh_services.gateway.api.responses.events import Response, error_event
from voxmesh_services.gateway.api.responses.requests import ResponseBody
from voxmesh_services.gateway.api.responses.store import ResponseStore
from voxmesh_services.gateway.api.websocket import make_socket, messages_of
from voxmesh_services.gateway.routing.leg import Events
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.rpc import with_idle_timeout


class CreateEvent(ResponseBody):
    type: Literal["response.create"]


async def begin_response(body: ResponseBody, mesh: Mesh, store: ResponseStore) -> tuple[Response, Events]:
    conversation = await body.to_conversation(Fetcher(mesh.settings.media_hosts), store)
    events = mesh.chat(body.to_request(conversation))
    return Response(body, mesh.model, conversation, store), events


async def serve_responses(request: web.Request, mesh: Mesh, store: ResponseStore) -> web.WebSocketResponse:
    socket = make_socket()
    with mesh.admit("conversations"), suppress(ConnectionError, TimeoutError):
        await socket.prepare(request)
        connection = Connection(socket, mesh, store)
        try:
            with suppress(TimedOut):
                async for text in with_idle_timeout(messages_of(socket), mesh.settings.idle_seconds):
                    await connection.respond(text)
        finally:
            connection.forget_unstored()
        await socket.close(drain=False)
    return socket


class Connection:
    """One response at a time. The last can be continued even if it is not to be stored, until the socket closes."""

    def __init__(self, socket: web.WebSocketResponse, mesh: Mesh, store: ResponseStore) -> None:
        self._socket = socket
        self._mesh = mesh
        self._store = store
        self._unstored_id = ""

    async def _send(self, event: Json) -> None:
        async with asyncio.timeout(self._mesh.settings.stall_seconds):
            await self._socket.send_json(event)

    async def respond(self, text: bytes) -> None:
        try:
            body = await CreateEvent.parse_aside(text)
            body.stream = True
            response, events = await begin_response(body, self._mesh, self._store)
            async with aclosing(response.stream(events)) as stream:
                async for event in stream:
                    await self._send(event)
        except MeshError as error:
            return await self._send(error_event(error) | {"status": error.http_status})
        self.forget_unstored()
        if not body.store:
            response.keep()
            self._unstored_id = response.json["id"]

    def forget_unstored(self) -> None:
        with suppress(NotFound):
            self._store.pop(self._unstored_id)
