"""A client with two gateways loses the one that it is using. Real weights in float32, with sampling."""

import asyncio
import queue
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cluster import call, free_port, running
from harness.network import Proxy
from helpers import QUESTION, assert_idle, assert_same_audio, audio_of, stage_status, text_of, wait_for
from realtime import question
from voxmesh import AsyncClient, Client
from voxmesh.errors import InvalidInput, Unavailable
from voxmesh.v1.live_pb2 import LiveRequest

OPTIONS = {"temperature": 0.9, "seed": 5}
REPLY = {"max_tokens": 56, "ignore_eos": True, **OPTIONS}
TEXT = ["It was a bright morning, ", "and the boats were leaving the harbour. ", "Nobody saw them go. ", "The end."]


@pytest.fixture
def mesh(exact_mesh):
    yield exact_mesh
    assert_idle(exact_mesh)


@contextmanager
def extra_gateway(mesh, drain_seconds=30):
    """Another gateway of the mesh's stages. Yields its process, and the addresses with its own first."""
    stages = ",".join(f"{stage}={replica.address}" for stage, replica in stage_status(mesh).items())
    http_port, grpc_port = free_port(), free_port()
    flags = f"--stages={stages} --http-port={http_port} --grpc-port={grpc_port} --mesh-secret=hush --stream-window=2"
    flags += f" --turn-model=off --admission=off --drain-seconds={drain_seconds}"
    command = [sys.executable, "-m", "voxmesh_services", "stage", "gateway", *flags.split()]
    with running(command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: call("127.0.0.1", http_port, "/readyz")[0] == 200)
        yield process, [f"127.0.0.1:{grpc_port}", mesh.grpc_address]


def until_seconds_of_audio(stream, seconds):
    events = []
    while len(audio_of(events)) < seconds * 24000:
        events.append(next(stream))
    return events


def assert_same_reply(events, expected):
    assert text_of(events) == text_of(expected)
    assert "".join(event.heard for event in events) == "".join(event.heard for event in expected)
    assert_same_audio(audio_of(events), audio_of(expected), 2e-4)
    assert [event.HasField("finish") for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1].finish.usage.completion_tokens == expected[-1].finish.usage.completion_tokens
    assert not any(event.HasField("checkpoint") for event in events)


@pytest.mark.parametrize(("fault_signal", "seconds"), [(signal.SIGKILL, 2.5), (signal.SIGSTOP, 0.01)])
def test_a_reply_goes_on_at_the_other_gateway(mesh, fault_signal, seconds):
    with extra_gateway(mesh) as (process, addresses), Client(addresses) as client:
        expected = list(client.chat(audio=QUESTION, **REPLY))
        stream = client.chat(audio=QUESTION, **REPLY)
        events = until_seconds_of_audio(stream, seconds)
        process.send_signal(fault_signal)
        events += stream
        assert client._gateways.current == 1
        assert client.transcribe(QUESTION).text == "".join(event.heard for event in expected)
    assert_same_reply(events, expected)


async def test_speech_goes_on_while_its_text_is_still_arriving(mesh):
    is_killed = asyncio.Event()

    async def text():
        for index, piece in enumerate(TEXT):
            if index == 3:
                await is_killed.wait()
            yield piece

    with extra_gateway(mesh) as (process, addresses):
        async with AsyncClient(addresses) as client:
            expected, events = [event async for event in client.speak(TEXT, sample_rate=8000, **OPTIONS)], []
            async for event in client.speak(text(), sample_rate=8000, **OPTIONS):
                events.append(event)
                if len(audio_of(events)) > 1.5 * 8000 and not is_killed.is_set():
                    process.kill()
                    is_killed.set()
    assert_same_reply(events, expected)


