"""The rules of a live conversation: turns, replies, interruptions and what is remembered."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Any, Self

from voxmesh.core.limits import (
    MAX_HISTORY_BYTES,
    MAX_HISTORY_ITEMS,
    MAX_MEDIA_ITEMS,
    MAX_PROMPT_CHARACTERS,
    MAX_RATE,
    MIN_RATE,
    OUTPUT_RATE,
    check_message,
    check_size,
)
from voxmesh.core.tasks import internal_error
from voxmesh.errors import Conflict, InvalidInput, MeshError, TooLarge
from voxmesh.v1.live_pb2 import Item, LiveEvent, LiveRequest, LiveSettings, Moment, Respond
from voxmesh.v1.types_pb2 import Event, Finish, Media, Message, Options, Part, Signal
from voxmesh_services.gateway.live.answer import Answer, Outcome
from voxmesh_services.gateway.live.history import Entry, History, new_id, older_half, over_limits, to_messages
from voxmesh_services.gateway.live.turns import Turns
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.recording import Recording

LISTEN_BYTES = 32_000  # of a long piece at a time
FULL_CONTEXT = 0.75  # past this share, the next reply might have no room
MAX_ID_CHARACTERS = 128


def check_settings(mesh: Mesh, settings: LiveSettings) -> None:
    mesh.check(settings.options, not settings.text_only)
    check_size("the instructions", len(settings.instructions), MAX_PROMPT_CHARACTERS, "characters")
    rules = settings.turn_detection
    if settings.HasField("input_rate") and not MIN_RATE <= settings.input_rate <= MAX_RATE:
        raise InvalidInput(f"the input's rate must be from {MIN_RATE} to {MAX_RATE}")
    for name, most in (
        ("threshold", 1),
        ("prefix_padding_ms", 10_000),
        ("silence_duration_ms", 30_000),
        ("idle_timeout_ms", 600_000),
    ):
        if not 0 <= getattr(rules, name) <= most:
            raise InvalidInput(f"turn_detection.{name} must be from 0 to {most}")


class Conversation:
    """A method that refuses a request raises, and changes nothing. Leaving the context cancels all its work."""

    def __init__(self, mesh: Mesh, emit: Callable[[LiveEvent], None], room: Callable[[], Awaitable[None]]) -> None:
        self._mesh = mesh
        self._emit = emit
        self._room = room
        self.settings = LiveSettings()
        self.history = History()
        self._turns = Turns()
        self.answer: Answer | None = None
        self._turn_id = ""
        self._early_turn: Entry | None = None  # the turn as it would be if this pause ended it
        self._early_answer: Answer | None = None
        self._queued: tuple[Respond, Any] | None = None
        self._quiet_at = 0.0  # when the last reply will have played
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    def replying(self) -> bool:
        return self.answer is not None

    def report(self, error: MeshError) -> None:
        self._emit(LiveEvent(error=error.to_proto()))

    async def handle(self, request: LiveRequest) -> None:
        if (kind := request.WhichOneof("request")) == "audio":
            return await self._hear(request.audio)
        self._drop_early_answer()  # it may rest on what is about to change
        match kind:
            case "settings":
                self._configure(request.settings)
            case "commit":
                self._commit(whole=True)
            case "clear":
                self._drop_early_turn()
                self._turns.clear()
                self._emit(LiveEvent(cleared=Signal()))
            case "add":
                self._add(request.add)
            case "delete":
                self._delete([self.history[request.delete]])
            case "truncate":
                self._truncate(request.truncate)
            case "respond":
                self.respond(request.respond)
            case "cancel" if self.answer:
                self._stop("cancelled")
            case "cancel":
                raise Conflict("no reply is in progress")
            case _:
                raise InvalidInput("the request is empty")

    async def finish(self) -> None:
        """The input has ended. That ends a turn, and what is under way is still delivered."""
        if self._turns.speaking:
            self._end_turn()
        while tasks := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(tasks)

    def _configure(self, settings: LiveSettings) -> None:
        check_settings(self._mesh, settings)
        self._drop_early_turn()
        self.settings = settings
        self._turns.configure(settings.turn_detection, settings.input_rate or OUTPUT_RATE)

    async def _hear(self, pcm: bytes) -> None:
        turns = self._turns
        turns.check_room(pcm)
        for start in range(0, len(pcm), LISTEN_BYTES):
            piece = turns.append(pcm[start : start + LISTEN_BYTES])
            for change in () if turns.rules.off else turns.changes(await asyncio.to_thread(turns.listen, piece)):
                if change == "started":
                    self._turn_id = new_id()
                    self._quiet_at = 0
                    self._emit(LiveEvent(speech_started=Moment(item_id=self._turn_id, ms=int(turns.start_ms))))
                    if self.answer and not (turns.rules.uninterrupted or self.answer.aside):
                        self._stop("interrupted")
                elif change == "paused":
                    self._start_early()
                elif change == "resumed":
                    self._drop_early_turn()
                else:
                    self._end_turn()
        patience = turns.rules.idle_timeout_ms / 1000
        if patience and 0 < self._quiet_at < time.monotonic() - patience and not (turns.speaking or self.answer):
            self._quiet_at = 0
            self._emit(LiveEvent(idle=Moment(item_id=new_id(), ms=int(turns.now_ms))))
            if not turns.rules.manual_reply:
                self.respond(Respond())

    def _spoken_turn(self, whole: bool = False) -> Entry:
        if not (clip := self._turns.clip(whole)):
            raise InvalidInput("there is no audio to commit")
        message = Message(role="user", parts=[Part(media=Media(kind="audio", file=clip))])
        return self._encoding(Entry(message, self._turn_id if self._turns.speaking else new_id()))

    def _start_early(self) -> None:
        """Most pauses end the turn. So its hearing and its reply run during the silence that proves it."""
        turn = self._early_turn = self._spoken_turn()
        if not (self._turns.rules.manual_reply or self.answer):
            self._early_answer = self._begin(self.settings, [*self.history.entries, turn], turn)

    def _drop_early_answer(self) -> None:
        if self._early_answer:
            self._early_answer.task.cancel()
        self._early_answer = None

    def _drop_early_turn(self) -> None:
        self._drop_early_answer()
        if self._early_turn and self._early_turn.hearing:
            self._early_turn.hearing.cancel()
        self._early_turn = None

    def _end_turn(self) -> None:
        self._emit(LiveEvent(speech_stopped=Moment(item_id=self._turn_id, ms=int(self._turns.now_ms))))
        turn = self._commit()
        if self._early_answer and self._early_answer.failed:
            self._drop_early_answer()
        early = self._early_answer
        self._early_answer = None
        if self._turns.rules.manual_reply:
            return
        if self.answer:
            self._queued = Respond(), None
        else:
            self._announce(early or self._begin(self.settings, self.history.entries, turn))

    def _commit(self, whole: bool = False) -> Entry:
        turn = self._early_turn or self._spoken_turn(whole)
        self._early_turn = None
        self._turns.clear(None if whole else self._turns.now_ms)
        self.history.insert(turn)
        self._emit(LiveEvent(committed=Item(id=turn.id, previous_id=self.history.before(turn.id))))
        self._joined(turn)
        return turn

    def _entry(self, item: Item) -> Entry:
        check_message("the item", item.message)
        check_size("the item's id", len(item.id), MAX_ID_CHARACTERS, "characters")
        check_size("the item", item.message.ByteSize(), MAX_HISTORY_BYTES, "bytes")
        entry = Entry(item.message, item.id or new_id())
        check_size("the item", len(entry.text), MAX_PROMPT_CHARACTERS, "characters")
        check_size("the item", entry.media, MAX_MEDIA_ITEMS, "media items")
        for part in item.message.parts:
            if part.HasField("media"):
                self._mesh.chunk(part.media)
        if entry.blank and item.message.role != "assistant":
            raise InvalidInput("the item is blank")
        if item.message.role == "tool" or item.message.tool_calls:
            self._mesh.check_tools()
        return entry

    def _add(self, item: Item) -> None:
        entry = self._entry(item)
        self.history.insert(entry, item.previous_id if item.HasField("previous_id") else None)
        self._emit(LiveEvent(added=Item(id=entry.id, previous_id=self.history.before(entry.id))))
        self._joined(self._encoding(entry))

    def _joined(self, entry: Entry) -> None:
        if entry.hearing:
            self._spawn(self._tell_heard(entry, entry.hearing))
        while over_limits(self.history.entries, MAX_HISTORY_ITEMS):
            self._delete(older_half(self.history.entries) or self.history.entries[:1])

    def _delete(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry in self.history.entries:
                self.history.entries.remove(entry)
                self._emit(LiveEvent(deleted=entry.id))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._track(asyncio.create_task(work))

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        """A `MeshError` is reported by whoever waits for the task."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, MeshError):
            self.report(internal_error("the conversation's task", error))

    def _encoding(self, entry: Entry) -> Entry:
        entry.hearing = self._spawn(self._encode(entry)) if entry.media else None
        return entry

    def _hearing_options(self) -> Options:
        """Keywords and log probabilities are left out for a recogniser that has none, and the turn is still heard."""
        own = self.settings.options
        options = Options(language=own.language, hearing=own.hearing, timeline=own.timeline)
        capabilities = self._mesh.replicas.describe("encoder").capabilities
        options.hearing.logprobs &= capabilities.gives_tokens
        if self._mesh.hears_as_text and not capabilities.takes_prompt:
            del options.hearing.keywords[:]
        return options

    async def _encode(self, entry: Entry) -> None:
        """Media that the encoder refuses is taken out, or it would fail every later reply."""
        try:
            options = self._hearing_options()
            for part in [part for part in entry.message.parts if part.HasField("media")]:
                async with aclosing(self._mesh.encode(part.media, options)) as events:
                    async for event in events:
                        if event.HasField("work"):
                            self._work(event)
                        elif event.HasField("heard"):
                            part.text = event.heard
                            entry.transcript = f"{entry.transcript or ''} {event.heard}".strip()
                            entry.heard_tokens += [token for segment in event.segments for token in segment.tokens]
        except (InvalidInput, TooLarge):
            del entry.message.parts[:]
            raise

    async def _tell_heard(self, entry: Entry, hearing: asyncio.Task[None]) -> None:
        try:
            await hearing
            clips = [part.media for part in entry.message.parts if part.media.kind == "audio"]
            if clips and self.settings.transcribe:
                entry.transcript = " ".join([await self._transcribe(clip) for clip in clips])
        except MeshError as error:
            self.report(error)
            if entry.blank:
                self._delete([entry])
            return
        if entry.transcript is not None:
            message = Message(role="user", parts=[Part(text=entry.transcript)])
            self._emit(LiveEvent(heard=Item(id=entry.id, message=message, tokens=entry.heard_tokens)))

    async def _transcribe(self, clip: Media) -> str:
        recording = Recording(self._mesh, self._hearing_options())
        return (await recording.whole(io.BytesIO(clip.file))).text

    def _work(self, event: Event) -> None:
        self._emit(LiveEvent(reply=event))

    def respond(self, request: Respond, note: Any = None) -> None:
        """`note` is the caller's own. It is found on `answer` when this reply starts."""
        self._drop_early_answer()
        settings = request.settings if request.HasField("settings") else self.settings
        check_settings(self._mesh, settings)
        entries = self.history.entries
        if self.answer and not self._queued and entries and entries[-1].message.role == "tool":
            self._queued = (request, note)  # the call came at once, and the words before it are still being spoken
            return
        if self.answer:
            raise Conflict("a reply is already in progress")
        if request.own_input:
            check_size("the input", len(request.input), MAX_HISTORY_ITEMS, "items")
            entries = [
                self._entry(item) if item.HasField("message") else self.history[item.id] for item in request.input
            ]
        if not entries:
            to_messages(settings.instructions, entries)
        answer = self._begin(settings, entries)
        answer.aside = request.aside
        answer.note = note
        self._announce(answer)

    def _begin(self, settings: LiveSettings, entries: Sequence[Entry], question: Entry | None = None) -> Answer:
        answer = Answer(self._mesh, settings, entries, self._work, self._room, question)
        self._track(answer.task)
        return answer

    def _announce(self, answer: Answer) -> None:
        self.answer = answer
        self._emit(LiveEvent(reply_started=Item(id=answer.entry.id)))
        answer.deliver_to(lambda outcome: self._deliver(answer, outcome))

    def _deliver(self, answer: Answer, outcome: Outcome) -> None:
        if answer is not self.answer:
            return
        if isinstance(outcome, MeshError):
            self.report(outcome)
            return self._stop("failed")
        if outcome.HasField("finish"):
            answer.speech.whole = True
            return self._end(answer, outcome.finish)
        if outcome.reasoning:
            return self._emit(LiveEvent(reply=outcome))
        if outcome.HasField("tool_call"):
            if not answer.aside:
                self.history.insert(
                    Entry(Message(role="assistant", tool_calls=[outcome.tool_call]), outcome.tool_call.id)
                )
        elif not (outcome.text or outcome.audio):
            return
        elif not (answer.announced or answer.aside):
            answer.announced = True
            self.history.insert(answer.entry)
        answer.speech.text = answer.entry.message.parts[0].text = answer.speech.text + outcome.text
        if outcome.audio:
            answer.speech.sent(len(outcome.audio) / 2 / (answer.settings.options.sample_rate or OUTPUT_RATE))
        self._emit(LiveEvent(reply=outcome))

    def _stop(self, reason: str) -> None:
        """Until the client says how much it played, it is taken to have played each piece as it came."""
        answer = self.answer
        assert answer is not None
        answer.task.cancel()
        if speech := answer.entry.speech:
            answer.entry.message.parts[0].text = speech.heard(
                speech.seconds if reason == "failed" else speech.played_seconds
            )
        self._queued = None
        answer.speech.dry_at = 0
        self._end(answer, Finish(reason=reason))

    def _end(self, answer: Answer, finish: Finish) -> None:
        self._emit(LiveEvent(reply=Event(finish=finish)))
        self.answer, queued, self._queued = None, self._queued, None
        self._quiet_at = max(answer.speech.dry_at, time.monotonic())
        if answer.speech.whole and not (answer.aside or answer.settings.keep_history):
            tokens = finish.usage.prompt_tokens + finish.usage.completion_tokens
            self._delete(answer.left_out)
            thinker = self._mesh.replicas.describe("thinker").capabilities
            if thinker.HasField("context_tokens") and tokens > FULL_CONTEXT * thinker.context_tokens:
                self._delete(older_half(self.history.entries))
        if queued:
            try:
                self.respond(*queued)
            except MeshError as error:
                self.report(error)

    def _truncate(self, moment: Moment) -> None:
        if moment.ms < 0:
            raise InvalidInput("the moment must not be negative")
        entry = self.history[moment.item_id]
        if entry.speech is None:
            raise InvalidInput(f"the item {moment.item_id!r:.60} is not a spoken reply")
        if self.answer and self.answer.entry is entry:
            self._stop("cancelled")
        entry.message.parts[0].text = entry.speech.heard(moment.ms / 1000)
        self._emit(LiveEvent(truncated=moment))
