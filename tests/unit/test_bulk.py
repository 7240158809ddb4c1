"""Large frames and long queues, on real sockets behind a slow link."""

import asyncio
import random
from collections import deque
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from harness.network import Proxy
from helpers import eventually
from voxmesh.transport.bulk import BULK_BYTES, FRAGMENT_BYTES, BulkReader, BulkSender
from voxmesh.transport.socket import DealerSocket, RouterSocket, WireOptions
from voxmesh.transport.stream import Key
from voxmesh.v1.stream_pb2 import Frame

WIRE = WireOptions("hush")
LARGE = random.Random(0).randbytes(5_000_000)


def data(request_id):
    return Key(request_id, 0).frame(data={"tensors": {"x": {}}})


@asynccontextmanager
async def slow_link(bytes_per_second):
    ends = SimpleNamespace(up=[], down=[], losses=[], peer=None)

    def receive(received, peer, frame, buffers):
        ends.peer = ends.peer or peer
        if frame.HasField("data"):
            received.append((frame.request_id, buffers))

    with closing(RouterSocket("127.0.0.1", 0, WIRE, lambda *message: receive(ends.up, *message))) as ends.router:
        async with Proxy(("127.0.0.1", ends.router.port), bytes_per_second=bytes_per_second) as ends.proxy:
            on_frame, on_lost = lambda *message: receive(ends.down, *message), lambda: ends.losses.append(True)
            with closing(DealerSocket(ends.proxy.address, WIRE, on_frame, on_lost)) as ends.link:
                ends.link.send(data("first"), [b""])
                await eventually(lambda: ends.up)
                ends.up.clear()
                yield ends


async def test_five_megabytes_cross_each_way_at_one_a_second_and_other_requests_pass_them():
    async with slow_link(1e6) as ends:
        senders = ends.link.send, ends.router.sender(ends.peer)
        for send in senders:
            send(data("picture"), [LARGE])
            send(data("picture"), [b"behind it"])
        await eventually(lambda: ends.proxy.num_bytes > 1e6)
        for send in senders:
            send(data("audio"), [b"samples"])
        await eventually(lambda: ends.losses or len(ends.up) == len(ends.down) == 3)
    assert not ends.losses
    assert ends.up == ends.down == [("audio", [b"samples"]), ("picture", [LARGE]), ("picture", [b"behind it"])]


async def test_a_link_with_2000_queued_frames_holds():
    async with slow_link(1e6) as ends:
        for number in range(2000):
            ends.link.send(data(str(number)), [LARGE[:2500]])
            if number % 10 == 0:
                await asyncio.sleep(0)
        await eventually(lambda: ends.losses or len(ends.up) == 2000)
    assert not ends.losses and ends.up == [(str(number), [LARGE[:2500]]) for number in range(2000)]


SIZES = st.sampled_from([0, 1, FRAGMENT_BYTES - 1, FRAGMENT_BYTES, FRAGMENT_BYTES + 1, BULK_BYTES, 3 * FRAGMENT_BYTES])
STEPS = st.one_of(st.tuples(st.sampled_from("abc"), st.lists(SIZES, max_size=3)), st.just("deliver"), st.just("cancel"))


@given(st.lists(STEPS, max_size=20))
def test_each_request_keeps_its_order_and_bytes_and_a_cancelled_one_leaves_nothing(steps):
    wire, reader = deque(), BulkReader()
    sender = BulkSender(lambda parts: wire.append([bytes(part) for part in parts]))
    sent, received = {name: [] for name in "abc"}, {name: [] for name in "abc"}
    is_cancelled = False

    def deliver():
        parts = wire.popleft()
        if (frame := Frame.FromString(parts[0])).HasField("fragment"):
            parts = reader.add(frame.fragment, b"".join(parts[1:]))
            if not frame.fragment.is_dropped:
                sender.on_ack()
        if parts:
            received[Frame.FromString(parts[0]).request_id].append(parts[1:])

    for index, step in enumerate(steps):
        if step == "cancel":
            is_cancelled = True
            assert not sender.try_enqueue(Key("c", 0).frame(cancel={}), [])
        elif step == "deliver":
            if wire:
                deliver()
        elif not (step[0] == "c" and is_cancelled):
            name, buffers = step[0], [LARGE[index : index + size] for size in step[1]]
            sent[name].append(buffers)
            if not sender.try_enqueue(data(name), buffers):
                wire.append([data(name).SerializeToString(), *buffers])
            sender.fill_window()
    while wire:
        deliver()
    if is_cancelled:
        del sent["c"][len(received["c"]) :]
    assert received == sent and not reader._partial_messages
