"""The assistant's side of a conversation: it starts, delivers and stops replies, one at a time."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from voxmesh.core.limits import MAX_HISTORY_ITEMS, MAX_SPEECH_CHARACTERS, check_size
from voxmesh.errors import Conflict, InvalidInput, MeshError
from voxmesh.v1.live_pb2 import Item, LiveEvent, LiveSettings, Moment, Respond
from voxmesh.v1.types_pb2 import Event, Finish, Message, Usage
from voxmesh_services.gateway.live.endpointing import is_semantic
from voxmesh_services.gateway.live.history import Entry, older_half, to_messages
from voxmesh_services.gateway.live.items import ConversationItems
from voxmesh_services.gateway.live.microphone import Microphone
from voxmesh_services.gateway.live.pacing import AudioPacer
from voxmesh_services.gateway.live.playback import ClientPlayer
from voxmesh_services.gateway.live.reply import EventOrError, LiveReply
from voxmesh_services.gateway.live.tasks import Spawn
from voxmesh_services.gateway.live.validation import check_settings, checked_entry
from voxmesh_services.gateway.routing.mesh import Mesh

MAX_CONTEXT_FRACTION = 0.75  # once the context is fuller than this, the next reply might not fit
# This much audio is sent ahead of the player of a client whose microphone is live.
PACED_LEAD_SECONDS = 0.2
MAX_LEAD_SECONDS = 120  # the echo canceller must keep it all
MAX_RETRACTED_SECONDS = 1.5  # a caller who has heard more of a reply is responding to it


class Responder:
    def __init__(
        self,
        mesh: Mesh,
        items: ConversationItems,
        microphone: Microphone,
        emit: Callable[[LiveEvent], None],
        wait_for_client: Callable[[], Awaitable[None]],
        spawn: Spawn,
    ) -> None:
        self._mesh = mesh
        self._items = items
        self._history = items.history
        items.before_delete = self._stop_reply_of
        self._emit = emit
        self._wait_for_client = wait_for_client
        self._spawn = spawn
        self._microphone = microphone
        self._player = ClientPlayer(microphone)
        self._pacer: AudioPacer | None = None  # that of `reply`
        self.may_be_interrupted: Callable[[], bool] = lambda: False  # a sound has started, and is not judged yet
        self._retracted_id = ""
        self.settings = LiveSettings()
        self.reply: LiveReply | None = None  # the reply in progress
        self._last_reply: LiveReply | None = None  # the latest reply, until the caller speaks or it is stopped
        self._speculative: LiveReply | None = None  # the reply to a turn that has only paused
        self._queued: tuple[Respond, Any] | None = None  # the arguments of `respond` for the next reply
        self.idle_since = 0.0  # when the last reply stops playing; 0 once the caller has spoken

    @property
    def is_talking(self) -> bool:
        """A reply is generated faster than it plays, so this stays true after `reply` has ended."""
        return bool(self.reply and not self.reply.request.aside) or self._player.is_playing

    @property
    def is_uninterruptible(self) -> bool:
        return bool(self.reply and self.reply.request.uninterruptible) or self._player.is_uninterruptible

    @property
    def expects_answer(self) -> bool:
        return bool(self._last_reply and self._last_reply.speech.is_at_question)

    @property
    def speculative_reply_is_ready(self) -> bool | None:
        return self._speculative.is_ready if self._speculative else None

    @property
    def has_sent_output(self) -> bool:
        return bool(self.reply and self.reply.has_sent_output) or self._player.is_playing

    def can_retract(self, turn: Entry) -> bool:
        """Whether the reply in progress answers this turn, and the caller has heard its first words at most."""
        reply = self.reply
        if not reply or reply.request.aside or self.is_uninterruptible:
            return False
        if self.has_sent_output and not (self._is_paced(reply) and reply.speech.seconds <= MAX_RETRACTED_SECONDS):
            return False
        return reply.entries[-1:] == [turn] and turn in self._history.entries

    def retract(self, turn: Entry) -> None:
        """Delete a turn and the reply to it, since the caller has continued that turn."""
        assert self.reply is not None
        reply_entry = self.reply.entry
        self._retracted_id = reply_entry.id
        self._stop("interrupted")
        self._items.delete([reply_entry, turn])

    def interrupt(self) -> None:
        """The caller has started a turn, which stops the reply if the settings allow that."""
        self._last_reply = None
        if not (self.settings.turn_detection.uninterrupted or self.is_uninterruptible):
            if self.reply and not self.reply.request.aside:
                self._stop("interrupted")
            self._player.stop()
        self.idle_since = 0

    def interrupt_playback(self) -> None:
        if not self.is_uninterruptible:
            self._player.stop()

    def cancel(self) -> None:
        if not self.reply:
            raise Conflict("no reply is in progress")
        self._stop("cancelled")

    def truncate(self, moment: Moment) -> None:
        """Cut a spoken reply's text to what the client says that it played."""
        if moment.ms < 0:
            raise InvalidInput("the moment must not be negative")
        if self._retracted_id and moment.item_id == self._retracted_id:  # clients cut whatever they were playing
            return self._emit(LiveEvent(truncated=moment))
        entry = self._history[moment.item_id]
        if entry.speech is None:
            raise InvalidInput(f"the item {moment.item_id!r:.60} is not a spoken reply")
        self._stop_reply_of(entry)
        self._player.stop()
        entry.message.parts[0].text = entry.speech.played_text(moment.ms / 1000)
        self._emit(LiveEvent(truncated=moment))

    def _stop_reply_of(self, entry: Entry) -> None:
        if self.reply and self.reply.entry is entry:
            self._stop("cancelled")

    def speculate(self, turn: Entry, on_ready: Callable[[], None]) -> None:
        """Start the reply to a turn that may be over. Its events are buffered until `respond_to_turn`."""
        if not (self.settings.turn_detection.manual_reply or self.reply):
            self._speculative = self._start(Respond(), [*self._history.entries, turn], turn)
            self._speculative.on_ready = on_ready

    def cancel_speculation(self) -> None:
        if self._speculative:
            self._speculative.task.cancel()
        self._speculative = None

    def respond_to_turn(self, turn: Entry) -> None:
        if self._speculative and self._speculative.failed:
            self.cancel_speculation()
        speculative = self._speculative
        self._speculative = None
        if self.settings.turn_detection.manual_reply:
            return
        if self.reply:
            self._queued = Respond(), None
        else:
            self._announce(speculative or self._start(Respond(), self._history.entries, turn))

    def respond(self, request: Respond, api_data: Any = None) -> None:
        """The API finds its `api_data` on `reply` when this reply starts."""
        self.cancel_speculation()
        validator = self._mesh.validator
        settings = self._settings_for(request)
        check_settings(validator, settings)
        if request.HasField("say"):
            check_size("say", len(request.say), MAX_SPEECH_CHARACTERS, "characters")
            if not request.say.strip():
                raise InvalidInput("say: the text is blank")
        entries = self._history.entries
        if self.reply and not self._queued and entries and entries[-1].message.role == "tool":
            # A tool's result can arrive while the words before its call are still being spoken.
            self._queued = request, api_data
            return
        if self.reply:
            raise Conflict("a reply is already in progress")
        if request.own_input:
            check_size("the input", len(request.input), MAX_HISTORY_ITEMS, "items")
            references = [item.id for item in request.input if not item.HasField("message")]
            if len(set(references)) < len(references):
                raise InvalidInput("the input refers to an item twice")
            entries = [
                checked_entry(validator, item) if item.HasField("message") else self._history[item.id]
                for item in request.input
            ]
        if not (entries or request.say):
            to_messages(settings.instructions, entries)  # this raises if there is nothing to answer
        reply = self._start(request, entries)
        reply.api_data = api_data
        self._announce(reply)

    def _settings_for(self, request: Respond) -> LiveSettings:
        return request.settings if request.HasField("settings") else self.settings

    def _start(self, request: Respond, entries: Sequence[Entry], turn: Entry | None = None) -> LiveReply:
        settings = self._settings_for(request)
        return LiveReply(self._mesh, request, settings, entries, turn, self._send, self._wait_for_room, self._spawn)

    async def _wait_for_room(self) -> None:
        if self._pacer:
            await self._pacer.wait_for_room()
        await self._wait_for_client()

    def _is_paced(self, reply: LiveReply) -> bool:
        """Clients run a tool once its reply is done, so a reply that calls one is not kept back."""
        rules = self.settings.turn_detection
        if rules.uninterrupted or reply.request.uninterruptible or reply.request.aside or reply.has_called_tool:
            return False
        return is_semantic(rules) and not reply.settings.text_only and self._microphone.is_live

    def _room_seconds(self, reply: LiveReply) -> float:
        if not self._microphone.is_live:
            return math.inf
        lead_seconds = PACED_LEAD_SECONDS if self._is_paced(reply) else MAX_LEAD_SECONDS
        return lead_seconds - self._player.clock.buffered_seconds(time.monotonic())

    def _send(self, event: Event) -> None:
        self._emit(LiveEvent(reply=event))

    def _announce(self, reply: LiveReply) -> None:
        self.reply = self._last_reply = reply
        pacer = self._pacer = AudioPacer(
            reply.rate,
            lambda event: self._deliver(reply, event),
            lambda: self._room_seconds(reply),
            lambda: self._is_paced(reply) and self.may_be_interrupted(),
            self._spawn,
        )
        self._emit(LiveEvent(reply_started=Item(id=reply.entry.id)))
        reply.deliver_to(lambda event: self._receive(reply, pacer, event))

    def _receive(self, reply: LiveReply, pacer: AudioPacer, event: EventOrError) -> None:
        if reply is not self.reply:
            return
        if isinstance(event, MeshError):
            pacer.flush()
            self._emit(LiveEvent(error=event.to_proto()))
            self._stop("failed")
        elif event.audio or event.HasField("finish"):
            pacer.put(event)
        else:
            self._deliver(reply, event)

    def _deliver(self, reply: LiveReply, event: Event) -> None:
        if event.HasField("finish"):
            reply.speech.is_complete = True
            return self._end(reply, event.finish)
        if event.reasoning or event.HasField("skipped"):
            return self._send(event)
        reply.has_sent_output |= reply.is_output(event)
        if event.HasField("tool_call"):
            reply.has_called_tool = True
            if not reply.request.aside:
                self._history.insert(Entry(Message(role="assistant", tool_calls=[event.tool_call]), event.tool_call.id))
        elif not (event.text or event.audio):
            return
        elif not (reply.was_added_to_history or reply.request.aside):
            reply.was_added_to_history = True
            self._history.insert(reply.entry)
        reply.speech.text += event.text
        reply.entry.message.parts[0].text = reply.speech.text
        if event.audio:
            self._player.play(reply.speech, event.audio, reply.rate, reply.request.uninterruptible)
        self._send(event)

    def _stop(self, reason: str) -> None:
        """Until the client says how much it played, it is taken to have played each chunk as it came."""
        reply = self.reply
        assert reply is not None
        reply.task.cancel()
        keeps_playing = reason == "failed"
        if speech := reply.entry.speech:
            seconds = speech.seconds if keeps_playing else speech.played_seconds
            reply.entry.message.parts[0].text = speech.played_text(seconds)
        self._queued = None
        self._last_reply = None
        if not keeps_playing:
            self._player.stop()
        self._end(reply, Finish(reason=reason))

    def _end(self, reply: LiveReply, finish: Finish) -> None:
        self._send(Event(finish=finish))
        queued = self._queued
        if self._pacer:
            self._pacer.clear()
        self.reply = self._queued = self._pacer = None
        self.idle_since = max(self._player.clock.ends_at, time.monotonic())
        if reply.speech.is_complete and not (reply.request.aside or reply.request.say or reply.settings.keep_history):
            self._trim_history(reply, finish.usage)
        self._items.trim()
        if queued:
            try:
                self.respond(*queued)
            except MeshError as error:
                self._emit(LiveEvent(error=error.to_proto()))

    def _trim_history(self, reply: LiveReply, usage: Usage) -> None:
        """Delete what this reply's prompt had to omit, and more if the next prompt might not fit."""
        self._items.delete(reply.omitted_entries)
        thinker = self._mesh.replicas.describe("thinker").capabilities
        num_tokens = usage.prompt_tokens + usage.completion_tokens
        if thinker.HasField("context_tokens") and num_tokens > MAX_CONTEXT_FRACTION * thinker.context_tokens:
            self._items.delete(older_half(self._history.entries))
