"""Checkpoints of a live conversation. The client keeps them, and can resume from one on another gateway."""

import asyncio
from collections.abc import Callable

from voxmesh.core.limits import MAX_HISTORY_ITEMS, check_size
from voxmesh.errors import Conflict, InvalidInput
from voxmesh.v1.live_pb2 import LiveCheckpoint, LiveEvent, LiveRequest
from voxmesh_services.gateway.live.conversation import Conversation

CHECKPOINT_INTERVAL_BYTES = 96_000  # this much audio alone causes a checkpoint, so that the client can drop it
MAX_AUDIO_MS = 1e12


def _changes_state(event: LiveEvent) -> bool:
    if event.HasField("reply"):
        return event.reply.HasField("finish") or event.reply.HasField("tool_call")
    return not event.HasField("heard_delta")


class LiveCheckpoints:
    """This sits between a conversation and its client, and only forwards until it gets a `resume` request."""

    conversation: Conversation

    def __init__(self, send: Callable[[LiveEvent], None]) -> None:
        self._send = send
        self._is_enabled = False
        self._num_requests = 0
        self._audio_bytes = 0  # all the audio that the client has sent
        self._skipped_bytes = 0  # the part that went to an earlier gateway, or was refused
        self._last_sent = LiveCheckpoint()
        self._sent_items: dict[str, tuple[str, int]] = {}
        self._pending: list[LiveEvent] = []

    async def handle(self, request: LiveRequest) -> None:
        if request.HasField("resume"):
            return self._resume(request.resume)
        if request.HasField("audio"):
            self._audio_bytes += len(request.audio)
        else:
            self._num_requests += 1
        try:
            await self.conversation.handle(request)
        finally:
            self._skipped_bytes = self._audio_bytes - self.conversation.num_audio_bytes
            new_bytes = self._processed_bytes - self._last_sent.audio_bytes
            if self._is_enabled and (new_bytes >= CHECKPOINT_INTERVAL_BYTES or not request.HasField("audio")):
                self.emit(LiveEvent())

    def _resume(self, checkpoint: LiveCheckpoint) -> None:
        if self._is_enabled or self._audio_bytes or self.conversation.history.entries:
            raise Conflict("resume must come first, or just after the settings")
        check_size("resume", len(checkpoint.items), MAX_HISTORY_ITEMS, "items")
        if not 0 <= checkpoint.audio_ms < MAX_AUDIO_MS or min(checkpoint.audio_bytes, checkpoint.num_requests) < 0:
            raise InvalidInput("resume: it is not a checkpoint that a gateway gave")
        self._is_enabled = True
        self._num_requests = checkpoint.num_requests
        self._audio_bytes = self._skipped_bytes = checkpoint.audio_bytes
        self._last_sent = checkpoint
        self.conversation.restore(checkpoint)

    def emit(self, event: LiveEvent) -> None:
        """Events leave once the change that caused them is complete, and the first carries the checkpoint."""
        if not self._is_enabled:
            return self._send(event)
        if not self._pending:
            asyncio.get_running_loop().call_soon(self.flush)
        self._pending.append(event)

    def flush(self) -> None:
        events = self._pending
        self._pending = []
        if any(map(_changes_state, events)):
            self._last_sent = self._checkpoint()
            events[0].checkpoint.CopyFrom(self._last_sent)
        for event in events:
            self._send(event)

    @property
    def _processed_bytes(self) -> int:
        buffer = self.conversation.input_buffer
        return max(self._last_sent.audio_bytes, self._skipped_bytes + buffer.num_bytes - buffer.num_open_bytes)

    def _checkpoint(self) -> LiveCheckpoint:
        conversation = self.conversation
        buffer = conversation.input_buffer
        open_bytes = self._skipped_bytes + buffer.num_bytes - self._processed_bytes
        checkpoint = LiveCheckpoint(
            settings=conversation.settings,
            num_requests=self._num_requests,
            audio_bytes=self._processed_bytes,
            audio_ms=max(0, buffer.end_ms - 500 * open_bytes / buffer.rate),
        )
        reply = conversation.responder.reply
        entries = [entry for entry in conversation.history.entries if not (reply and entry is reply.entry)]
        if reply and not (entries and entries[-1].message.tool_calls):
            checkpoint.reply.CopyFrom(reply.request)
        contents = {entry.id: (entry.text, entry.num_media) for entry in entries}  # nothing else of an item changes
        for entry in entries:
            is_known = self._sent_items.get(entry.id) == contents[entry.id]
            checkpoint.items.add(id=entry.id, message=None if is_known else entry.message)
        self._sent_items = contents
        return checkpoint
