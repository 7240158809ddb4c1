"""A live conversation. It passes the client's requests and the turn detector's events to the items and the replies."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Self

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.errors import InvalidInput, MeshError
from voxmesh.v1.live_pb2 import Item, LiveCheckpoint, LiveEvent, LiveRequest, LiveSettings, Moment, Respond
from voxmesh.v1.types_pb2 import Signal
from voxmesh_services.gateway.live.agreement import TimedWord
from voxmesh_services.gateway.live.history import Entry, new_id
from voxmesh_services.gateway.live.items import ConversationItems
from voxmesh_services.gateway.live.microphone import Microphone
from voxmesh_services.gateway.live.record import ConversationRecord
from voxmesh_services.gateway.live.responder import Responder
from voxmesh_services.gateway.live.tasks import BackgroundTasks
from voxmesh_services.gateway.live.transcriber import LiveTranscriber
from voxmesh_services.gateway.live.turns import TurnDetector
from voxmesh_services.gateway.live.validation import check_settings, check_stored_voice, checked_entry
from voxmesh_services.gateway.routing.hooks import SESSION, HookSession
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request_log import HANDLER_LOG

AUDIO_BLOCK_BYTES = 32_000  # a long chunk is processed this much at a time
LAST_WORDS_SECONDS = 10  # a record waits this long for the transcripts that were under way at the end


class Conversation:
    """A method that refuses a request raises, and changes nothing. Leaving the context cancels all its work."""

    def __init__(
        self, mesh: Mesh, send: Callable[[LiveEvent], None], wait_for_client: Callable[[], Awaitable[None]]
    ) -> None:
        """`wait_for_client` is the backpressure: it returns once the client has read enough of the events."""
        self._validator = mesh.validator
        self._voices = mesh.voices
        self._hooks = mesh.hooks
        self._send = send
        self._has_ended = False
        emit = self.emit
        self.settings = LiveSettings()
        self._tasks = BackgroundTasks(self.report)
        spawn = self._tasks.spawn
        self._transcriber = LiveTranscriber(mesh, lambda event: emit(LiveEvent(reply=event)), spawn)
        self._items = ConversationItems(self._transcriber, emit, spawn)
        self.history = self._items.history
        self._microphone = Microphone(lambda key: emit(LiveEvent(keypad=key)))
        self.responder = Responder(mesh, self._items, self._microphone, emit, wait_for_client, spawn)
        self._turns = TurnDetector(mesh, self._transcriber, self, self.responder, spawn)
        self.responder.may_be_interrupted = self._turns.may_be_interrupting
        self.input_buffer = self._turns.buffer
        request_log = HANDLER_LOG.get()
        self._session = HookSession((request_log.session_id or request_log.id) if request_log else new_id("sess"))
        self._record = ConversationRecord()
        if self._hooks.keeps_records:
            self.history.after_insert = self._record.add
            self._items.after_delete = self._record.keep_text

    async def __aenter__(self) -> Self:
        SESSION.set(self._session)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._has_ended = True
        if self._hooks.keeps_records:
            await self._hooks.run_to_end(self._hand_over_record())
        else:
            self._cancel_work()

    def _cancel_work(self) -> None:
        self._turns.reset()
        self._tasks.cancel()

    async def _hand_over_record(self) -> None:
        """The caller's last words are still transcribed, but get no reply."""
        try:
            self.responder.cancel_speculation()
            if self.is_replying():
                self.responder.cancel()
            for entry in self.history.entries:
                if entry.speech:  # its playback stops here
                    self._record.keep_text(entry)
            with suppress(TimeoutError, MeshError):
                async with asyncio.timeout(LAST_WORDS_SECONDS):
                    await self._flush_microphone()
                    await self._turns.finish()
                    await self._items.wait_for_transcripts()
        finally:
            self._cancel_work()
        await self._hooks.after_conversation(self._record.transcript())

    def emit(self, event: LiveEvent) -> None:
        if not self._has_ended:
            self._send(event)

    @property
    def num_audio_bytes(self) -> int:
        """All the audio that was accepted."""
        return self.input_buffer.num_bytes + self._microphone.num_held_bytes

    def is_replying(self) -> bool:
        return self.responder.reply is not None

    def is_busy(self) -> bool:
        """Whether somebody is speaking, or is about to be answered."""
        buffer = self.input_buffer
        has_open_turn = buffer.num_open_bytes > 0 if buffer.rules.off else buffer.speaking
        return has_open_turn or not self._tasks.is_empty or self.is_replying() or self.responder.is_talking

    def report(self, error: MeshError) -> None:
        self.emit(LiveEvent(error=error.to_proto()))

    def restore(self, checkpoint: LiveCheckpoint) -> None:
        """Continue from another gateway's checkpoint."""
        entries = [checked_entry(self._validator, item) for item in checkpoint.items]
        if checkpoint.HasField("settings"):
            self._configure(checkpoint.settings)
        self.input_buffer.start_at(checkpoint.audio_ms)
        for entry in entries:
            self._items.restore(entry)
        self._items.trim()
        if checkpoint.HasField("reply"):
            self.responder.respond(checkpoint.reply)

    async def handle(self, request: LiveRequest) -> None:
        if (kind := request.WhichOneof("request")) == "audio":
            return await self.append_audio(request.audio)
        if kind == "settings" and request.settings.options.voice != self.settings.options.voice:
            await check_stored_voice(self._voices, request.settings)
        if kind in ("commit", "clear", "settings"):
            await self._flush_microphone()
        self.responder.cancel_speculation()  # a speculative reply may depend on what is about to change
        match kind:
            case "settings":
                self._configure(request.settings)
            case "commit":
                self._items.commit(self._turns.commit())
            case "clear":
                self._turns.clear()
                self.emit(LiveEvent(cleared=Signal()))
            case "add":
                self._add(request.add)
            case "delete":
                self._items.delete([self.history[request.delete]])
            case "truncate":
                self.responder.truncate(request.truncate)
            case "respond":
                self.responder.respond(request.respond)
            case "cancel":
                self.responder.cancel()
            case _:
                raise InvalidInput("the request is empty")

    async def append_audio(self, pcm: bytes) -> None:
        if request_log := HANDLER_LOG.get():
            request_log.totals["input_audio_seconds"] += len(pcm) / 2 / self.input_buffer.rate
        self.input_buffer.check_turn_length(self._microphone.num_held_bytes + len(pcm))
        for start in range(0, len(pcm), AUDIO_BLOCK_BYTES):
            if start:
                await asyncio.sleep(0)  # other conversations get their turn
            cleaned = self._microphone.process(pcm[start : start + AUDIO_BLOCK_BYTES])
            if not self._turns.try_defer(cleaned):
                await self._detect_turns(cleaned)

    async def _detect_turns(self, pcm: bytes) -> None:
        await self._turns.append(pcm)
        # The silence that ends a turn must not wait for more audio, which the client may never send.
        if self.input_buffer.speaking and (held := self._microphone.release_held()):
            await self._turns.append(held)
        await self._items.wait_for_backlog()
        self._check_idle_timeout()

    async def _flush_microphone(self) -> None:
        if held := self._microphone.flush():
            await self._turns.append(held)

    async def finish(self) -> None:
        """The input has ended. That ends a turn, and what is under way is still delivered."""
        await self._flush_microphone()
        await self._turns.finish()
        await self._tasks.wait()

    def _configure(self, settings: LiveSettings) -> None:
        check_settings(self._validator, settings)
        self.settings = self._transcriber.settings = self.responder.settings = settings
        self._session.metadata = dict(settings.metadata)
        self._turns.configure(settings.turn_detection, settings.input_rate or OUTPUT_RATE)
        self._microphone.configure(self.input_buffer.rate, settings.noise_reduction)

    def _add(self, item: Item) -> None:
        entry = checked_entry(self._validator, item)
        self._items.add(entry, item.previous_id if item.HasField("previous_id") else None)
        if entry.message.role == "user":
            self.responder.interrupt_playback()

    def _check_idle_timeout(self) -> None:
        buffer = self.input_buffer
        responder = self.responder
        timeout_seconds = buffer.rules.idle_timeout_ms / 1000
        if not (timeout_seconds and responder.idle_since) or buffer.speaking or responder.reply:
            return
        if time.monotonic() - responder.idle_since > timeout_seconds:
            responder.idle_since = 0
            self.emit(LiveEvent(idle=Moment(item_id=new_id(), ms=int(buffer.now_ms))))
            if not buffer.rules.manual_reply:
                responder.respond(Respond())

    # The methods below implement `TurnEvents`.

    def on_turn_started(self) -> None:
        self.responder.interrupt()

    def on_words(self, item_id: str, words: Sequence[TimedWord], is_first: bool) -> None:
        self._items.send_words(item_id, words, is_first)

    def on_pause(self, turn: Entry) -> None:
        if not self._has_ended:
            self.responder.speculate(turn, on_ready=self._turns.update)

    def on_pause_cancelled(self) -> None:
        self.responder.cancel_speculation()

    def on_turn_ended(self, turn: Entry) -> None:
        self._items.commit(turn)
        if not self._has_ended:
            self.responder.respond_to_turn(turn)

    def on_turn_reopened(self, turn: Entry) -> None:
        assert self.responder.reply is not None
        self._record.discard(turn)
        self._record.discard(self.responder.reply.entry)
        self.responder.retract(turn)
