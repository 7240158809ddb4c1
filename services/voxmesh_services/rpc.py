"""What every gRPC server of the mesh has: health, reflection, and errors as statuses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from voxmesh.errors import MeshError, StartupError, TimedOut
from voxmesh.limits import GRPC_OPTIONS

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")
LIVENESS = "liveness"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class RpcServer:
    """The health of "" and of the service's name is readiness. `liveness` holds while a model loads."""

    def __init__(self, service: str, host: str, port: int) -> None:
        self._service = f"voxmesh.v1.{service}"
        self.server = grpc.aio.server(options=GRPC_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._state: tuple[bool, bool] | None = None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [self._service, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )
        try:
            self.port = self.server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise StartupError(
                f"cannot listen on {join_address(host, port)}; try another --grpc-port"
            ) from None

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
        await context.abort(grpc.StatusCode[error.code], str(error)[:2000])  # it travels in a header


async def patiently(requests: AsyncIterator[T], seconds: float) -> AsyncIterator[T]:
    """A client's stream, with a bound on the wait for each message."""
    try:
        while (request := await asyncio.wait_for(anext(requests, None), seconds)) is not None:
            yield request
    except TimeoutError:
        raise TimedOut(f"the client sent nothing for {seconds:g} s") from None
