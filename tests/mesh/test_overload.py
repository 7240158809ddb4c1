"""More listeners than a mesh can serve, and its slack metrics."""

import asyncio
import platform
import signal

import aiohttp
import psutil
import pytest

from helpers import assert_idle, audio_of, launch, libraries_of, metric, process_of, wait_for
from voxmesh import Client

IS_X86 = platform.machine() == "x86_64"
BOOK = "This sentence is here to take up time. " * 2000


@pytest.fixture(scope="module")
def mesh():
    # The long silence_seconds keeps the gateway from dropping the vocoder while a test has it stopped.
    admission = {"admission": "slack", "expected_listeners": 10, "silence_seconds": 120}
    with launch(only=["speech"], **admission, cpu_isa="avx2" if IS_X86 else None) as mesh:
        yield mesh


async def test_excess_listeners_get_429_while_those_admitted_play_and_then_the_mesh_is_open_again(mesh):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        body = {"input": BOOK, "response_format": "pcm"}
        requests = []
        # While the vocoder is stopped, admission has no speed to measure and goes by `expected_listeners`.
        # No reply can start either, so the first response is a refusal however fast the machine is.
        vocoder = process_of(mesh, "vocoder")
        vocoder.send_signal(signal.SIGSTOP)
        try:
            while not any(request.done() for request in requests):
                assert len(requests) < 100, "nobody was refused"
                requests.append(asyncio.ensure_future(session.post(f"{mesh.http_url}/v1/audio/speech", json=body)))
                await asyncio.sleep(0.2)
        finally:
            vocoder.send_signal(signal.SIGCONT)
        responses = await asyncio.gather(*requests)
        admitted = [response for response in responses if response.status == 200]
        refused = [response for response in responses if response.status == 429]
        assert admitted and refused and len(admitted) + len(refused) == len(requests)
        assert refused[0].headers["Retry-After"] == "1"
        assert "without gaps" in (await refused[0].json())["error"]["message"]
        assert metric(mesh, "voxmesh_refused_total", reason="no_slack") == len(refused)
        wait_for(lambda: metric(mesh, "voxmesh_slack_used_ratio") > 0)
        for response in admitted:
            assert len(await response.content.readexactly(48_000)) == 48_000
    assert_idle(mesh)
    wait_for(lambda: metric(mesh, "voxmesh_slack_used_ratio") == 0)
    with Client(mesh.grpc_address) as client:
        assert len(audio_of(client.speak("Hello there."))) > 10_000


@pytest.mark.skipif(not IS_X86, reason="x86-64 only")
def test_cpu_isa_reaches_torch_and_onednn_in_every_stage(mesh):
    for stage in ("talker", "vocoder"):
        pid = process_of(mesh, stage).pid
        environment = psutil.Process(pid).environ()
        assert (environment["ATEN_CPU_CAPABILITY"], environment["ONEDNN_MAX_CPU_ISA"]) == ("avx2", "AVX2")
        assert "libavx2.so" in libraries_of(pid) and "libavx512" not in libraries_of(pid)
