"""One stage as a process: its actor, behind a ZeroMQ socket and a gRPC port."""

import asyncio
import ctypes
import gc
import math
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import zmq
from prometheus_client import generate_latest

from voxmesh.core.chunk import Chunk
from voxmesh.core.metrics import ACTIVE, KV_USE
from voxmesh.core.settings import Settings, Stage
from voxmesh.errors import InvalidInput, StartupError, Unavailable
from voxmesh.runtime.actor import Actor
from voxmesh.runtime.cores import URGENT_SECONDS, CoreShare, available_cores
from voxmesh.runtime.worker import Worker
from voxmesh.transport.call import Caller, Hop
from voxmesh.transport.socket import Wire
from voxmesh.v1.stages_pb2 import DescribeRequest, Description, StageRequest, StageResponse
from voxmesh_services.host.rpc import Context, RpcServer, errors_as_status, hurry, join_address, patiently, stage_key
from voxmesh_services.host.supervision import Supervisor

HEALTH_SECONDS = 0.25
LAST_WORDS_SECONDS = 0.1  # for the frames that are still on their way out


class StageService:
    stage: ClassVar[Stage]
    register: ClassVar[Callable[..., None]]

    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._instance, self._device = uuid.uuid4().hex, ""
        self._actor: Actor | None = None

    async def run(self) -> None:
        settings = self._settings
        rpc = RpcServer(self.stage.title(), settings.host, settings.grpc_port, stage_key(settings.mesh_secret))
        self.register(rpc.server)
        await rpc.start()
        self._supervisor.listening(grpc_port=rpc.port)
        wire = Wire(settings.mesh_secret, settings.silence_seconds)
        self._caller = Caller(settings.stream_window, settings.max_requests, settings.stall_seconds, wire)
        compute = ThreadPoolExecutor(1, "compute")
        try:
            worker = await asyncio.get_running_loop().run_in_executor(compute, self._load)
            try:
                self._actor = Actor(
                    self.stage, worker, compute, settings.host, settings.stream_port,
                    max_jobs=2 * settings.max_requests, step_context=self._step_context, on_idle=self._cores.rest,
                    wire=wire, by_deadline=settings.scheduling == "deadline",
                    urgent_seconds=URGENT_SECONDS if self._device == "cpu" else math.inf,
                )  # fmt: skip
            except zmq.ZMQError as error:
                raise StartupError(f"cannot listen on --stream-port {settings.stream_port}: {error}") from None
            self._supervisor.ready()
            await asyncio.gather(self._actor.serve(), self._report_health(rpc, self._actor))
        finally:
            self._caller.close(Unavailable(f"the {self.stage} is shutting down"))
            await rpc.server.stop(0.5)

    async def drain(self) -> None:
        if actor := self._actor:
            actor.draining = True
            while actor.jobs or self._caller.calls:
                await asyncio.sleep(HEALTH_SECONDS)
            await asyncio.sleep(LAST_WORDS_SECONDS)

    def _load(self) -> Worker[Any, Any]:
        import torch

        from voxmesh.models import load_worker

        cores = self._settings.threads or available_cores()
        self._cores = CoreShare(cores, torch.set_num_threads, self._supervisor.board_fd, self._supervisor.seat)
        self._inference_mode = torch.inference_mode
        with self._step_context(0):
            worker, self._device = load_worker(self.stage, self._settings, self._supervisor.together)
            worker.warm_up()
        self._cores.rest()
        gc.collect()
        gc.freeze()  # or each full collection walks all of torch and transformers, and stalls a reply
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc keeps the unpacked weights' memory otherwise
        return worker

    def _step_context(self, due: float) -> AbstractContextManager[object]:
        self._cores.claim(due)
        return self._inference_mode()

    def _serving(self) -> bool:
        if self._actor is None:
            return False
        started_at = self._actor.step_started_at
        return started_at is None or time.monotonic() - started_at < self._settings.step_seconds

    async def _report_health(self, rpc: RpcServer, actor: Actor) -> None:
        while True:
            if alive := self._serving():
                self._supervisor.alive()
            await rpc.set_health(ready=alive and not actor.draining, alive=alive)
            ACTIVE.labels(self.stage).set(len(actor.jobs))
            if "kv_blocks" in (gauges := actor.worker.gauges()):
                KV_USE.labels(self.stage).set(gauges["kv_blocks_held"] / gauges["kv_blocks"])
            await asyncio.sleep(HEALTH_SECONDS)

    async def Describe(self, request: DescribeRequest, context: Context) -> Description:
        description = Description(stage=self.stage, instance=self._instance, pid=os.getpid())
        if actor := self._actor:
            worker = actor.worker
            description.MergeFrom(
                Description(
                    model=worker.model_name,
                    device=self._device,
                    stream_port=actor.listener.port,
                    serving=self._serving(),
                    inputs=worker.inputs.describe(),
                    outputs=worker.outputs.describe(),
                    voices=worker.voices,
                    limits=worker.limits,
                    active=len(actor.jobs),
                    largest_batch=actor.largest_batch,
                    gauges=worker.gauges(),
                    draining=actor.draining,
                )
            )
        if request.with_metrics and self._settings.metrics_port is None:
            description.metrics = generate_latest().decode()
        return description

    async def work(self, requests: AsyncIterator[StageRequest], context: Context) -> None:
        """The stage alone: a route of one hop, through the same socket and actor as the mesh's requests."""
        async with errors_as_status(context):
            if self._actor is None:
                raise Unavailable(f"the {self.stage} is still loading")
            first = await anext(patiently(requests, self._settings.stall_seconds), None)
            if first is None:
                raise InvalidInput("the call ended before its first message")

            async def chunks() -> AsyncIterator[Chunk]:
                if first.HasField("chunk"):
                    yield Chunk.from_proto(first.chunk)
                async for request in requests:
                    yield Chunk.from_proto(request.chunk)

            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._settings.host, self._settings.host)
            hop = Hop(self.stage, f"tcp://{join_address(host, self._actor.listener.port)}")
            with self._caller.open([hop], hurry(first.options, context)) as call:
                async for _, chunk in call.exchange(chunks()):
                    await context.write(StageResponse(chunk=chunk.to_proto()))
            await context.write(StageResponse(finish=call.finishes[self.stage]))
