"""Changes to a conversation's history: each is reported to the client, and the history is kept within its limits."""

import asyncio
from collections.abc import Callable, Sequence

from voxmesh.core.limits import MAX_HISTORY_BYTES, MAX_HISTORY_ITEMS
from voxmesh.errors import MeshError
from voxmesh.v1.live_pb2 import Item, LiveEvent
from voxmesh.v1.types_pb2 import Message, Part
from voxmesh_services.gateway.live.agreement import TimedWord, text_of, tokens_of
from voxmesh_services.gateway.live.history import Entry, History, older_half, over_limits
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.live.transcriber import LiveTranscriber

# Input waits while more than this is still to be transcribed, so that no turn is forgotten before its transcript.
MAX_BACKLOG_ITEMS = MAX_HISTORY_ITEMS // 8
MAX_BACKLOG_BYTES = MAX_HISTORY_BYTES // 4


class ConversationItems:
    def __init__(self, transcriber: LiveTranscriber, emit: Callable[[LiveEvent], None], spawn: Spawn) -> None:
        self.history = History()
        self._transcriber = transcriber
        self._emit = emit
        self._spawn = spawn
        self._backlog: dict[Entry, tuple[asyncio.Task[None], int]] = {}  # the task that transcribes each, and its size
        self.before_delete: Callable[[Entry], None] = lambda _: None
        self.after_delete: Callable[[Entry], None] = lambda _: None

    def add(self, entry: Entry, previous_id: str | None) -> None:
        """Add an item that the client sent."""
        self.history.insert(entry, previous_id)
        self._emit(LiveEvent(added=Item(id=entry.id, previous_id=self.history.id_before(entry.id))))
        self._transcriber.start_encoding(entry)
        self._after_insert(entry)

    def commit(self, turn: Entry) -> None:
        """Add a spoken turn, whose encoding has already started."""
        self.history.insert(turn)
        self._emit(LiveEvent(committed=Item(id=turn.id, previous_id=self.history.id_before(turn.id))))
        self._after_insert(turn)

    def restore(self, entry: Entry) -> None:
        """Add an item of a checkpoint, which the client knows already."""
        self.history.insert(entry)
        self._transcriber.start_encoding(entry)
        # Where transcripts replace clips, an item that still holds a clip had not been transcribed.
        if entry.num_media and self._transcriber.replaces_audio:
            self._after_insert(entry)

    def delete(self, entries: Sequence[Entry]) -> None:
        """Remove the entries, and cancel the work on them."""
        for entry in entries:
            self.before_delete(entry)
            if entry in self.history.entries:
                self.history.entries.remove(entry)
                self.after_delete(entry)
                self._emit(LiveEvent(deleted=entry.id))
                if entry.encoding:
                    entry.encoding.cancel()
                if entry in self._backlog:
                    self._backlog[entry][0].cancel()

    def trim(self) -> None:
        entries = self.history.entries
        while over_limits(entries, max_media=MAX_HISTORY_ITEMS):
            self.delete(older_half(entries) or [next(entry for entry in entries if not entry.is_system)])

    async def wait_for_backlog(self) -> None:
        backlog = self._backlog.values()
        while len(backlog) > MAX_BACKLOG_ITEMS or sum(size for _, size in backlog) > MAX_BACKLOG_BYTES:
            await asyncio.wait([task for task, _ in backlog], return_when=asyncio.FIRST_COMPLETED)

    async def wait_for_transcripts(self) -> None:
        while self._backlog:
            await asyncio.wait([task for task, _ in self._backlog.values()])

    def _after_insert(self, entry: Entry) -> None:
        if entry.encoding:
            task = self._spawn(self._send_transcript(entry, entry.encoding))
            self._backlog[entry] = task, entry.message.ByteSize()
            task.add_done_callback(lambda _: self._backlog.pop(entry))
        self.trim()

    async def _send_transcript(self, entry: Entry, encoding: asyncio.Task[None]) -> None:
        try:
            await encoding
            await self._transcriber.add_transcript(entry)
        except MeshError as error:
            self._emit(LiveEvent(error=error.to_proto()))
            if entry.blank:
                self.delete([entry])
            return
        if entry.words is not None:
            if unsent := entry.words[entry.num_sent_words :]:
                self.send_words(entry.id, unsent, is_first=not entry.num_sent_words)
            self._emit(LiveEvent(heard=self._transcript_item(entry.id, text_of(entry.words).strip(), entry.words)))

    def send_words(self, item_id: str, words: Sequence[TimedWord], is_first: bool) -> None:
        if self._transcriber.settings.transcribe:
            text = text_of(words).lstrip() if is_first else text_of(words)
            self._emit(LiveEvent(heard_delta=self._transcript_item(item_id, text, words)))

    def _transcript_item(self, item_id: str, text: str, words: Sequence[TimedWord]) -> Item:
        tokens = tokens_of(words) if self._transcriber.settings.options.hearing.logprobs else []
        return Item(id=item_id, message=Message(role="user", parts=[Part(text=text)]), tokens=tokens)
