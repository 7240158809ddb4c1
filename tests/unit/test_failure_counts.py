"""Which timeouts the failure alert sees."""

import asyncio
from contextlib import closing

import pytest
from prometheus_client import REGISTRY

from voxmesh.errors import TimedOut
from voxmesh_services.gateway.routing.request_log import RequestLog, logging_request
from voxmesh_services.host.timeout import ReusableTimeout


def count(code):
    return REGISTRY.get_sample_value("voxmesh_requests_total", {"stage": "gateway", "code": code}) or 0


async def test_a_silent_client_counts_as_cancelled_and_a_slow_server_as_a_timeout():
    num_cancelled, num_timeouts = count("CANCELLED"), count("DEADLINE_EXCEEDED")
    timeout = ReusableTimeout(0.01, "the client sent nothing")
    with closing(timeout), pytest.raises(TimedOut), logging_request(RequestLog("a route")), timeout:
        await asyncio.Event().wait()
    assert (count("CANCELLED"), count("DEADLINE_EXCEEDED")) == (num_cancelled + 1, num_timeouts)
    with pytest.raises(TimedOut), logging_request(RequestLog("a route")):
        raise TimedOut("the thinker's server sent nothing")
    assert count("DEADLINE_EXCEEDED") == num_timeouts + 1
