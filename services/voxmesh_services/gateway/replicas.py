"""What the gateway knows of each stage's processes."""

import asyncio
from collections.abc import Mapping, Sequence

import grpc

from voxmesh.errors import InvalidInput, Unavailable
from voxmesh.settings import STAGES, Stage
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1 import stages_pb2_grpc
from voxmesh.v1.gateway_pb2 import MeshStatus, ReplicaStatus
from voxmesh.v1.stages_pb2 import DescribeRequest, Description

POLL_SECONDS = 0.5
SILENCE_SECONDS = 4.0  # a stage that takes longer to describe itself counts as dead
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
]


class Replica:
    def __init__(self, stage: Stage, address: str, caller: Caller) -> None:
        self.stage, self.address, self._caller = stage, address, caller
        self.description = Description()  # the last one, kept while it is down
        self._stub = getattr(stages_pb2_grpc, f"{stage.title()}Stub")(
            grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        )

    @property
    def hop(self) -> Hop:
        return Hop(self.stage, f"tcp://{self.address.rpartition(':')[0]}:{self.description.stream_port}")

    @property
    def load(self) -> int:
        endpoint = self.hop.endpoint
        return sum(call.needs(endpoint) for call in self._caller.calls.values())

    async def refresh(self) -> None:
        try:
            fresh = await self._stub.Describe(DescribeRequest(), timeout=SILENCE_SECONDS)
        except grpc.RpcError:
            self._lose("stopped responding")
            return
        if fresh.instance != self.description.instance:
            self._lose("restarted")
        elif not fresh.serving:
            self._lose("is stuck in a step")
        self.description = fresh

    def _lose(self, why: str) -> None:
        self.description.serving, self.description.active = False, 0
        self._caller.fail_through(self.hop.endpoint, Unavailable(f"the {self.stage} at {self.address} {why}"))

    async def watch(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(POLL_SECONDS)


class Replicas:
    def __init__(self, addresses: Mapping[Stage, Sequence[str]], caller: Caller) -> None:
        self._by_stage = {
            stage: [Replica(stage, address, caller) for address in addresses[stage]]
            for stage in STAGES
            if stage in addresses
        }
        self.all = [replica for replicas in self._by_stage.values() for replica in replicas]
        self._watchers = [asyncio.create_task(replica.watch()) for replica in self.all]

    @property
    def waiting_for(self) -> list[str]:
        return [stage for stage, own in self._by_stage.items() if not any(r.description.serving for r in own)]

    @property
    def ready(self) -> bool:
        return not self.waiting_for

    def pick(self, stage: Stage) -> Replica:
        """The serving replica that holds the fewest of our requests."""
        if stage not in self._by_stage:
            raise InvalidInput(f"this request needs the {stage} stage, which this mesh does not have")
        serving = [replica for replica in self._by_stage[stage] if replica.description.serving]
        if not serving:
            raise Unavailable(f"the {stage} is not serving")
        return min(serving, key=lambda replica: replica.load)

    async def status(self) -> MeshStatus:
        await asyncio.gather(*(replica.refresh() for replica in self.all if replica.description.serving))
        status = MeshStatus()
        for replica in self.all:
            own = replica.description
            status.stages.append(
                ReplicaStatus(
                    stage=replica.stage,
                    address=replica.address,
                    pid=own.pid,
                    serving=own.serving,
                    active=own.active,
                    largest_batch=own.largest_batch,
                    model=own.model,
                    gauges=own.gauges,
                )
            )
            if replica.stage == "talker" and not status.voices:
                status.voices.extend(own.voices)
        return status

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
