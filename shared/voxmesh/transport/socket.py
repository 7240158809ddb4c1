"""ZeroMQ sockets that carry frames, driven by the event loop."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from google.protobuf.message import DecodeError

from voxmesh.limits import MAX_REQUEST_BYTES
from voxmesh.v1.stream_pb2 import Frame

log = logging.getLogger(__name__)

Send = Callable[[Frame, Sequence[bytes]], None]
Handler = Callable[[bytes, Frame, list[bytes]], None]  # peer (empty on a dealer), header, tensor bytes

MESSAGES_PER_TURN = 64  # then other callbacks of the loop get their turn


class Socket:
    """Hands every frame to a callback. No receive is ever awaited, so none can be lost to a timeout."""

    def __init__(self, kind: int, handler: Handler) -> None:
        self._socket: Any = zmq.Context.instance().socket(kind)
        self._routed = kind == zmq.ROUTER
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._scheduled = False
        # Credit bounds the queues. A high-water mark would drop frames of unrelated requests.
        self._socket.set(zmq.SNDHWM, 0)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.MAXMSGSIZE, 16 * MAX_REQUEST_BYTES)  # embeddings outgrow their files
        self._loop.add_reader(self._socket.fileno(), self._drain)

    def _send(self, parts: list[bytes]) -> None:
        if self._socket.closed:
            return
        self._socket.send_multipart(parts, zmq.NOBLOCK)
        self._drain_soon()  # the descriptor is edge-triggered, and a send can swallow the edge

    def _drain_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        self._scheduled = False
        for _ in range(MESSAGES_PER_TURN):
            if self._socket.closed or not self._socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                return
            parts = self._socket.recv_multipart(zmq.NOBLOCK)
            peer = parts.pop(0) if self._routed else b""
            try:
                self._handler(peer, Frame.FromString(parts[0]), parts[1:])
            except DecodeError:
                log.warning("dropped a message that is not a frame")
            except Exception:
                log.exception("dropped a frame that could not be handled")
        self._drain_soon()

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()


class Listener(Socket):
    """A stage's one bound socket. Callers and upstream stages all connect to it."""

    def __init__(self, host: str, port: int, handler: Handler) -> None:
        super().__init__(zmq.ROUTER, handler)
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://{host}:{port}")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._drain_soon()

    def sender(self, peer: bytes) -> Send:
        return lambda frame, buffers: self._send([peer, frame.SerializeToString(), *buffers])


class Link(Socket):
    """A connection to one listener."""

    def __init__(self, endpoint: str, handler: Handler) -> None:
        super().__init__(zmq.DEALER, handler)
        self._socket.ipv6 = "[" in endpoint
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise

    def send(self, frame: Frame, buffers: Sequence[bytes] = ()) -> None:
        self._send([frame.SerializeToString(), *buffers])


class Links:
    """Links by endpoint, made on first use."""

    def __init__(self, handler: Callable[[str, Frame, list[bytes]], None]) -> None:
        self._handler = handler
        self._links: dict[str, Link] = {}
        self._unused: set[str] = set()

    def __getitem__(self, endpoint: str) -> Link:
        self._unused.discard(endpoint)
        if endpoint not in self._links:
            self._links[endpoint] = Link(endpoint, lambda _, *message: self._handler(endpoint, *message))
        return self._links[endpoint]

    def sweep(self, in_use: set[str]) -> None:
        """Close the links that nobody has used since the last sweep, and with them any dead peer's queue."""
        for endpoint in self._unused - in_use:
            self._links.pop(endpoint).close()
        self._unused = self._links.keys() - in_use

    def close(self) -> None:
        for link in self._links.values():
            link.close()
