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
from voxmesh.transport import LINK_VERSION
from voxmesh.transport.call import Caller, Hop
from voxmesh.v1 import stages_pb2_grpc
from voxmesh.v1.stages_pb2 import DescribeRequest, Description
from voxmesh_services.host.rpc import stage_key

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
ONLY_REPLICA_POLL_SECONDS = 1.0  # the load of a stage's only replica decides no route
IDLE_POLL_SECONDS = 15.0  # the health stream reports a drain or a death, and ZeroMQ's heartbeats a freeze
MAX_CONSECUTIVE_FAILURES = 3
EJECTION_SECONDS = 10.0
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
        """`on_change` is called when the replica may have started or stopped admitting requests."""
        self.stage = stage
        self.address = address
        self.description = Description()  # the latest, which is kept while the replica is down
        self.hop = self._hop()
        self.is_only_replica = False
        self.is_in_dns = True
        self._caller = caller
        self._settings = settings
        self._on_change = on_change
        self._num_remote_requests = 0  # from other gateways
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = getattr(stages_pb2_grpc, f"{stage.title()}Stub")(self._channel)
        self._poll_now = asyncio.Event()
        self._is_idle = False
        self._num_consecutive_failures = 0
        self._ejected_until = 0.0

    def _hop(self) -> Hop:
        return Hop(self.stage, f"tcp://{self.address.rpartition(':')[0]}:{self.description.stream_port}")

    @property
    def has_loaded(self) -> bool:
        return bool(self.description.inputs)

    @property
    def has_other_version(self) -> bool:
        return bool(self.description.instance) and self.description.link_version != LINK_VERSION

    @property
    def admits(self) -> bool:
        return self.is_in_dns and self.description.serving and not self.description.draining

    @property
    def num_local_requests(self) -> int:
        endpoint = self.hop.endpoint
        return sum(call.needs(endpoint) for call in self._caller.calls.values())

    @property
    def load(self) -> int:
        return self.num_local_requests + self._num_remote_requests

    @property
    def is_ejected(self) -> bool:
        """Whether the replica keeps failing. Failing is quick, so by load alone it would get every request."""
        return time.monotonic() < self._ejected_until

    def note_outcome(self, failed: bool) -> None:
        self._num_consecutive_failures = self._num_consecutive_failures + 1 if failed else 0
        if self._num_consecutive_failures < MAX_CONSECUTIVE_FAILURES:
            self._ejected_until = 0
            return
        if not self.is_ejected:
            log.warning("the %s at %s keeps failing, so its other replicas go first", self.stage, self.address)
        self._ejected_until = time.monotonic() + EJECTION_SECONDS

    async def refresh(self, with_metrics: bool = False) -> str:
        """Fetch the replica's description, and return its metrics."""
        num_before = self.num_local_requests
        try:
            latest = await self._stub.Describe(
                DescribeRequest(with_metrics=with_metrics),
                # The streams notice a death sooner. This timeout catches a stuck event loop.
                timeout=2 * self._settings.silence_seconds,
                metadata=[("authorization", f"Bearer {stage_key(self._settings.mesh_secret)}".strip())],
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED and not self.description.model:
                self.description.model = "(refuses our --mesh-secret)"
                log.error("the %s at %s refuses this gateway's --mesh-secret", self.stage, self.address)
            self._mark_down("stopped responding")
            return ""
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # The channel closes when `watch` ends, which cancels its calls and refuses new ones.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return ""
        if latest.link_version != LINK_VERSION:
            # Another version's fields may mean something else, so only those that name the process are kept.
            latest = Description(
                instance=latest.instance, pid=latest.pid, model=latest.model, link_version=latest.link_version
            )
            if latest.instance != self.description.instance:
                log.warning(
                    "the %s at %s is not used: it has link version %d, and this gateway has %d",
                    self.stage,
                    self.address,
                    latest.link_version,
                    LINK_VERSION,
                )
        if latest.instance != self.description.instance:
            self._mark_down("restarted")
            self.note_outcome(failed=False)
        elif not latest.serving:
            self._mark_down("is stuck in a step")
        if (latest.serving, latest.draining) != (self.description.serving, self.description.draining):
            self._on_change()
        self.description = latest
        self.hop = self._hop()
        self._num_remote_requests = max(0, latest.active - max(num_before, self.num_local_requests))
        return latest.metrics

    def _mark_down(self, why: str) -> None:
        self.description.serving = False
        self._on_change()
        self.description.active = 0
        self._caller.fail_calls_through(self.hop.endpoint, why)

    def mark_unreachable(self) -> None:
        """Stop using the replica, whose stream broke, until it describes itself again."""
        self.description.serving = False
        self._on_change()
        self._poll_now.set()

    async def watch(self) -> None:
        async with self._channel:
            await run_together(self._poll(), self._follow_health())

    def resume_polling(self) -> None:
        """Leave the slow polling of an idle mesh, since requests are coming and the load matters again."""
        if self._is_idle:
            self._is_idle = False
            asyncio.get_running_loop().call_later(self._poll_seconds, self._poll_now.set)

    @property
    def _poll_seconds(self) -> float:
        return ONLY_REPLICA_POLL_SECONDS if self.is_only_replica and self.admits else POLL_SECONDS

    async def _poll(self) -> None:
        linked_instance = ""
        while True:
            await self.refresh()
            if self.admits and self.description.instance != linked_instance:
                linked_instance = self.description.instance
                self._caller.links.connect(self.hop.endpoint)
            self._is_idle = self.admits and not (self._caller.calls or self.description.active)
            await wait_until_set(self._poll_now, IDLE_POLL_SECONDS if self._is_idle else self._poll_seconds)

    async def _follow_health(self) -> None:
        while True:
            with suppress(grpc.RpcError):
                async for _ in HealthStub(self._channel).Watch(HealthCheckRequest(), wait_for_ready=True):
                    self._poll_now.set()
            self._poll_now.set()
            await asyncio.sleep(POLL_SECONDS)
