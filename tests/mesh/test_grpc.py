"""The gateway's gRPC API through the clients, and each stage alone."""

import asyncio
import json
import threading

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from helpers import QUESTION, assert_idle, audio_of, encode_audio, fetch, prompt, stage_status
from voxmesh import AsyncClient
from voxmesh.core.chunk import Chunk
from voxmesh.core.limits import MAX_REQUEST_BYTES
from voxmesh.errors import InvalidInput, Reason, TooLarge
from voxmesh.media.audio import decode_audio
from voxmesh.v1 import stages_pb2_grpc
from voxmesh.v1.stages_pb2 import DescribeRequest, StageRequest
from voxmesh.v1.types_pb2 import Options

HEARD = "What is the capital of France?"
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def test_a_spoken_question_gets_a_spoken_answer_while_the_text_still_comes(client):
    events = list(client.chat(audio=QUESTION, max_tokens=100, ignore_eos=True))
    kinds = [event.WhichOneof("event") for event in events]
    assert events[0].heard == HEARD
    assert "Paris" in "".join(event.text for event in events)
    assert "text" in kinds[kinds.index("audio") :]
    assert kinds.index("finish") == len(events) - 1
    assert (events[-1].finish.reason, events[-1].finish.usage.completion_tokens) == ("length", 100)


def test_an_upload_over_four_mebibytes_in_pieces_or_whole(client):
    samples = np.pad(decode_audio(QUESTION.read_bytes(), 96000), (0, 4 * 96000))
    file = encode_audio(samples, 96000, codec="pcm_f32le", channels=2)
    assert len(file) > 4 * 2**20
    reply = client.upload((file[at : at + 99_999] for at in range(0, len(file), 99_999)), max_tokens=8)
    assert reply.heard == [HEARD] and "Paris" in reply.text and len(reply.audio) > 24000
    assert next(client.chat(audio=file)).heard == HEARD


def test_speech_starts_before_streamed_text_ends(client):
    heard = threading.Event()

    def text():
        yield "Hello there, my "
        assert heard.wait(60)
        yield "good friend."

    events = []
    for event in client.speak(text(), seed=1):
        heard.set()
        events.append(event)
    assert len(audio_of(events)) == len(audio_of(client.speak("Hello there, my good friend.", seed=1)))


async def test_the_async_client_streams_text_in(mesh):
    async def text():
        yield "Good "
        yield "morning."

    async with AsyncClient(mesh.grpc_address) as client:
        assert len(audio_of([event async for event in client.speak(text())])) > 12000
        with pytest.raises(InvalidInput, match="blank"):
            await anext(client.speak([" ", ""]))


def test_a_second_turn_reuses_the_first_and_stop_strings_end_a_reply(client):
    turns = [{"role": "user", "content": "Name the seven days of the week, in order."}]
    first = list(client.chat(turns, text_only=True, max_tokens=32))
    text, usage = "".join(event.text for event in first), first[-1].finish.usage
    later = [*turns, {"role": "assistant", "content": text}, {"role": "user", "content": "Thanks."}]
    assert list(client.chat(later, text_only=True, max_tokens=1))[-1].finish.usage.cached_tokens > usage.prompt_tokens
    stopped = list(client.chat(turns, text_only=True, stop=text[20:27]))
    assert "".join(event.text for event in stopped) == text[: text.index(text[20:27])]
    assert stopped[-1].finish.reason == "stop"


