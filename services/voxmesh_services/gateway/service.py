"""The gateway's process: its gRPC, HTTP and Wyoming servers, its health and its drain."""

import asyncio
import gc
import logging
import ssl
import time
from functools import partial
from pathlib import Path

import grpc
from aiohttp import web

from voxmesh.core.extras import install_hint
from voxmesh.core.settings import Settings
from voxmesh.core.tasks import run_together, wait_until_set
from voxmesh.errors import StartupError
from voxmesh.media.silero import silero
from voxmesh.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from voxmesh_services.gateway.api.client_secrets import MAX_SECRET_CHARACTERS
from voxmesh_services.gateway.api.grpc_api import GrpcApi
from voxmesh_services.gateway.api.http_api import HttpApi, server_log
from voxmesh_services.gateway.routing.drain import DRAIN_POLL_SECONDS
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.addresses import cannot_listen
from voxmesh_services.host.event_loop import CoalescingEventLoop
from voxmesh_services.host.rpc import RpcServer
from voxmesh_services.host.supervision import Supervisor, heartbeat_seconds

log = logging.getLogger(__name__)
MAX_HEADER_BYTES = MAX_SECRET_CHARACTERS + 512


def _tls(settings: Settings) -> tuple[grpc.ServerCredentials | None, ssl.SSLContext | None]:
    if not settings.tls_cert:
        return None, None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise StartupError(
            f"--tls-cert and --tls-key must be matching PEM files, without a password: {error}"
        ) from None
    pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
    return grpc.ssl_server_credentials([pair]), context


async def _start_wyoming(mesh: Mesh) -> asyncio.Server | None:
    settings = mesh.settings
    if settings.wyoming_port is None:
        return None
    try:
        from voxmesh_services.gateway.api.wyoming_api import serve_connection
    except ImportError:
        raise StartupError(f"--wyoming-port needs the wyoming package; {install_hint('wyoming')}") from None
    if settings.has_api_key:
        log.warning("--wyoming-port has no key: whoever reaches it can use hearing and speech without an API key")
    try:
        return await asyncio.start_server(partial(serve_connection, mesh), settings.host, settings.wyoming_port)
    except OSError as error:
        raise cannot_listen(settings.host, settings.wyoming_port, "--wyoming-port", error) from None


class Service:
    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        self._settings = settings
        self._supervisor = supervisor
        self._mesh: Mesh | None = None

    async def run(self) -> None:
        """If any of the gateway's tasks dies, this raises, and the process exits to be restarted."""
        settings = self._settings
        if not settings.stages:
            raise StartupError("the gateway needs --stages, such as thinker=127.0.0.1:50052,talker=...")
        grpc_tls, http_tls = _tls(settings)
        if "encoder" in settings.stages:
            silero()
        mesh = self._mesh = Mesh(settings, self._supervisor.table_fd, self._supervisor.slot)
        if isinstance(loop := asyncio.get_running_loop(), CoalescingEventLoop):
            loop.coalesce_while(mesh.limits.can_coalesce_input)
        grpc_api = GrpcApi(mesh)
        rpc = RpcServer("Gateway", settings.host, settings.grpc_port, grpc_api.authenticate, grpc_tls)
        add_GatewayServicer_to_server(grpc_api, rpc.server)
        application = HttpApi(mesh, rpc.port).application()
        runner = web.AppRunner(
            application,
            handler_cancellation=True,
            access_log=None,
            logger=server_log(),
            shutdown_timeout=0.5,
            max_field_size=MAX_HEADER_BYTES,
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host, settings.http_port, backlog=1024, ssl_context=http_tls).start()
        except OSError as error:
            raise cannot_listen(settings.host, settings.http_port, "--http-port", error) from None
        await rpc.start()
        ports = {"grpc_port": rpc.port, "http_port": runner.addresses[0][1]}
        wyoming = await _start_wyoming(mesh)
        if wyoming:
            ports["wyoming_port"] = wyoming.sockets[0].getsockname()[1]
        gc.freeze()  # otherwise each full collection walks every imported module, and stalls all streams
        self._supervisor.listening(**ports)
        try:
            await run_together(mesh.run(), self._report_health(rpc, mesh))
        finally:
            mesh.begin_drain()
            if wyoming:
                wyoming.close()
            await rpc.set_health(ready=False, alive=False)
            await asyncio.gather(rpc.server.stop(0.5), runner.cleanup())

    async def _report_health(self, rpc: RpcServer, mesh: Mesh) -> None:
        while mesh.replicas.waiting_for:
            await wait_until_set(mesh.replicas.changed, heartbeat_seconds(self._settings))
        mesh.replicas.check_fit()
        mesh.adopt_stage_limits()
        await rpc.set_health(ready=True)
        self._supervisor.ready()
        while True:
            await wait_until_set(mesh.replicas.changed, heartbeat_seconds(self._settings))
            self._supervisor.alive()
            if not mesh.replicas.waiting_for:
                mesh.adopt_stage_limits()
            await rpc.set_health(ready=not (mesh.drain.has_begun or mesh.replicas.waiting_for))

    async def drain(self) -> None:
        if not (mesh := self._mesh):
            return
        mesh.begin_drain(self._settings.drain_seconds, self._settings.last_turn_seconds)
        drain = mesh.drain
        num_active = mesh.limits.num_active
        while any(num_active.values()) or mesh.hooks.unfinished:
            has_calls = num_active["conversations"] or mesh.hooks.unfinished
            if time.monotonic() > (drain.last_turn_deadline if has_calls else drain.deadline):
                return
            await asyncio.sleep(DRAIN_POLL_SECONDS)