def test_a_conversation_keeps_its_history_and_the_turn_that_was_being_spoken(mesh):
    sound = question(16000)
    settings = {"input_rate": 16000, "max_tokens": 12, "temperature": 0, "text_only": True}

    def talk(addresses, fault):
        inputs, events = queue.SimpleQueue(), []
        with Client(addresses) as client:
            stream = client.converse(iter(inputs.get, None), **settings)

            def until(condition):
                while not condition(event := next(stream)):
                    events.append(event)
                events.append(event)

            inputs.put(sound)
            until(lambda event: event.reply.HasField("finish"))
            inputs.put(sound[:32000])
            until(lambda event: event.HasField("speech_started"))
            fault()
            inputs.put(sound[32000:])
            until(lambda event: event.reply.HasField("finish"))
            inputs.put(None)
            events += stream
        assert not any(event.HasField("error") for event in events)
        heard = [event.heard.message.parts[0].text for event in events if event.HasField("heard")]
        prompts = [event.reply.finish.usage.prompt_tokens for event in events if event.reply.HasField("finish")]
        return heard, prompts, "".join(event.reply.text for event in events)

    with extra_gateway(mesh) as (process, addresses):
        heard, prompts, text = talk(addresses, lambda: None)
        assert len(heard) == 2 and prompts[1] > prompts[0] + 10
        assert talk(addresses, process.kill) == (heard, prompts, text)


def test_a_live_reply_that_is_cut_off_fails_and_is_made_again(mesh):
    inputs = queue.SimpleQueue()
    inputs.put(LiveRequest(add={"message": {"role": "user", "parts": [{"text": "Tell me a story."}]}}))
    inputs.put(LiveRequest(respond={}))
    finishes = []
    with extra_gateway(mesh) as (process, addresses), Client(addresses) as client:
        for event in client.converse(iter(inputs.get, None), **REPLY):
            if event.reply.audio:
                process.kill()
            if event.reply.HasField("finish"):
                finishes.append(event.reply.finish)
                if len(finishes) == 2:
                    inputs.put(None)
    assert [(finish.reason, finish.usage.completion_tokens) for finish in finishes] == [("failed", 0), ("length", 56)]


def test_a_draining_gateway_ends_an_idle_conversation_with_its_reason_when_the_time_is_up(mesh):
    with extra_gateway(mesh, drain_seconds=2) as (process, addresses), Client(addresses[0]) as client:
        inputs = queue.SimpleQueue()
        inputs.put(LiveRequest(cancel={}))
        stream = client.converse(iter(inputs.get, None))
        next(stream)
        process.terminate()
        with pytest.raises(Unavailable, match="shutting down; connect again"):
            next(stream)
        inputs.put(None)
        assert process.wait(20) == 0


async def test_behind_a_load_balancer_a_client_leaves_a_gateway_that_drains_slowly(mesh):
    go_on = asyncio.Event()

    async def text():
        yield "Hello there, my "
        await go_on.wait()
        yield "friend."

    with extra_gateway(mesh) as (process, addresses):
        draining, other = (("127.0.0.1", int(address.partition(":")[2])) for address in addresses)
        async with Proxy(draining) as balancer, AsyncClient([balancer.address] * 2) as client:
            await client.status()
            client._gateways.current = 1  # so that both channels are connected
            await anext(held := client.speak(text()))
            balancer.target = other
            process.terminate()
            while len(client._gateways.channels) == 2:
                assert any([event.audio async for event in client.speak("Hi.")])
            assert process.poll() is None
            go_on.set()
            assert [event async for event in held][-1].finish.reason == "stop"


def test_a_client_gives_up_when_no_gateway_answers(monkeypatch):
    monkeypatch.setattr("voxmesh.client.failover.ROUND_DELAY_SECONDS", 0)
    with Client([f"127.0.0.1:{free_port()}" for _ in range(2)]) as client, pytest.raises(Unavailable):
        list(client.chat("Hi"))


@pytest.mark.parametrize(
    "checkpoint",
    [{"audio_bytes": -2}, {"audio_bytes": 1}, {"delivered": {"tokens": -1}}, {"trail": {"tokens": [10**8]}}],
)
def test_a_checkpoint_that_no_gateway_gave_is_refused(mesh, checkpoint):
    with Client(mesh.grpc_address) as client, pytest.raises(InvalidInput):
        list(client.chat("Hi", resume=checkpoint))
