"""What a client keeps of a call, so that another gateway can continue it."""

import asyncio
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from voxmesh.errors import MeshError
from voxmesh.v1.live_pb2 import LiveCheckpoint, LiveEvent, LiveRequest
from voxmesh.v1.types_pb2 import Checkpoint, Event, Finish

T = TypeVar("T")


class ReplayableInputs(Generic[T]):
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

    def _must_fetch(self, number: int) -> bool:
        return number == self._count and not self._has_ended

    def _numbers(self) -> Iterator[int]:
        """Count from the oldest kept message, until the source has ended."""
        number = min(self.kept.copy(), default=self._count)
        while not (self._has_ended and number >= self._count):
            yield number
            number += 1

    def read(self) -> Iterator[T]:
        for number in self._numbers():
            if self._must_fetch(number):
                with self._lock:
                    if self._must_fetch(number):  # a failed attempt's thread may have fetched it meanwhile
                        self._keep(next(self._source, None))
            if (message := self.kept.get(number)) is not None:
                yield message

    async def _fetch(self) -> None:
        is_async = isinstance(self._source, AsyncIterator)
        self._keep(await anext(self._source, None) if is_async else next(self._source, None))

    async def read_async(self) -> AsyncIterator[T]:
        for number in self._numbers():
            while self._must_fetch(number):
                if self._fetching is None or self._fetching.done():
                    self._fetching = asyncio.ensure_future(self._fetch())
                await asyncio.shield(self._fetching)
            if (message := self.kept.get(number)) is not None:
                yield message

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()


class Resumption:
    """Resumes a call that gives the same responses each time, by repeating it and skipping those already delivered."""

    def __init__(self, first: Any, inputs: Iterable[Any] | AsyncIterable[Any] = ()) -> None:
        self.first = first
        self.inputs = ReplayableInputs(inputs)
        self._num_delivered = 0
        self._num_received = 0

    def opening(self) -> list[Any]:
        """Return the messages that an attempt sends before `inputs`."""
        self._num_received = 0
        return [self.first]

    def receive(self, message: Any) -> list[Any]:
        """Return what the caller gets of a response."""
        self._num_received += 1
        if self._num_received <= self._num_delivered:
            return []
        self._num_delivered += 1
        return [message]

    def interrupt(self, error: MeshError) -> list[Any] | None:
        """Return what the caller gets before the next attempt, or None if all has come. Raise if it cannot resume."""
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
    """Resumes a conversation from the history that the gateway reported, and the inputs that are not yet in it."""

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
        self._drop_inputs(
            update.num_requests - self._checkpoint.num_requests, update.audio_bytes - self._checkpoint.audio_bytes
        )
        self._checkpoint = checkpoint

    def _drop_inputs(self, num_requests: int, audio_bytes: int) -> None:
        """Drop the oldest requests and the oldest audio, which the checkpoint now covers."""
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
