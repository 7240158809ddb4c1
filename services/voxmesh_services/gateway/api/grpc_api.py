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
from voxmesh_services.gateway.api.spool import Spool
from voxmesh_services.gateway.live.checkpoints import LiveCheckpoints
from voxmesh_services.gateway.live.conversation import Conversation
from voxmesh_services.gateway.live.outbox import Outbox
from voxmesh_services.gateway.routing.journal import Journal, journaled
from voxmesh_services.gateway.routing.leg import Events
from voxmesh_services.gateway.routing.mesh import Mesh, gather_reply
from voxmesh_services.gateway.routing.recording import Parts, Recording
from voxmesh_services.host.rpc import Context, apply_deadline, errors_as_status, with_idle_timeout
from voxmesh_services.host.wait_limit import WaitLimit


def note_wrong_key() -> None:
    journal = Journal("gRPC")
    journal.error = Unauthenticated()
    journal.write()


class GrpcApi:
    """Handlers write to the context and do not yield, so that a hang-up unwinds them at once."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._stall_seconds = mesh.settings.stall_seconds

    @asynccontextmanager
    async def _serving(self, method: str, context: Context) -> AsyncIterator[None]:
        metadata = dict(context.invocation_metadata() or ())
        journal = Journal(f"gRPC {method}", str(metadata.get("x-request-id", "")), str(metadata.get("traceparent", "")))
        context.set_trailing_metadata([("x-request-id", journal.id)])
        async with errors_as_status(context):
            with journaled(journal), self._mesh.admit("conversations" if method == "Converse" else "calls"):
                yield

    async def Chat(self, request: ChatRequest, context: Context) -> None:
        async with self._serving("Chat", context):
            apply_deadline(request.options, context)
            await self._write_all(self._mesh.chat(request), context)

    async def Upload(self, requests: AsyncIterator[UploadRequest], context: Context) -> Reply:
        async with self._serving("Upload", context):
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
        async with self._serving("Speak", context):
            first = await anext(with_idle_timeout(requests, self._stall_seconds), SpeakRequest())

            async def texts() -> AsyncIterator[str]:
                yield first.text
                async for request in requests:
                    yield request.text

            await self._write_all(self._mesh.speak(apply_deadline(first.options, context), texts()), context)

    async def Transcribe(self, requests: AsyncIterator[TranscribeRequest], context: Context) -> None:
        async with self._serving("Transcribe", context):
            requests = with_idle_timeout(requests, self._stall_seconds)
            first = await anext(requests, TranscribeRequest())
            recording = Recording(self._mesh, apply_deadline(first.options, context))
            with Spool() as spool:
                await spool.write(first.audio)
                async for request in requests:
                    await spool.write(request.audio)
                await self._write_all(recording.parts(spool.file), context)

    async def Converse(self, requests: AsyncIterator[LiveRequest], context: Context) -> None:
        async with self._serving("Converse", context):
            outbox = Outbox[LiveEvent](context.write, self._stall_seconds)
            checkpoints = LiveCheckpoints(outbox.put)
            ending = None
            async with outbox, Conversation(self._mesh, checkpoints.emit, outbox.room) as conversation:
                checkpoints.conversation = conversation
                requests = with_idle_timeout(requests, self._mesh.settings.idle_seconds, conversation.replying)
                try:
                    async with self._mesh.until_drained(conversation.is_busy):
                        async for request in requests:
                            try:
                                await checkpoints.handle(request)
                            except MeshError as error:
                                conversation.report(error)
                            await outbox.room()
                        await conversation.finish()
                except Unavailable as error:
                    ending = error  # after the events that are still to be written
                checkpoints.flush()
            if ending:
                raise ending

    async def Status(self, request: StatusRequest, context: Context) -> MeshStatus:
        return await self._mesh.replicas.status()

    async def _write_all(self, events: Events | Parts, context: Context) -> None:
        with closing(WaitLimit(self._stall_seconds, "the client read nothing")) as limit:
            async with aclosing(events):
                async for event in events:
                    with limit:
                        await context.write(event)
