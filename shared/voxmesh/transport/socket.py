"""ZeroMQ sockets that carry frames, driven by the event loop."""

import asyncio
import hashlib
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import zmq
from cachetools import LRUCache
from google.protobuf.message import DecodeError
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from voxmesh.core.metrics import REFUSED
from voxmesh.transport.bulk import FRAGMENT_BYTES, MAX_MESSAGE_BYTES, BulkReader, BulkSender
from voxmesh.v1.stream_pb2 import Batch, Frame
from voxmesh.v1.types_pb2 import Signal

log = logging.getLogger(__name__)

Send = Callable[[Frame, Sequence[bytes]], None]
Handler = Callable[[bytes, Frame, list[bytes]], None]  # peer (empty on a dealer), header, tensor bytes

MESSAGES_PER_TURN = 64  # then other callbacks of the loop get their turn
MAX_PEERS = 4096
HELLO = Frame(ping=Signal(), reads_batches=True, reads_fragments=True)
RECEIVED = Frame(fragment_received=Signal())
PING = Frame(ping=Signal())
FORGET_SECONDS = 120  # a silent peer's unfinished transfers are kept this long
# As plain numbers: arithmetic on pyzmq's enums costs more than a send.
EVENTS, RCVMORE, POLLIN = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN)
NOBLOCK, SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
GREETINGS = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
LOSSES = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED


@dataclass(frozen=True)
class WireOptions:
    """What all the sockets of a mesh agree on."""

    secret: str = field(default="", repr=False)
    silence_seconds: float = 3

    def apply(self, socket: Any, server: bool) -> None:
        # ZeroMQ's own thread answers heartbeats, so a busy process passes and a frozen one does not.
        patience = int(1000 * self.silence_seconds)
        # A link's owner must notice soon. A listener only has connections to clean up.
        socket.heartbeat_ivl = 10 * patience if server else max(1, patience // 4)
        socket.heartbeat_timeout = socket.handshake_ivl = socket.connect_timeout = patience
        if self.secret:
            # A client must encrypt its greeting to the server's public key, which here is as secret as the other.
            socket.curve_secretkey = key = z85.encode(hashlib.sha256(f"stream:{self.secret}".encode()).digest())
            socket.curve_server = server
            if not server:
                socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(key)
        elif server:
            socket.zap_domain = b"voxmesh"  # shuts out ZMTP 1.0, which a web page's POST can pass for


class Reader:
    """Hands every message to a callback. No receive is ever awaited, so none can be lost to a timeout."""

    def __init__(self, socket: Any, on_message: Callable[[list[bytes]], None]) -> None:
        self._socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._scheduled = False
        self._loop.add_reader(socket.fileno(), self._drain)
        self.drain_soon()

    def drain_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        self._scheduled = False
        for _ in range(MESSAGES_PER_TURN):
            if self._socket.closed or not self._socket.get(EVENTS) & POLLIN:
                return
            parts = [self._socket.recv()]
            while self._socket.get(RCVMORE):
                parts.append(self._socket.recv())
            self._on_message(parts)
        self.drain_soon()

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()


@dataclass
class Peer:
    """Processes of earlier releases read neither batches nor fragments."""

    bulk_out: BulkSender
    reads_batches: bool = False
    reads_fragments: bool | None = False  # None while a link waits for its listener to say
    bulk_in: BulkReader = field(default_factory=BulkReader)
    unanswered_bytes: int = 0
    heard_at: float = 0.0


class Socket:
    """`on_event` is called for each of ZeroMQ's events in the mask `watched`.

    The frames for a peer from one turn of the event loop, such as a step's output, leave as one message.
    """

    def __init__(
        self, kind: int, wire: WireOptions, handler: Handler, watched: int, on_event: Callable[[int], None]
    ) -> None:
        self._socket: Any = zmq.Context.instance().socket(kind)
        self._routed = kind == zmq.ROUTER
        self._handler = handler
        self._outbox: dict[bytes, list[tuple[Frame, Sequence[bytes]]]] = {}  # by peer
        self._peers: LRUCache[bytes, Peer] = LRUCache(MAX_PEERS)
        # Credit bounds the queues. A high-water mark would drop frames of unrelated requests, or stop reading
        # heartbeats.
        self._socket.set(zmq.SNDHWM, 0)
        self._socket.set(zmq.RCVHWM, 0)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        wire.apply(self._socket, self._routed)
        self._reader = Reader(self._socket, self._receive)
        events: Any = self._socket.get_monitor_socket(watched, f"inproc://{uuid.uuid4()}")
        self._monitor = Reader(events, lambda parts: on_event(parse_monitor_message(parts)["event"]))

    def _send(self, peer: bytes, frame: Frame, buffers: Sequence[bytes]) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.setdefault(peer, []).append((frame, buffers))

    def _flush(self) -> None:
        outbox = self._outbox
        self._outbox = {}
        if self._socket.closed:
            return
        for peer, messages in outbox.items():
            state = self._peer(peer)
            if state.reads_fragments is not False:
                messages = [message for message in messages if not state.bulk_out.holds_back(*message)]
            if len(messages) > 1 and state.reads_batches:
                batch = Frame(batch=Batch(frames=[frame for frame, _ in messages]))
                messages = [(batch, [buffer for _, buffers in messages for buffer in buffers])]
            for frame, buffers in messages:
                self._write(peer, [frame.SerializeToString(), *buffers])
            if state.reads_fragments:
                state.bulk_out.send_some()

    def _write(self, peer: bytes, parts: Sequence[bytes | memoryview]) -> None:
        if self._routed:
            self._socket.send(peer, NOBLOCK | SNDMORE)
        for part in parts[:-1]:
            self._socket.send(part, NOBLOCK | SNDMORE)
        self._socket.send(parts[-1], NOBLOCK)
        self._reader.drain_soon()  # the descriptor is edge-triggered, and a send can swallow the edge

    def _peer(self, peer: bytes) -> Peer:
        if peer not in self._peers:
            self._peers[peer] = Peer(BulkSender(partial(self._write, peer)))
        return self._peers[peer]

    def _receive(self, parts: list[bytes]) -> None:
        peer = parts.pop(0) if self._routed else b""
        state = self._peer(peer)
        state.heard_at = time.monotonic()
        try:
            message = Frame.FromString(parts.pop(0))
            if message.HasField("fragment"):
                return self._receive_fragment(peer, state, message, parts)
        except DecodeError:
            return REFUSED.labels("stream", "malformed").inc()
        # A sender's heartbeat may be far back in the network's queues, so it gets other signs of life.
        state.unanswered_bytes += sum(map(len, parts))
        if state.unanswered_bytes > 2 * FRAGMENT_BYTES:
            state.unanswered_bytes = 0
            self._send(peer, PING, ())
        if message.reads_batches:
            state.reads_batches = True
            self._learn(state, message.reads_fragments)
            if self._routed:
                self._send(peer, HELLO, ())
        elif message.HasField("batch"):
            buffers = iter(parts)
            for frame in message.batch.frames:
                self._handle(peer, frame, list(islice(buffers, len(frame.data.tensors))))
        elif message.HasField("fragment_received"):
            state.bulk_out.note_received()
        else:
            self._handle(peer, message, parts)

    def _receive_fragment(self, peer: bytes, state: Peer, message: Frame, parts: list[bytes]) -> None:
        if not message.fragment.is_dropped:
            self._write(peer, [RECEIVED.SerializeToString()])
        if whole := state.bulk_in.add(message.fragment, b"".join(parts)):
            self._handle(peer, Frame.FromString(whole[0]), whole[1:])

    def _learn(self, state: Peer, reads_fragments: bool) -> None:
        state.reads_fragments = reads_fragments
        if reads_fragments:
            state.bulk_out.send_some()
        else:
            state.bulk_out.send_whole()

    def _handle(self, peer: bytes, frame: Frame, buffers: list[bytes]) -> None:
        try:
            if frame.WhichOneof("body") in (None, "batch"):
                raise DecodeError
            self._handler(peer, frame, buffers)
        except DecodeError:
            REFUSED.labels("stream", "malformed").inc()
        except Exception:
            log.exception("dropped a frame that could not be handled")

    def close(self) -> None:
        if not self._socket.closed:
            self._flush()
            self._socket.disable_monitor()
            self._monitor.close()
            self._reader.close()


class RouterSocket(Socket):
    """A stage's one bound socket. Callers and upstream stages all connect to it."""

    def __init__(self, host: str, port: int, wire: WireOptions, handler: Handler) -> None:
        super().__init__(zmq.ROUTER, wire, handler, GREETINGS, self._count_strangers)
        self._greeting = 0
        self._forgetting: asyncio.TimerHandle | None = None
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://{host}:{port}")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _count_strangers(self, event: int) -> None:
        """Not every failed handshake has an event, so this counts the peers that leave before they finish one."""
        if event == zmq.EVENT_DISCONNECTED and self._greeting:
            REFUSED.labels("stream", "handshake").inc()
        if event == zmq.EVENT_DISCONNECTED and self._forgetting is None:
            self._forgetting = asyncio.get_running_loop().call_later(2 * FORGET_SECONDS, self._forget_transfers)
        self._greeting = max(0, self._greeting + (1 if event == zmq.EVENT_ACCEPTED else -1))

    def _forget_transfers(self) -> None:
        """ZeroMQ does not say which peer has left."""
        self._forgetting = None
        for peer, state in list(self._peers.items()):
            if time.monotonic() - state.heard_at > FORGET_SECONDS:
                state.bulk_out = BulkSender(partial(self._write, peer))
                state.bulk_in = BulkReader()

    def sender(self, peer: bytes) -> Send:
        return partial(self._send, peer)


class Link(Socket):
    """One connection to a listener. It never reconnects, since frames may have been lost."""

    def __init__(self, endpoint: str, wire: WireOptions, handler: Handler, on_lost: Callable[[], None]) -> None:
        super().__init__(zmq.DEALER, wire, handler, LOSSES, lambda _: on_lost())
        self._socket.ipv6, self._socket.reconnect_ivl = ("[" in endpoint, 60_000)  # its owner closes it long before
        try:
            self._socket.connect(f"tcp://{endpoint.removeprefix('tcp://')}")
        except zmq.ZMQError:
            self.close()
            raise
        self._peer(b"").reads_fragments = None
        asyncio.get_running_loop().call_later(2 * wire.silence_seconds, self._end_greeting)
        self.send(HELLO)

    def _end_greeting(self) -> None:
        """A listener of the first release never answers."""
        state = self._peer(b"")
        if state.reads_fragments is None and not self._socket.closed:
            self._learn(state, reads_fragments=False)

    def send(self, frame: Frame, buffers: Sequence[bytes] = ()) -> None:
        self._send(b"", frame, buffers)


class Links:
    """Links by endpoint, made on first use and forgotten when they break."""

    def __init__(
        self, wire: WireOptions, handler: Callable[[str, Frame, list[bytes]], None], on_lost: Callable[[str], None]
    ) -> None:
        self._wire = wire
        self._handler = handler
        self._on_lost = on_lost
        self._links: dict[str, Link] = {}

    def __getitem__(self, endpoint: str) -> Link:
        self.connect(endpoint)
        return self._links[endpoint]

    def connect(self, endpoint: str) -> None:
        if endpoint not in self._links:
            self._links[endpoint] = Link(
                endpoint,
                self._wire,
                lambda _, *message: self._handler(endpoint, *message),
                lambda: self._lose(endpoint),
            )

    def _lose(self, endpoint: str) -> None:
        self._links.pop(endpoint).close()
        self._on_lost(endpoint)

    def close(self) -> None:
        for link in self._links.values():
            link.close()
