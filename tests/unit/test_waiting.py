"""The gateway's cheap ways to wait: one timer for many waits, and an event loop that wakes less often."""

import asyncio
import socket
import threading
import time
from contextlib import closing

import pytest

from voxmesh.errors import TimedOut
from voxmesh_services.host.event_loop import COALESCE_SECONDS, CoalescingEventLoop
from voxmesh_services.host.timeout import ReusableTimeout


async def test_the_limit_is_on_each_wait_and_not_on_their_sum_or_the_time_between():
    with closing(ReusableTimeout(0.2, "nothing came")) as limit:
        for _ in range(10):
            with limit:
                await asyncio.sleep(0.03)
        await asyncio.sleep(0.25)
        started_at = time.monotonic()
        with pytest.raises(TimedOut, match=r"nothing came for 0\.2 s"), limit:
            await asyncio.sleep(5)
    assert time.monotonic() - started_at >= 0.2
    assert not asyncio.current_task().cancelling()


async def test_a_wait_is_extended_while_there_is_a_reason():
    reasons = [False, True, True]
    with pytest.raises(TimedOut), ReusableTimeout(0.01, "nothing came", reasons.pop):
        await asyncio.sleep(5)
    assert not reasons


async def test_a_cancel_that_comes_with_the_timeout_is_not_swallowed():
    def cancel_too():
        task.cancel()
        return False

    async def wait():
        with ReusableTimeout(0.01, "nothing came", cancel_too):
            await asyncio.sleep(5)

    task = asyncio.create_task(wait())
    await asyncio.wait([task])
    assert task.cancelled()


def test_a_coalescing_loop_reads_everything_in_few_wakeups():
    sent = bytes(range(200))

    def trickle(writer):
        for byte in sent:
            writer.send(bytes([byte]))
            time.sleep(COALESCE_SECONDS / 10)

    async def read_all(reader):
        loop = asyncio.get_running_loop()
        loop.coalesce_while(lambda: True)
        pieces = []
        while sum(map(len, pieces)) < len(sent):
            pieces.append(await loop.sock_recv(reader, len(sent)))
        return pieces

    reader, writer = socket.socketpair()
    with reader, writer, asyncio.Runner(loop_factory=CoalescingEventLoop) as runner:
        reader.setblocking(False)
        started_at = time.monotonic()
        threading.Thread(target=trickle, args=[writer]).start()
        pieces = runner.run(read_all(reader))
        num_intervals = (time.monotonic() - started_at) / COALESCE_SECONDS
    assert b"".join(pieces) == sent
    assert len(pieces) <= 3 * num_intervals + 3  # without it there are about ten in each
