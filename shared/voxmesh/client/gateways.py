"""A client's gRPC channels, one to each of its gateways."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from voxmesh.v1.gateway_pb2_grpc import GatewayStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
Addresses = str | Sequence[str]
Tls = bool | str | os.PathLike[str]
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
# During a call, a gateway that is frozen or cut off is noticed within 5 s.
FAILOVER_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # gRPC also uses this as the connect timeout
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
]


class Gateways:
    """Calls go to one gateway until it is lost, and then to the next."""

    def __init__(self, grpc_module: Any, address: Addresses, api_key: str, tls: Tls) -> None:
        self._addresses = [address] if isinstance(address, str) else list(address)
        if not self._addresses:
            raise ValueError("give at least one address")
        self.can_fail_over = len(self._addresses) > 1
        options = CHANNEL_OPTIONS + (FAILOVER_OPTIONS if self.can_fail_over else [])
        self._open_channel = partial(grpc_module.insecure_channel, options=options)
        if tls:
            credentials = grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
            self._open_channel = partial(grpc_module.secure_channel, credentials=credentials, options=options)
        self.channels: list[Any] = []  # includes replaced channels, whose calls may still run
        self._stubs = [self._connect(gateway) for gateway in self._addresses]
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self.current = 0

    def _connect(self, address: str) -> GatewayStub:
        self.channels.append(self._open_channel(address))
        return GatewayStub(self.channels[-1])

    def call(self, method: str, request: Any, **options: Any) -> Any:
        return getattr(self._stubs[self.current], method)(request, metadata=self._metadata, **options)

    def __len__(self) -> int:
        return len(self._addresses)

    def move_on_from(self, index: int, reconnect: bool) -> None:
        """Make the next gateway the current one, unless another call has done so already."""
        if self.current == index:
            self.current = (index + 1) % len(self)
            if reconnect:
                self._stubs[index] = self._connect(self._addresses[index])
