"""One stage as a service: its actor, behind a ZeroMQ socket and a gRPC port."""

import asyncio
import math
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import ClassVar

import zmq
from prometheus_client import generate_latest

from voxmesh.core.chunk import Chunk
from voxmesh.core.device_defaults import gateway_limits
from voxmesh.core.metrics import ACTIVE, KV_USE
from voxmesh.core.settings import Settings, Stage
from voxmesh.core.tasks import run_together, wait_until_set
from voxmesh.errors import InvalidInput, StartupError, Unavailable
from voxmesh.runtime.actor import Actor
from voxmesh.transport import LINK_VERSION
from voxmesh.transport.call import Caller, Hop
from voxmesh.transport.socket import WireOptions
from voxmesh.transport.stage import StageTransport
from voxmesh.v1.stages_pb2 import DescribeRequest, Description, StageRequest, StageResponse
from voxmesh_services.host.addresses import check_port_is_free, join_address
from voxmesh_services.host.monitoring import serve_metrics, stage_registry
from voxmesh_services.host.process import StageProcess
from voxmesh_services.host.rpc import (
    Context,
    RpcServer,
    apply_deadline,
    errors_as_status,
    has_stage_key,
    stage_key,
    with_idle_timeout,
)
from voxmesh_services.host.supervision import Supervisor, heartbeat_seconds

BUSY_HEALTH_SECONDS = 0.5
DRAIN_POLL_SECONDS = 0.25
LAST_FRAMES_SECONDS = 0.1  # a drain waits this long for the last frames to leave the socket


