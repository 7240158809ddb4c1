"""What the mesh itself costs: a hop between stages, and memory and scheduling as streams are added."""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import zmq

from harness.common import alternate, ask, print_head, print_machine, print_row
from voxmesh.core.chunk import Chunk
from voxmesh.core.schema import Dim, Edge, Field, Schema
from voxmesh.core.settings import Settings
from voxmesh.runtime.actor import Actor
from voxmesh.runtime.executor import DeviceExecutor
from voxmesh.runtime.worker import Worker
from voxmesh.scheduling.budget import Budget
from voxmesh.scheduling.scheduler import Scheduler, TokenSequence
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.transport.call import Caller, Hop
from voxmesh.transport.stage import StageTransport
from voxmesh.v1.types_pb2 import Finish, Options
from voxmesh_services.bench.prompts import QUESTIONS
from voxmesh_services.launch.launcher import Launcher

MESSAGES = 300
INTERVAL_SECONDS = 0.002


class Echo(Worker):
    """This worker sends back how long each chunk took, from before it was sent until it had passed its schema here."""

    inputs = outputs = Edge(x=Schema(x=Field("int64", Dim("length", dynamic=True))))

    def accept(self, job, chunk):
        job.state.append(time.monotonic_ns() - int(chunk.tensors["x"][0]))

    def end_input(self, job):
        job.report(Chunk("x", tensors={"x": np.array(job.state)}))
        job.finish(Finish())

    def open(self, options):
        return []

    def choose(self, jobs):
        return []

    run = record = None


def stage(ports) -> None:
    async def serve() -> None:
        actor = Actor("echo", Echo(), DeviceExecutor().add_stage("echo", 0), StageTransport())
        ports.put(actor.transport.port)
        await actor.serve()

    asyncio.run(serve())


def bare(ports) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    ports.put(socket.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        delays = [-int.from_bytes(socket.recv()[:8], "little") + time.monotonic_ns() for _ in range(MESSAGES)]
        socket.send_json(delays)


def hops() -> None:
    spawn = multiprocessing.get_context("spawn")
    ports = spawn.Queue()
    endpoints = []
    for target in (stage, bare):
        spawn.Process(target=target, args=[ports], daemon=True).start()
        endpoints.append(f"tcp://127.0.0.1:{ports.get()}")
    (socket := zmq.Context().socket(zmq.PAIR)).connect(endpoints[1])

    def theirs(values: np.ndarray) -> float:
        for _ in range(MESSAGES):
            time.sleep(INTERVAL_SECONDS)
            values[0] = time.monotonic_ns()
            socket.send(values)
        return statistics.median(socket.recv_json()) / 1000

    async def ours(values: np.ndarray) -> float:
        async def chunks():
            for _ in range(MESSAGES):
                await asyncio.sleep(INTERVAL_SECONDS)
                values[0] = time.monotonic_ns()
                yield Chunk("x", tensors={"x": values})

        with (caller := Caller(16, 1, 60)).open([Hop("echo", endpoints[0])], Options()) as call:
            [(_, delays)] = [output async for output in call.exchange(chunks())]
        caller.links.close()
        return float(np.median(delays.tensors["x"])) / 1000

    print_head("One way between processes, µs", "voxmesh", "Bare pyzmq", "Ratio")
    for name, size in {"a frame of codes, 128 B": 128, "8 KiB": 2**13, "a clause of latents, 128 KiB": 2**17}.items():
        values = np.zeros(size // 8, np.int64)
        mine, peer = alternate(5, lambda v=values: asyncio.run(ours(v)), lambda v=values: theirs(v))
        print_row(name, mine, peer, mine / peer)


def scheduler_microseconds(streams: int) -> float:
    scheduler = Scheduler(4096, Budget(256, 128), DraftPolicy(7, 8))
    sequences = [TokenSequence([index] * 64, 1000) for index in range(streams)]
    times = []
    for _ in range(300):
        started_at = time.perf_counter()
        for span in scheduler.schedule(sequences):
            span.sequence.tokens += [0] * span.draws_token
            scheduler.complete(span)
        times.append(time.perf_counter() - started_at)
    return 1e6 * statistics.median(times) / streams


def scaling() -> None:
    print_head(
        "Streams at once", "Scheduler, µs for each request and step", "Peak memory over idle, MiB for each stream"
    )
    with (
        Launcher(Settings(http_port=0, grpc_port=0, log_level="warning", admission="off")) as mesh,
        ThreadPoolExecutor(1) as pool,
    ):
        processes = [psutil.Process(child.process.pid) for child in mesh.children]
        questions = iter(QUESTIONS)

        def resident_mib() -> float:
            return sum(process.memory_info().rss for process in processes) / 2**20

        ask(mesh.grpc_address, [{"messages": next(questions)}])
        idle = resident_mib()
        for streams in (8, 24, 80):
            running = pool.submit(ask, mesh.grpc_address, [{"messages": next(questions)} for _ in range(streams)])
            peak = 0
            while not wait([running], 0.1).done:
                peak = max(peak, resident_mib() - idle)
            running.result()
            print_row(streams, scheduler_microseconds(streams), peak / streams)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    hops()
    print()
    scaling()
