"""Large frames, cut into fragments, so that they hold up neither heartbeats nor other requests' frames.

Bytes that were handed to the network delay everything that is sent after them. So each fragment is acknowledged, and a
congestion window keeps only as many in flight as the link carries in about `QUEUE_SECONDS`.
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

MAX_MESSAGE_BYTES = 16 * MAX_REQUEST_BYTES  # embeddings are larger than the files that they come from
FRAGMENT_BYTES = 128 * 1024
BULK_BYTES = 2 * FRAGMENT_BYTES  # a smaller frame goes whole
MIN_WINDOW = 2  # fragments
MAX_WINDOW = 128
QUEUE_SECONDS = 0.05  # the delay that a growing window may add


@dataclass
class Transfer:
    """The unsent fragments of one request's frames, in order."""

    id: int
    fragments: deque[tuple[Fragment, memoryview]] = field(default_factory=deque)


def _split(transfer: int, parts: Sequence[bytes]) -> Iterator[tuple[Fragment, memoryview]]:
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
    """Sends large frames to one peer, round robin over the requests, one fragment at a time."""

    def __init__(self, send: Callable[[Sequence[bytes | memoryview]], None]) -> None:
        self._send = send
        self._transfers: dict[tuple[str, int], Transfer] = {}
        self._ids = itertools.count(1)
        self._sent_at: deque[float] = deque()  # when each fragment in flight was sent
        self._window = MIN_WINDOW
        self._min_rtt_seconds = math.inf

    def try_enqueue(self, frame: Frame, buffers: Sequence[bytes]) -> bool:
        """Queue a frame that is large, or must stay behind a large one. Return False if the caller is to send it.

        A cancel or an error drops the request's queued fragments.
        """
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
        transfer.fragments.extend(_split(transfer.id, [frame.SerializeToString(), *buffers]))
        return True

    def fill_window(self) -> None:
        while self._transfers and len(self._sent_at) < self._window:
            key = next(iter(self._transfers))
            transfer = self._transfers.pop(key)
            fragment, data = transfer.fragments.popleft()
            if transfer.fragments:
                self._transfers[key] = transfer
            self._sent_at.append(time.monotonic())
            self._send([Frame(fragment=fragment).SerializeToString(), data])

    def on_ack(self) -> None:
        """Resize the window by the round trip. Each burst starts from a small one, since the link may have changed."""
        if not self._sent_at:
            return
        rtt_seconds = time.monotonic() - self._sent_at.popleft()
        self._min_rtt_seconds = min(self._min_rtt_seconds, rtt_seconds)
        change = 1 if rtt_seconds < self._min_rtt_seconds + QUEUE_SECONDS else -1
        if self._transfers:
            self._window = min(max(self._window + change, MIN_WINDOW), MAX_WINDOW)
        else:
            self._window = MIN_WINDOW
        self.fill_window()


@dataclass
class PartialMessage:
    parts: list[bytes] = field(default_factory=list)
    fragments: list[bytes] = field(default_factory=list)  # the received bytes of the next part
    num_bytes: int = 0


class BulkReader:
    def __init__(self) -> None:
        self._partial_messages: dict[int, PartialMessage] = {}

    def add(self, fragment: Fragment, data: bytes) -> list[bytes] | None:
        """Return a message's parts once its last fragment has come."""
        message = self._partial_messages.pop(fragment.transfer, None) or PartialMessage()
        if fragment.is_dropped:
            return None
        message.num_bytes += len(data)
        if message.num_bytes > MAX_MESSAGE_BYTES:
            raise DecodeError
        message.fragments.append(data)
        if fragment.ends_part:
            message.parts.append(b"".join(message.fragments))
            message.fragments.clear()
        if fragment.ends_message:
            return message.parts
        self._partial_messages[fragment.transfer] = message
        return None
