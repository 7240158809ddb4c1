"""Finding and choosing replicas: real services on loopback addresses, in this process, behind a stand-in for DNS."""

import asyncio
import socket
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from cluster import free_port
from helpers import assert_same_audio, audio_of, eventually
from tiny_thinkers import write_thinker
from voxmesh.client import make_options, make_request
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded, Reason, TimedOut, Unavailable
from voxmesh.models.piper.talker import PiperTalker, PiperVoice
from voxmesh.runtime.executor import DeviceLost
from voxmesh_services.gateway.routing.events import each, gather_reply
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.host.supervision import Supervisor

TEXT = "This sentence is here to take up time. " * 6


class Pods:
    def __init__(self):
        self.ports, self.dns, self.tasks, self.services, self.gateways = {}, {}, {}, {}, []

    async def start(self, stage, host, **options):
        port = self.ports.setdefault(stage, free_port())
        settings = Settings(host=host, grpc_port=port, device="cpu", dtype="float32", stream_window=2, **options)
        service = import_module(f"voxmesh_services.{stage}").Service(settings, Supervisor())
        self.tasks[stage, host] = asyncio.create_task(service.run())
        await eventually(lambda: service._actor)
        self.services[stage, host] = service._actor
        self.dns.setdefault(stage, []).append(host)

    async def gateway(self, **options):
        stages = {stage: [f"{stage}:{port}"] for stage, port in self.ports.items()}
        mesh = Mesh(Settings(stages=stages, stream_window=2, admission="off", **options))
        self.gateways.append(asyncio.create_task(mesh.run()))
        await eventually(lambda: sum(r.admits for r in mesh.replicas.all) == len(self.tasks))
        return mesh

    def holders(self, stage):
        return [host for (name, host), actor in self.services.items() if name == stage and actor.jobs]


