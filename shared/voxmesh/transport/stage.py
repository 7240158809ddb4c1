"""A stage's connections: ZeroMQ to other processes, and a link without copies to the stages in its own."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from voxmesh.transport.socket import DealerPool, RouterSocket, WireOptions
from voxmesh.transport.stream import Payload, Send
from voxmesh.v1.stream_pb2 import Frame

WILDCARD_HOSTS = ("0.0.0.0", "::")


class Handlers(NamedTuple):
    on_frame: Callable[[bytes, Frame, Payload], None]  # from a caller or the stage before, by peer
    on_frame_from_next: Callable[[str, Frame, Payload], None]  # by endpoint
    on_next_lost: Callable[[str], None]


class InProcessLinks:
    """The stages of one process. A frame between two of them is never serialized, and its chunk goes by reference."""

    def __init__(self) -> None:
        self.by_endpoint: dict[str, StageTransport] = {}
        self._queued: list[tuple[Send, Frame, Payload]] = []

    def sender(self, handler: Send) -> Send:
        """Frames reach `handler` in order and in a later iteration of the event loop, as from a socket."""

        def send(frame: Frame, payload: Payload) -> None:
            if not self._queued:
                asyncio.get_running_loop().call_soon(self._deliver)
            self._queued.append((handler, frame, payload))

        return send

    def _deliver(self) -> None:
        queued = self._queued
        self._queued = []
        for handler, frame, payload in queued:
            handler(frame, payload)


def _endpoints(host: str, port: int) -> list[str]:
    """The ways in which a gateway may name a socket that is bound here."""
    hosts = [host]
    if host in WILDCARD_HOSTS:
        hosts = [address.address for addresses in psutil.net_if_addrs().values() for address in addresses]
    return [f"tcp://[{name}]:{port}" if ":" in name else f"tcp://{name}:{port}" for name in hosts]


class StageTransport:
    """A stage's bound socket and its links to the next stages. Nothing is bound until the actor calls `start`."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        wire: WireOptions = WireOptions(),  # noqa: B008
        in_process: InProcessLinks | None = None,
    ) -> None:
        self._host = host
        self.port = port
        self._wire = wire
        self._in_process = in_process or InProcessLinks()
        self._local_peers: dict[bytes, Send] = {}  # sends back to each upstream stage of this process
        self._local_links: dict[str, Send] = {}

    def start(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._router = RouterSocket(self._host, self.port, self._wire, handlers.on_frame)
        self._links = DealerPool(self._wire, handlers.on_frame_from_next, handlers.on_next_lost)
        self.port = self._router.port
        self._in_process.by_endpoint |= dict.fromkeys(_endpoints(self._host, self.port), self)

    def to_peer(self, peer: bytes) -> Send:
        return self._local_peers.get(peer) or self._router.sender(peer)

    def is_in_process(self, endpoint: str) -> bool:
        return endpoint in self._in_process.by_endpoint

    def to_next(self, endpoint: str) -> Send:
        if not self.is_in_process(endpoint):
            return self._links[endpoint].send
        if endpoint not in self._local_links:
            receiver = self._in_process.by_endpoint[endpoint]
            peer = b"\0in process %d %s" % (self.port, endpoint.encode())  # no ZeroMQ peer can choose a leading zero
            receiver._local_peers[peer] = self._in_process.sender(partial(self._handlers.on_frame_from_next, endpoint))
            self._local_links[endpoint] = self._in_process.sender(partial(receiver._handlers.on_frame, peer))
        return self._local_links[endpoint]

    def close(self) -> None:
        self._router.close()
        self._links.close()
