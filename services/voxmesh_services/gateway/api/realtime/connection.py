"""One Realtime session, which translates between the protocol's events and a `Conversation`."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from aiohttp import WSMsgType, web

from voxmesh.core.voices import OPENAI_VOICES
from voxmesh.errors import Conflict, InvalidInput, MeshError, NotFound, from_proto
from voxmesh.v1.live_pb2 import Item, LiveEvent, LiveRequest, Moment, Respond
from voxmesh.v1.types_pb2 import Signal
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.api.client_secrets import ClientSecrets
from voxmesh_services.gateway.api.fetch import MediaFetcher
from voxmesh_services.gateway.api.realtime.events import RealtimeResponse, item_json
from voxmesh_services.gateway.api.realtime.locks import Locked, SessionLocks
from voxmesh_services.gateway.api.realtime.requests import (
    ClientEvent,
    ClientSecretBody,
    ItemBody,
    ResponseConfig,
    Session,
    appended_audio,
    event_id_of,
)
from voxmesh_services.gateway.api.to_json import error_body, transcript_logprob_json
from voxmesh_services.gateway.api.websocket import close_socket, make_socket
from voxmesh_services.gateway.live.conversation import Conversation
from voxmesh_services.gateway.live.history import new_id
from voxmesh_services.gateway.live.outbox import Outbox
from voxmesh_services.gateway.live.validation import check_settings, check_stored_voice
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request_log import HANDLER_LOG
from voxmesh_services.host.timeout import ReusableTimeout

Write = Callable[[str], Awaitable[None]]
Receive = Callable[[], Awaitable[Any]]  # gives the client's next message, or None once it has left
SIGNAL_REQUESTS = {
    "input_audio_buffer.commit": "commit",
    "input_audio_buffer.clear": "clear",
    "response.cancel": "cancel",
}
TRANSCRIPTION = "conversation.item.input_audio_transcription"
HEARTBEAT_SECONDS = 30
WITHHELD = "the reply failed. A client secret gets no details, since they might quote the instructions or the tools"
# Clients go on after errors with these codes.
ERROR_CODES = {
    ("response.cancel", Conflict): "response_cancel_not_active",
    ("response.create", Conflict): "conversation_already_has_active_response",
    ("conversation.item.retrieve", NotFound): "item_retrieve_invalid_item_id",
    ("input_audio_buffer.commit", InvalidInput): "input_audio_buffer_commit_empty",
}


def _initial_session(mesh: Mesh, changes: Json) -> Session:
    speaks = "talker" in mesh.settings.stages
    defaults = {"audio": {"input": {"turn_detection": {}}}, "output_modalities": ["audio" if speaks else "text"]}
    return Session(id=new_id("sess"), model=mesh.model).updated(defaults).updated(changes)


def _session_json(mesh: Mesh, session: Session) -> Json:
    body = session.model_dump(exclude={"talker"})
    if "talker" in mesh.settings.stages and session.audio.output.voice in ("", *OPENAI_VOICES):
        body["audio"]["output"]["voice"] = mesh.validator.resolve_voice(session.audio.output.voice)
    if not session.audio.output.instructions:
        del body["audio"]["output"]["instructions"]
    if transcription := session.audio.input.transcription:  # Pipecat fails on a key that it does not know
        body["audio"]["input"]["transcription"] = transcription.model_dump(exclude_defaults=True)
    for audio in body["audio"].values():
        audio["format"] = {name: value for name, value in audio["format"].items() if value}
    return body


def _transcript_fields(item: Item) -> Json:
    fields: Json = {"item_id": item.id, "content_index": 0}
    if item.tokens:
        fields["logprobs"] = [transcript_logprob_json(token) for token in item.tokens]
    return fields


async def _check_session(mesh: Mesh, session: Session) -> None:
    settings = session.to_settings()
    check_settings(mesh.validator, settings)
    await check_stored_voice(mesh.voices, settings)


async def create_client_secret(body: ClientSecretBody, mesh: Mesh, secrets: ClientSecrets) -> Json:
    session = _initial_session(mesh, body.session)
    await _check_session(mesh, session)
    expires_at = int(time.time()) + body.expires_after.seconds
    locks = SessionLocks.for_secret(body.session, body.unlocked)
    contents = {"session": body.session, "locked": sorted(locks.locked), "voice": session.audio.output.voice}
    value = secrets.issue(contents, expires_at)
    return {"value": value, "expires_at": expires_at, "session": _session_json(mesh, session)}


async def open_session(request: web.Request, mesh: Mesh, secret: Json, requested: Json) -> tuple[Session, SessionLocks]:
    """Return a new session with the client's `requested` settings, or refuse it.

    `secret` is what `create_client_secret` put into the client's secret. It is empty for an API key.
    """
    if "call_id" in request.query:
        raise InvalidInput("call_id: a second connection to a call is not supported; use the call's data channel")
    changes = secret.get("session", {})
    if request.query.get("intent") == "transcription":
        changes = {"type": "transcription"} | changes
    locks = SessionLocks(secret.get("locked", ()))
    session, skipped = locks.apply(_initial_session(mesh, changes), requested)
    if skipped:
        raise Locked(f"setting {', '.join(skipped)}")
    if request_log := HANDLER_LOG.get():
        request_log.session_id = session.id or ""
    only_transcribes = "encoder" in mesh.settings.stages and "thinker" not in mesh.settings.stages
    mesh.replicas.describe(
        "encoder" if only_transcribes else "thinker"
    )  # refuses while the mesh loads, or if it only speaks
    await _check_session(mesh, session)
    return session, locks


async def serve_realtime(request: web.Request, mesh: Mesh, secret: Json) -> web.WebSocketResponse:
    session, locks = await open_session(request, mesh, secret, {})
    # A client that reads nothing may never fill the buffers, but it answers no ping. That takes 1.5 heartbeats to see.
    socket = make_socket("realtime", heartbeat_seconds=min(HEARTBEAT_SECONDS, mesh.settings.stall_seconds / 1.5))
    with mesh.limits.admit("conversations"), suppress(ConnectionError):
        await socket.prepare(request)
        await RealtimeConnection(mesh, socket.send_str, session, locks).run(partial(_next_message, socket))
    if socket.prepared:
        await close_socket(socket, mesh)
    return socket


async def _next_message(socket: web.WebSocketResponse) -> bytes | str | None:
    while True:
        message = await socket.receive()
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            return message.data
        if message.type in (WSMsgType.CLOSE, WSMsgType.CLOSING, WSMsgType.CLOSED):
            return None


class RealtimeConnection:
    """`write` sends one event to the client, over a WebSocket or a data channel."""

    def __init__(self, mesh: Mesh, write: Write, session: Session, locks: SessionLocks) -> None:
        self._mesh = mesh
        self._locks = locks
        self._outbox = Outbox[str](write, mesh.settings.stall_seconds)
        self.conversation = Conversation(mesh, self._translate, self._wait_for_client)
        self._history = self.conversation.history
        self._session = session
        self._response: RealtimeResponse | None = None

    async def run(self, receive: Receive) -> None:
        """Hold the conversation until the client leaves, or until it has been told why the conversation ends."""
        with suppress(MeshError):  # the client has stopped reading
            async with self._outbox, self.conversation:
                await self.configure("session.created", self._session)
                try:
                    async with self._mesh.drain.hang_up_when_time_is_up(self._is_busy):
                        # In a task of its own, a message resumes one coroutine and not aiohttp's whole stack.
                        await asyncio.create_task(self._receive_all(receive))
                except MeshError as error:
                    self.send_error(error)

    def _is_busy(self) -> bool:
        return self.conversation.is_busy()

    async def _wait_for_client(self) -> None:
        await self._outbox.drain()

    def _send(self, kind: str, **fields: Any) -> None:
        self._outbox.put(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))

    def send_error(self, error: MeshError, event_id: str | None = None, kind: str = "") -> None:
        body = error_body(error)["error"]
        self._send(
            "error", error=body | {"event_id": event_id, "code": ERROR_CODES.get((kind, type(error)), body["code"])}
        )

    async def configure(self, event_type: str, session: Session) -> None:
        await self.conversation.handle(LiveRequest(settings=session.to_settings()))
        self._session = session
        self._send(event_type, session=self._locks.readable(_session_json(self._mesh, session)))

    async def _receive_all(self, receive: Receive) -> None:
        idle_limit = ReusableTimeout(
            self._mesh.settings.idle_seconds, "the client sent nothing", self.conversation.is_replying
        )
        with closing(idle_limit):
            while True:
                with idle_limit:
                    message = await receive()
                if message is None:
                    return
                await self._receive(message)
                await self._outbox.drain()

    async def _receive(self, text: bytes | str) -> None:
        event = None
        try:
            if (audio := appended_audio(text)) is not None:
                return await self.conversation.append_audio(self._session.audio.input.format.decode("audio", audio))
            event = await ClientEvent.parse_async(text)
            if request := await self._request(event):
                await self.conversation.handle(request)
        except MeshError as error:
            if event:
                self.send_error(error, event.event_id, event.type)
            else:
                self.send_error(error, await event_id_of(text))
        await asyncio.sleep(0)  # a socket gives buffered messages without a wait, and other clients need their turn

    async def _request(self, event: ClientEvent) -> LiveRequest | None:
        input_format = self._session.audio.input.format
        if event.type == "input_audio_buffer.append":
            await self.conversation.append_audio(input_format.decode("audio", event.require("audio")))
            return None
        fetcher = MediaFetcher(self._mesh.settings.media_hosts)
        match event.type:
            case "session.update":
                session, skipped = self._locks.apply(self._session, event.require("session"))
                await self.configure("session.updated", session)
                self._report_skipped(event, skipped)
            case "conversation.item.create":
                self._check_roles([event.require("item")])
                item = await event.require("item").to_item(input_format, fetcher)
                if event.previous_item_id is not None:
                    item.previous_id = "" if event.previous_item_id == "root" else event.previous_item_id
                return LiveRequest(add=item)
            case "conversation.item.delete":
                return LiveRequest(delete=event.require("item_id"))
            case "conversation.item.truncate":
                return LiveRequest(truncate=Moment(item_id=event.require("item_id"), ms=event.require("audio_end_ms")))
            case "conversation.item.retrieve":
                self._send("conversation.item.retrieved", item=item_json(self._history[event.require("item_id")]))
            case "response.create":
                await self._respond(event, fetcher)
            case "response.cancel" if event.response_id and event.response_id != (self._response and self._response.id):
                raise Conflict("that response is not in progress")
            case kind if kind in SIGNAL_REQUESTS:
                return LiveRequest(**{SIGNAL_REQUESTS[kind]: Signal()})  # type: ignore[arg-type]
            case kind:
                raise InvalidInput(f"type: events of type {kind!r:.60} are not supported")
        return None

    async def _respond(self, event: ClientEvent, fetcher: MediaFetcher) -> None:
        body = event.response or ResponseConfig()
        self._check_roles(body.input or ())
        if body.say is not None and "instructions" in self._locks.locked:
            raise Locked("`say`, which would bypass the instructions")
        if self._session.type == "transcription" and "type" in self._locks.locked:
            raise Locked("a response, since the type is transcription")
        session, skipped = self._session, list[str]()
        if body.model_extra:
            session, skipped = self._locks.apply(session, body.model_extra)
        respond = Respond(
            settings=session.to_settings(),
            aside=body.conversation == "none",
            own_input=body.input is not None,
            input=[await item.to_item(self._session.audio.input.format, fetcher) for item in body.input or ()],
            say=body.say,
            uninterruptible=not body.interruptible,
        )
        self.conversation.responder.respond(respond, (session, body.metadata))
        self._report_skipped(event, skipped)

    def _check_roles(self, items: Sequence[ItemBody]) -> None:
        if "instructions" in self._locks.locked and any(item.role == "system" for item in items):
            raise Locked("a system item, which would add to the instructions")

    def _report_skipped(self, event: ClientEvent, paths: Sequence[str]) -> None:
        if paths:
            self.send_error(Locked(f"setting {', '.join(paths)}; only the rest was applied"), event.event_id)

    def _announce(self, item: Item) -> None:
        for kind in ("conversation.item.added", "conversation.item.done"):
            self._send(kind, previous_item_id=item.previous_id or None, item=item_json(self._history[item.id]))

    def _translate(self, event: LiveEvent) -> None:
        match event.WhichOneof("event"):
            case "speech_started":
                moment = event.speech_started
                self._send("input_audio_buffer.speech_started", item_id=moment.item_id, audio_start_ms=moment.ms)
            case "speech_stopped":
                moment = event.speech_stopped
                self._send("input_audio_buffer.speech_stopped", item_id=moment.item_id, audio_end_ms=moment.ms)
                if self._session.timeline:
                    end = moment.end
                    self._send(
                        "voxmesh.turn_ended", item_id=moment.item_id, reason=end.reason, silence_ms=end.silence_ms
                    )
            case "ignored" if self._session.timeline:
                self._send("voxmesh.sound_ignored", reason=event.ignored.reason, transcript=event.ignored.transcript)
            case "idle":
                end_ms = event.idle.ms
                quiet_ms = self.conversation.settings.turn_detection.idle_timeout_ms
                times = {"audio_start_ms": max(0, end_ms - quiet_ms), "audio_end_ms": end_ms}
                self._send("input_audio_buffer.timeout_triggered", item_id=event.idle.item_id, **times)
            case "committed":
                item = event.committed
                self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=item.previous_id or None)
                self._announce(item)
            case "added":
                self._announce(event.added)
            case "heard_delta":
                item = event.heard_delta
                self._send(f"{TRANSCRIPTION}.delta", **_transcript_fields(item), delta=item.message.parts[0].text)
            case "heard" if self.conversation.settings.transcribe:
                item = event.heard
                usage = {"type": "tokens", "input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
                text = item.message.parts[0].text
                self._send(f"{TRANSCRIPTION}.completed", **_transcript_fields(item), transcript=text, usage=usage)
            case "deleted":
                self._send("conversation.item.deleted", item_id=event.deleted)
            case "truncated":
                moment = event.truncated
                self._send(
                    "conversation.item.truncated", item_id=moment.item_id, content_index=0, audio_end_ms=moment.ms
                )
            case "keypad":
                self._send("input_audio_buffer.dtmf_event_received", event=event.keypad, received_at=int(time.time()))
            case "cleared":
                self._send("input_audio_buffer.cleared")
            case "reply_started" if reply := self.conversation.responder.reply:
                session, metadata = reply.api_data or (self._session, None)
                self._response = RealtimeResponse(self._send, reply.entry, self._history, session, metadata)
            case "reply" if event.reply.HasField("work"):
                work = event.reply.work
                self._send("voxmesh.work", stage=work.stage, seconds=work.seconds, batch_rows=work.batch_rows)
            case "reply" if self._response:
                self._response.push(event.reply)
            case "error":
                error = from_proto(event.error)
                if self._locks.hides_prompt and self.conversation.is_replying():
                    error.args = (WITHHELD,)
                self.send_error(error)
                if self._response:
                    self._response.error = error
