"""The WebRTC calls that this gateway holds, from the offer to the hang-up."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import BodyPartReader, hdrs, web

from voxmesh.core.extras import install_hint
from voxmesh.core.limits import check_size
from voxmesh.core.tasks import internal_error
from voxmesh.errors import InvalidInput, MeshError, NotFound, Unavailable
from voxmesh_services.gateway.api.bodies import Body, Json
from voxmesh_services.gateway.api.realtime.connection import open_session
from voxmesh_services.gateway.api.realtime.requests import MAX_SESSION_CHARACTERS
from voxmesh_services.gateway.live.history import new_id
from voxmesh_services.gateway.routing.callers import CALLER, Caller
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.request_log import RequestLog, logging_request

ReadBody = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]  # runs one read under the gateway's time limit
CALLS_PATH = "/v1/realtime/calls"
SDP = "application/sdp"
MAX_FIELD_BYTES = {"sdp": 2**15, "session": 4 * MAX_SESSION_CHARACTERS}


class CallBody(Body):
    sdp: str
    session: dict[str, Any] = {}  # changes to `Session`


class _SessionField(Body):
    model_config = {"extra": "allow"}


@dataclass
class _Call:
    caller: Caller
    task: asyncio.Task[None]
    hung_up: asyncio.Event


class Calls:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._calls: dict[str, _Call] = {}

    async def create(self, request: web.Request, read: ReadBody, secret: Json) -> web.Response:
        """Answer an offer. The call then goes on in a task of its own."""
        try:  # The import is slow enough to stall other clients' audio, and a gateway without calls never needs it.
            webrtc = await asyncio.to_thread(importlib.import_module, f"{__package__}.connection")
        except ImportError:
            raise InvalidInput(f"WebRTC needs the aiortc package on the gateway; {install_hint('webrtc')}") from None
        local_address = request.get_extra_info("sockname")[0]
        body = await _read_call(request, read)
        session, locks = await open_session(request, self._mesh, secret, body.session)
        request_log = RequestLog("a WebRTC call", "", request.headers.get("traceparent", ""), session.id)
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        hung_up = asyncio.Event()
        serve = partial(webrtc.serve_call, self._mesh, session, locks, body.sdp, local_address, answer, hung_up)
        call_id = new_id("rtc")
        task = asyncio.create_task(self._hold(serve, answer, request_log))
        self._calls[call_id] = _Call(CALLER.get(), task, hung_up)
        task.add_done_callback(lambda _: self._calls.pop(call_id))
        try:
            text = await answer
        except asyncio.CancelledError:  # nobody is left to read the answer
            hung_up.set()
            raise
        headers = {hdrs.LOCATION: f"{CALLS_PATH}/{call_id}", hdrs.ACCESS_CONTROL_EXPOSE_HEADERS: hdrs.LOCATION}
        return web.Response(status=201, body=text.encode(), content_type=SDP, headers=headers)

    async def _hold(self, serve: Callable[[], Awaitable[None]], answer: asyncio.Future[str], log: RequestLog) -> None:
        failure: MeshError = Unavailable("the call ended before its offer was answered")
        try:
            with self._mesh.limits.admit("conversations"), logging_request(log):
                await serve()
        except MeshError as error:
            failure = error
        except Exception as error:
            failure = internal_error("the call", error)
        finally:
            if not answer.done():
                answer.set_exception(failure)

    async def hang_up(self, call_id: str) -> None:
        """A key may end its own calls and those of its client secrets. A secret may end only its own."""
        call = self._calls.get(call_id)
        caller = CALLER.get()
        if not (call and call.caller.name == caller.name and caller.secret_id in ("", call.caller.secret_id)):
            raise NotFound(f"this gateway holds no call {call_id!r:.60}")
        call.hung_up.set()
        await asyncio.wait([call.task])

    async def hang_up_all(self, _: web.Application) -> None:
        calls = list(self._calls.values())
        for call in calls:
            call.hung_up.set()
        await asyncio.gather(*(call.task for call in calls))


async def _read_call(request: web.Request, read: ReadBody) -> CallBody:
    if request.content_type in (SDP, "text/plain"):
        return CallBody(sdp=await _read_field("sdp", request.content.readany, read))
    if request.content_type != "multipart/form-data":
        raise InvalidInput(f"send the offer as {SDP}, or as the field sdp of multipart/form-data")
    reader = await read(request.multipart)
    fields: dict[str, str] = {}
    while (part := await read(reader.next)) is not None:
        if not isinstance(part, BodyPartReader) or part.name not in MAX_FIELD_BYTES or part.name in fields:
            raise InvalidInput("the form may hold only the fields sdp and session, once each")
        fields[part.name] = await _read_field(part.name, part.read_chunk, read)
    if "sdp" not in fields:
        raise InvalidInput("the form has no field sdp")
    try:
        session = await _SessionField.parse_async(fields.get("session", "{}"))
    except InvalidInput:
        raise InvalidInput("session: it must be a JSON object") from None
    return CallBody(sdp=fields["sdp"], session=session.model_extra or {})


async def _read_field(name: str, next_chunk: Callable[[], Awaitable[bytes]], read: ReadBody) -> str:
    async def read_all() -> bytearray:
        value = bytearray()
        while chunk := await next_chunk():
            value += chunk
            check_size(name, len(value), MAX_FIELD_BYTES[name], "bytes")
        return value

    try:
        return (await read(read_all)).decode()
    except UnicodeDecodeError:
        raise InvalidInput(f"{name}: it is not UTF-8") from None
