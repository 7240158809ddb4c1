"""Large frames, cut into fragments, so that they hold up neither heartbeats nor other requests' frames.

Whatever has been handed to the network is ahead of all that follows. So fragments are acknowledged, and only as many
are in flight as the link carries in a moment.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from voxmesh.core.limits import MAX_REQUEST_BYTES
from voxmesh.v1.stream_pb2 import Fragment, Frame

MAX_MESSAGE_BYTES = 16 * MAX_REQUEST_BYTES  # embeddings outgrow their files
FRAGMENT_BYTES = 128 * 1024
BULK_BYTES = 2 * FRAGMENT_BYTES  # a smaller frame goes whole
MIN_WINDOW = 2  # fragments
MAX_WINDOW = 128
QUEUE_SECONDS = 0.05  # the delay that a growing window may add

Piece = tuple[Fragment, memoryview]


@dataclass
class Transfer:
    """One request's frames that wait, in order."""

    id: int
    pieces: deque[Piece] = field(default_factory=deque)


def _cut(transfer: int, parts: Sequence[bytes]) -> Iterator[Piece]:
    for index, part in enumerate(parts):
        for start in range(0, len(part) or 1, FRAGMENT_BYTES):
            end = start + FRAGMENT_BYTES
            ends_part = end >= len(part)
            ends_message = ends_part and index == len(parts) - 1
            yield (
                Fragment(transfer=transfer, ends_part=ends_part, ends_message=ends_message),
                memoryview(part)[start:end],
            )


class BulkSender:
    """For one peer. Requests take turns, a fragment each."""

    def __init__(self, send: Callable[[Sequence[bytes | memoryview]], None]) -> None:
        self._send = send
        self._transfers: dict[tuple[str, int], Transfer] = {}
        self._ids = itertools.count(1)
        self._sent_at: deque[float] = deque()  # of the fragments in flight
        self._window = MIN_WINDOW
        self._least_round_trip = math.inf

    def holds_back(self, frame: Frame, buffers: Sequence[bytes]) -> bool:
        """Take a frame that is large, or whose stream has one waiting. The end of a request drops what it has here."""
        key = frame.request_id, frame.epoch
        transfer = self._transfers.get(key)
        if transfer is None:
            if sum(map(len, buffers)) + frame.ByteSize() <= BULK_BYTES:
                return False
            transfer = self._transfers[key] = Transfer(next(self._ids))
        elif frame.HasField("cancel") or frame.end.HasField("error"):
            del self._transfers[key]
            self._send([Frame(fragment=Fragment(transfer=transfer.id, is_dropped=True)).SerializeToString()])
            return False
        elif frame.WhichOneof("body") not in ("data", "end"):
            return False
        transfer.pieces.extend(_cut(transfer.id, [frame.SerializeToString(), *buffers]))
        return True

    def send_some(self) -> None:
        while self._transfers and len(self._sent_at) < self._window:
            key = next(iter(self._transfers))
            transfer = self._transfers.pop(key)
            fragment, data = transfer.pieces.popleft()
            if transfer.pieces:
                self._transfers[key] = transfer
            self._sent_at.append(time.monotonic())
            self._send([Frame(fragment=fragment).SerializeToString(), data])

    def send_whole(self) -> None:
        """For a peer that turns out to read no fragments."""
        reader = BulkReader()
        for transfer in self._transfers.values():
            for fragment, data in transfer.pieces:
                if parts := reader.add(fragment, bytes(data)):
                    self._send(parts)
        self._transfers.clear()

    def note_received(self) -> None:
        """Each burst starts from a small window, since the link may have changed."""
        if not self._sent_at:
            return
        round_trip = time.monotonic() - self._sent_at.popleft()
        self._least_round_trip = min(self._least_round_trip, round_trip)
        change = 1 if round_trip < self._least_round_trip + QUEUE_SECONDS else -1
        self._window = min(max(self._window + change, MIN_WINDOW), MAX_WINDOW) if self._transfers else MIN_WINDOW
        self.send_some()


@dataclass
class Assembly:
    parts: list[bytes] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)  # of the next part
    size: int = 0


class BulkReader:
    def __init__(self) -> None:
        self._assemblies: dict[int, Assembly] = {}

    def add(self, fragment: Fragment, data: bytes) -> list[bytes] | None:
        """A message's parts, once it is whole."""
        assembly = self._assemblies.pop(fragment.transfer, None) or Assembly()
        if fragment.is_dropped:
            return None
        assembly.size += len(data)
        if assembly.size > MAX_MESSAGE_BYTES:
            raise DecodeError
        assembly.pieces.append(data)
        if fragment.ends_part:
            assembly.parts.append(b"".join(assembly.pieces))
            assembly.pieces.clear()
        if fragment.ends_message:
            return assembly.parts
        self._assemblies[fragment.transfer] = assembly
        return None
