"""The two ends of one stream. They touch no socket: each is given a function that sends."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from voxmesh import errors
from voxmesh.core.chunk import Chunk
from voxmesh.errors import MeshError, Unavailable
from voxmesh.v1.stream_pb2 import End, Frame
from voxmesh.v1.types_pb2 import Finish, Signal

Outcome = Finish | MeshError
Payload = Sequence[bytes] | Chunk  # what goes with a frame: its tensors' bytes, or within a process the chunk itself
Send = Callable[[Frame, Any], None]  # takes a `Payload`, which for a socket must be bytes


class Key(NamedTuple):
    """Names one attempt at one request."""

    request_id: str
    epoch: int

    @classmethod
    def of(cls, frame: Frame) -> "Key":
        return cls(frame.request_id, frame.epoch)

    def frame(self, **fields: object) -> Frame:
        return Frame(request_id=self.request_id, epoch=self.epoch, **fields)  # type: ignore[arg-type]


class StreamSender:
    """The sending end. Its owner stops producing while it is `blocked`, which bounds the backlog."""

    def __init__(self, key: Key, send: Send, window: int, by_reference: bool = False) -> None:
        self._key = key
        self._send = send
        self._by_reference = by_reference
        self._credit = window
        self._sequence = 0
        self._backlog: deque[Chunk] = deque()
        self._finish: Finish | None = None
        self.closed = False
        self.blocked = window <= 0

    def put(self, chunk: Chunk) -> None:
        """Send the chunk when there is credit. What leaves the process is a copy of its tensors."""
        if not self.closed:
            self._backlog.append(chunk)
            self._flush()

    def end(self, outcome: Outcome) -> None:
        """End the stream. A finish is sent after the backlog, and an error at once."""
        if isinstance(outcome, MeshError):
            self._close(End(error=outcome.to_proto()))
        else:
            self._finish = outcome
            self._flush()

    def receive(self, frame: Frame) -> None:
        if frame.HasField("decline"):
            self._close(End(finish=Finish()))
        else:
            self._credit += frame.credit
            self._flush()

    def _flush(self) -> None:
        while self._backlog and self._credit > 0:
            chunk = self._backlog.popleft()
            frame = Frame(request_id=self._key.request_id, epoch=self._key.epoch, sequence=self._sequence)
            if self._by_reference:
                frame.data.SetInParent()
                self._send(frame, chunk)
            else:
                chunk.fill(frame.data, with_data=False)
                self._send(frame, [chunk.tensors[name].tobytes() for name in sorted(chunk.tensors)])
            self._sequence += 1
            self._credit -= 1
        self.blocked = not self.closed and self._credit <= 0
        if self._finish is not None and not self._backlog:
            self._close(End(finish=self._finish))

    def _close(self, end: End) -> None:
        if not self.closed:
            self.closed = True
            self.blocked = False
            self._backlog.clear()
            self._send(self._key.frame(sequence=self._sequence, end=end), ())


class StreamReceiver:
    """The receiving end. It checks order and credit; its owner calls `consumed` for each chunk it uses."""

    def __init__(self, key: Key, window: int) -> None:
        self._key = key
        self._window = window
        self._send: Send | None = None  # set by the sender's first frame
        self._sequence = 0
        self._credit = window
        self._unreturned_credit = 0
        self.closed = False

    def receive(self, frame: Frame, payload: Payload, send: Send) -> Chunk | Finish | None:
        """Return what a `data` or `end` frame holds, or None for a late one. Raise the sender's error."""
        if self.closed:
            return None
        self._send = send
        self.closed = frame.HasField("end")
        if self.closed and frame.end.HasField("error"):
            raise errors.from_proto(frame.end.error)
        if frame.sequence != self._sequence:
            raise Unavailable(f"a stream lost data: expected frame {self._sequence}, got {frame.sequence}")
        if self.closed:
            return frame.end.finish
        if self._credit == 0:
            raise MeshError("a sender went past its credit")
        self._sequence += 1
        self._credit -= 1
        return payload if isinstance(payload, Chunk) else Chunk.from_proto(frame.data, payload)

    def consumed(self) -> None:
        """Count one chunk as used. Credit goes back to the sender half a window at a time."""
        self._unreturned_credit += 1
        if self._send and not self.closed and 2 * self._unreturned_credit >= self._window:
            self._send(self._key.frame(credit=self._unreturned_credit), ())
            self._credit += self._unreturned_credit
            self._unreturned_credit = 0

    def send_slack(self, seconds: float) -> None:
        """Tell the sender how long it is until the listener runs out of audio."""
        if self._send and not self.closed:
            self._send(self._key.frame(slack_seconds=seconds), ())

    def decline(self) -> None:
        """Release a sender that would otherwise wait for credit for ever."""
        if self._send and not self.closed:
            self._send(self._key.frame(decline=Signal()), ())
        self.closed = True
