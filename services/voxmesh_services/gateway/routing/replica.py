"""One process of a stage, as the gateway sees it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from voxmesh.core.settings import Settings, Stage
from voxmesh.core.tasks import run_together, wait_until_set
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1 import stages_pb2_grpc
from voxmesh.v1.stages_pb2 import DescribeRequest, Description
from voxmesh.v1.types_pb2 import Capabilities
from voxmesh_services.host.rpc import stage_key

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
LONE_POLL_SECONDS = 1.0  # with no other replica to choose, its load matters to no route
IDLE_POLL_SECONDS = 15.0  # its health stream tells of a drain or a death, and ZeroMQ's heartbeats of a freeze
MAX_FAILURES = 3  # in a row
SHUN_SECONDS = 10.0
CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class Replica:
    def __init__(
        self,
        stage: Stage,
        address: str,
        caller: Caller,
        settings: Settings,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called when it may have started or stopped admitting requests."""
        self.stage = stage
        self.address = address
        self.description = Description()  # the last one, kept while it is down
        self.is_described = False  # it has loaded its model, and said what that takes
        self.hop = self._hop()
        self.is_alone = False  # its stage has no other replica
        self.listed = True  # DNS still names it
        self._caller = caller
        self._settings = settings
        self._on_change = on_change
        self._num_other_requests = 0  # those that it holds for other gateways
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = getattr(stages_pb2_grpc, f"{stage.title()}Stub")(self._channel)
        self._poll_now = asyncio.Event()
        self._at_rest = False
        self._num_failures = 0  # since the last request that it finished
        self._shunned_until = 0.0

    def _hop(self) -> Hop:
        return Hop(self.stage, f"tcp://{self.address.rpartition(':')[0]}:{self.description.stream_port}")

    @property
    def admits(self) -> bool:
        return self.listed and self.description.serving and not self.description.draining

    @property
    def num_own_requests(self) -> int:
        endpoint = self.hop.endpoint
        return sum(call.needs(endpoint) for call in self._caller.calls.values())

    @property
    def load(self) -> int:
        return self.num_own_requests + self._num_other_requests

    @property
    def is_shunned(self) -> bool:
        """It keeps failing. That is quick, so by its load alone it would draw every request."""
        return time.monotonic() < self._shunned_until

    def note_outcome(self, failed: bool) -> None:
        self._num_failures = self._num_failures + 1 if failed else 0
        if self._num_failures < MAX_FAILURES:
            self._shunned_until = 0
            return
        if not self.is_shunned:
            log.warning("the %s at %s keeps failing, so its other replicas go first", self.stage, self.address)
        self._shunned_until = time.monotonic() + SHUN_SECONDS

    async def refresh(self, with_metrics: bool = False) -> str:
        """Returns its metrics."""
        num_before = self.num_own_requests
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
            self.note_outcome(failed=False)
        elif not fresh.serving:
            self._lose("is stuck in a step")
        if fresh.inputs and not fresh.HasField("capabilities"):
            fresh.capabilities.CopyFrom(_capabilities_from_limits(fresh))
        if (fresh.serving, fresh.draining) != (self.description.serving, self.description.draining):
            self._on_change()
        self.description = fresh
        self.is_described = bool(fresh.inputs)
        self.hop = self._hop()
        self._num_other_requests = max(0, fresh.active - max(num_before, self.num_own_requests))
        return fresh.metrics

    def _lose(self, why: str) -> None:
        self.description.serving = False
        self._on_change()
        self.description.active = 0
        self._caller.fail_through(self.hop.endpoint, why)

    def suspect(self) -> None:
        """A stream to it broke, so it is not used until it describes itself again."""
        self.description.serving = False
        self._on_change()
        self._poll_now.set()

    async def watch(self) -> None:
        async with self._channel:
            await run_together(self._poll(), self._follow_health())

    def end_rest(self) -> None:
        """Requests are coming, so its load matters again."""
        if self._at_rest:
            self._at_rest = False
            asyncio.get_running_loop().call_later(self._poll_seconds, self._poll_now.set)

    @property
    def _poll_seconds(self) -> float:
        return LONE_POLL_SECONDS if self.is_alone and self.admits else POLL_SECONDS

    async def _poll(self) -> None:
        linked_instance = ""
        while True:
            await self.refresh()
            if self.admits and self.description.instance != linked_instance:
                linked_instance = self.description.instance
                self._caller.links.connect(self.hop.endpoint)
            self._at_rest = self.admits and not (self._caller.calls or self.description.active)
            await wait_until_set(self._poll_now, IDLE_POLL_SECONDS if self._at_rest else self._poll_seconds)

    async def _follow_health(self) -> None:
        while True:
            with suppress(grpc.RpcError):
                async for _ in HealthStub(self._channel).Watch(HealthCheckRequest(), wait_for_ready=True):
                    self._poll_now.set()
            self._poll_now.set()
            await asyncio.sleep(POLL_SECONDS)


def _capabilities_from_limits(description: Description) -> Capabilities:
    """Of a stage of the first release, as during a rolling upgrade."""
    return Capabilities(
        replayable=True,
        takes_speed=bool(description.limits.get("speed")),
        takes_images="image" in description.inputs,
        takes_tools=bool(description.limits.get("tools")),
        context_tokens=description.limits.get("context_tokens"),
    )
