"""Actors and streams over real sockets, with a worker that only passes chunks on."""

import asyncio
import itertools
import random
import threading
import time
from collections import deque
from contextlib import suppress

import numpy as np
import pytest
import zmq
import zmq.asyncio

from helpers import chain, eventually
from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.errors import InvalidInput, MeshError, Overloaded, Reason, TimedOut, Unavailable
from voxmesh.runtime.worker import Worker, fill_batch
from voxmesh.transport.stream import Key, StreamReceiver, StreamSender
from voxmesh.v1.stream_pb2 import Frame
from voxmesh.v1.types_pb2 import Finish, Options, Signal
from voxmesh_services.gateway.routing.events import each


class Relay(Worker):
    model_name = "relay"
    inputs = outputs = Edge(x=Schema(x=Field("int64", Dim("length", dynamic=True))))

    def __init__(self):
        self.relayed = self.opened = self.released = 0
        self.running = threading.Event()
        self.running.set()

    def open(self, options):
        self.opened += 1
        return deque()

    def has_room(self, job):
        return len(job.state) < 1

    def accept(self, job, chunk):
        job.state.append(chunk)

    def end_input(self, job):
        if not job.state:
            job.finish(Finish())

    def choose(self, jobs):
        return fill_batch((((job, job.state[0]), 1) for job in jobs if job.state), 8, 8)

    def run(self, rows):
        self.running.wait()
        if any(row.text == "crash" for row in rows):
            raise RuntimeError("boom")
        return [InvalidInput("bad row") if row.text == "bad" else row for row in rows]

    def record(self, job, row, result):
        self.relayed += 1
        job.state.popleft()
        job.emit(result)
        if job.input_ended or (job.is_last_stage and row.text == "enough"):
            job.finish(Finish())

    def release(self, job):
        self.released += 1


def numbered(numbers, text=""):
    return (Chunk("x", text, tensors={"x": np.array([number])}) for number in numbers)


async def relay(stages, numbers, text="", delay=0):
    chunks, _ = await stages.run(each(numbered(numbers, text)), delay=delay)
    return [chunk.tensors["x"].item() for chunk in chunks]


@pytest.mark.parametrize("window", [1, 2, 16])
@pytest.mark.parametrize("in_process", [False, True])
async def test_nothing_is_lost_or_mixed_up(window, in_process):
    rng = random.Random(window)
    inputs = [list(range(100 * i, 100 * i + rng.randrange(60))) for i in range(40)]
    async with chain(Relay(), Relay(), Relay(), window=window, in_process=in_process) as stages:
        assert await asyncio.gather(*(relay(stages, values, delay=rng.random() / 10) for values in inputs)) == inputs
        assert stages.actors[1].steps.largest_batch in range(2, 9)
        await stages.idle()


async def test_a_slow_listener_holds_back_its_own_request_alone_and_times_out():
    first = Relay()
    async with chain(first, Relay(), window=4, stall_seconds=3) as stages:
        with stages.caller.open(stages.route, Options()) as call:
            stream = call.exchange(each(numbered(itertools.count())))
            await anext(stream)
            assert await relay(stages, range(200)) == list(range(200))
            await eventually(lambda: not stages.caller.calls)
            assert first.relayed - 200 < 16
            with pytest.raises(TimedOut):
                await anext(stream)
        await stages.idle()


async def test_a_request_that_gets_steps_has_not_stalled_though_it_says_nothing():
    class Slow(Relay):
        steps_left = 50

        def record(self, job, row, result):
            self.steps_left -= 1
            if not self.steps_left:
                super().record(job, row, result)

        def run(self, rows):
            time.sleep(0.1)
            return rows

    async with chain(Slow(), stall_seconds=3) as stages:
        assert await relay(stages, [7]) == [7]


async def test_bad_items_fail_alone_and_a_crash_costs_one_step():
    async with chain(Relay(), Relay()) as stages:
        wrong_rank = stages.run([Chunk("x", tensors={"x": np.zeros((2, 2), int)})])
        good = (relay(stages, [i]) for i in range(7))
        rank, row, *rest = await asyncio.gather(wrong_rank, relay(stages, [0], "bad"), *good, return_exceptions=True)
        assert isinstance(rank, InvalidInput) and "field 'x': expected rank 1, int64[length*]" in str(rank)
        assert isinstance(row, InvalidInput) and rest == [[i] for i in range(7)]
        with pytest.raises(MeshError, match="stage0 failed: RuntimeError: boom"):
            await relay(stages, [0], "crash")
        assert await relay(stages, [1]) == [1]
        await stages.idle()


