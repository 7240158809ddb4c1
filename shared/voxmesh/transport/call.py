"""The caller's side of a request: open it along a route, feed the first stage, read every stage's reports."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from voxmesh.core.chunk import Chunk
from voxmesh.errors import Cancelled, MeshError, Overloaded, Reason, TimedOut, Unavailable
from voxmesh.transport.socket import DealerPool, WireOptions
from voxmesh.transport.stream import Key, StreamReceiver, StreamSender
from voxmesh.v1.stream_pb2 import Frame, Open, Timing
from voxmesh.v1.types_pb2 import Finish, Options, Signal, Trail

PING_SECONDS = 1.0
Input = Sequence[Chunk] | AsyncIterable[Chunk]


class Hop(NamedTuple):
    stage: str
    endpoint: str


def _joined_text(first: Chunk, second: Chunk) -> Chunk:
    trail = Trail()
    for chunk in (first, second):
        if chunk.trail is not None:
            trail.MergeFrom(chunk.trail)
    tokens = [*first.tokens, *second.tokens]
    return Chunk("text", first.text + second.text, tokens, trail=trail, logprobs=[*first.logprobs, *second.logprobs])


class Call:
    """One request. Use it as a context manager: leaving cancels whatever still runs."""

    def __init__(self, caller: "Caller", key: Key, route: Sequence[Hop], opening: Open) -> None:
        self._caller = caller
        self.key = key
        self.route = route
        self._links = {hop.endpoint: caller.links[hop.endpoint] for hop in route}
        self.stages = {hop.endpoint: hop.stage for hop in route}
        self._reports = {hop.endpoint: StreamReceiver(key, caller.window) for hop in route}
        self._input = StreamSender(key, self._links[route[0].endpoint].send, caller.window)
        self._unopened = set(self._links)
        self._pending_input: Input | None = None
        self._arrived: deque[tuple[str, Chunk]] = deque()
        self._loop = asyncio.get_running_loop()
        self._report_waiter: asyncio.Future[None] | None = None
        self._has_credit = asyncio.Event()
        self._feeder: asyncio.Task[None] | None = None
        self._error: MeshError | None = None
        self.finishes: dict[str, Finish] = {}
        self.timings: dict[str, Timing] = {}  # the latest from each stage
        self.progressed_at = time.monotonic()
        opening.window = caller.window
        for endpoint, next_endpoint in pairwise([*(hop.endpoint for hop in route), ""]):
            opening.next_endpoint = next_endpoint
            self._links[endpoint].send(key.frame(open=opening))

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        self.fail(Cancelled("the caller hung up"))

    async def exchange(self, chunks: Input) -> AsyncIterator[tuple[str, Chunk]]:
        """Feed `chunks` to the first stage, and yield (stage, chunk) until every stage has finished."""
        self.start(chunks)
        while report := await self.next_report():
            yield report

    def start(self, chunks: Input) -> None:
        """Data leaves only once every stage knows the request, so an unknown frame is always a late one."""
        if self._error:
            return
        if self._unopened:
            self._pending_input = chunks
        elif isinstance(chunks, AsyncIterable):
            self._feeder = asyncio.create_task(self._feed(chunks))
        else:  # the chunks are in memory already, so the sender's backlog may hold those that lack credit
            for chunk in chunks:
                self._input.put(chunk)
            self._input.end(Finish())

    async def next_report(self, joins_text: bool = False) -> tuple[str, Chunk] | None:
        """The next (stage, chunk), or None once every stage has finished.

        With `joins_text`, text chunks of one stage that have queued up behind each other come as one.
        """
        arrived = self._arrived
        while not arrived:
            if self._error:
                raise self._error
            if len(self.finishes) == len(self.route):
                return None
            self._report_waiter = self._loop.create_future()
            await self._report_waiter
        endpoint, chunk = arrived.popleft()
        self._reports[endpoint].consumed()
        while joins_text and arrived and arrived[0][0] == endpoint and chunk.kind == arrived[0][1].kind == "text":
            chunk = _joined_text(chunk, arrived.popleft()[1])
            self._reports[endpoint].consumed()
        self.progressed_at = time.monotonic()
        return self.stages[endpoint], chunk

    async def _feed(self, chunks: AsyncIterable[Chunk]) -> None:
        try:
            async for chunk in chunks:
                while self._input.blocked:
                    self._has_credit.clear()
                    await self._has_credit.wait()
                self._input.put(chunk)
                self.progressed_at = time.monotonic()
            self._input.end(Finish())
        except MeshError as error:
            self.fail(error)
        except Exception as error:
            self.fail(Cancelled(f"the input stream broke: {error!r}"))

    def _wake_reader(self) -> None:
        if self._report_waiter and not self._report_waiter.done():
            self._report_waiter.set_result(None)

    def receive(self, endpoint: str, frame: Frame, buffers: list[bytes]) -> None:
        self.progressed_at = time.monotonic()
        match frame.WhichOneof("body"):
            case "data" | "end":
                try:
                    event = self._reports[endpoint].receive(frame, buffers, self._links[endpoint].send)
                except MeshError as error:
                    return self.fail(error)
                if isinstance(event, Chunk):
                    self._arrived.append((endpoint, event))
                    self._wake_reader()
                elif event is not None:
                    self.finishes[self.stages[endpoint]] = event
                    if len(self.finishes) == len(self.route):
                        self._wake_reader()
            case "opened":
                self._unopened.discard(endpoint)
                if frame.HasField("timing"):
                    self.timings[self.stages[endpoint]] = frame.timing
                if not self._unopened and (chunks := self._pending_input) is not None:
                    self._pending_input = None
                    self.start(chunks)
            case "credit" | "decline":
                self._input.receive(frame)
                self._has_credit.set()

    def needs(self, endpoint: str) -> bool:
        """Whether the stage at `endpoint` is on the route and has not finished."""
        return endpoint in self._reports and not self._reports[endpoint].closed

    def fail(self, error: MeshError) -> None:
        """Release the call, however it has ended, and cancel it in the stages. A second call does nothing."""
        if self._caller.calls.pop(self.key, None) is None:
            return
        self._error = error
        self._arrived.clear()
        self._wake_reader()
        if self._feeder:
            self._feeder.cancel()
        for endpoint, link in self._links.items():
            if self.needs(endpoint):
                link.send(self.key.frame(cancel=Signal()))


class Caller:
    """Holds a process's calls. Its owner must keep `run` going, which renews their leases and ends those that stall."""

    def __init__(self, window: int, max_calls: int, stall_seconds: float, wire: WireOptions = WireOptions()) -> None:  # noqa: B008
        self.window = window
        self.max_calls = max_calls
        self._stall_seconds = stall_seconds
        self.calls: dict[Key, Call] = {}
        self.links = DealerPool(wire, self._receive, self._on_link_lost)
        self.on_lost: Callable[[str], None] = lambda endpoint: None
        self._opened = asyncio.Event()

    def open(self, route: Sequence[Hop], options: Options, key: Key | None = None, **opening: Any) -> Call:
        """`opening` holds further fields of `Open`."""
        if len(self.calls) >= self.max_calls:
            raise Overloaded(f"the limit of {self.max_calls} requests at once is reached; try again shortly")
        key = key or Key(uuid.uuid4().hex, 0)
        self.calls[key] = Call(self, key, route, Open(options=options, **opening))
        self._opened.set()
        return self.calls[key]

    def fail_calls_through(self, endpoint: str, why: str) -> None:
        """End the calls that still need the stage at `endpoint`."""
        for call in list(self.calls.values()):
            if call.needs(endpoint):
                message = f"the {call.stages[endpoint]} at {endpoint.removeprefix('tcp://')} {why}"
                call.fail(Unavailable(message, reason=Reason.REPLICA_LOST, endpoint=endpoint))

    def _on_link_lost(self, endpoint: str) -> None:
        self.on_lost(endpoint)
        self.fail_calls_through(endpoint, "is out of reach")

    def _receive(self, endpoint: str, frame: Frame, buffers: list[bytes]) -> None:
        if call := self.calls.get(Key.of(frame)):
            call.receive(endpoint, frame, buffers)

    async def run(self) -> None:
        while True:
            if not self.calls:
                self._opened.clear()
                await self._opened.wait()
            await asyncio.sleep(PING_SECONDS)
            now = time.monotonic()
            for call in list(self.calls.values()):
                if now - call.progressed_at > self._stall_seconds:
                    call.fail(TimedOut(f"the request made no progress for {self._stall_seconds:g} s"))
            in_use = {endpoint for call in self.calls.values() for endpoint in call.stages if call.needs(endpoint)}
            for endpoint in in_use:
                self.links[endpoint].send(Frame(ping=Signal()))

    def close(self, error: MeshError) -> None:
        for call in list(self.calls.values()):
            call.fail(error)
        self.links.close()
