"""The gateway: the mesh's public gRPC and HTTP ports."""

import asyncio

from aiohttp import web

from voxmesh.errors import StartupError
from voxmesh.settings import Settings
from voxmesh.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from voxmesh_services.gateway.grpc_api import GrpcApi
from voxmesh_services.gateway.http_api import HttpApi
from voxmesh_services.gateway.mesh import Mesh
from voxmesh_services.rpc import RpcServer, join_address
from voxmesh_services.supervision import Supervisor

HEALTH_SECONDS = 0.1


class Service:
    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        self._settings, self._supervisor = settings, supervisor

    async def run(self) -> None:
        settings = self._settings
        if not settings.stages:
            raise StartupError("the gateway needs --stages, such as thinker=127.0.0.1:50052,talker=...")
        mesh = Mesh(settings)
        rpc = RpcServer("Gateway", settings.host, settings.grpc_port)
        add_GatewayServicer_to_server(GrpcApi(mesh, settings.stall_seconds), rpc.server)
        application = HttpApi(mesh, rpc.port, settings.stall_seconds).application()
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host, settings.http_port, backlog=1024).start()
        except OSError as error:
            address = join_address(settings.host, settings.http_port)
            raise StartupError(
                f"cannot listen on {address}; try another --http-port ({error.strerror})"
            ) from None
        await rpc.start()
        self._supervisor.listening(grpc_port=rpc.port, http_port=runner.addresses[0][1])
        try:
            while not mesh.replicas.ready:
                await asyncio.sleep(HEALTH_SECONDS)
            await rpc.set_health(ready=True)
            self._supervisor.ready()
            while True:
                await asyncio.sleep(HEALTH_SECONDS)
                await rpc.set_health(ready=mesh.replicas.ready)
        finally:
            mesh.close()
            await asyncio.gather(rpc.server.stop(0.5), runner.cleanup())