WAV = QUESTION.read_bytes()
WEBM = encode_audio(decode_audio(WAV, 48000), 48000, "webm", "libopus")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"audio": b"not audio at all" * 99}, InvalidInput, "cannot decode the audio"),
        ({"audio": b""}, InvalidInput, "audio is empty"),
        ({"audio": WAV[: len(WAV) // 2]}, InvalidInput, "truncated"),
        ({"audio": WEBM[: len(WEBM) // 2]}, InvalidInput, "truncated"),
        ({"audio": f"ffconcat version 1.0\nfile '{QUESTION}'\n".encode()}, InvalidInput, "cannot decode"),
        ({"audio": encode_audio(np.zeros(601 * 8000), 8000, "flac", "flac")}, TooLarge, "600 seconds"),
        ({"audio": bytes(MAX_REQUEST_BYTES + 1)}, TooLarge, "bytes"),
        ({"messages": "Hi", "image": b"x"}, InvalidInput, "does not take 'image'"),
        ({"messages": " \n"}, InvalidInput, "blank"),
        ({"messages": []}, InvalidInput, "empty"),
        ({"messages": [{"role": "user\n", "content": "Hi"}]}, InvalidInput, "role"),
        ({"messages": "Hi", "voice": "nobody"}, InvalidInput, "unknown voice 'nobody'; the voices are en_US"),
        ({"messages": "word " * 9000}, InvalidInput, "context of 8192"),
        ({"messages": "x" * 1_000_001}, TooLarge, "characters"),
        ({"messages": "Hi", "temperature": float("nan")}, InvalidInput, "temperature"),
        ({"messages": "Hi", "max_tokens": 0}, InvalidInput, "max_tokens"),
        ({"messages": "Hi", "forced_tokens": [10**6]}, InvalidInput, "forced_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_and_a_neighbour_goes_on(client, arguments, error, message):
    neighbour = client.chat("Hi", text_only=True, max_tokens=5, ignore_eos=True)
    with pytest.raises(error, match=message):
        next(client.chat(**arguments))
    assert list(neighbour)[-1].finish.usage.completion_tokens == 5


@pytest.mark.parametrize("moment", ["heard", "text", "audio"])
def test_a_hang_up_empties_every_stage(mesh, client, moment):
    events = client.chat("Then read this: " + f"{moment} and " * 200, audio=QUESTION, **ENDLESS)
    next(event for event in events if event.HasField(moment))
    assert stage_status(mesh)["thinker"].active == 1
    events.close()
    assert_idle(mesh)


async def test_thousands_of_hang_ups_leave_memory_and_descriptors_flat(mesh):
    processes = [psutil.Process(child.process.pid) for child in mesh.children]

    async def storm(rounds):
        async with AsyncClient(mesh.grpc_address) as client:
            for _ in range(rounds):
                tasks = [asyncio.create_task(anext(client.speak(unfinished_text()))) for _ in range(50)]
                await client.status()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.to_thread(assert_idle, mesh)
        return sum(p.memory_info().rss - p.memory_info().shared for p in processes), sum(p.num_fds() for p in processes)

    async def unfinished_text():
        yield "Well"
        await asyncio.Event().wait()

    memory, descriptors = await storm(10)
    later_memory, later_descriptors = await storm(40)
    assert later_memory - memory < 12 * 2**20 and later_descriptors <= descriptors + 2


def test_every_service_has_health_and_reflection(mesh):
    addresses = {stage: replica.address for stage, replica in stage_status(mesh).items()}
    for name, address in (addresses | {"gateway": mesh.grpc_address}).items():
        with grpc.insecure_channel(address) as channel:
            service, database = f"voxmesh.v1.{name.title()}", ProtoReflectionDescriptorDatabase(channel)
            assert service in database.get_services()
            assert database.FindFileContainingSymbol(service).package == "voxmesh.v1"
            for subject in ("", service, "liveness"):
                response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=subject))
                assert response.status == response.SERVING


def call_alone(mesh, stage, method, chunks):
    with grpc.insecure_channel(stage_status(mesh)[stage].address) as channel:
        stub = getattr(stages_pb2_grpc, f"{stage.title()}Stub")(channel)
        assert chunks[0].kind in stub.Describe(DescribeRequest()).inputs
        requests = [StageRequest(options=Options(max_tokens=8), chunk=chunk.to_proto()) for chunk in chunks]
        *responses, last = getattr(stub, method)(iter(requests))
        assert last.HasField("finish")
        return [Chunk.from_proto(response.chunk) for response in responses]


def test_each_stage_works_alone(mesh):
    [heard] = call_alone(mesh, "encoder", "Encode", [Chunk("audio", tensors={"file": np.frombuffer(WAV, np.uint8)})])
    assert heard.text == HEARD
    text = call_alone(mesh, "thinker", "Think", [prompt(heard.text)])
    assert "Paris" in "".join(chunk.text for chunk in text)
    latents = call_alone(mesh, "talker", "Talk", text)
    audio = call_alone(mesh, "vocoder", "Vocode", latents)
    assert sum(len(c.tensors["samples"]) for c in audio) == 256 * sum(len(c.tensors["latents"]) for c in latents)
    with pytest.raises(grpc.RpcError, match="expected rank 2") as refusal:
        call_alone(mesh, "vocoder", "Vocode", [Chunk("latents", tensors={"latents": np.zeros(3, "f4")})])
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_a_full_context_has_its_typed_reason_in_every_client(mesh, client):
    text = "word " * 9000
    with pytest.raises(InvalidInput) as refusal:
        next(client.chat(text))
    async with AsyncClient(mesh.grpc_address) as other:
        with pytest.raises(InvalidInput) as async_refusal:
            await anext(other.chat(text))
    assert refusal.value.reason == async_refusal.value.reason == Reason.CONTEXT_FULL
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    assert fetch(mesh, "POST", "/v1/chat/completions", body)[1]["error"]["reason"] == "context_full"


async def test_a_refusal_that_crosses_the_clients_writes_keeps_its_own_error(mesh):
    async with AsyncClient(mesh.grpc_address) as client:
        for _ in range(100):
            with pytest.raises(InvalidInput, match="unknown voice"):
                await anext(client.speak(["word "] * 500, voice="nobody"))
