"""The figures of `voxmesh bench`, and a server that misbehaves."""

import asyncio
import base64
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from voxmesh_services.bench.listener import Asker, Heard
from voxmesh_services.bench.load import find_capacity, served, summary


def test_the_player_counts_only_the_gaps_that_its_buffer_does_not_cover():
    heard = Heard()
    for now, seconds in [(1, 2), (2.5, 1), (4.5, 1), (4.6, 1)]:
        heard.play(now, seconds)
    assert (heard.first_audio, heard.underruns, heard.silent_seconds, heard.played_at) == (1, 1, 0.5, 6.5)
    smooth = Heard(first_audio=0.5, audio_seconds=1)
    assert served(summary([smooth] * 99 + [heard], 1), 1) and not served(summary([smooth] * 50 + [heard], 1), 1)
    assert not served(summary([smooth], 1), 0.4)


@pytest.mark.parametrize("capacity", [0, 1, 4, 23])
async def test_the_search_finds_the_last_count_that_passes(capacity):
    assert await find_capacity(lambda count: asyncio.sleep(0, count <= capacity), 4) == capacity


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ({"choices": [{"delta": {}, "finish_reason": "stop"}]}, ""),
        ({"error": {"message": "boom"}}, "in the stream"),
        ({"choices": []}, "the stream ended"),
        (None, "ClientPayloadError"),
    ],
)
async def test_a_failure_after_status_200_is_counted(ending, error):
    async def chat(request):
        await (response := web.StreamResponse()).prepare(request)
        audio = {"choices": [{"delta": {"audio": {"data": base64.b64encode(bytes(480_000)).decode()}}}]}
        await response.write(f"data: {json.dumps(audio)}\n\n".encode())
        await response.write(f"data: {json.dumps(ending)}\n\n".encode()) if ending else request.transport.close()
        return response

    (application := web.Application()).router.add_post("/chat/completions", chat)
    async with TestServer(application) as server, aiohttp.ClientSession(read_bufsize=2**24) as session:
        heard = await Asker(session, f"http://127.0.0.1:{server.port}", {}, False, 24000).ask()
    assert heard.error.startswith(error) and summary([heard], 1)["failures"] == bool(error)
    assert error or heard.audio_seconds == 10