@pytest.fixture
async def pods(monkeypatch):
    pods = Pods()

    def resolve(name, *rest, real=socket.getaddrinfo):
        return [entry for host in pods.dns.get(name, [name]) for entry in real(host, *rest)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    try:
        yield pods
    finally:
        tasks = [*pods.gateways, *pods.tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def speak(mesh, text=TEXT, **options):
    return mesh.speak(make_options(seed=1, **options), each([text]))


async def test_replicas_come_and_go_by_dns_share_the_load_and_take_over(pods):
    await pods.start("talker", "127.0.0.2")
    await pods.start("vocoder", "127.0.0.2")
    mesh = await pods.gateway()
    expected = audio_of([event async for event in speak(mesh)])
    await pods.start("vocoder", "127.0.0.3")
    await eventually(lambda: sum(replica.admits for replica in mesh.replicas.all) == 3)
    streams = speak(mesh), speak(mesh)
    firsts = [await anext(stream) for stream in streams]
    assert pods.holders("vocoder") == ["127.0.0.2", "127.0.0.3"]
    pods.tasks["vocoder", "127.0.0.2"].cancel()
    pods.dns["vocoder"].remove("127.0.0.2")
    for first, stream in zip(firsts, streams, strict=True):
        assert_same_audio(audio_of([first, *[event async for event in stream]]), expected)
    await eventually(lambda: len(mesh.replicas.all) == 2)


async def test_a_request_that_waits_for_a_lost_stage_is_answered_when_the_drain_ends(pods):
    await pods.start("thinker", "127.0.0.2", thinker_url="http://127.0.0.1:1")
    mesh = await pods.gateway(resume_seconds=3600)
    mesh.replicas.describe("thinker")
    mesh.begin_drain(0)
    pods.tasks["thinker", "127.0.0.2"].cancel()
    await eventually(lambda: mesh.replicas.waiting_for)
    reply = asyncio.create_task(gather_reply(mesh.chat(make_request("Hi", text_only=True))))
    await eventually(lambda: mesh.limits.num_active["requests"])
    pods.gateways[0].cancel()
    with pytest.raises(Unavailable, match="shutting down") as failure:
        async with asyncio.timeout(60):
            await reply
    assert failure.value.reason == Reason.DRAINING


async def test_the_status_is_answered_while_the_replicas_channels_close(pods):
    await pods.start("thinker", "127.0.0.2", thinker_url="http://127.0.0.1:1")
    mesh = await pods.gateway()
    during = asyncio.create_task(mesh.replicas.status())
    pods.gateways[0].cancel()
    await asyncio.wait(pods.gateways)
    for status in (await during, await mesh.replicas.status()):
        assert [replica.stage for replica in status.stages] == ["thinker"]


async def test_two_gateways_keep_each_conversation_on_the_thinker_that_has_its_prefix(pods, tmp_path):
    write_thinker(tmp_path, "llama")
    for host in ("127.0.0.2", "127.0.0.3"):
        await pods.start("thinker", host, thinker=str(tmp_path))
    gateways = [await pods.gateway(), await pods.gateway()]
    for topic in range(12):
        turns, known = [{"role": "user", "content": f"Topic {topic}. " * 12}], 0
        for turn in range(3):
            reply = await gather_reply(gateways[turn % 2].chat(make_request(turns, text_only=True, max_tokens=1)))
            assert reply.finish.usage.cached_tokens >= known // 16 * 16
            known = reply.finish.usage.prompt_tokens
            turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More. " * 12}]
    assert all(actor.steps.largest_batch for actor in pods.services.values())


async def test_a_request_that_keeps_losing_replicas_a_deadline_and_a_step_out_of_memory_each_fail_alone(
    pods, monkeypatch
):
    await pods.start("talker", "127.0.0.2")
    await pods.start("vocoder", "127.0.0.2")
    mesh, record, speak_clause, tries = await pods.gateway(), PiperTalker.record, PiperVoice.speak, []

    def dying(self, job, row, result):
        if any("Poison" in clause for clause in job.state.clauses):
            tries.append(1)
            raise Unavailable("the talker died")
        record(self, job, row, result)

    def greedy(self, text, clause):
        if "Huge" in text:
            torch.empty(2**50)
        return speak_clause(self, text, clause)

    monkeypatch.setattr(PiperTalker, "record", dying)
    monkeypatch.setattr(PiperVoice, "speak", greedy)
    streams = (speak(mesh), speak(mesh, "Poison."), speak(mesh, "Huge."), speak(mesh, TEXT * 99, timeout_seconds=1))
    good, poison, huge, late = await asyncio.gather(*map(gather_reply, streams), return_exceptions=True)
    assert isinstance(poison, Unavailable) and "given up after 4" in str(poison) and len(tries) == 4
    assert isinstance(huge, Overloaded) and "out of memory" in str(huge)
    assert isinstance(late, TimedOut) and "deadline passed in the" in str(late)
    assert good.finish.reason == "stop" and len(good.audio) > 10 * 48000
    await eventually(lambda: not (pods.holders("talker") or pods.holders("vocoder")))


async def test_a_replica_that_keeps_failing_is_routed_around_and_one_whose_device_is_lost_exits(pods):
    for host in ("127.0.0.2", "127.0.0.3"):
        await pods.start("talker", host)
    await pods.start("vocoder", "127.0.0.2")
    mesh = await pods.gateway()
    expected = await gather_reply(speak(mesh, "Hello there."))
    sick, steps = pods.services["talker", "127.0.0.2"], []

    def fail(*_):
        steps.append(1)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    sick.worker.run = fail
    for _ in range(8):
        assert (await gather_reply(speak(mesh, "Hello there."))).audio == expected.audio
    assert len(steps) == 3 and not pods.tasks["talker", "127.0.0.2"].done()
    sick._queue._stream = SimpleNamespace(synchronize=fail)
    mesh.replicas.note_outcome([replica.hop for replica in mesh.replicas.all], failed=False)
    assert (await gather_reply(speak(mesh, "Hello there."))).audio == expected.audio
    with pytest.raises(DeviceLost, match="illegal memory access"):
        await pods.tasks.pop(("talker", "127.0.0.2"))
