"""What the gateway knows of each stage's processes, and which of them a request gets."""

import asyncio
import hashlib
import logging
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import grpc
from cachetools import LRUCache

from voxmesh.core.settings import STAGES, Settings, Stage
from voxmesh.errors import InvalidInput, Unavailable
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1 import stages_pb2_grpc
from voxmesh.v1.gateway_pb2 import MeshStatus, ReplicaStatus
from voxmesh.v1.stages_pb2 import DescribeRequest, Description
from voxmesh_services.host.rpc import join_address, stage_key

log = logging.getLogger(__name__)
SHOWN = ("pid", "serving", "active", "largest_batch", "model", "gauges", "draining")
POLL_SECONDS = 0.25
RESOLVE_SECONDS = 1.0
WAIT_SECONDS = 0.02
STAY_MARGIN = 8  # a conversation leaves its thinker when that holds this many more requests than another
NEW_MARGIN = 2  # the same for a first turn: loads are a poll old, and other gateways will look for it at home
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class Replica:
    def __init__(self, stage: Stage, address: str, caller: Caller, settings: Settings) -> None:
        self.stage, self.address, self._caller, self._settings = stage, address, caller, settings
        self.description = Description()  # the last one, kept while it is down
        self.listed = True  # DNS still names it
        self._others = 0  # the requests that it holds for other gateways
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = getattr(stages_pb2_grpc, f"{stage.title()}Stub")(self._channel)
        self.watcher = asyncio.create_task(self._watch())

    @property
    def hop(self) -> Hop:
        return Hop(self.stage, f"tcp://{self.address.rpartition(':')[0]}:{self.description.stream_port}")

    @property
    def admits(self) -> bool:
        return self.listed and self.description.serving and not self.description.draining

    @property
    def ours(self) -> int:
        endpoint = self.hop.endpoint
        return sum(call.needs(endpoint) for call in self._caller.calls.values())

    @property
    def load(self) -> int:
        return self.ours + self._others

    async def refresh(self, with_metrics: bool = False) -> str:
        """Returns its metrics."""
        ours = self.ours
        try:
            fresh = await self._stub.Describe(
                DescribeRequest(with_metrics=with_metrics),
                # Its streams notice a death sooner. This is for an event loop that is stuck.
                timeout=2 * self._settings.silence_seconds,
                metadata=[("authorization", f"Bearer {stage_key(self._settings.mesh_secret)}".strip())],
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED and not self.description.model:
                self.description.model = "(refuses our --mesh-secret)"
                log.error("the %s at %s refuses this gateway's --mesh-secret", self.stage, self.address)
            self._lose("stopped responding")
            return ""
        if fresh.instance != self.description.instance:
            self._lose("restarted")
        elif not fresh.serving:
            self._lose("is stuck in a step")
        self.description, self._others = fresh, max(0, fresh.active - max(ours, self.ours))
        return fresh.metrics

    def _lose(self, why: str) -> None:
        self.description.serving, self.description.active = False, 0
        self._caller.fail_through(self.hop.endpoint, why)

    async def _watch(self) -> None:
        async with self._channel:
            while True:
                await self.refresh()
                await asyncio.sleep(POLL_SECONDS)


class Replicas:
    def __init__(self, settings: Settings, caller: Caller) -> None:
        self._settings, self._caller = settings, caller
        self._by_stage: dict[Stage, dict[str, Replica]] = {s: {} for s in STAGES if s in settings.stages}
        self._descriptions: dict[Stage, Description] = {}
        self._homes: LRUCache[bytes, str] = LRUCache(10_000)
        self._finders = [asyncio.create_task(self._find(stage)) for stage in self._by_stage]
        caller.on_lost = self._suspect

    @property
    def all(self) -> list[Replica]:
        return [replica for own in self._by_stage.values() for replica in own.values()]

    @property
    def waiting_for(self) -> list[str]:
        serving = {replica.stage for replica in self.all if replica.admits}
        return [stage for stage in self._by_stage if stage not in serving]

    async def _find(self, stage: Stage) -> None:
        known = self._by_stage[stage]
        while True:
            answers = await asyncio.gather(*map(_resolve, self._settings.stages[stage]))
            found = [address for addresses in answers for address in addresses]
            for address in found:
                if address not in known:
                    known[address] = Replica(stage, address, self._caller, self._settings)
            self._remember(stage)
            for address, replica in list(known.items()):
                # A name with no answer may mean that DNS is down, so then a replica stays while it serves.
                replica.listed = address in found or (not all(answers) and replica.admits)
                if not (replica.listed or replica.ours):
                    known.pop(address).watcher.cancel()
            await asyncio.sleep(RESOLVE_SECONDS)

    def _suspect(self, endpoint: str) -> None:
        for replica in self.all:
            if replica.hop.endpoint == endpoint:
                replica.description.serving = False  # until it describes itself again

    def _remember(self, stage: Stage) -> None:
        for replica in self._by_stage[stage].values():
            if replica.description.inputs:
                self._descriptions[stage] = replica.description

    def describe(self, stage: Stage) -> Description:
        """What any of the stage's replicas has said of itself. They all run one model."""
        if stage not in self._by_stage:
            raise InvalidInput(f"this request needs the {stage} stage, which this mesh does not have")
        self._remember(stage)
        if stage not in self._descriptions:
            raise Unavailable(f"the {stage} is not serving yet")
        return self._descriptions[stage]

    async def route(
        self, stages: Sequence[Stage], avoid: Collection[Hop] = (), topic: bytes = b"", returning: bool = False
    ) -> list[Hop]:
        """One replica of each stage. It waits a bounded time for a stage that has none.

        `topic` names a conversation, and `returning` says that a thinker may hold its prefix.
        """
        give_up_at = time.monotonic() + self._settings.resume_seconds
        for stage in stages:
            self.describe(stage)
        while missing := [stage for stage in self.waiting_for if stage in stages]:
            if time.monotonic() >= give_up_at:
                raise Unavailable(f"the {missing[0]} is not serving")
            await asyncio.sleep(WAIT_SECONDS)
        return [self._pick(stage, avoid, topic if stage == "thinker" else b"", returning).hop for stage in stages]

    def _pick(self, stage: Stage, avoid: Collection[Hop], topic: bytes, returning: bool) -> Replica:
        serving = [replica for replica in self._by_stage[stage].values() if replica.admits]
        serving = [replica for replica in serving if replica.hop not in avoid] or serving
        if len(serving) == 1 or not topic:
            return serving[0] if len(serving) == 1 else min(serving, key=lambda replica: replica.load)
        # Every gateway ranks a topic's replicas alike, so they agree on its home without talking.
        home = self._homes.get(topic)
        serving.sort(key=lambda r: (r.address != home, hashlib.sha256(topic + r.address.encode()).digest()))
        loads = [replica.load for replica in serving]
        margin = STAY_MARGIN if returning else NEW_MARGIN
        chosen = serving[0 if loads[0] <= min(loads) + margin else loads.index(min(loads))]
        self._homes[topic] = chosen.address
        return chosen

    async def refresh(self, with_metrics: bool = False) -> dict[Replica, str]:
        serving = [replica for replica in self.all if replica.description.serving]
        return dict(zip(serving, await asyncio.gather(*(r.refresh(with_metrics) for r in serving)), strict=True))

    async def status(self) -> MeshStatus:
        await self.refresh()
        status = MeshStatus()
        for stage, replicas in self._by_stage.items():
            if not replicas:
                status.stages.add(stage=stage, address=",".join(self._settings.stages[stage]))
            for replica in replicas.values():
                own = replica.description
                facts = {name: getattr(own, name) for name in SHOWN}
                status.stages.append(ReplicaStatus(stage=stage, address=replica.address, **facts))
        with suppress(InvalidInput, Unavailable):
            status.voices.extend(self.describe("talker").voices)
        return status

    def close(self) -> None:
        for task in [*self._finders, *(replica.watcher for replica in self.all)]:
            task.cancel()


async def _resolve(name: str) -> list[str]:
    """Its IPv4 addresses, or failing those its IPv6 ones."""
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    hosts = sorted({str(entry[4][0]) for entry in found})
    return [join_address(own, int(port)) for own in [own for own in hosts if ":" not in own] or hosts]
