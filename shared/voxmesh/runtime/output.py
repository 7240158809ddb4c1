"""Coalescing a job's text into fewer messages, and attaching to each chunk the choices that a replay would need."""

import asyncio

from voxmesh.core.chunk import Chunk
from voxmesh.transport.stream import StreamSender
from voxmesh.v1.types_pb2 import Trail

TEXT_KINDS = ("text", "tokens")


class TextFlusher:
    """Sends the held text of all of a stage's jobs at the same moment, so that it leaves as one message."""

    def __init__(self) -> None:
        self._outputs_by_delay: dict[float, dict[JobOutput, None]] = {}

    def flush_after(self, seconds: float, output: "JobOutput") -> None:
        if seconds not in self._outputs_by_delay:
            self._outputs_by_delay[seconds] = {}
            asyncio.get_running_loop().call_later(seconds, self._flush, seconds)
        self._outputs_by_delay[seconds][output] = None

    def _flush(self, seconds: float) -> None:
        for output in self._outputs_by_delay.pop(seconds):
            output.flush()


class JobOutput:
    """One outgoing stream of a job.

    Each message wakes up to three processes, which on few cores costs a good part of a decode step. So text after the
    first chunk may be held briefly, and joined with the text that follows.
    """

    def __init__(self, stream: StreamSender, flusher: TextFlusher) -> None:
        self.stream = stream
        self._flusher = flusher
        self._held: Chunk | None = None
        self._has_sent_text = False
        self._unsent_trail: Trail | None = None

    def add_trail(self, trail: Trail) -> None:
        """These choices travel with the next chunk."""
        if self._unsent_trail is None:
            self._unsent_trail = Trail()
        self._unsent_trail.MergeFrom(trail)

    def put(self, chunk: Chunk, hold_seconds: float | None) -> None:
        """Send the chunk. If it is text, it may first be held for `hold_seconds`."""
        if (held := self._held) and held.kind == chunk.kind:
            held.text += chunk.text
            held.tokens = [*held.tokens, *chunk.tokens]
            held.logprobs = [*held.logprobs, *chunk.logprobs]
        else:
            self.flush()
            self._held = Chunk(**vars(chunk))  # a copy, since the worker may cache its chunk and `flush` changes it
        can_hold = chunk.kind == "reasoning" or (chunk.kind in TEXT_KINDS and self._has_sent_text)
        if can_hold and hold_seconds is not None:
            self._flusher.flush_after(hold_seconds, self)
        else:
            self.flush()

    def flush(self) -> None:
        if chunk := self._held:
            chunk.trail = self._unsent_trail
            self._held = self._unsent_trail = None
            self._has_sent_text |= chunk.kind in TEXT_KINDS
            self.stream.put(chunk)
