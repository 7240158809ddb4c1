"""What the gateway knows of each stage's processes, and which of them a request gets."""

import asyncio
import hashlib
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise

from cachetools import LRUCache

from voxmesh.core.settings import JOB_STAGES, STAGES, Settings, Stage
from voxmesh.errors import InvalidInput, StartupError, Unavailable
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1.gateway_pb2 import MeshStatus, ReplicaStatus
from voxmesh.v1.stages_pb2 import Description
from voxmesh_services.gateway.routing.replica import Replica
from voxmesh_services.host.addresses import join_address

SHOWN = ("pid", "serving", "active", "largest_batch", "model", "gauges", "draining", "capabilities")
RESOLVE_SECONDS = 1.0
WAIT_SECONDS = 0.02
STAY_MARGIN = 8  # a conversation leaves its thinker when that holds this many more requests than another
NEW_MARGIN = 2  # the same for a first turn: loads are a poll old, and other gateways will look for it at home


class Replicas:
    def __init__(self, settings: Settings, caller: Caller) -> None:
        self._settings = settings
        self._caller = caller
        self._by_stage: dict[Stage, dict[str, Replica]] = {s: {} for s in STAGES if s in settings.stages}
        self._descriptions: dict[Stage, Description] = {}
        self._homes: LRUCache[bytes, str] = LRUCache(10_000)
        self.changed = asyncio.Event()  # set when `waiting_for` may have
        caller.on_lost = self._suspect

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for stage in self._by_stage:
                tasks.create_task(self._discover(stage, tasks))

    @property
    def all(self) -> list[Replica]:
        return [replica for own in self._by_stage.values() for replica in own.values()]

    @property
    def waiting_for(self) -> list[str]:
        serving = {replica.stage for replica in self.all if replica.admits}
        return [stage for stage in self._by_stage if stage not in serving]

    @property
    def all_keep_media(self) -> bool:
        """During an upgrade, some thinkers may not."""
        thinkers = [replica for replica in self._by_stage["thinker"].values() if replica.admits]
        return bool(thinkers) and all(replica.description.capabilities.keeps_media for replica in thinkers)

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
                replica.is_alone = len(known) == 1
            if found == names:  # they are IP addresses, which cannot change
                return
            self._remember(stage)
            for address, replica in list(known.items()):
                # A name with no answer may mean that DNS is down, so then a replica stays while it serves.
                replica.listed = address in found or (not all(answers) and replica.admits)
                if not (replica.listed or replica.num_own_requests):
                    del known[address]
                    watchers.pop(address).cancel()
                    self.changed.set()
            await asyncio.sleep(RESOLVE_SECONDS)

    def _suspect(self, endpoint: str) -> None:
        for replica in self.all:
            if replica.hop.endpoint == endpoint:
                replica.suspect()

    def instances(self) -> dict[str, str]:
        """Of the processes that are serving, by endpoint."""
        return {own.hop.endpoint: own.description.instance for own in self.all if own.description.serving}

    def note_outcome(self, hops: Collection[Hop], failed: bool) -> None:
        for replica in self.all:
            if replica.hop in hops:
                replica.note_outcome(failed)

    def _remember(self, stage: Stage) -> None:
        for replica in self._by_stage[stage].values():
            if replica.is_described:
                self._descriptions[stage] = replica.description

    def describe(self, stage: Stage) -> Description:
        """What any of the stage's replicas has said of itself. They all run one model."""
        if stage not in self._by_stage:
            job = next(job for job, stages in JOB_STAGES.items() if stage in stages)
            raise InvalidInput(
                f"this request needs the {stage} stage, which this mesh does not have; --only must include {job}"
            )
        self._remember(stage)
        if stage not in self._descriptions:
            raise Unavailable(f"the {stage} is not serving yet")
        return self._descriptions[stage]

    def count(self, stage: Stage) -> int:
        """Of the stage's replicas, serving or not."""
        return len(self._by_stage[stage])

    def check_fit(self) -> None:
        """Stages that were started apart may run models that do not fit each other."""
        for before, after in pairwise(STAGES):
            if before in self._by_stage and after in self._by_stage:
                sender = self.describe(before)
                receiver = self.describe(after)
                if problem := _misfit(sender, receiver):
                    raise StartupError(
                        f"the {before} {sender.model} does not fit the {after} {receiver.model}: {problem}"
                    )

    async def route(
        self, stages: Sequence[Stage], avoid: Collection[Hop] = (), topic: bytes = b"", returning: bool = False
    ) -> list[Hop]:
        """One replica of each stage. It waits a bounded time for a stage that has none.

        `topic` names a conversation, and `returning` says that a thinker may hold its prefix.
        """
        give_up_at = time.monotonic() + self._settings.resume_seconds
        while (route := self.route_now(stages, avoid, topic, returning)) is None:
            if time.monotonic() >= give_up_at:
                missing = next(stage for stage in self.waiting_for if stage in stages)
                raise Unavailable(f"the {missing} is not serving")
            await asyncio.sleep(WAIT_SECONDS)
        return route

    def route_now(
        self, stages: Sequence[Stage], avoid: Collection[Hop], topic: bytes, returning: bool
    ) -> list[Hop] | None:
        """As `route`, but None if that would wait."""
        for stage in stages:
            self.describe(stage)
        for replica in self.all:
            replica.end_rest()
        serving = [[replica for replica in self._by_stage[stage].values() if replica.admits] for stage in stages]
        if not all(serving):
            return None
        return [
            self._pick(replicas, avoid, topic if stage == "thinker" else b"", returning).hop
            for stage, replicas in zip(stages, serving, strict=True)
        ]

    def _pick(self, serving: list[Replica], avoid: Collection[Hop], topic: bytes, returning: bool) -> Replica:
        if len(serving) == 1:
            return serving[0]
        serving = [replica for replica in serving if replica.hop not in avoid] or serving
        serving = [replica for replica in serving if not replica.is_shunned] or serving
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
            status.voice_languages.update(self.describe("talker").voice_languages)
        return status


def _misfit(sender: Description, receiver: Description) -> str:
    for kind, schema in sorted(sender.outputs.items()):
        if kind not in receiver.inputs:
            return f"the one gives {kind}, and the other takes {', '.join(sorted(receiver.inputs))}"
        if receiver.inputs[kind] != schema:
            return f"the one gives {kind} as ({schema}), and the other takes ({receiver.inputs[kind]})"
    if sender.voices and receiver.voices and not set(sender.voices) & set(receiver.voices):
        return f"the one has the voices {', '.join(sender.voices)}, and the other {', '.join(receiver.voices)}"
    return ""


async def _resolve(name: str) -> list[str]:
    """Its IPv4 addresses, or failing those its IPv6 ones."""
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    hosts = sorted({str(entry[4][0]) for entry in found})
    return [join_address(own, int(port)) for own in [own for own in hosts if ":" not in own] or hosts]
