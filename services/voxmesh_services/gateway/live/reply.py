"""One reply of a live conversation, which may be started before it is known to be wanted."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from voxmesh.core.limits import OUTPUT_RATE
from voxmesh.core.tasks import internal_error
from voxmesh.errors import InvalidInput, MeshError, Reason
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.live_pb2 import LiveSettings, Respond
from voxmesh.v1.types_pb2 import Event, Finish, Message, Options, Part
from voxmesh_services.gateway.live.history import Entry, entries_to_omit, older_half, over_limits, to_messages
from voxmesh_services.gateway.live.playback import ReplySpeech
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request import ReplyRequest
from voxmesh_services.gateway.routing.text_buffer import TextBuffer

MAX_BUFFERED_EVENTS = 256
MAX_PREVIOUS_CHARACTERS = 240  # this much of the question tells its language
EventOrError = Event | MeshError


def _was_refused(entry: Entry) -> bool:
    encoding = entry.encoding
    return bool(entry.blank and encoding and not encoding.cancelled() and encoding.exception())


def _was_deleted_unheard(entry: Entry) -> bool:
    return bool(entry.encoding and entry.encoding.cancelled())


class LiveReply:
    """Events are buffered until `deliver_to`. Those of the timeline go to `on_work` at once, or they would be stale."""

    def __init__(
        self,
        mesh: Mesh,
        request: Respond,
        settings: LiveSettings,
        entries: Sequence[Entry],
        turn: Entry | None,
        on_work: Callable[[Event], None],
        wait_for_client: Callable[[], Awaitable[None]],
        spawn: Spawn,
    ) -> None:
        """`entries` make the prompt. `turn` is the last of them, if a detected turn caused this reply."""
        self.request = request
        self.settings = settings
        self.entries = list(entries)
        self.api_data: Any = None
        self.is_ready = False  # its first output is buffered
        self.on_ready: Callable[[], None] = lambda: None
        self.has_sent_output = False  # the text of a spoken reply does not count; see `is_output`
        self.has_called_tool = False
        self.was_added_to_history = False
        self.speech = ReplySpeech()
        self.entry = Entry(Message(role="assistant", parts=[Part(text="")]))
        self.entry.speech = None if settings.text_only else self.speech
        self.omitted_entries: list[Entry] = []  # these were left out so that the prompt would fit
        self._mesh = mesh
        self._turn = turn
        self._on_work = on_work
        self._wait_for_client = wait_for_client
        self._buffered: list[EventOrError] = []
        self._deliver: Callable[[EventOrError], None] = self._buffer
        self._is_wanted = asyncio.Event()
        self.task = spawn(self._run())

    @property
    def rate(self) -> int:
        return self.settings.options.sample_rate or OUTPUT_RATE

    @property
    def failed(self) -> bool:
        return any(isinstance(event, MeshError) for event in self._buffered)

    def deliver_to(self, deliver: Callable[[EventOrError], None]) -> None:
        self._deliver = deliver
        self._is_wanted.set()
        while self._buffered:
            deliver(self._buffered.pop(0))

    def is_output(self, event: Event) -> bool:
        return bool(event.text if self.settings.text_only else event.audio) or event.HasField("tool_call")

    def _buffer(self, event: EventOrError) -> None:
        self._buffered.append(event)
        is_decisive = isinstance(event, MeshError) or event.HasField("finish") or self.is_output(event)
        if is_decisive and not self.is_ready:
            self.is_ready = True
            asyncio.get_running_loop().call_soon(self.on_ready)

    async def _run(self) -> None:
        try:
            if self.request.say:
                return await self._say(self.request.say)
            if encodings := [entry.encoding for entry in self.entries if entry.encoding and not entry.encoding.done()]:
                await asyncio.wait(encodings)
            # Without its last entry, the prompt would get the previous question answered again.
            if self.entries and _was_refused(self.entries[-1]):
                return self._deliver(Event(finish=Finish(reason="failed")))
            if self.entries and _was_deleted_unheard(self.entries[-1]):
                return self._deliver(Event(finish=Finish(reason="cancelled")))
            if self._turn and self._turn.blank:  # the turn was a noise without words
                return self._deliver(Event(finish=Finish(reason="stop")))
            kept = [entry for entry in self.entries if not _was_deleted_unheard(entry)]
            while over_limits(kept) or not await self._try_chat(kept):
                if self.settings.keep_history:
                    message = "the conversation no longer fits in the model's context, and truncation is disabled"
                    raise InvalidInput(message, reason=Reason.CONTEXT_FULL)
                older = older_half(kept) if over_limits(kept) else entries_to_omit(kept)
                if not older:
                    raise InvalidInput("the last turn alone does not fit in the model's context")
                kept = [entry for entry in kept if entry not in older]
                self.omitted_entries += older
        except MeshError as error:
            self._deliver(error)
        except Exception as error:
            self._deliver(internal_error("the reply", error))

    @property
    def _options(self) -> Options:
        options = Options(word_times=True, detect_language=True)
        if user_texts := [entry.text for entry in self.entries if entry.message.role == "user"]:
            options.previous_text = user_texts[-1][-MAX_PREVIOUS_CHARACTERS:]
        options.MergeFrom(self.settings.options)
        return options

    async def _say(self, text: str) -> None:
        if self.settings.text_only:
            self._deliver(Event(text=text))
            return self._deliver(Event(finish=Finish(reason="stop")))
        buffer = TextBuffer()
        buffer.append(text)
        buffer.end()
        await self._stream(self._mesh.prepare_speech(self._options, buffer, is_whole_text=True), text)

    async def _stream(self, request: ReplyRequest, known_text: str = "") -> None:
        self.speech.progress = request.call.progress
        events = request.events() if self.settings.text_only else self._mesh.events_as_spoken(request, known_text)
        async with aclosing(events):
            async for event in events:
                if event.HasField("work"):
                    self._on_work(event)
                elif not event.HasField("heard"):
                    self._deliver(event)
                if len(self._buffered) >= MAX_BUFFERED_EVENTS:
                    await self._is_wanted.wait()
                if not event.HasField("finish"):
                    await self._wait_for_client()

    async def _try_chat(self, entries: Sequence[Entry]) -> bool:
        """Stream the reply to these entries. Return False if their prompt does not fit in the context."""
        settings = self.settings
        messages = to_messages(settings.instructions, entries)
        request = self._mesh.prepare_chat(
            ChatRequest(messages=messages, options=self._options, text_only=settings.text_only)
        )
        try:
            await self._stream(request)
        except InvalidInput as error:
            has_output = request.call.progress.trail.codes or self.speech.text
            if error.reason == Reason.CONTEXT_FULL and not has_output:
                return False
            raise
        return True
