"""The rules of a live conversation: its items, its replies, and what is remembered."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Self

from voxmesh.core.limits import (
    MAX_HISTORY_BYTES,
    MAX_HISTORY_ITEMS,
    MAX_MEDIA_ITEMS,
    MAX_PROMPT_CHARACTERS,
    MAX_RATE,
    MAX_SPEECH_CHARACTERS,
    MIN_RATE,
    OUTPUT_RATE,
    check_message,
    check_size,
)
from voxmesh.core.tasks import internal_error
from voxmesh.errors import Conflict, InvalidInput, MeshError
from voxmesh.v1.live_pb2 import Item, LiveCheckpoint, LiveEvent, LiveRequest, LiveSettings, Moment, Respond
from voxmesh.v1.types_pb2 import Event, Finish, Message, Part, Signal
from voxmesh_services.gateway.live.agreement import TimedWord, text_of, tokens_of
from voxmesh_services.gateway.live.answer import Answer, Outcome
from voxmesh_services.gateway.live.ears import Ears
from voxmesh_services.gateway.live.endings import EAGERNESS
from voxmesh_services.gateway.live.history import Entry, History, new_id, older_half, over_limits, to_messages
from voxmesh_services.gateway.live.speech import Player
from voxmesh_services.gateway.live.turns import TurnTaker
from voxmesh_services.gateway.routing.mesh import Mesh

FULL_CONTEXT = 0.75  # past this share, the next reply might have no room
MAX_ID_CHARACTERS = 128


def check_settings(mesh: Mesh, settings: LiveSettings) -> None:
    mesh.check(settings.options, not settings.text_only)
    check_size("the instructions", len(settings.instructions), MAX_PROMPT_CHARACTERS, "characters")
    rules = settings.turn_detection
    if settings.HasField("input_rate") and not MIN_RATE <= settings.input_rate <= MAX_RATE:
        raise InvalidInput(f"the input's rate must be from {MIN_RATE} to {MAX_RATE}")
    if rules.eagerness not in ("", *EAGERNESS):
        raise InvalidInput(f"turn_detection.eagerness must be one of {', '.join(EAGERNESS)}")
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
        self.emit = emit
        self._room = room
        self.settings = LiveSettings()
        self.history = History()
        self.ears = Ears(mesh, self._work)
        self._player = Player()
        self._turns = TurnTaker(mesh, self)
        self.microphone = self._turns.microphone
        self.answer: Answer | None = None
        self._last_answer: Answer | None = None  # that was announced, until the caller has spoken
        self._early_answer: Answer | None = None  # to a turn that has only paused
        self._queued: tuple[Respond, Any] | None = None
        self._quiet_at = 0.0  # when the last reply will have played
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._turns.close()
        for task in self._tasks:
            task.cancel()

    def replying(self) -> bool:
        return self.answer is not None

    def is_busy(self) -> bool:
        """Somebody is speaking, or is about to be answered."""
        holds_turn = self.microphone.num_open_bytes if self.microphone.rules.off else self.microphone.speaking
        return bool(holds_turn or self._tasks or self.answer or self.is_talking)

    def restore(self, checkpoint: LiveCheckpoint) -> None:
        """Go on from where another gateway was."""
        entries = [self._entry(item) for item in checkpoint.items]
        if checkpoint.HasField("settings"):
            self._configure(checkpoint.settings)
        self.microphone.start_at(checkpoint.audio_ms)
        for entry in entries:
            self.history.insert(entry)
            if entry.media:
                self.begin_hearing(entry)
                if self._mesh.hears_as_text:  # then the client has had no transcript of a clip that is still one
                    self._joined(entry)
        if checkpoint.HasField("reply"):
            self.respond(checkpoint.reply)

    def report(self, error: MeshError) -> None:
        self.emit(LiveEvent(error=error.to_proto()))

    async def handle(self, request: LiveRequest) -> None:
        if (kind := request.WhichOneof("request")) == "audio":
            return await self.hear(request.audio)
        self.drop_early_answer()  # it may rest on what is about to change
        match kind:
            case "settings":
                self._configure(request.settings)
            case "commit":
                self._commit(self._turns.commit())
            case "clear":
                self._turns.clear()
                self.emit(LiveEvent(cleared=Signal()))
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
        await self._turns.finish()
        while tasks := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(tasks)

    def _configure(self, settings: LiveSettings) -> None:
        check_settings(self._mesh, settings)
        self.settings = self.ears.settings = settings
        self._turns.configure(settings.turn_detection, settings.input_rate or OUTPUT_RATE)

    async def hear(self, pcm: bytes) -> None:
        if self._turns.gather(pcm):
            return
        await self._turns.hear(pcm)
        microphone = self.microphone
        patience = microphone.rules.idle_timeout_ms / 1000
        if patience and 0 < self._quiet_at < time.monotonic() - patience and not (microphone.speaking or self.answer):
            self._quiet_at = 0
            self.emit(LiveEvent(idle=Moment(item_id=new_id(), ms=int(microphone.now_ms))))
            if not microphone.rules.manual_reply:
                self.respond(Respond())

    @property
    def is_talking(self) -> bool:
        """A reply is made faster than it plays, so this outlasts `answer`."""
        return bool(self.answer and not self.answer.aside) or self._player.is_playing

    @property
    def is_protected(self) -> bool:
        return bool(self.answer and self.answer.is_protected) or self._player.is_protected

    @property
    def expects_answer(self) -> bool:
        return bool(self._last_answer and self._last_answer.speech.is_at_question)

    @property
    def early_answer_is_ready(self) -> bool | None:
        return self._early_answer.is_ready if self._early_answer else None

    def is_unheard(self, turn: Entry) -> bool:
        """Whether the reply in progress is to this turn, and the caller has had none of it."""
        answer = self.answer
        if not answer or answer.is_heard or answer.aside or self.is_protected or self._player.is_playing:
            return False
        return answer.entries[-1:] == [turn] and turn in self.history.entries

    def take_back(self, turn: Entry) -> None:
        """Forget a turn and its unheard reply, since the turn goes on."""
        assert self.answer is not None
        reply = self.answer.entry
        self._stop("interrupted")
        self._delete([reply, turn])

    def yield_to_caller(self) -> None:
        self._last_answer = None
        if not (self.settings.turn_detection.uninterrupted or self.is_protected):
            if self.answer and not self.answer.aside:
                self._stop("interrupted")
            self._player.stop()
        self._quiet_at = 0

    def answer_early(self, turn: Entry) -> None:
        if not (self.settings.turn_detection.manual_reply or self.answer):
            self._early_answer = self._begin(self.settings, [*self.history.entries, turn], turn)
            self._early_answer.on_ready = self._turns.review

    def drop_early_answer(self) -> None:
        if self._early_answer:
            self._early_answer.task.cancel()
        self._early_answer = None

    def answer_turn(self, turn: Entry) -> None:
        self._commit(turn)
        if self._early_answer and self._early_answer.failed:
            self.drop_early_answer()
        early = self._early_answer
        self._early_answer = None
        if self.settings.turn_detection.manual_reply:
            return
        if self.answer:
            self._queued = Respond(), None
        else:
            self._announce(early or self._begin(self.settings, self.history.entries, turn))

    def _commit(self, turn: Entry) -> None:
        self.history.insert(turn)
        self.emit(LiveEvent(committed=Item(id=turn.id, previous_id=self.history.before(turn.id))))
        self._joined(turn)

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
        self.emit(LiveEvent(added=Item(id=entry.id, previous_id=self.history.before(entry.id))))
        self.begin_hearing(entry)
        self._joined(entry)
        if entry.message.role == "user" and not self.is_protected:
            self._player.stop()

    def _joined(self, entry: Entry) -> None:
        if entry.hearing:
            self.spawn(self._tell_heard(entry, entry.hearing))
        while over_limits(self.history.entries, MAX_HISTORY_ITEMS):
            self._delete(older_half(self.history.entries) or self.history.entries[:1])

    def _delete(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry in self.history.entries:
                self.history.entries.remove(entry)
                self.emit(LiveEvent(deleted=entry.id))

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        return self._track(asyncio.create_task(work))

    def _track(self, task: asyncio.Task[Any]) -> asyncio.Task[Any]:
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        """A `MeshError` is reported by whoever waits for the task."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, MeshError):
            self.report(internal_error("the conversation's task", error))

    def begin_hearing(self, entry: Entry) -> None:
        entry.hearing = self.spawn(self.ears.hear(entry)) if entry.media else None

    async def _tell_heard(self, entry: Entry, hearing: asyncio.Task[None]) -> None:
        try:
            await hearing
            await self.ears.add_transcript(entry)
        except MeshError as error:
            self.report(error)
            if entry.blank:
                self._delete([entry])
            return
        if entry.words is not None:
            if untold := entry.words[entry.num_told_words :]:
                self.tell_words(entry.id, untold, is_first=not entry.num_told_words)
            self.emit(LiveEvent(heard=self._heard_item(entry.id, text_of(entry.words).strip(), entry.words)))

    def tell_words(self, item_id: str, words: Sequence[TimedWord], is_first: bool) -> None:
        if self.settings.transcribe:
            text = text_of(words).lstrip() if is_first else text_of(words)
            self.emit(LiveEvent(heard_delta=self._heard_item(item_id, text, words)))

    def _heard_item(self, item_id: str, text: str, words: Sequence[TimedWord]) -> Item:
        tokens = tokens_of(words) if self.settings.options.hearing.logprobs else []
        return Item(id=item_id, message=Message(role="user", parts=[Part(text=text)]), tokens=tokens)

    def _work(self, event: Event) -> None:
        self.emit(LiveEvent(reply=event))

    def respond(self, request: Respond, note: Any = None) -> None:
        """`note` is the caller's own. It is found on `answer` when this reply starts."""
        self.drop_early_answer()
        settings = request.settings if request.HasField("settings") else self.settings
        check_settings(self._mesh, settings)
        say = request.say if request.HasField("say") else None
        if say is not None:
            check_size("say", len(say), MAX_SPEECH_CHARACTERS, "characters")
            if not say.strip():
                raise InvalidInput("say: the text is blank")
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
        if not (entries or say):
            to_messages(settings.instructions, entries)
        answer = self._begin(settings, entries, say=say)
        answer.is_protected = request.uninterruptible
        answer.aside = request.aside
        answer.note = note
        answer.request = request
        self._announce(answer)

    def _begin(
        self, settings: LiveSettings, entries: Sequence[Entry], question: Entry | None = None, say: str | None = None
    ) -> Answer:
        answer = Answer(self._mesh, settings, entries, self._work, self._room, question, say)
        self._track(answer.task)
        return answer

    def _announce(self, answer: Answer) -> None:
        self.answer = self._last_answer = answer
        self.emit(LiveEvent(reply_started=Item(id=answer.entry.id)))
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
            return self.emit(LiveEvent(reply=outcome))
        answer.is_heard |= answer.is_output(outcome)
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
            seconds = len(outcome.audio) / 2 / (answer.settings.options.sample_rate or OUTPUT_RATE)
            self._player.play(answer.speech, seconds, answer.is_protected)
        self.emit(LiveEvent(reply=outcome))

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
        self._last_answer = None
        if reason != "failed":
            self._player.stop()
        self._end(answer, Finish(reason=reason))

    def _end(self, answer: Answer, finish: Finish) -> None:
        self.emit(LiveEvent(reply=Event(finish=finish)))
        self.answer, queued, self._queued = None, self._queued, None
        self._quiet_at = max(self._player.dry_at, time.monotonic())
        if answer.speech.whole and not (answer.aside or answer.say or answer.settings.keep_history):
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
        self._player.stop()
        entry.message.parts[0].text = entry.speech.heard(moment.ms / 1000)
        self.emit(LiveEvent(truncated=moment))
