"""Limits at their minimum, overload, and stages that freeze or die."""

import asyncio
import signal
import socket
import threading
from unittest.mock import patch

import grpc
import openai
import pytest
import websockets
from grpc_health.v1 import health_pb2, health_pb2_grpc

from helpers import (
    QUESTION,
    api_of,
    assert_idle,
    audio_of,
    eventually,
    fetch,
    launch,
    metric,
    process_of,
    stage_status,
    wait_for,
    wait_until_ready,
)
from realtime import call
from voxmesh import AsyncClient, Client
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded, Unavailable
from voxmesh.models.piper.talker import PiperTalker
from voxmesh.v1.stages_pb2 import DescribeRequest, StageRequest
from voxmesh.v1.stages_pb2_grpc import TalkerStub
from voxmesh_services import talker
from voxmesh_services.host.supervision import Supervisor

MINIMUM = {"max_batch_tokens": 1, "max_batch_rows": 1, "stream_window": 1, "kv_cache_tokens": 128}
LONG_TEXT = "This sentence is here to take up time. " * 2000


@pytest.fixture(scope="module")
def small_mesh():
    """No request waits for a lost stage."""
    with launch(
        **MINIMUM, max_chunk_frames=13, max_requests=3, max_conversations=1, idle_seconds=5, resume_seconds=0
    ) as mesh:
        yield mesh


@pytest.fixture
def mesh(small_mesh):
    """Each test leaves it whole and empty."""
    yield small_mesh
    wait_until_ready(small_mesh)
    assert_idle(small_mesh)
    wait_for(lambda: not metric(small_mesh, "voxmesh_conversations"))


def test_a_long_reply_finishes_with_every_limit_at_its_minimum(client):
    events = list(client.chat(audio=QUESTION, max_tokens=60, ignore_eos=True))
    assert events[-1].finish.usage.completion_tokens == 60 and len(audio_of(events)) > 5 * 24000


async def test_overload_is_refused_and_those_admitted_finish(mesh):
    async with AsyncClient(mesh.grpc_address) as client:

        async def ask():
            return [event async for event in client.chat("Hi", text_only=True, max_tokens=20, ignore_eos=True)]

        outcomes = await asyncio.gather(*(ask() for _ in range(30)), return_exceptions=True)
    assert sum(isinstance(outcome, Overloaded) for outcome in outcomes) == 27
    assert [events[-1].finish.reason for events in outcomes if isinstance(events, list)] == ["length"] * 3


async def test_an_open_conversation_is_answered_while_others_fill_every_place(mesh):
    async with call(mesh) as session, AsyncClient(mesh.grpc_address) as client:
        fillers = [client.speak(LONG_TEXT) for _ in range(3)]
        for events in fillers:
            await anext(events)
        with pytest.raises(Overloaded):
            await anext(client.speak("Hi"))
        await session.add("Hi")
        assert (await session.respond(max_output_tokens=3)).status != "failed" and session.audio()
        for events in fillers:
            await events.aclose()


def test_http_clients_that_stop_reading_harm_nobody_and_fill_only_their_places(mesh, client):
    body = f'{{"input": "{LONG_TEXT}", "response_format": "pcm"}}'
    request = f"POST /v1/audio/speech HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    host, _, port = mesh.http_url.removeprefix("http://").partition(":")
    idlers = [socket.create_connection((host, int(port))) for _ in range(3)]
    for idler in idlers[:2]:
        idler.sendall(request)
    wait_for(lambda: stage_status(mesh)["talker"].active == 2)
    assert len(audio_of(client.speak("Hello there."))) > 10000
    idlers[2].sendall(request)
    wait_for(lambda: stage_status(mesh)["talker"].active == 3)
    assert fetch(mesh, "POST", "/v1/audio/speech", b'{"input": "Hi"}')[0] == 429
    for idler in idlers:
        idler.close()
    assert_idle(mesh)


