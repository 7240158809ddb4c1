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
from voxmesh.transport.stream import Send
from voxmesh.v1.stream_pb2 import Batch, Frame
from voxmesh.v1.types_pb2 import Signal

log = logging.getLogger(__name__)

FrameHandler = Callable[[bytes, Frame, list[bytes]], None]  # peer (empty on a dealer), header, tensor bytes

MAX_MESSAGES_PER_DRAIN = 64  # after this many, the event loop runs its other callbacks
MAX_PEERS = 4096
FRAGMENT_ACK = Frame(fragment_received=Signal())
PING = Frame(ping=Signal())
TRANSFER_TTL_SECONDS = 120  # a silent peer's unfinished transfers are kept this long
# These are plain numbers, since arithmetic on pyzmq's enums costs more than a send.
EVENTS, RCVMORE, POLLIN = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN)
NOBLOCK, SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
HANDSHAKE_EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
DISCONNECT_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED


@dataclass(frozen=True)
class WireOptions:
    """The options that all the sockets of a mesh must share."""

    secret: str = field(default="", repr=False)
    silence_seconds: float = 3

    def apply(self, socket: Any, server: bool) -> None:
        # ZeroMQ's own thread answers heartbeats, so a busy process passes and a frozen one does not.
        timeout_ms = int(1000 * self.silence_seconds)
        # A dealer must notice a lost peer quickly. A router uses heartbeats only to clean up dead connections.
        socket.heartbeat_ivl = 10 * timeout_ms if server else max(1, timeout_ms // 4)
        socket.heartbeat_timeout = socket.handshake_ivl = socket.connect_timeout = timeout_ms
        if self.secret:
            # A client must encrypt its handshake to the server's public key, so that key is kept secret too.
            socket.curve_secretkey = key = z85.encode(hashlib.sha256(f"stream:{self.secret}".encode()).digest())
            socket.curve_server = server
            if not server:
                socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(key)
        elif server:
            socket.zap_domain = b"voxmesh"  # shuts out ZMTP 1.0, which a web page's POST can pass for


class SocketReader:
    """Passes each message of a socket to a callback. No receive is ever awaited, so none can be lost to a timeout."""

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
        for _ in range(MAX_MESSAGES_PER_DRAIN):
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
class PeerState:
    """What a socket keeps for each of its connections."""

    bulk_out: BulkSender
    bulk_in: BulkReader = field(default_factory=BulkReader)
    unanswered_bytes: int = 0
    last_received_at: float = 0.0


class Socket:
    """A socket that sends the frames for a peer from one iteration of the event loop as one message.

    `on_event` is called for each of ZeroMQ's events in `event_mask`.
    """

    def __init__(
        self, kind: int, wire: WireOptions, handler: FrameHandler, event_mask: int, on_event: Callable[[int], None]
    ) -> None:
        self._socket: Any = zmq.Context.instance().socket(kind)
        self._is_router = kind == zmq.ROUTER
        self._handler = handler
        self._outbox: dict[bytes, list[tuple[Frame, Sequence[bytes]]]] = {}  # by peer
        self._peers: LRUCache[bytes, PeerState] = LRUCache(MAX_PEERS)
        # Credit bounds the queues. A high-water mark would drop frames of unrelated requests, or stop reading
        # heartbeats.
        self._socket.set(zmq.SNDHWM, 0)
        self._socket.set(zmq.RCVHWM, 0)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        wire.apply(self._socket, self._is_router)
        self._reader = SocketReader(self._socket, self._receive)
        events: Any = self._socket.get_monitor_socket(event_mask, f"inproc://{uuid.uuid4()}")
        self._monitor = SocketReader(events, lambda parts: on_event(parse_monitor_message(parts)["event"]))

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
            messages = [message for message in messages if not state.bulk_out.try_enqueue(*message)]
            if len(messages) > 1:
                batch = Frame(batch=Batch(frames=[frame for frame, _ in messages]))
                messages = [(batch, [buffer for _, buffers in messages for buffer in buffers])]
            for frame, buffers in messages:
                self._write(peer, [frame.SerializeToString(), *buffers])
            state.bulk_out.fill_window()

    def _write(self, peer: bytes, parts: Sequence[bytes | memoryview]) -> None:
        if self._is_router:
            self._socket.send(peer, NOBLOCK | SNDMORE)
        for part in parts[:-1]:
            self._socket.send(part, NOBLOCK | SNDMORE)
        self._socket.send(parts[-1], NOBLOCK)
        self._reader.drain_soon()  # the descriptor is edge-triggered, and a send can swallow the edge

    def _peer(self, peer: bytes) -> PeerState:
        if peer not in self._peers:
            self._peers[peer] = PeerState(BulkSender(partial(self._write, peer)))
        return self._peers[peer]

    def _receive(self, parts: list[bytes]) -> None:
        peer = parts.pop(0) if self._is_router else b""
        state = self._peer(peer)
        state.last_received_at = time.monotonic()
        try:
            message = Frame.FromString(parts.pop(0))
            if message.HasField("fragment"):
                return self._receive_fragment(peer, state, message, parts)
        except DecodeError:
            return REFUSED.labels("stream", "malformed").inc()
        # The sender's heartbeat may be queued behind its own data, so a ping shows it that the link is alive.
        state.unanswered_bytes += sum(map(len, parts))
        if state.unanswered_bytes > 2 * FRAGMENT_BYTES:
            state.unanswered_bytes = 0
            self._send(peer, PING, ())
        if message.HasField("batch"):
            buffers = iter(parts)
            for frame in message.batch.frames:
                self._handle(peer, frame, list(islice(buffers, len(frame.data.tensors))))
        elif message.HasField("fragment_received"):
            state.bulk_out.on_ack()
        else:
            self._handle(peer, message, parts)

    def _receive_fragment(self, peer: bytes, state: PeerState, message: Frame, parts: list[bytes]) -> None:
        if not message.fragment.is_dropped:
            self._write(peer, [FRAGMENT_ACK.SerializeToString()])
        if whole := state.bulk_in.add(message.fragment, b"".join(parts)):
            self._handle(peer, Frame.FromString(whole[0]), whole[1:])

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

    def __init__(self, host: str, port: int, wire: WireOptions, handler: FrameHandler) -> None:
        super().__init__(zmq.ROUTER, wire, handler, HANDSHAKE_EVENTS, self._on_connection_event)
        self._num_handshaking = 0
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://{host}:{port}")
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _on_connection_event(self, event: int) -> None:
        """Not every failed handshake has an event, so this counts the peers that leave before they finish one."""
        if event == zmq.EVENT_DISCONNECTED and self._num_handshaking:
            REFUSED.labels("stream", "handshake").inc()
        if event == zmq.EVENT_DISCONNECTED and self._expiry_timer is None:
            self._expiry_timer = asyncio.get_running_loop().call_later(2 * TRANSFER_TTL_SECONDS, self._expire_transfers)
        self._num_handshaking = max(0, self._num_handshaking + (1 if event == zmq.EVENT_ACCEPTED else -1))

    def _expire_transfers(self) -> None:
        """Drop the transfers of every silent peer, since ZeroMQ does not say which one has left."""
        self._expiry_timer = None
        for peer, state in list(self._peers.items()):
            if time.monotonic() - state.last_received_at > TRANSFER_TTL_SECONDS:
                state.bulk_out = BulkSender(partial(self._write, peer))
                state.bulk_in = BulkReader()

    def sender(self, peer: bytes) -> Send:
        return partial(self._send, peer)


class DealerSocket(Socket):
    """One connection to a stage's `RouterSocket`. It never reconnects, since frames may have been lost."""

    def __init__(self, endpoint: str, wire: WireOptions, handler: FrameHandler, on_lost: Callable[[], None]) -> None:
        super().__init__(zmq.DEALER, wire, handler, DISCONNECT_EVENTS, lambda _: on_lost())
        self._socket.ipv6 = "[" in endpoint
        self._socket.reconnect_ivl = 60_000  # the owner closes a lost socket long before this many milliseconds
        try:
            self._socket.connect(f"tcp://{endpoint.removeprefix('tcp://')}")
        except zmq.ZMQError:
            self.close()
            raise

    def send(self, frame: Frame, buffers: Sequence[bytes] = ()) -> None:
        self._send(b"", frame, buffers)


class DealerPool:
    """A `DealerSocket` for each endpoint, opened on first use and dropped when its connection breaks."""

    def __init__(
        self, wire: WireOptions, handler: Callable[[str, Frame, list[bytes]], None], on_lost: Callable[[str], None]
    ) -> None:
        self._wire = wire
        self._handler = handler
        self._on_lost = on_lost
        self._sockets: dict[str, DealerSocket] = {}

    def __getitem__(self, endpoint: str) -> DealerSocket:
        self.connect(endpoint)
        return self._sockets[endpoint]

    def connect(self, endpoint: str) -> None:
        if endpoint not in self._sockets:
            self._sockets[endpoint] = DealerSocket(
                endpoint,
                self._wire,
                lambda _, *message: self._handler(endpoint, *message),
                lambda: self._drop(endpoint),
            )

    def _drop(self, endpoint: str) -> None:
        self._sockets.pop(endpoint).close()
        self._on_lost(endpoint)

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()