class StageService:
    stage: ClassVar[Stage]
    register: ClassVar[Callable[..., None]]

    def __init__(self, settings: Settings, supervisor: Supervisor, process: StageProcess | None = None) -> None:
        self._settings = settings
        self._process = process or StageProcess([self.stage])
        self._metrics = stage_registry(self.stage, self._process.stages)
        self._supervisor = supervisor
        self._instance = uuid.uuid4().hex
        self._device = ""
        self._actor: Actor | None = None
        self._health_changed = asyncio.Event()

    async def run(self) -> None:
        """Serve until cancelled. If any task dies, this raises, and the process exits to be restarted."""
        settings = self._settings
        check_port_is_free(settings.host, settings.stream_port, "--stream-port")
        if len(self._process.stages) > 1:  # otherwise the process's own port serves them
            serve_metrics(settings, self._metrics)
        authenticate = partial(has_stage_key, stage_key(settings.mesh_secret))
        rpc = RpcServer(self.stage.title(), settings.host, settings.grpc_port, authenticate)
        self.register(rpc.server)
        await rpc.start()
        self._supervisor.listening(grpc_port=rpc.port)
        wire = WireOptions(settings.mesh_secret, settings.silence_seconds)
        try:
            actor = await self._load(wire)
            self._caller = Caller(settings.stream_window, self._settings.max_requests, settings.stall_seconds, wire)
            self._actor = actor
            self._supervisor.ready()
            await run_together(actor.serve(), self._caller.run(), self._report_health(rpc, actor))
        finally:
            if self._actor:
                self._caller.close(Unavailable(f"the {self.stage} is shutting down"))
            self._actor = None
            await rpc.set_health(ready=False, alive=False)
            await rpc.server.stop(0.5)

    async def drain(self) -> None:
        if actor := self._actor:
            actor.draining = True
            self._health_changed.set()
            deadline = time.monotonic() + self._settings.drain_seconds
            while (actor.jobs or self._caller.calls) and time.monotonic() < deadline:
                await asyncio.sleep(DRAIN_POLL_SECONDS)
            await asyncio.sleep(LAST_FRAMES_SECONDS)

    async def _load(self, wire: WireOptions) -> Actor:
        loaded = await self._process.load(self.stage, self._settings, self._supervisor)
        settings = self._settings = loaded.settings
        self._device = loaded.device
        try:
            return Actor(
                self.stage,
                loaded.worker,
                loaded.queue,
                StageTransport(settings.host, settings.stream_port, wire, self._process.links),
                max_jobs=2 * settings.max_requests_with_turns,
                by_deadline=settings.scheduling == "deadline",
            )
        except zmq.ZMQError as error:
            raise StartupError(f"cannot listen on --stream-port {settings.stream_port}: {error}") from None

    def _is_serving(self) -> bool:
        if self._actor is None:
            return False
        started_at = self._actor.step_started_at
        return started_at is None or time.monotonic() - started_at < self._settings.step_seconds

    async def _report_health(self, rpc: RpcServer, actor: Actor) -> None:
        worker = actor.worker
        ACTIVE.labels(self.stage).set_function(lambda: len(actor.jobs))
        if "kv_blocks" in worker.gauges():
            KV_USE.labels(self.stage).set_function(
                lambda: worker.gauges()["kv_blocks_held"] / worker.gauges()["kv_blocks"]
            )
        while True:
            alive = self._is_serving()
            if alive:
                self._supervisor.alive()
            await rpc.set_health(ready=alive and not actor.draining, alive=alive)
            period_seconds = min(heartbeat_seconds(self._settings), BUSY_HEALTH_SECONDS if actor.jobs else math.inf)
            await wait_until_set(self._health_changed, period_seconds)

    async def Describe(self, request: DescribeRequest, context: Context) -> Description:
        description = Description(stage=self.stage, instance=self._instance, pid=os.getpid(), link_version=LINK_VERSION)
        if actor := self._actor:
            worker = actor.worker
            description.MergeFrom(
                Description(
                    model=worker.model_name,
                    device=self._device,
                    stream_port=actor.transport.port,
                    serving=self._is_serving(),
                    inputs=worker.inputs.describe(),
                    outputs=worker.outputs.describe(),
                    voices=worker.voices,
                    voice_languages=worker.voice_languages,
                    voice_rates=worker.voice_rates,
                    refused_voices=worker.refused_voices,
                    languages=worker.languages,
                    limits=dict(worker.limits) | (gateway_limits(self._settings) if self._device else {}),
                    capabilities=worker.capabilities,
                    active=len(actor.jobs),
                    largest_batch=actor.steps.largest_batch,
                    gauges=worker.gauges(),
                    draining=actor.draining,
                )
            )
        if request.with_metrics and self._settings.metrics_port is None:
            description.metrics = generate_latest(self._metrics).decode()
        return description

    async def work(self, requests: AsyncIterator[StageRequest], context: Context) -> None:
        """Serve a direct gRPC call as a route of one hop, through the same socket and actor as the mesh's requests."""
        async with errors_as_status(context):
            actor = self._actor
            if actor is None:
                raise Unavailable(f"the {self.stage} is still loading")
            first = await anext(with_idle_timeout(requests, self._settings.stall_seconds), None)
            if first is None:
                raise InvalidInput("the call ended before its first message")

            async def chunks() -> AsyncIterator[Chunk]:
                if first.HasField("chunk"):
                    yield Chunk.from_proto(first.chunk)
                async for request in requests:
                    yield Chunk.from_proto(request.chunk)

            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._settings.host, self._settings.host)
            hop = Hop(self.stage, f"tcp://{join_address(host, actor.transport.port)}")
            with self._caller.open([hop], apply_deadline(first.options, context)) as call:
                async for _, chunk in call.exchange(chunks()):
                    await context.write(StageResponse(chunk=chunk.to_proto()))
            await context.write(StageResponse(finish=call.finishes[self.stage]))


class StageGroup:
    """Several stages in one process. Each keeps its own ports and health, and if one fails they all stop."""

    def __init__(self, services: Sequence[StageService]) -> None:
        self._services = services

    async def run(self) -> None:
        await run_together(*(service.run() for service in self._services))

    async def drain(self) -> None:
        await run_together(*(service.drain() for service in self._services))
