"""What the WebSocket routes share."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from voxmesh.core.limits import MAX_REQUEST_BYTES
from voxmesh_services.gateway.routing.mesh import Mesh

CLOSE_SECONDS = 3


class ClosingSocket(web.WebSocketResponse):
    """aiohttp closes a socket only after all its output has been read. This one is dropped after `CLOSE_SECONDS`."""

    async def close(self, **options: Any) -> bool:
        if self._req and (transport := self._req.transport):
            asyncio.get_running_loop().call_later(CLOSE_SECONDS, transport.abort)
        return await super().close(**options)


def make_socket(*protocols: str, heartbeat_seconds: float | None = None) -> web.WebSocketResponse:
    """A heartbeat is only for a socket that both sides read all the time."""
    return ClosingSocket(
        protocols=protocols, max_msg_size=MAX_REQUEST_BYTES, compress=False, heartbeat=heartbeat_seconds
    )


async def close_socket(socket: web.WebSocketResponse, mesh: Mesh) -> None:
    if mesh.drain.has_begun:
        await socket.close(code=WSCloseCode.SERVICE_RESTART, message=b"the gateway is shutting down", drain=False)
    else:
        await socket.close(drain=False)


async def messages_of(socket: web.WebSocketResponse) -> AsyncIterator[bytes]:
    async for message in socket:
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            yield message.data.encode() if message.type == WSMsgType.TEXT else message.data
