"""More listeners than a mesh can serve, and what it says of its slack."""

import asyncio
import platform

import aiohttp
import psutil
import pytest

from helpers import assert_idle, audio_of, launch, libraries_of, metric, process_of
from voxmesh import Client

IS_X86 = platform.machine() == "x86_64"
BOOK = "This sentence is here to take up time. " * 2000


@pytest.fixture(scope="module")
def mesh():
    with launch(only=["speech"], admission="slack", cpu_isa="avx2" if IS_X86 else None) as mesh:
        yield mesh


async def test_a_crowd_gets_429_with_retry_after_while_those_admitted_play_and_then_the_mesh_is_open_again(mesh):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        body = {"input": BOOK, "response_format": "pcm"}
        responses = await asyncio.gather(
            *(session.post(f"{mesh.http_url}/v1/audio/speech", json=body) for _ in range(120))
        )
        admitted = [response for response in responses if response.status == 200]
        refused = [response for response in responses if response.status == 429]
        assert admitted and refused and len(admitted) + len(refused) == 120
        assert refused[0].headers["Retry-After"] == "1"
        assert "without gaps" in (await refused[0].json())["error"]["message"]
        assert metric(mesh, "voxmesh_refused_total", reason="no_slack") == len(refused)
        assert metric(mesh, "voxmesh_slack_used_ratio") > 0
        for response in admitted:
            assert len(await response.content.readexactly(48_000)) == 48_000
    assert_idle(mesh)
    assert metric(mesh, "voxmesh_slack_used_ratio") == 0
    with Client(mesh.grpc_address) as client:
        assert len(audio_of(client.speak("Hello there."))) > 10_000


@pytest.mark.skipif(not IS_X86, reason="x86-64 only")
def test_cpu_isa_reaches_torch_and_onednn_in_every_stage(mesh):
    for stage in ("talker", "vocoder"):
        pid = process_of(mesh, stage).pid
        environment = psutil.Process(pid).environ()
        assert (environment["ATEN_CPU_CAPABILITY"], environment["ONEDNN_MAX_CPU_ISA"]) == ("avx2", "AVX2")
        assert "libavx2.so" in libraries_of(pid) and "libavx512" not in libraries_of(pid)
