"""The gateway's end of a peer connection: one stream of the client's events and audio, and a channel for ours."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from aiortc import (
    MediaStreamTrack,
    RTCConfiguration,
    RTCDataChannel,
    RTCIceServer,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.exceptions import OperationError
from aiortc.mediastreams import MediaStreamError
from av import AudioFrame

from voxmesh.core.limits import MAX_REQUEST_BYTES
from voxmesh.core.tasks import wait_until_set
from voxmesh.errors import ClientTimedOut, InvalidInput, MeshError, Overloaded, TooLarge, Unavailable
from voxmesh_services.gateway.api.realtime.webrtc.audio import OutputAudioBuffer
from voxmesh_services.gateway.api.realtime.webrtc.ice import checked_offer, restrict

Message = str | bytes | AudioFrame
CLOSE_SECONDS = 0.5
MAX_UNSENT_BYTES = 2**16
MAX_INBOX_MESSAGES = 10_000  # over three minutes of audio
MAX_AUDIO_LEAD_SECONDS = 10
MAX_AUDIO_SPEED = 1.05  # a client's clock may run a little fast


class Peer:
    def __init__(self, stun_server: str, ended: asyncio.Event) -> None:
        """`ended` is set when the client leaves, and by whoever hangs up."""
        # Given None for the list, aiortc would call a public STUN server.
        servers = [RTCIceServer(f"stun:{stun_server}")] if stun_server else []
        self._connection = RTCPeerConnection(RTCConfiguration(iceServers=servers))
        self._connection.on("connectionstatechange", self._on_state_change)
        self._connection.on("datachannel", self._on_channel)
        self._connection.on("track", self._on_track)
        self.output: OutputAudioBuffer | None = None  # set if the client receives audio
        self._channel: RTCDataChannel | None = None
        self._inbox: deque[tuple[Message, int]] = deque()  # each with its size
        self._num_inbox_bytes = 0
        self._error: MeshError | None = None
        self._ended = ended
        self._changed = asyncio.Event()
        self._sent = asyncio.Event()
        self._tasks = [asyncio.create_task(self._wake_at_end())]

    async def answer(self, sdp: str, addresses: list[str]) -> str:
        """Return the answer to an offer. It names a UDP socket on each of `addresses`."""
        connection = self._connection
        try:
            await connection.setRemoteDescription(RTCSessionDescription(checked_offer(sdp), "offer"))
            if any(transceiver.stopped for transceiver in connection.getTransceivers()):
                raise InvalidInput("sdp: the audio track must offer Opus, G.722, PCMU or PCMA")
            ice = (connection.sctp or connection.getSenders()[0]).transport.transport  # the media all share it
            restrict(ice, addresses)
            output = OutputAudioBuffer()
            if connection.getTransceivers():
                connection.addTrack(output)
            await connection.setLocalDescription()
        except (ValueError, TypeError, LookupError, AttributeError, AssertionError, OperationError) as error:
            raise InvalidInput(f"sdp: the offer is malformed: {error!s:.200}") from None
        if not ice.iceGatherer.getLocalCandidates():
            raise Unavailable("the gateway could not open a UDP socket")
        if any(each.currentDirection in ("sendrecv", "sendonly") for each in connection.getTransceivers()):
            self.output = output
        return connection.localDescription.sdp

    async def connect(self, seconds: float) -> bool:
        """Wait for the client, and for its data channel if it offered one. Return False if the call ends first."""
        connection = self._connection
        try:
            async with asyncio.timeout(seconds):
                while not self._ended.is_set():
                    if connection.connectionState == "connected" and (self._channel or not connection.sctp):
                        return True
                    await self._wait_for_change()
        except TimeoutError:
            raise ClientTimedOut(f"the client did not connect in {seconds:g} s") from None
        return False

    async def receive(self) -> Message | None:
        while not self._ended.is_set():
            if self._error:
                raise self._error
            if self._inbox:
                message, size = self._inbox.popleft()
                self._num_inbox_bytes -= size
                return message
            await self._wait_for_change()
        return None

    async def send(self, text: str) -> None:
        """Events are dropped if the call has no open data channel."""
        channel = self._channel
        if not channel or channel.readyState != "open":
            return
        try:
            channel.send(text)
        except ValueError:
            raise TooLarge(f"an event of {len(text):,} bytes is more than the client's data channel takes") from None
        while channel.bufferedAmount > MAX_UNSENT_BYTES and not self._ended.is_set():
            self._sent.clear()
            await self._sent.wait()

    async def close(self) -> None:
        if (channel := self._channel) and channel.readyState == "open":
            # The client confirms this after it has received the last events, which closing the connection would lose.
            closed = asyncio.Event()
            channel.on("close", closed.set)
            channel.close()
            await wait_until_set(closed, CLOSE_SECONDS)
        for task in self._tasks:
            task.cancel()
        await self._connection.close()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _wake_at_end(self) -> None:
        await self._ended.wait()
        self._changed.set()
        self._sent.set()

    def _on_state_change(self) -> None:
        if self._connection.connectionState in ("failed", "closed"):
            self._ended.set()
        self._changed.set()

    def _on_channel(self, channel: RTCDataChannel) -> None:
        if self._channel:
            return channel.close()
        self._channel = channel
        channel.bufferedAmountLowThreshold = MAX_UNSENT_BYTES
        channel.on("bufferedamountlow", self._sent.set)
        channel.on("message", lambda message: self._put(message, len(message)))
        channel.on("close", self._ended.set)
        self._changed.set()

    def _on_track(self, track: MediaStreamTrack) -> None:
        self._tasks.append(asyncio.create_task(self._read_track(track)))

    async def _read_track(self, track: MediaStreamTrack) -> None:
        started_at = time.monotonic()
        audio_seconds = 0.0
        with suppress(MediaStreamError):  # the track has ended
            while isinstance(frame := await track.recv(), AudioFrame):
                audio_seconds += frame.samples / frame.sample_rate
                if audio_seconds > MAX_AUDIO_SPEED * (time.monotonic() - started_at) + MAX_AUDIO_LEAD_SECONDS:
                    self._fail(InvalidInput("the audio track is sent faster than it plays"))
                self._put(frame, frame.planes[0].buffer_size)

    def _put(self, message: Message, size: int) -> None:
        """aiortc cannot make a sender wait, so a client that gets too far ahead loses its call."""
        if len(self._inbox) >= MAX_INBOX_MESSAGES or self._num_inbox_bytes + size > MAX_REQUEST_BYTES:
            self._fail(Overloaded("the client sends faster than the conversation can follow"))
        if not self._error:
            self._inbox.append((message, size))
            self._num_inbox_bytes += size
            self._changed.set()

    def _fail(self, error: MeshError) -> None:
        self._error = self._error or error
        self._changed.set()
