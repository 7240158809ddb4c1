"""A live conversation's state in the hands of its client, which can bring it to another gateway."""

import asyncio
from collections.abc import Callable

from voxmesh.core.limits import MAX_HISTORY_ITEMS, check_size
from voxmesh.errors import Conflict, InvalidInput
from voxmesh.v1.live_pb2 import LiveCheckpoint, LiveEvent, LiveRequest
from voxmesh_services.gateway.live.conversation import Conversation

AUDIO_BYTES_BETWEEN = 96_000  # while nothing else happens, so that the client can forget that audio
MAX_AUDIO_MS = 1e12


def _changes_state(event: LiveEvent) -> bool:
    if event.HasField("reply"):
        return event.reply.HasField("finish") or event.reply.HasField("tool_call")
    return not event.HasField("heard_delta")


class LiveCheckpoints:
    """Between a conversation and its client. Until a `resume` request, it only passes things on."""

    conversation: Conversation

    def __init__(self, send: Callable[[LiveEvent], None]) -> None:
        self._send = send
        self._is_on = False
        self._num_requests = 0
        self._audio_bytes = 0  # that the client has sent
        self._unheard_bytes = 0  # of those: before this gateway, or refused
        self._told = LiveCheckpoint()
        self._told_items: dict[str, tuple[str, int]] = {}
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
            self._unheard_bytes = self._audio_bytes - self.conversation.microphone.num_bytes
            is_due = self._done_bytes >= self._told.audio_bytes + AUDIO_BYTES_BETWEEN or not request.HasField("audio")
            if self._is_on and is_due:
                self.emit(LiveEvent())

    def _resume(self, checkpoint: LiveCheckpoint) -> None:
        if self._is_on or self._audio_bytes or self.conversation.history.entries:
            raise Conflict("resume must come first, or just after the settings")
        check_size("resume", len(checkpoint.items), MAX_HISTORY_ITEMS, "items")
        if not 0 <= checkpoint.audio_ms < MAX_AUDIO_MS or min(checkpoint.audio_bytes, checkpoint.num_requests) < 0:
            raise InvalidInput("resume: it is not a checkpoint that a gateway gave")
        self._is_on = True
        self._num_requests = checkpoint.num_requests
        self._audio_bytes = self._unheard_bytes = checkpoint.audio_bytes
        self._told = checkpoint
        self.conversation.restore(checkpoint)

    def emit(self, event: LiveEvent) -> None:
        """Events leave once the change that caused them is complete, and the first carries its outcome."""
        if not self._is_on:
            return self._send(event)
        if not self._pending:
            asyncio.get_running_loop().call_soon(self.flush)
        self._pending.append(event)

    def flush(self) -> None:
        events = self._pending
        self._pending = []
        if any(map(_changes_state, events)):
            self._told = self._checkpoint()
            events[0].checkpoint.CopyFrom(self._told)
        for event in events:
            self._send(event)

    @property
    def _done_bytes(self) -> int:
        microphone = self.conversation.microphone
        return max(self._told.audio_bytes, self._unheard_bytes + microphone.num_bytes - microphone.num_open_bytes)

    def _checkpoint(self) -> LiveCheckpoint:
        conversation = self.conversation
        microphone = conversation.microphone
        open_bytes = self._unheard_bytes + microphone.num_bytes - self._done_bytes
        checkpoint = LiveCheckpoint(
            settings=conversation.settings,
            num_requests=self._num_requests,
            audio_bytes=self._done_bytes,
            audio_ms=max(0, microphone.end_ms - 500 * open_bytes / microphone.rate),
        )
        answer = conversation.answer
        entries = [entry for entry in conversation.history.entries if not (answer and entry is answer.entry)]
        if answer and not (entries and entries[-1].message.tool_calls):
            checkpoint.reply.CopyFrom(answer.request)
        contents = {entry.id: (entry.text, entry.media) for entry in entries}  # nothing else of an item changes
        for entry in entries:
            is_known = self._told_items.get(entry.id) == contents[entry.id]
            checkpoint.items.add(id=entry.id, message=None if is_known else entry.message)
        self._told_items = contents
        return checkpoint
