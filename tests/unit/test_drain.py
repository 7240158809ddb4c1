"""When a drain ends a connection, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest

from voxmesh.errors import Unavailable
from voxmesh_services.gateway.routing import drain as module
from voxmesh_services.gateway.routing.drain import Drain


@pytest.mark.parametrize(
    ("wrapper", "busy_until", "ends_at"),
    [
        (Drain.hang_up_when_time_is_up, 0, 600),
        (Drain.hang_up_when_time_is_up, 607, 607),
        (Drain.hang_up_when_time_is_up, 9999, 619),
        (Drain.hang_up_when_idle, 5, 5),
        (Drain.hang_up_when_idle, 9999, 599),
    ],
)
async def test_a_call_lasts_until_the_time_is_up_and_its_turn_has_ended(monkeypatch, wrapper, busy_until, ends_at):
    clock = SimpleNamespace(monotonic=lambda: now)
    now = 0
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "DRAIN_POLL_SECONDS", 0)
    drain = Drain()
    drain.begin(600, 20)
    with pytest.raises(Unavailable, match="shutting down"):
        async with wrapper(drain, lambda: now < busy_until):
            while now < 700:
                now += 1
                for _ in range(5):
                    await asyncio.sleep(0)
    assert now == ends_at
