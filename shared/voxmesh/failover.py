"""A client's gateways, and what it keeps of a call, so that another of them can go on with it."""

import asyncio
import os
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc

from voxmesh.errors import MeshError, Reason, Unavailable
from voxmesh.v1.gateway_pb2_grpc import GatewayStub
from voxmesh.v1.live_pb2 import LiveCheckpoint, LiveEvent, LiveRequest
from voxmesh.v1.types_pb2 import Checkpoint, Event, Finish

T = TypeVar("T")
Addresses = str | Sequence[str]
Tls = bool | str | os.PathLike[str]
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
# During a call, a gateway that is frozen or cut off is noticed within 5 s.
FAILOVER_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # which bounds a try to connect
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
]
ROUNDS = 5  # through all the gateways, without getting further
ROUND_SECONDS = 0.5


def is_gateway_lost(error: MeshError) -> bool:
    """A request that has been losing replicas would only lose more of them by way of another gateway."""
    return isinstance(error, Unavailable) and error.reason != Reason.REPLICA_LOST


class Gateways:
    """A channel to each. Calls go to one of them until it is lost, and then to the next."""

    def __init__(self, flavour: Any, address: Addresses, api_key: str, tls: Tls) -> None:
        self._addresses = [address] if isinstance(address, str) else list(address)
        if not self._addresses:
            raise ValueError("give at least one address")
        self.has_spare = len(self._addresses) > 1
        options = CHANNEL_OPTIONS + (FAILOVER_OPTIONS if self.has_spare else [])
        self._open_channel = partial(flavour.insecure_channel, options=options)
        if tls:
            credentials = grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
            self._open_channel = partial(flavour.secure_channel, credentials=credentials, options=options)
        self.channels: list[Any] = []  # also those that were replaced, whose calls may go on
        self._stubs = [self._connect(own) for own in self._addresses]
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self.current = 0

    def _connect(self, address: str) -> GatewayStub:
        self.channels.append(self._open_channel(address))
        return GatewayStub(self.channels[-1])

    def call(self, method: str, request: Any, **options: Any) -> Any:
        return getattr(self._stubs[self.current], method)(request, metadata=self._metadata, **options)

    def leave(self, index: int, error: MeshError, num_fruitless: int) -> float:
        """Raise the error, unless another try may help. Returns the seconds to wait before that."""
        if not (self.has_spare and is_gateway_lost(error)) or num_fruitless > ROUNDS * len(self._stubs):
            raise error
        if self.current == index:
            self.current = (index + 1) % len(self._stubs)
            if error.reason == Reason.DRAINING:  # the address may be a load balancer's
                self._stubs[index] = self._connect(self._addresses[index])
        return ROUND_SECONDS if num_fruitless % len(self._stubs) == 0 else 0


class Inputs(Generic[T]):
    """A caller's stream of messages, which each attempt reads from the oldest one that is kept.

    A failed attempt may still be waiting for the next message. What it gets is kept for the one that follows.
    """

    def __init__(self, source: Iterable[T] | AsyncIterable[T]) -> None:
        self._source: Any = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        self.kept: dict[int, T] = {}  # by number
        self._count = 0
        self._has_ended = False
        self._lock = threading.Lock()
        self._fetching: asyncio.Future[None] | None = None

    def _keep(self, message: T | None) -> None:
        if message is None:
            self._has_ended = True
        else:
            self.kept[self._count] = message
            self._count += 1

    def read(self) -> Iterator[T]:
        number = min(self.kept.copy(), default=self._count)
        while number < self._count or not self._has_ended:
            if number < self._count:
                if (message := self.kept.get(number)) is not None:
                    yield message
                number += 1
                continue
            with self._lock:
                if number == self._count and not self._has_ended:
                    self._keep(next(self._source, None))

    async def _fetch(self) -> None:
        is_async = isinstance(self._source, AsyncIterator)
        self._keep(await anext(self._source, None) if is_async else next(self._source, None))

    async def read_async(self) -> AsyncIterator[T]:
        number = min(self.kept, default=self._count)
        while number < self._count or not self._has_ended:
            if number < self._count:
                if (message := self.kept.get(number)) is not None:
                    yield message
                number += 1
                continue
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.ensure_future(self._fetch())
            await asyncio.shield(self._fetching)

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()