@pytest.mark.parametrize("in_process", [False, True])
async def test_a_chunk_goes_by_reference_only_within_a_process(in_process):
    seen = []

    class Watching(Relay):
        def accept(self, job, chunk):
            seen.append(chunk.tensors["x"])
            super().accept(job, chunk)

    async with chain(Watching(), Watching(), in_process=in_process) as stages:
        assert await relay(stages, [7]) == [7]
    assert (seen[0] is seen[1]) == in_process


@pytest.mark.parametrize("in_process", [False, True])
async def test_hang_ups_at_any_moment_release_each_job_once(in_process):
    workers, rng = [Relay(), Relay()], random.Random(0)
    async with chain(*workers, window=2, in_process=in_process) as stages:
        for _ in range(20):
            tasks = [asyncio.create_task(relay(stages, itertools.count())) for _ in range(10)]
            for task in tasks:
                await asyncio.sleep(rng.choice([0, 0, 0.003]))
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        assert await relay(stages, [1]) == [1]
        await stages.idle()
    assert all(worker.opened == worker.released > 100 for worker in workers)


async def test_a_stage_that_ends_early_frees_the_one_before_it():
    async with chain(Relay(), Relay(), window=1) as stages:
        assert await relay(stages, range(50), "enough") == [0]
        await stages.idle()


async def test_a_stage_answers_during_a_step_and_bounds_its_jobs():
    worker = Relay()
    worker.running.clear()
    async with chain(worker, max_jobs=2) as stages:
        held = [asyncio.create_task(relay(stages, [i])) for i in range(2)]
        await eventually(lambda: stages.actors[0].step_started_at and worker.opened == 2)
        with pytest.raises(Overloaded):
            await relay(stages, [2])
        worker.running.set()
        assert await asyncio.gather(*held) == [[0], [1]]


async def test_the_jobs_of_a_dead_caller_are_freed():
    async with chain(Relay(), Relay(), lease_seconds=2) as stages:
        stages.caller.open(stages.route, Options())
        await asyncio.sleep(3)
        assert all(actor.jobs for actor in stages.actors), "pings renew the lease"
        stages.caller.calls.clear()
        await stages.idle()


async def test_garbage_late_frames_and_other_epochs_are_dropped():
    async with chain(Relay()) as stages:
        with zmq.Context.instance().socket(zmq.DEALER) as socket, stages.caller.open(stages.route, Options()) as call:
            socket.connect(stages.route[0].endpoint)
            socket.send(b"\xff" * 9)
            socket.send(Key("gone", 0).frame(data={"kind": "x"}).SerializeToString())
            socket.send(Key(call.key.request_id, 1).frame(cancel=Signal()).SerializeToString())
            await asyncio.sleep(0.2)
            assert len([chunk async for chunk in call.exchange(each(numbered(range(3))))]) == 3
        await stages.idle()


