"""Services in this process, around the thinker that needs no model."""

import asyncio
import socket

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from cluster import free_port
from helpers import eventually
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError
from voxmesh.models.remote.thinker import RemoteThinker
from voxmesh.runtime.mailbox import Mailbox
from voxmesh.transport.call import Caller
from voxmesh_services import talker, thinker
from voxmesh_services.gateway import service as gateway
from voxmesh_services.gateway.routing.replica import Replica
from voxmesh_services.host import process
from voxmesh_services.host.supervision import Supervisor
from voxmesh_services.launch.launcher import Launcher

URL = "http://127.0.0.1:1"


@pytest.fixture
async def start():
    tasks = []

    def start(service, **options):
        settings = Settings(grpc_port=free_port(), http_port=0, thinker_url=URL, **options)
        tasks.append(asyncio.create_task(service.Service(settings, Supervisor()).run()))
        return tasks[-1], f"127.0.0.1:{settings.grpc_port}"

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize(
    ("service", "owner", "name"),
    [
        (thinker, Mailbox, "expire_leases"),
        (thinker, Caller, "run"),
        (gateway, Replica, "_follow_health"),
        (gateway, Caller, "run"),
    ],
)
async def test_a_background_task_that_dies_fails_health_and_ends_the_service(start, monkeypatch, service, owner, name):
    fault = asyncio.Event()

    async def die(_):
        await fault.wait()
        raise KeyError("a bug")

    monkeypatch.setattr(owner, name, die)
    running, address = start(service, stages=f"thinker=127.0.0.1:{free_port()}")
    async with grpc.aio.insecure_channel(address) as channel:
        health = HealthStub(channel).Watch(HealthCheckRequest(service="liveness"), wait_for_ready=True)
        assert (await health.read()).status == HealthCheckResponse.SERVING
        fault.set()
        assert (await health.read()).status == HealthCheckResponse.NOT_SERVING
    await eventually(running.done)
    assert isinstance(running.exception(), KeyError)


async def test_a_gateway_refuses_stages_that_were_started_apart_and_do_not_fit(start, monkeypatch):
    def load_worker(stage, settings, together, executor):
        worker = RemoteThinker(settings)
        worker.model_name = f"my-{stage}"
        edge = Edge(text=Schema(hidden=Field("float32", Dim("width", 8 if stage == "thinker" else 16))))
        worker.inputs = worker.outputs = edge
        return worker, ""

    monkeypatch.setattr(process, "load_worker", load_worker)
    running, _ = start(gateway, stages=f"thinker={start(thinker)[1]},talker={start(talker)[1]}")
    with pytest.raises(StartupError, match=r"my-thinker does not fit the talker my-talker.*width=8.*width=16"):
        await running


@pytest.mark.parametrize("option", ["http_port", "grpc_port", "stream_port", "metrics_port"])
def test_a_port_in_use_is_reported_before_any_model_is_looked_at(option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = {"http_port": 0, "grpc_port": 0, option: taken.getsockname()[1]}
        with pytest.raises(StartupError, match=f"try another --{option.replace('_', '-')} .*in use"):
            Launcher(Settings(model="no such model", **ports), ["talker"], gateway=option in ("http_port", "grpc_port"))
