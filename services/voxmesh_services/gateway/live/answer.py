"""One reply of a live conversation, which may be started before it is known to be wanted."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from voxmesh.core.tasks import internal_error
from voxmesh.errors import InvalidInput, MeshError, Reason
from voxmesh.v1.gateway_pb2 import ChatRequest
from voxmesh.v1.live_pb2 import LiveSettings, Respond
from voxmesh.v1.types_pb2 import Event, Finish, Message, Options, Part
from voxmesh_services.gateway.live.history import Entry, older_half, over_limits, to_messages
from voxmesh_services.gateway.live.speech import Speech
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request import Request
from voxmesh_services.gateway.routing.script import Script

HELD_EVENTS = 256
Outcome = Event | MeshError


def _was_refused(entry: Entry) -> bool:
    hearing = entry.hearing
    return bool(entry.blank and hearing and not hearing.cancelled() and hearing.exception())


class Answer:
    """Its events are held until `deliver_to`, except those of the timeline, which are news only when fresh."""

    def __init__(
        self,
        mesh: Mesh,
        settings: LiveSettings,
        entries: Sequence[Entry],
        on_work: Callable[[Event], None],
        room: Callable[[], Awaitable[None]],
        question: Entry | None = None,
        say: str | None = None,
    ) -> None:
        """`say` is the reply's text, in place of the thinker's."""
        self.settings = settings
        self.entries = list(entries)
        self.aside = False
        self.is_protected = False  # from the caller's speech
        self.is_ready = False  # its first output is held or delivered
        self.on_ready: Callable[[], None] = lambda: None
        self.is_heard = False  # some of it has reached the client, other than the text of speech to come
        self.say = say
        self.note: Any = None
        self.request = Respond()  # that would make it again
        self.speech = Speech()
        self.entry = Entry(Message(role="assistant", parts=[Part(text="")]))
        self.entry.speech = None if settings.text_only else self.speech
        self.left_out: list[Entry] = []  # so that the prompt would fit
        self.announced = False
        self._mesh = mesh
        self._on_work = on_work
        self._room = room
        self._question = question
        self._held: list[Outcome] = []
        self._deliver: Callable[[Outcome], None] = self._hold
        self._wanted = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    @property
    def failed(self) -> bool:
        return any(isinstance(outcome, MeshError) for outcome in self._held)

    def deliver_to(self, deliver: Callable[[Outcome], None]) -> None:
        self._deliver = deliver
        self._wanted.set()
        while self._held:
            deliver(self._held.pop(0))

    def is_output(self, event: Event) -> bool:
        return bool(event.text if self.settings.text_only else event.audio) or event.HasField("tool_call")

    def _hold(self, outcome: Outcome) -> None:
        self._held.append(outcome)
        if not self.is_ready and (
            isinstance(outcome, MeshError) or outcome.HasField("finish") or self.is_output(outcome)
        ):
            self.is_ready = True
            asyncio.get_running_loop().call_soon(self.on_ready)

    async def _run(self) -> None:
        try:
            if self.say is not None:
                return await self._say(self.say)
            if hearings := [entry.hearing for entry in self.entries if entry.hearing and not entry.hearing.done()]:
                await asyncio.wait(hearings)
            if self.entries and _was_refused(self.entries[-1]):  # or the question before it would be answered again
                return self._deliver(Event(finish=Finish(reason="failed")))
            if self._question and self._question.blank:  # a noise, and no words
                return self._deliver(Event(finish=Finish(reason="stop")))
            kept = self.entries
            while over_limits(kept) or not await self._ask(kept):
                if self.settings.keep_history:
                    message = "the conversation no longer fits in the model's context, and truncation is disabled"
                    raise InvalidInput(message, reason=Reason.CONTEXT_FULL)
                if not (older := older_half(kept)):
                    raise InvalidInput("the last turn alone does not fit in the model's context")
                kept = [entry for entry in kept if entry not in older]
                self.left_out += older
        except MeshError as error:
            self._deliver(error)
        except Exception as error:
            self._deliver(internal_error("the reply", error))

    @property
    def _options(self) -> Options:
        options = Options(word_times=True)
        options.MergeFrom(self.settings.options)
        return options

    async def _say(self, text: str) -> None:
        self._deliver(Event(text=text))
        if self.settings.text_only:
            return self._deliver(Event(finish=Finish(reason="stop")))
        script = Script()
        script.append(text)
        script.end()
        await self._stream(self._mesh.prepare_speech(self._options, script))

    async def _stream(self, request: Request) -> None:
        self.speech.progress = request.last_leg.progress
        async with aclosing(request.events()) as events:
            async for event in events:
                if event.HasField("work"):
                    self._on_work(event)
                elif not event.HasField("heard"):
                    self._deliver(event)
                if len(self._held) >= HELD_EVENTS:
                    await self._wanted.wait()
                if not event.HasField("finish"):
                    await self._room()

    async def _ask(self, entries: Sequence[Entry]) -> bool:
        """Whether the prompt fitted."""
        settings = self.settings
        messages = to_messages(settings.instructions, entries)
        request = self._mesh.prepare_chat(
            ChatRequest(messages=messages, options=self._options, text_only=settings.text_only)
        )
        try:
            await self._stream(request)
        except InvalidInput as error:
            if (
                error.reason == Reason.CONTEXT_FULL
                and not request.last_leg.progress.trail.codes
                and not self.speech.text
            ):
                return False
            raise
        return True
