"""The Gateway service of gateway.proto."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

from voxmesh.core.limits import MAX_REQUEST_BYTES, check_size
from voxmesh.errors import MeshError, Unauthenticated, Unavailable
from voxmesh.v1.gateway_pb2 import (
    ChatRequest,
    MeshStatus,
    Reply,
    SpeakRequest,
    StatusRequest,
    TranscribeRequest,
    UploadRequest,
)
from voxmesh.v1.live_pb2 import LiveEvent, LiveRequest
from voxmesh.v1.types_pb2 import Media, Part
from voxmesh_services.gateway.api.spool import SpooledUpload
from voxmesh_services.gateway.live.checkpoints import LiveCheckpoints
from voxmesh_services.gateway.live.conversation import Conversation
from voxmesh_services.gateway.live.outbox import Outbox
from voxmesh_services.gateway.routing.concurrency import WorkKind
from voxmesh_services.gateway.routing.events import Events, gather_reply
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.recording import Parts
from voxmesh_services.gateway.routing.request_log import RequestLog, logging_request
from voxmesh_services.host.rpc import Context, apply_deadline, errors_as_status, with_idle_timeout
from voxmesh_services.host.timeout import ReusableTimeout


class GrpcApi:
    """Handlers write to the context and do not yield, so that a hang-up unwinds them at once."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._stall_seconds = mesh.settings.stall_seconds

    def authenticate(self, authorization: str) -> bool:
        if self._mesh.keys.authenticate(authorization):
            return True
        request_log = RequestLog("gRPC")
        request_log.error = Unauthenticated()
        request_log.write()
        return False

    @asynccontextmanager
    async def _handling(self, method: str, context: Context) -> AsyncIterator[None]:
        metadata = dict(context.invocation_metadata() or ())
        client_id = str(metadata.get("x-request-id", ""))
        request_log = RequestLog(f"gRPC {method}", client_id, str(metadata.get("traceparent", "")))
        kind: WorkKind = "conversations" if method == "Converse" else "calls"
        context.set_trailing_metadata([("x-request-id", request_log.id)])
        async with errors_as_status(context):
            with logging_request(request_log), self._mesh.limits.admit(kind):
                yield

    async def Chat(self, request: ChatRequest, context: Context) -> None:
        async with self._handling("Chat", context):
            apply_deadline(request.options, context)
            await self._write_all(self._mesh.chat(request), context)

    async def Upload(self, requests: AsyncIterator[UploadRequest], context: Context) -> Reply:
        async with self._handling("Upload", context):
            requests = with_idle_timeout(requests, self._stall_seconds)
            first = await anext(requests, UploadRequest())
            audio = bytearray(first.audio)
            async for request in requests:
                audio += request.audio
                check_size("the upload", len(audio), MAX_REQUEST_BYTES, "bytes")
            first.chat.messages.add(role="user", parts=[Part(media=Media(kind="audio", file=bytes(audio)))])
            apply_deadline(first.chat.options, context).batch = True
            return await gather_reply(self._mesh.chat(first.chat))

    async def Speak(self, requests: AsyncIterator[SpeakRequest], context: Context) -> None:
        async with self._handling("Speak", context):
            first = await anext(with_idle_timeout(requests, self._stall_seconds), SpeakRequest())

            async def texts() -> AsyncIterator[str]:
                yield first.text
                async for request in requests:
                    yield request.text

            options = apply_deadline(first.options, context)
            await self._write_all(self._mesh.speak(options, first.text if first.is_whole_text else texts()), context)

    async def Transcribe(self, requests: AsyncIterator[TranscribeRequest], context: Context) -> None:
        async with self._handling("Transcribe", context):
            requests = with_idle_timeout(requests, self._stall_seconds)
            first = await anext(requests, TranscribeRequest())
            recording = self._mesh.transcriber.recording(apply_deadline(first.options, context))
            with SpooledUpload() as upload:
                await upload.write(first.audio)
                async for request in requests:
                    await upload.write(request.audio)
                await self._write_all(recording.parts(upload.file), context)

    async def Converse(self, requests: AsyncIterator[LiveRequest], context: Context) -> None:
        async with self._handling("Converse", context):
            outbox = Outbox[LiveEvent](context.write, self._stall_seconds)
            checkpoints = LiveCheckpoints(outbox.put)
            drain_error = None
            async with outbox, Conversation(self._mesh, checkpoints.emit, outbox.drain) as conversation:
                checkpoints.conversation = conversation
                requests = with_idle_timeout(requests, self._mesh.settings.idle_seconds, conversation.is_replying)
                try:
                    async with self._mesh.drain.hang_up_when_time_is_up(conversation.is_busy):
                        async for request in requests:
                            try:
                                await checkpoints.handle(request)
                            except MeshError as error:
                                conversation.report(error)
                            await outbox.drain()
                        await conversation.finish()
                except Unavailable as error:
                    drain_error = error  # it is raised after the pending events have been written
                checkpoints.flush()
            if drain_error:
                raise drain_error

    async def Status(self, request: StatusRequest, context: Context) -> MeshStatus:
        return await self._mesh.status()

    async def _write_all(self, events: Events | Parts, context: Context) -> None:
        with closing(ReusableTimeout(self._stall_seconds, "the client read nothing")) as limit:
            async with aclosing(events):
                async for event in events:
                    with limit:
                        await context.write(event)
