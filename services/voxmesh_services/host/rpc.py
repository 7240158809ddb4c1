"""What every gRPC server of the mesh has: health, reflection, a key, and errors as statuses."""

import hashlib
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from voxmesh.core.limits import GRPC_OPTIONS
from voxmesh.core.metrics import REFUSED
from voxmesh.errors import REASON_TRAILER, MeshError, StartupError
from voxmesh.v1.types_pb2 import Options
from voxmesh_services.host.addresses import join_address
from voxmesh_services.host.timeout import ReusableTimeout

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")
LIVENESS = "liveness"


def stage_key(mesh_secret: str) -> str:
    """The bearer key of a stage's gRPC port. It travels unencrypted, so it must not reveal the streams' key."""
    return mesh_secret and hashlib.sha256(f"grpc:{mesh_secret}".encode()).hexdigest()


def has_bearer_key(key: str, authorization: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(errors="replace"), key.encode())


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses calls without the key, except health checks. It counts those, and messages that do not parse."""

    def __init__(self, key: str, on_wrong_key: Callable[[], None]) -> None:
        self._key = key
        self._on_wrong_key = on_wrong_key
        self._num_malformed = REFUSED.labels("grpc", "malformed")

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if (
            self._key
            and not details.method.startswith(f"/{health.SERVICE_NAME}/")
            and not has_bearer_key(self._key, dict(details.invocation_metadata).get("authorization", ""))
        ):
            REFUSED.labels("grpc", "key").inc()
            self._on_wrong_key()
            return grpc.stream_stream_rpc_method_handler(_refuse)
        if (handler := await continuation(details)) is None:
            return REFUSED.labels("grpc", "method").inc()

        def parse(data: bytes) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                self._num_malformed.inc()
                raise

        return handler._replace(request_deserializer=parse)


async def _refuse(_: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send this server's key as `authorization: Bearer KEY`")


class RpcServer:
    """A gRPC server. The health of "" and of its name is readiness; `liveness` also passes while a model loads."""

    def __init__(
        self,
        service: str,
        host: str,
        port: int,
        key: str,
        tls: grpc.ServerCredentials | None = None,
        on_wrong_key: Callable[[], None] = lambda: None,
    ) -> None:
        self._service = f"voxmesh.v1.{service}"
        self.server = grpc.aio.server(interceptors=[AuthInterceptor(key, on_wrong_key)], options=GRPC_OPTIONS)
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
