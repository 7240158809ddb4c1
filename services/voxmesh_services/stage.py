"""One stage as a process: its actor, behind a ZeroMQ socket and a gRPC port."""

import asyncio
import ctypes
import gc
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import zmq

from voxmesh.actor import Actor
from voxmesh.chunk import Chunk
from voxmesh.cores import CoreShare, available_cores
from voxmesh.errors import InvalidInput, StartupError, Unavailable
from voxmesh.settings import Settings, Stage
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1.stages_pb2 import DescribeRequest, Description, StageRequest, StageResponse
from voxmesh.worker import Worker
from voxmesh_services.rpc import Context, RpcServer, errors_as_status, join_address, patiently
from voxmesh_services.supervision import Supervisor

HEALTH_SECONDS = 0.5


class StageService:
    stage: ClassVar[Stage]
    register: ClassVar[Callable[..., None]]

    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._instance, self._device = uuid.uuid4().hex, ""
        self._actor: Actor | None = None

    async def run(self) -> None:
        settings = self._settings
        rpc = RpcServer(self.stage.title(), settings.host, settings.grpc_port)
        self.register(rpc.server)
        await rpc.start()
        self._supervisor.listening(grpc_port=rpc.port)
        self._caller = Caller(settings.stream_window, settings.max_requests, settings.stall_seconds)
        compute = ThreadPoolExecutor(1, "compute")
        try:
            worker = await asyncio.get_running_loop().run_in_executor(compute, self._load)
            try:
                self._actor = Actor(
                    self.stage, worker, compute, settings.host, settings.stream_port,
                    max_jobs=2 * settings.max_requests, step_context=self._step_context, on_idle=self._cores.rest,
                )  # fmt: skip
            except zmq.ZMQError as error:
                raise StartupError(
                    f"cannot listen on --stream-port {settings.stream_port}: {error}"
                ) from None
            self._supervisor.ready()
            await asyncio.gather(self._actor.serve(), self._report_health(rpc))
        finally:
            self._caller.close(Unavailable(f"the {self.stage} is shutting down"))
            await rpc.server.stop(0.5)

    def _load(self) -> Worker[Any, Any]:
        import torch

        from voxmesh.models import load_worker

        cores = self._settings.threads or available_cores()
        self._cores = CoreShare(
            cores, torch.set_num_threads, self._supervisor.board_fd, self._supervisor.seat
        )
        self._inference_mode = torch.inference_mode
        with self._step_context():
            worker, self._device = load_worker(self.stage, self._settings, self._supervisor.together)
            worker.warm_up()
        self._cores.rest()
        gc.collect()
        gc.freeze()  # or each full collection walks all of torch and transformers, and stalls a reply
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc keeps the unpacked weights' memory otherwise
        return worker

    def _step_context(self) -> AbstractContextManager[object]:
        self._cores.claim()
        return self._inference_mode()

    def _serving(self) -> bool:
        if self._actor is None:
            return False
        started_at = self._actor.step_started_at
        return started_at is None or time.monotonic() - started_at < self._settings.step_seconds

    async def _report_health(self, rpc: RpcServer) -> None:
        while True:
            await rpc.set_health(ready=self._serving(), alive=self._serving())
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
                )
            )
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
            with self._caller.open([hop], first.options) as call:
                async for _, chunk in call.exchange(chunks()):
                    await context.write(StageResponse(chunk=chunk.to_proto()))
            await context.write(StageResponse(finish=call.finishes[self.stage]))
