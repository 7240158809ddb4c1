"""A TCP proxy that stands for a bad network: delay, a bandwidth cap, resets and one-way stalls."""

import asyncio
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

CHUNK_BYTES = 16 * 1024
CHUNKS_IN_FLIGHT = 64  # Beyond this many, the sender's own buffers fill.
ABORT_ON_CLOSE = struct.pack("ii", 1, 0)

Direction = Literal["up", "down"]  # to the target, and from it


@dataclass
class Lane:
    """The state of one direction, which all of a proxy's connections share."""

    free_at: float = 0
    stalled_until: float = 0


class Proxy:
    """While entered, the proxy forwards from `address` to `target`. Each direction has the delay and the cap."""

    def __init__(
        self,
        target: tuple[str, int],
        address: tuple[str, int] = ("127.0.0.1", 0),
        delay_seconds: float = 0,
        bytes_per_second: float = float("inf"),
    ) -> None:
        self.target = target
        self._address = address
        self._delay_seconds = delay_seconds
        self._bytes_per_second = bytes_per_second
        self._lanes = {"up": Lane(), "down": Lane()}
        self._writers: set[asyncio.StreamWriter] = set()
        self._tasks: set[asyncio.Task] = set()
        self.num_bytes = 0

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._connect, *self._address)
        self.address = "{}:{}".format(*self._server.sockets[0].getsockname())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        self.reset()
        await asyncio.gather(*self._tasks)

    @property
    def is_in_use(self) -> bool:
        return bool(self._writers)

    def reset(self) -> None:
        """Both ends of every connection get an RST."""
        for writer in self._writers:
            with suppress(OSError):
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, ABORT_ON_CLOSE)
            writer.transport.abort()

    def stall(self, direction: Direction, seconds: float) -> None:
        """Hold everything in that direction, even the close of a connection."""
        self._lanes[direction].stalled_until = time.monotonic() + seconds

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.add(task := asyncio.current_task())
        writers = [writer]
        try:
            target_reader, target_writer = await asyncio.open_connection(*self.target)
            writers.append(target_writer)
            self._writers.update(writers)
            async with asyncio.TaskGroup() as group:
                for direction, source, sink in (("up", reader, target_writer), ("down", target_reader, writer)):
                    chunks = asyncio.Queue(CHUNKS_IN_FLIGHT)
                    group.create_task(self._receive(self._lanes[direction], source, chunks))
                    group.create_task(self._deliver(self._lanes[direction], chunks, sink))
        except* OSError:
            pass
        finally:
            self._writers.difference_update(writers)
            self._tasks.discard(task)
            for stream in writers:
                stream.close()

    async def _receive(self, lane: Lane, source: asyncio.StreamReader, chunks: asyncio.Queue) -> None:
        with suppress(OSError):
            while chunk := await source.read(CHUNK_BYTES):
                lane.free_at = max(lane.free_at, time.monotonic()) + len(chunk) / self._bytes_per_second
                await chunks.put((lane.free_at + self._delay_seconds, chunk))
        await chunks.put((time.monotonic() + self._delay_seconds, b""))

    async def _deliver(self, lane: Lane, chunks: asyncio.Queue, sink: asyncio.StreamWriter) -> None:
        while True:
            due_at, chunk = await chunks.get()
            while (seconds := max(due_at, lane.stalled_until) - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            if not chunk:
                raise ConnectionResetError
            self.num_bytes += len(chunk)
            sink.write(chunk)
            await sink.drain()
