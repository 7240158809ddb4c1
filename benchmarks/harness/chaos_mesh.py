"""A mesh with two gateways, in which every connection passes a proxy, and the faults to inject into it.

Each process listens on 127.0.0.2 and is known by the same port of 127.0.0.3, so this needs Linux.
"""

import asyncio
import random
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

import psutil

from harness.network import Direction, Proxy
from voxmesh import AsyncClient, MeshError
from voxmesh.core.settings import STAGES, Settings
from voxmesh.v1.gateway_pb2 import ReplicaStatus
from voxmesh_services.launch.launcher import Launcher

REAL_HOST, PROXY_HOST = "127.0.0.2", "127.0.0.3"
GATEWAY_PORTS, FIRST_GRPC_PORT, FIRST_STREAM_PORT = (21000, 21001), 21100, 21200
STALL_SECONDS = (1, 4, 7)  # A link survives the shortest stall, and times out during the others.
SECRET = "chaos"


class ChaosMesh(AsyncExitStack):
    """The last gateway, and a stage's last replica of several, are never killed, so that a leak would show."""

    def __init__(self, replicas: int, delay_seconds: float, bytes_per_second: float) -> None:
        super().__init__()
        self._settings = Settings(
            host=REAL_HOST,
            grpc_port=FIRST_GRPC_PORT,
            stream_port=FIRST_STREAM_PORT,
            replicas=dict.fromkeys(STAGES, replicas),
            mesh_secret=SECRET,
            log_level="warning",
        )
        self._link = delay_seconds, bytes_per_second
        self._rng = random.Random(0)
        self._proxies: dict[int, Proxy] = {}  # by port
        self._stage_of = [stage for stage in STAGES for _ in range(replicas)]
        self.addresses = [f"{PROXY_HOST}:{port}" for port in GATEWAY_PORTS]

    async def start(self) -> None:
        self._launcher = self.enter_context(Launcher(self._settings, STAGES, gateway=False))
        stage_ports = [
            first + index for first in (FIRST_GRPC_PORT, FIRST_STREAM_PORT) for index in range(len(self._stage_of))
        ]
        for port in (*GATEWAY_PORTS, *stage_ports):
            proxy = Proxy((REAL_HOST, port), (PROXY_HOST, port), *self._link)
            self._proxies[port] = await self.enter_async_context(proxy)
        self._gateways = [self._start_gateway(port) for port in GATEWAY_PORTS]
        self.callback(self._stop_gateways)
        self._observers = [await self.enter_async_context(AsyncClient(f"{REAL_HOST}:{port}")) for port in GATEWAY_PORTS]
        await self.until(lambda _: True)

    def _start_gateway(self, port: int) -> subprocess.Popen:
        stages = [f"{stage}={PROXY_HOST}:{FIRST_GRPC_PORT + index}" for index, stage in enumerate(self._stage_of)]
        flags = f"--host={REAL_HOST} --grpc-port={port} --http-port=0 --stages={','.join(stages)}"
        flags += f" --mesh-secret={SECRET} --log-level=warning --turn-model=off --admission=off"
        return subprocess.Popen([sys.executable, "-P", "-m", "voxmesh_services", "stage", "gateway", *flags.split()])

    def _stop_gateways(self) -> None:
        for process in self._gateways:
            process.kill()
            process.wait()

    async def until(self, condition: Callable[[list[ReplicaStatus]], object]) -> object:
        """Return the condition's first true result while both gateways see every replica serve."""
        while True:
            with suppress(MeshError):
                views = [list((await observer.status()).stages) for observer in self._observers]
                all_serve = all(replica.serving for view in views for replica in view)
                if all_serve and (result := condition(views[0])):
                    return result
            await asyncio.sleep(0.1)

    def survivors(self) -> dict[str, psutil.Process]:
        by_port = {child.status.ports[child.name]["grpc_port"]: child for child in self._launcher.children}
        stages = {by_port[port].name: by_port[port].process for port in sorted(by_port)}
        processes = {"gateway": self._gateways[-1], **stages}
        return {name: psutil.Process(process.pid) for name, process in processes.items()}

    def faults(self) -> list[tuple[str, Callable[[], Awaitable[None]]]]:
        """Each fault first waits until every replica serves and its target is busy."""
        faults = [("kill", self._kill_gateway), *(("kill", partial(self._kill_stage, stage)) for stage in STAGES)]
        for name in ("gateway", *STAGES):
            faults.append(("reset", partial(self._reset, name)))
            faults += [("stall", partial(self._stall, name, direction)) for direction in ("up", "down")]
        self._rng.shuffle(faults)
        return faults

    async def _busy_replica(self, stage: str, only_first: bool = False) -> ReplicaStatus:
        first = f"{PROXY_HOST}:{FIRST_GRPC_PORT + self._stage_of.index(stage)}"

        def find(replicas: list[ReplicaStatus]) -> list[ReplicaStatus]:
            busy = [replica for replica in replicas if replica.stage == stage and replica.active]
            return [replica for replica in busy if replica.address == first or not only_first]

        return self._rng.choice(await self.until(find))

    async def _busy_proxies(self, name: str) -> list[Proxy]:
        if name == "gateway":
            proxy = self._proxies[self._rng.choice(GATEWAY_PORTS)]
            await self.until(lambda _: proxy.is_in_use)
            return [proxy]
        index = int((await self._busy_replica(name)).address.partition(":")[2]) - FIRST_GRPC_PORT
        return [self._proxies[FIRST_GRPC_PORT + index], self._proxies[FIRST_STREAM_PORT + index]]

    async def _kill_stage(self, stage: str) -> None:
        pid = (await self._busy_replica(stage, only_first=True)).pid
        next(child for child in self._launcher.children if child.process.pid == pid).process.kill()

    async def _kill_gateway(self) -> None:
        await self.until(lambda _: self._proxies[GATEWAY_PORTS[0]].is_in_use)
        self._gateways[0].kill()
        self._gateways[0].wait()
        self._gateways[0] = self._start_gateway(GATEWAY_PORTS[0])

    async def _reset(self, name: str) -> None:
        for proxy in await self._busy_proxies(name):
            proxy.reset()

    async def _stall(self, name: str, direction: Direction) -> None:
        seconds = self._rng.choice(STALL_SECONDS)
        for proxy in await self._busy_proxies(name):
            proxy.stall(direction, seconds)
