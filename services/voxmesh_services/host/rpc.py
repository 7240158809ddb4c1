"""What every gRPC server of the mesh has: health, reflection, a key, and errors as statuses."""

import hashlib
import hmac
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from voxmesh.core.limits import GRPC_OPTIONS, check_size
from voxmesh.core.metrics import REFUSED
from voxmesh.errors import REASON_TRAILER, RETRY_AFTER_TRAILER, InvalidInput, MeshError, StartupError
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.host.addresses import join_address
from voxmesh_services.host.message_limits import check_message_size
from voxmesh_services.host.timeout import ReusableTimeout

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")
Authenticate = Callable[[str], bool]  # given a call's authorization header
LIVENESS = "liveness"
MAX_EMPTY_MESSAGES = 1000  # in one call, since they count towards no limit in bytes
NO_COMPRESSION = ("grpc.compression_enabled_algorithms_bitset", 1)  # gzip could make 64 MiB of a request of 64 KiB


def stage_key(mesh_secret: str) -> str:
    """The bearer key of a stage's gRPC port. It travels unencrypted, so it must not reveal the streams' key."""
    return mesh_secret and hashlib.sha256(f"grpc:{mesh_secret}".encode()).hexdigest()


def bearer_key(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key if scheme.lower() == "bearer" else ""


def has_stage_key(key: str, authorization: str) -> bool:
    return not key or hmac.compare_digest(bearer_key(authorization).encode(errors="replace"), key.encode())


class GuardInterceptor(grpc.aio.ServerInterceptor):
    """Refuses and counts calls without the key, except health checks, and messages that are malformed or too large."""

    def __init__(self, authenticate: Authenticate) -> None:
        self._authenticate = authenticate
        self._num_malformed = REFUSED.labels("grpc", "malformed")

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        authorization = dict(details.invocation_metadata).get("authorization", "")
        if not (details.method.startswith(f"/{health.SERVICE_NAME}/") or self._authenticate(authorization)):
            REFUSED.labels("grpc", "key").inc()
            return grpc.stream_stream_rpc_method_handler(_refuse)
        if (handler := await continuation(details)) is None:
            return REFUSED.labels("grpc", "method").inc()
        message_class = handler.request_deserializer.__self__  # the deserializer is its `FromString`
        parse = partial(self._parse, message_class, itertools.count(1))
        if handler.request_streaming:  # the handler meets the error as it reads
            return handler._replace(request_deserializer=parse)
        kind = "unary_stream" if handler.response_streaming else "unary_unary"

        async def parse_and_handle(data: bytes, context: Context) -> Any:
            async with errors_as_status(context):
                request = parse(data)
            return await getattr(handler, kind)(request, context)

        return handler._replace(request_deserializer=None, **{kind: parse_and_handle})

    def _parse(self, message_class: type[Message], empty_count: Iterator[int], data: bytes) -> Message:
        if not data:
            check_size("the call", next(empty_count), MAX_EMPTY_MESSAGES, "empty messages")
        try:
            check_message_size(data, message_class)
            return message_class.FromString(data)
        except DecodeError:
            self._num_malformed.inc()
            raise InvalidInput(f"the message is not a {message_class.__name__}") from None


async def _refuse(_: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send this server's key as `authorization: Bearer KEY`")


class RpcServer:
    """A gRPC server. The health of "" and of its name is readiness; `liveness` also passes while a model loads."""

    def __init__(
        self, service: str, host: str, port: int, authenticate: Authenticate, tls: grpc.ServerCredentials | None = None
    ) -> None:
        self._service = f"voxmesh.v1.{service}"
        self.server = grpc.aio.server(
            interceptors=[GuardInterceptor(authenticate)], options=[*GRPC_OPTIONS, NO_COMPRESSION]
        )
        self._health = health.aio.HealthServicer()
        self._state: tuple[bool, bool] | None = None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection([self._service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)
        try:
            address = join_address(host, port)
            self.port = self.server.add_secure_port(address, tls) if tls else self.server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {join_address(host, port)}; try another --grpc-port") from None

    async def start(self) -> None:
        await self.set_health(ready=False)
        await self.server.start()

    async def set_health(self, ready: bool, alive: bool = True) -> None:
        if self._state != (ready, alive):
            self._state = ready, alive
            statuses = health_pb2.HealthCheckResponse
            for name, good in (("", ready), (self._service, ready), (LIVENESS, alive)):
                await self._health.set(name, statuses.SERVING if good else statuses.NOT_SERVING)


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except MeshError as error:
        if error.reason:
            context.set_trailing_metadata([*(context.trailing_metadata() or ()), (REASON_TRAILER, error.reason.name)])
        if error.retry_after_seconds:
            trailer = (RETRY_AFTER_TRAILER, str(error.retry_after_seconds))
            context.set_trailing_metadata([*(context.trailing_metadata() or ()), trailer])
        await context.abort(grpc.StatusCode[error.code], str(error)[:2000])  # the message travels in a header


async def with_idle_timeout(
    requests: AsyncIterator[T], seconds: float, busy: Callable[[], bool] = lambda: False
) -> AsyncIterator[T]:
    """Read a client's stream with a timeout for each message. The timeout is extended while `busy` holds."""
    with closing(ReusableTimeout(seconds, "the client sent nothing", busy)) as limit:
        while True:
            with limit:
                request = await anext(requests, None)
            if request is None:
                return
            yield request


def apply_deadline(options: Options, context: Context) -> Options:
    """Give the options the call's deadline, if that is nearer than their own."""
    if (seconds := context.time_remaining()) is not None and seconds < (options.timeout_seconds or 1e9):
        options.timeout_seconds = max(seconds, 1e-3)
    return options