async def test_fuzzed_frames_raise_nothing_and_leave_nothing_behind(caplog):
    rng, key = random.Random(0), Key("fuzz", 0)
    data = next(numbered([7])).to_proto(False)
    opening = {"window": 2, "options": {"seed": 1}, "replay": {"tokens": [1]}, "slack_seconds": 1, "traceparent": "00"}
    bodies = [
        {"open": opening},
        {"data": data},
        {"end": {"finish": {}}},
        {"end": {"error": {"code": "X"}}},
        {"credit": 9},
    ]
    seeds = [key.frame(**body).SerializeToString() for body in [*bodies, {"cancel": {}}]]
    async with chain(worker := Relay(), lease_seconds=2) as stages:
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.sndhwm = socket.rcvhwm = 0
            socket.connect(stages.route[0].endpoint)
            for round_ in range(20_000):
                header = bytearray(rng.choice(seeds))
                for _ in range(rng.randrange(3)):  # its id stays, so that it meets its job
                    at = rng.randrange(6, len(header) + 1)
                    header[at : at + rng.randrange(2)] = rng.randbytes(rng.randrange(3))
                header[2:6] = b"%04d" % (round_ // 20)
                socket.send_multipart(
                    [header, *(rng.randbytes(rng.choice([0, 8, 8, 9])) for _ in range(rng.randrange(3)))]
                )
                await asyncio.sleep(0)
            socket.linger = 0
        assert await relay(stages, [1]) == [1]
        await stages.idle()
    assert worker.opened == worker.released > 500 and worker.relayed and not caplog.records


async def test_a_web_pages_post_cannot_pass_for_a_stream():
    """Without a guard, ZeroMQ reads it as version 1.0 of its protocol: a length, a flag, and that many bytes."""
    opening = Key("page", 0).frame(open={"window": 1}).SerializeToString()
    async with chain(worker := Relay()) as stages:
        reader, writer = await asyncio.open_connection("127.0.0.1", stages.actors[0].transport.port)
        writer.write(b"POST / HTTP/1.1".ljust(ord("P") + 1) + bytes([len(opening) + 1, 0]) + opening)
        with suppress(ConnectionError):
            async with asyncio.timeout(20):
                await reader.read()
        writer.close()
        assert worker.opened == 0


async def test_a_tensor_overwritten_after_sending_arrives_intact():
    buffer = np.zeros(100_000, int)

    async def chunks():
        for value in range(30):
            buffer[:] = value
            yield Chunk("x", tensors={"x": buffer})
            buffer[:] = -1

    async with chain(Relay(), window=4) as stages:
        output, _ = await stages.run(chunks())
    assert [np.unique(chunk.tensors["x"]).tolist() for chunk in output] == [[value] for value in range(30)]


def test_a_stream_has_one_terminal_event_which_an_error_sends_without_credit():
    sent = []
    outlet = StreamSender(Key("r", 0), lambda frame, _: sent.append(frame), window=1)
    for chunk in numbered(range(3)):
        outlet.put(chunk)
    outlet.end(Finish())
    outlet.end(Unavailable("gone"))
    outlet.receive(Frame(credit=5))
    outlet.end(Finish())
    assert [frame.WhichOneof("body") for frame in sent] == ["data", "end"]
    assert sent[1].end.error.code == "UNAVAILABLE"


def test_a_gap_in_a_stream_is_an_error():
    with pytest.raises(Unavailable, match="expected frame 0, got 1"):
        StreamReceiver(Key("r", 0), 4).receive(Frame(sequence=1, data={}), [], print)


async def test_a_worker_that_fails_to_choose_fails_those_requests_and_the_stage_goes_on():
    class Fickle(Relay):
        def choose(self, jobs):
            if any(chunk.text == "odd" for job in jobs for chunk in job.state):
                raise KeyError("odd")
            return super().choose(jobs)

    async with chain(Fickle()) as stages:
        with pytest.raises(MeshError, match="stage0 failed: KeyError"):
            await relay(stages, [0], "odd")
        assert await relay(stages, [1]) == [1]
        await stages.idle()


async def test_an_errors_reason_crosses_the_wire_whatever_its_message():
    class Full(Relay):
        def accept(self, job, chunk):
            raise InvalidInput("any words", reason=Reason.CONTEXT_FULL)

    async with chain(Full(), Relay()) as stages:
        with pytest.raises(InvalidInput) as refusal:
            await relay(stages, [0])
    assert refusal.value.reason == Reason.CONTEXT_FULL


async def test_a_lost_replica_is_named_by_its_endpoint():
    async with chain(Relay(), Relay()) as stages:
        with stages.caller.open(stages.route, Options()) as call:
            stream = call.exchange(each(numbered(itertools.count())))
            await anext(stream)
            stages.actors[1].transport._router.close()
            with pytest.raises(Unavailable) as loss:
                async for _ in stream:
                    pass
    assert (loss.value.reason, loss.value.endpoint) == (Reason.REPLICA_LOST, stages.route[1].endpoint)


async def test_frames_that_are_ready_together_are_one_message():
    async with chain(Relay()) as stages:
        with zmq.asyncio.Context.instance().socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.connect(stages.route[0].endpoint)
            openings = [Key(str(index), 0).frame(open={"window": 1}) for index in range(5)]
            await socket.send(Frame(batch={"frames": openings}).SerializeToString())
            frames = Frame.FromString(await socket.recv()).batch.frames
    assert [(frame.request_id, frame.WhichOneof("body")) for frame in frames] == [(str(i), "opened") for i in range(5)]
