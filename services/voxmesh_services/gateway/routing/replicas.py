"""What the gateway knows of each stage's processes, and which of them a request gets."""

import asyncio
import hashlib
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise

from cachetools import LRUCache

from voxmesh.core.settings import STAGES, TASK_STAGES, Settings, Stage
from voxmesh.errors import InvalidInput, Reason, StartupError, Unavailable
from voxmesh.transport import LINK_VERSION
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1.gateway_pb2 import MeshStatus, ReplicaStatus
from voxmesh.v1.stages_pb2 import Description
from voxmesh_services.gateway.routing.replica import Replica
from voxmesh_services.host.addresses import join_address

STATUS_FIELDS = ("pid", "serving", "active", "largest_batch", "model", "gauges", "draining", "capabilities")
RESOLVE_SECONDS = 1.0
WAIT_SECONDS = 0.02
AFFINITY_MARGIN = 8  # a conversation leaves its thinker when that holds this many more requests than another
# A first turn has a margin too, since loads are a poll old and other gateways will expect the hashed choice.
FIRST_TURN_AFFINITY_MARGIN = 2


class Replicas:
    def __init__(self, settings: Settings, caller: Caller) -> None:
        self._settings = settings
        self._caller = caller
        self._by_stage: dict[Stage, dict[str, Replica]] = {stage: {} for stage in STAGES if stage in settings.stages}
        self._descriptions: dict[Stage, Description] = {}
        self._affinity: LRUCache[bytes, str] = LRUCache(10_000)  # a thinker's address, by affinity key
        self.changed = asyncio.Event()  # set when `waiting_for` may have changed
        self._is_closed = False
        caller.on_lost = self._on_link_lost

    async def run(self) -> None:
        """Once this ends, as it does at the end of a drain, the requests that wait for a route fail."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for stage in self._by_stage:
                    tasks.create_task(self._discover(stage, tasks))
        finally:
            self._is_closed = True

    @property
    def all(self) -> list[Replica]:
        return [replica for replicas in self._by_stage.values() for replica in replicas.values()]

    @property
    def waiting_for(self) -> list[Stage]:
        """The stages of which no replica admits requests."""
        serving = {replica.stage for replica in self.all if replica.admits}
        return [stage for stage in self._by_stage if stage not in serving]

    def version_mismatches(self) -> dict[Stage, str]:
        """An explanation for each stage that has no usable replica, but has one of another link version."""
        missing = self.waiting_for
        return {
            replica.stage: f"the {replica.stage} at {replica.address} has link version "
            f"{replica.description.link_version}, and this gateway has {LINK_VERSION}; run both from one release"
            for replica in self.all
            if replica.has_other_version and replica.stage in missing
        }

    def _unavailable(self, stage: Stage, message: str) -> Unavailable:
        mismatch = self.version_mismatches().get(stage)
        return Unavailable(f"{message}: {mismatch}" if mismatch else message)

    async def _discover(self, stage: Stage, tasks: asyncio.TaskGroup) -> None:
        names = self._settings.stages[stage]
        known = self._by_stage[stage]
        watchers: dict[str, asyncio.Task[None]] = {}
        while True:
            answers = await asyncio.gather(*map(_resolve, names))
            found = [address for addresses in answers for address in addresses]
            for address in found:
                if address not in known:
                    known[address] = Replica(stage, address, self._caller, self._settings, self.changed.set)
                    watchers[address] = tasks.create_task(known[address].watch())
            for replica in known.values():
                replica.is_only_replica = len(known) == 1
            if found == names:  # they are IP addresses, which cannot change
                return
            self._cache_description(stage)
            for address, replica in list(known.items()):
                # A name with no answer may mean that DNS is down, so then a replica stays while it serves.
                replica.is_in_dns = address in found or (not all(answers) and replica.admits)
                if not (replica.is_in_dns or replica.num_local_requests):
                    del known[address]
                    watchers.pop(address).cancel()
                    self.changed.set()
            await asyncio.sleep(RESOLVE_SECONDS)

    def _on_link_lost(self, endpoint: str) -> None:
        for replica in self.all:
            if replica.hop.endpoint == endpoint:
                replica.mark_unreachable()

    def instances(self) -> dict[str, str]:
        """The instance id of each serving replica, by endpoint."""
        return {
            replica.hop.endpoint: replica.description.instance for replica in self.all if replica.description.serving
        }

    def note_outcome(self, hops: Collection[Hop], failed: bool) -> None:
        for replica in self.all:
            if replica.hop in hops:
                replica.note_outcome(failed)

    def _cache_description(self, stage: Stage) -> None:
        for replica in self._by_stage[stage].values():
            if replica.has_loaded:
                self._descriptions[stage] = replica.description

    def describe(self, stage: Stage) -> Description:
        """The latest description of one of the stage's replicas, which all run the same model."""
        if stage not in self._by_stage:
            job = next(job for job, stages in TASK_STAGES.items() if stage in stages)
            raise InvalidInput(
                f"this request needs the {stage} stage, which this mesh does not have; --only must include {job}"
            )
        self._cache_description(stage)
        if stage not in self._descriptions:
            raise self._unavailable(stage, f"the {stage} is not serving yet")
        return self._descriptions[stage]

    def count(self, stage: Stage) -> int:
        """The number of the stage's replicas, serving or not."""
        return len(self._by_stage[stage])

    def check_fit(self) -> None:
        """Refuse stages whose models do not fit each other, which can happen if they were started separately."""
        for before, after in pairwise(STAGES):
            if before in self._by_stage and after in self._by_stage:
                sender = self.describe(before)
                receiver = self.describe(after)
                if problem := _model_mismatch(sender, receiver):
                    raise StartupError(
                        f"the {before} {sender.model} does not fit the {after} {receiver.model}: {problem}"
                    )

    async def route(
        self, stages: Sequence[Stage], avoid: Collection[Hop] = (), affinity_key: bytes = b"", has_history: bool = False
    ) -> list[Hop]:
        """Pick one replica of each stage, and wait a bounded time for a stage that has none.

        `affinity_key` names a conversation, and `has_history` says that a thinker may hold its prefix.
        """
        deadline = time.monotonic() + self._settings.resume_seconds
        while (route := self.route_now(stages, avoid, affinity_key, has_history)) is None:
            if time.monotonic() >= deadline:
                missing = next(stage for stage in self.waiting_for if stage in stages)
                raise self._unavailable(missing, f"the {missing} is not serving")
            await asyncio.sleep(WAIT_SECONDS)
        return route

    def route_now(
        self, stages: Sequence[Stage], avoid: Collection[Hop], affinity_key: bytes, has_history: bool
    ) -> list[Hop] | None:
        """Like `route`, but return None if that would wait."""
        if self._is_closed:
            raise Unavailable("the gateway is shutting down", reason=Reason.DRAINING)
        for stage in stages:
            self.describe(stage)  # raises for a stage that the mesh lacks, or that has never served
        for replica in self.all:
            replica.resume_polling()
        serving = [[replica for replica in self._by_stage[stage].values() if replica.admits] for stage in stages]
        if not all(serving):
            return None
        return [
            self._pick(replicas, avoid, affinity_key if stage == "thinker" else b"", has_history).hop
            for stage, replicas in zip(stages, serving, strict=True)
        ]

    def _pick(self, serving: list[Replica], avoid: Collection[Hop], affinity_key: bytes, has_history: bool) -> Replica:
        if len(serving) == 1:
            return serving[0]
        serving = [replica for replica in serving if replica.hop not in avoid] or serving
        serving = [replica for replica in serving if not replica.is_ejected] or serving
        if len(serving) == 1:
            return serving[0]
        if not affinity_key:
            return min(serving, key=lambda replica: replica.load)
        # With rendezvous hashing, all gateways prefer the same replica. The one that was used last goes before it.
        last_address = self._affinity.get(affinity_key)
        serving.sort(key=lambda replica: hashlib.sha256(affinity_key + replica.address.encode()).digest())
        serving.sort(key=lambda replica: replica.address != last_address)
        loads = [replica.load for replica in serving]
        margin = AFFINITY_MARGIN if has_history else FIRST_TURN_AFFINITY_MARGIN
        chosen = serving[0 if loads[0] <= min(loads) + margin else loads.index(min(loads))]
        self._affinity[affinity_key] = chosen.address
        return chosen

    async def refresh(self, with_metrics: bool = False) -> dict[Replica, str]:
        serving = [replica for replica in self.all if replica.description.serving]
        metrics = await asyncio.gather(*(replica.refresh(with_metrics) for replica in serving))
        return dict(zip(serving, metrics, strict=True))

    async def status(self) -> MeshStatus:
        await self.refresh()
        status = MeshStatus()
        for stage, replicas in self._by_stage.items():
            if not replicas:
                status.stages.add(stage=stage, address=",".join(self._settings.stages[stage]))
            for replica in replicas.values():
                fields = {name: getattr(replica.description, name) for name in STATUS_FIELDS}
                status.stages.append(ReplicaStatus(stage=stage, address=replica.address, **fields))
        with suppress(InvalidInput, Unavailable):
            status.voices.extend(self.describe("talker").voices)
            status.voice_languages.update(self.describe("talker").voice_languages)
        return status


def _model_mismatch(sender: Description, receiver: Description) -> str:
    for kind, schema in sorted(sender.outputs.items()):
        if kind == "encoded_voice":  # it goes back to the gateway, and never to the next stage
            continue
        if kind not in receiver.inputs:
            return f"the one gives {kind}, and the other takes {', '.join(sorted(receiver.inputs))}"
        if receiver.inputs[kind] != schema:
            return f"the one gives {kind} as ({schema}), and the other takes ({receiver.inputs[kind]})"
    if sender.voices and receiver.voices and not set(sender.voices) & set(receiver.voices):
        return f"the one has the voices {', '.join(sender.voices)}, and the other {', '.join(receiver.voices)}"
    return ""


async def _resolve(name: str) -> list[str]:
    """The IPv4 addresses of a HOST:PORT, or its IPv6 ones if it has none."""
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    hosts = sorted({str(entry[4][0]) for entry in found})
    ipv4_hosts = [ip for ip in hosts if ":" not in ip]
    return [join_address(ip, int(port)) for ip in ipv4_hosts or hosts]
