"""The failover policy of both clients: whether a failed call is retried, where, when, and from what point."""

from typing import Any, NamedTuple

from voxmesh.client.gateways import Gateways
from voxmesh.client.requests import Rpc
from voxmesh.errors import MeshError, Reason, Unavailable

MAX_ROUNDS = 5  # a call fails once every gateway has failed it this often without progress
ROUND_DELAY_SECONDS = 0.5


class Retry(NamedTuple):
    """The caller gets `events`, and the next attempt starts after the delay."""

    events: list[Any]
    delay_seconds: float


class Failover:
    """One call's state across its attempts. It does no I/O: a client makes each attempt, and reports the outcome."""

    def __init__(self, gateways: Gateways, rpc: Rpc) -> None:
        self._gateways = gateways
        self._resumption = rpc.resumption(rpc.first, rpc.inputs)
        self.inputs = self._resumption.inputs
        self._gateway_index = gateways.current
        self._num_failures = 0  # since the last message that reached the caller

    def begin_attempt(self) -> list[Any]:
        """Return the messages that go before `inputs`."""
        self._gateway_index = self._gateways.current
        return self._resumption.opening()

    def on_message(self, message: Any) -> list[Any]:
        """Return what the caller gets of a response."""
        events = self._resumption.receive(message)
        if events:
            self._num_failures = 0
        return events

    def on_error(self, error: MeshError) -> Retry | None:
        """Raise the error, unless another attempt may help. Return None if the whole reply has come already."""
        self._num_failures += 1
        # A request that has been losing replicas would only lose more of them by way of another gateway.
        is_gateway_lost = isinstance(error, Unavailable) and error.reason != Reason.REPLICA_LOST
        if not is_gateway_lost or self._num_failures > MAX_ROUNDS * len(self._gateways):
            raise error
        # A draining gateway's address may be a load balancer's, where a new connection finds another gateway.
        self._gateways.move_on_from(self._gateway_index, reconnect=error.reason == Reason.DRAINING)
        events = self._resumption.interrupt(error)
        if events is None:
            return None
        ends_round = self._num_failures % len(self._gateways) == 0
        return Retry(events, ROUND_DELAY_SECONDS if ends_round else 0)