class Resumption:
    """As it stands, for a call that gives the same messages each time. It is repeated, and the known ones skipped."""

    def __init__(self, first: Any, inputs: Iterable[Any] | AsyncIterable[Any] = ()) -> None:
        self.first = first
        self.inputs = Inputs(inputs)
        self._num_delivered = 0
        self._num_received = 0

    def opening(self) -> list[Any]:
        """An attempt's messages before `inputs`."""
        self._num_received = 0
        return [self.first]

    def receive(self, message: Any) -> list[Any]:
        """What the caller gets of it."""
        self._num_received += 1
        if self._num_received <= self._num_delivered:
            return []
        self._num_delivered += 1
        return [message]

    def interrupt(self, error: MeshError) -> list[Any] | None:
        """What the caller gets before the next attempt, or None if all has come. It raises if it cannot go on."""
        return []


class ReplyResumption(Resumption):
    """Each event carries a part of a checkpoint, from which a gateway makes only what is still missing."""

    def __init__(self, first: Any, inputs: Iterable[Any] | AsyncIterable[Any] = ()) -> None:
        super().__init__(first, inputs)
        self._checkpoint = Checkpoint()
        self._can_resume = True
        self._has_finished = False

    def opening(self) -> list[Any]:
        first = type(self.first)()
        first.CopyFrom(self.first)
        first.options.resume.CopyFrom(self._checkpoint)
        return [first]

    def receive(self, message: Event) -> list[Event]:
        self._can_resume &= message.HasField("checkpoint") or message.HasField("work")
        self._has_finished = message.HasField("finish")
        self._checkpoint.MergeFrom(message.checkpoint)
        message.ClearField("checkpoint")
        return [message]

    def interrupt(self, error: MeshError) -> list[Event] | None:
        if self._has_finished:
            return None
        if not self._can_resume:
            raise error
        return []


class LiveResumption(Resumption):
    """It keeps the history as the gateway reports it, and the inputs that are not yet part of that."""

    def __init__(self, first: LiveRequest, inputs: Iterable[LiveRequest] | AsyncIterable[LiveRequest]) -> None:
        super().__init__(first, inputs)
        self._checkpoint = LiveCheckpoint()
        self._is_replying = False

    def opening(self) -> list[LiveRequest]:
        return [self.first, LiveRequest(resume=self._checkpoint)]

    def receive(self, message: LiveEvent) -> list[LiveEvent]:
        if message.HasField("checkpoint"):
            self._advance(message.checkpoint)
            message.ClearField("checkpoint")
        if message.HasField("reply_started") or message.reply.HasField("finish"):
            self._is_replying = message.HasField("reply_started")
        return [message] if message.WhichOneof("event") else []

    def interrupt(self, error: MeshError) -> list[LiveEvent]:
        was_replying = self._is_replying
        self._is_replying = False
        return [LiveEvent(reply=Event(finish=Finish(reason="failed")))] if was_replying else []

    def _advance(self, update: LiveCheckpoint) -> None:
        known = {item.id: item for item in self._checkpoint.items}
        checkpoint = LiveCheckpoint()
        checkpoint.CopyFrom(update)
        for item in checkpoint.items:
            if not item.HasField("message"):
                item.CopyFrom(known[item.id])
        self._forget(
            update.num_requests - self._checkpoint.num_requests, update.audio_bytes - self._checkpoint.audio_bytes
        )
        self._checkpoint = checkpoint

    def _forget(self, num_requests: int, audio_bytes: int) -> None:
        """The oldest of each kind."""
        kept = self.inputs.kept
        for number, request in kept.copy().items():
            if request.HasField("audio"):
                if len(request.audio) <= audio_bytes:
                    del kept[number]
                elif audio_bytes > 0:
                    kept[number] = LiveRequest(audio=request.audio[audio_bytes:])
                audio_bytes -= len(request.audio)
            elif num_requests > 0:
                num_requests -= 1
                del kept[number]
