"""A Realtime session whose audio travels on tracks. The gateway plays the replies, so it also cuts them."""

import asyncio
from contextlib import suppress
from typing import Any

from av import AudioFrame

from voxmesh.errors import MeshError, NotFound, TooLarge
from voxmesh.v1.live_pb2 import LiveEvent, LiveRequest, Moment
from voxmesh.v1.types_pb2 import Event
from voxmesh_services.gateway.api.realtime.connection import RealtimeConnection
from voxmesh_services.gateway.api.realtime.locks import SessionLocks
from voxmesh_services.gateway.api.realtime.requests import ClientEvent, Session
from voxmesh_services.gateway.api.realtime.webrtc.audio import InputAudio, OutputAudioBuffer
from voxmesh_services.gateway.api.realtime.webrtc.ice import local_addresses
from voxmesh_services.gateway.api.realtime.webrtc.peer import Message, Peer
from voxmesh_services.gateway.routing.mesh import Mesh

CONNECT_SECONDS = 15


async def serve_call(
    mesh: Mesh,
    session: Session,
    locks: SessionLocks,
    offer: str,
    request_address: str,
    answer: asyncio.Future[str],
    ended: asyncio.Event,
) -> None:
    """Give `answer` its result, and hold the call until the client leaves or `ended` is set."""
    settings = mesh.settings
    peer = Peer(settings.stun_server, ended)
    try:
        text = await peer.answer(offer, local_addresses(settings.host, request_address))
        if not answer.cancelled():
            answer.set_result(text)
        if await peer.connect(min(CONNECT_SECONDS, settings.idle_seconds)):
            await WebRtcConnection(mesh, peer, session, locks).run(peer.receive)
    finally:
        await peer.close()


class WebRtcConnection(RealtimeConnection):
    def __init__(self, mesh: Mesh, peer: Peer, session: Session, locks: SessionLocks) -> None:
        super().__init__(mesh, self._write, session, locks)
        self._peer = peer
        self._input = InputAudio()
        self._is_refusing_audio = False
        self._output = peer.output or OutputAudioBuffer()  # without a track it stays empty
        self._output.notify = self._send_buffer_event

    async def _write(self, text: str) -> None:
        try:
            await self._peer.send(text)
        except TooLarge as error:
            if not text.startswith('{"type": "error"'):  # otherwise each error would cause the next
                self.send_error(error)

    def _is_busy(self) -> bool:
        return bool(self._output.replies) or super()._is_busy()

    async def _wait_for_client(self) -> None:
        await self._output.wait_for_room()
        await super()._wait_for_client()

    def _send(self, kind: str, **fields: Any) -> None:
        if not (kind == "response.output_audio.delta" and self._peer.output):
            super()._send(kind, **fields)

    def _send_buffer_event(self, change: str, response_id: str) -> None:
        self._send(f"output_audio_buffer.{change}", response_id=response_id)

    async def _receive(self, message: Message) -> None:
        if not isinstance(message, AudioFrame):
            return await super()._receive(message)
        try:
            rate = self._session.audio.input.format.samples_per_second
            await self.conversation.append_audio(self._input.to_pcm(message, rate))
            self._is_refusing_audio = False
        except MeshError as error:
            if not self._is_refusing_audio:  # a track goes on, and would repeat the error fifty times a second
                self.send_error(error)
            self._is_refusing_audio = True
        await asyncio.sleep(0)  # other clients need their turn while a backlog is worked off

    async def _request(self, event: ClientEvent) -> LiveRequest | None:
        if event.type != "output_audio_buffer.clear":
            return await super()._request(event)
        if self._output.replies:
            self._cut_playback()
        else:
            self._send_buffer_event("cleared", self._response.id if self._response else "")
        return None

    def _translate(self, event: LiveEvent) -> None:
        super()._translate(event)
        responder = self.conversation.responder
        match event.WhichOneof("event"):
            case "reply":
                self._buffer(event.reply)
            case "truncated":
                self._cut_playback(already_truncated_id=event.truncated.item_id)
            # The responder knows whether these two stop a reply, but it may hear of them only after this event.
            case "speech_started" if self._output.replies:
                responder.interrupt()
                if not responder.is_talking:
                    self._cut_playback()
            case "added" if self._output.replies and self._history[event.added.id].message.role == "user":
                responder.interrupt_playback()
                if not responder.is_talking:
                    self._cut_playback()

    def _buffer(self, event: Event) -> None:
        reply = self.conversation.responder.reply
        if not (reply and self._response and self._peer.output and reply.entry.speech):
            return
        if event.audio:
            self._output.append(self._response.id, reply.entry.id, event.audio, reply.settings.options.sample_rate)
        elif event.finish.reason in ("interrupted", "cancelled"):
            self._cut_playback(already_truncated_id=reply.entry.id)
        elif event.HasField("finish"):
            self._output.finish(self._response.id)

    def _cut_playback(self, already_truncated_id: str = "") -> None:
        """Stop the audio, and leave in the history only the words that were played."""
        responder = self.conversation.responder
        for reply in self._output.clear():
            self._send_buffer_event("cleared", reply.response_id)
            if reply.item_id != already_truncated_id:
                responder.cancel_speculation()
                with suppress(NotFound):  # the reply was deleted, or was never in the conversation
                    responder.truncate(Moment(item_id=reply.item_id, ms=reply.played_ms))