async def test_a_long_conversation_forgets_its_oldest_turns_and_one_turn_too_long_costs_none(mesh):
    async with call(mesh, output_modalities=["text"], max_output_tokens=4, instructions="Be brief.") as line:
        first = await line.add("Hello.")
        await line.respond()
        giant = await line.add("word " * 200)
        await line.connection.response.create()
        assert "does not fit" in (await line.until("error")).error.message
        assert (await line.until("response.done")).response.status == "failed"
        await line.connection.conversation.item.delete(item_id=giant)
        assert (await line.until("conversation.item.deleted")).item_id == giant
        for turn in range(6):
            await line.add(f"This is turn number {turn} of many.")
            assert (await line.respond()).output[0].content[0].text
        assert [event.item_id for event in line.all("conversation.item.deleted")[:2]] == [giant, first]


async def test_conversations_are_limited_in_number_and_in_idle_time(mesh):
    async with call(mesh) as line:
        with pytest.raises(websockets.InvalidStatus, match="429"):
            await call(mesh).__aenter__()
        assert "sent nothing for 5 s" in (await line.until("error")).error.message
        with pytest.raises(websockets.ConnectionClosedOK):
            await line.until("anything")


def test_a_frozen_stage_is_named_and_serves_again_when_it_thaws(mesh, client):
    events, vocoder = client.speak(LONG_TEXT), process_of(mesh, "vocoder")
    next(events)
    vocoder.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable, match="the vocoder"):
            list(events)
        assert fetch(mesh, "GET", "/readyz") == (503, {"ready": False, "waiting_for": ["vocoder"]})
        assert fetch(mesh, "GET", "/healthz")[0] == 200
    finally:
        vocoder.send_signal(signal.SIGCONT)
    wait_for(lambda: fetch(mesh, "GET", "/readyz")[0] == 200)
    assert len(audio_of(client.speak("Hello there."))) > 10000
    assert_idle(mesh)


def test_when_a_stage_dies_after_status_200_clients_raise_and_other_work_goes_on(mesh):
    api = api_of(mesh)
    messages = [{"role": "user", "content": "Tell me a long story."}]
    with api.audio.speech.with_streaming_response.create(model="", voice="alloy", input=LONG_TEXT) as speech:
        chat = api.chat.completions.create(
            model="", messages=messages, modalities=["audio"], stream=True, extra_body={"ignore_eos": True}
        )
        [child] = (child for child in mesh.children if child.name == "talker")
        with patch.object(child, "_starter", side_effect=OSError("no more processes")):  # its restarts fail meanwhile
            child.process.kill()
            with pytest.raises(openai.APIError, match="the talker"):
                list(chat)
            with pytest.raises(Exception, match=r"peer closed|reset"):
                speech.read()
            with Client(mesh.grpc_address) as client, pytest.raises(Unavailable, match="the talker is not serving"):
                next(client.speak("Hello."))
    assert api.chat.completions.create(model="", messages=messages, max_tokens=3).choices[0].message.content
    assert_idle(mesh)


async def test_a_stage_answers_while_it_loads_and_stops_serving_while_a_step_is_stuck(monkeypatch):
    gate, run, ports = threading.Event(), PiperTalker.run, {}
    monkeypatch.setattr(PiperTalker, "run", lambda *arguments: gate.wait() and run(*arguments))
    monkeypatch.setattr(Supervisor, "listening", lambda _, **reported: ports.update(reported))
    service = asyncio.create_task(talker.Service(Settings(grpc_port=0, step_seconds=1), Supervisor()).run())
    try:
        await eventually(lambda: ports)
        async with grpc.aio.insecure_channel(f"127.0.0.1:{ports['grpc_port']}") as channel:
            health, stub = health_pb2_grpc.HealthStub(channel), TalkerStub(channel)
            ready, alive = (health.Watch(health_pb2.HealthCheckRequest(service=name)) for name in ("", "liveness"))
            serving, not_serving = (health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING)
            assert ((await ready.read()).status, (await alive.read()).status) == (not_serving, serving)
            gate.set()
            assert (await ready.read()).status == serving
            gate.clear()
            call = stub.Talk(iter([StageRequest(chunk={"kind": "text", "text": "Hello."})]))
            assert (await alive.read()).status == not_serving
            assert not (await stub.Describe(DescribeRequest())).serving
            gate.set()
            assert (await call.read()).chunk.kind == "latents"
    finally:
        gate.set()
        service.cancel()
        await asyncio.gather(service, return_exceptions=True)
