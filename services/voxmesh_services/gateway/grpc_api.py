"""The Gateway service of gateway.proto."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from voxmesh.limits import MAX_REQUEST_BYTES, check_size
from voxmesh.v1.gateway_pb2 import ChatRequest, MeshStatus, Reply, SpeakRequest, StatusRequest, UploadRequest
from voxmesh.v1.types_pb2 import Media, Part
from voxmesh_services.gateway.mesh import Events, Mesh, gather_reply
from voxmesh_services.rpc import Context, errors_as_status, patiently


class GrpcApi:
    """Handlers write to the context and do not yield, so that a hang-up unwinds them at once."""

    def __init__(self, mesh: Mesh, stall_seconds: float) -> None:
        self._mesh, self._stall_seconds = mesh, stall_seconds

    async def Chat(self, request: ChatRequest, context: Context) -> None:
        async with errors_as_status(context):
            await _write_all(self._mesh.chat(request), context)

    async def Upload(self, requests: AsyncIterator[UploadRequest], context: Context) -> Reply:
        async with errors_as_status(context):
            self._mesh.caller.check_room()
            requests = patiently(requests, self._stall_seconds)
            first = await anext(requests, UploadRequest())
            audio = bytearray(first.audio)
            async for request in requests:
                audio += request.audio
                check_size("the upload", len(audio), MAX_REQUEST_BYTES, "bytes")
            first.chat.messages.add(role="user", parts=[Part(media=Media(kind="audio", file=bytes(audio)))])
            return await gather_reply(self._mesh.chat(first.chat))

    async def Speak(self, requests: AsyncIterator[SpeakRequest], context: Context) -> None:
        async with errors_as_status(context):
            first = await anext(patiently(requests, self._stall_seconds), SpeakRequest())

            async def texts() -> AsyncIterator[str]:
                yield first.text
                async for request in requests:
                    yield request.text

            await _write_all(self._mesh.speak(first.options, texts()), context)

    async def Status(self, request: StatusRequest, context: Context) -> MeshStatus:
        return await self._mesh.replicas.status()


async def _write_all(events: Events, context: Context) -> None:
    async with aclosing(events):
        async for event in events:
            await context.write(event)
