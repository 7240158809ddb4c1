"""The figures of `voxmesh bench`, and a server that misbehaves."""

import asyncio
import base64
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from voxmesh_services.bench.client import LoadClient
from voxmesh_services.bench.load import find_capacity, meets_target, summary
from voxmesh_services.bench.timing import ReplyTiming


def test_the_player_counts_only_the_gaps_that_its_buffer_does_not_cover():
    timing = ReplyTiming()
    for now, seconds in [(1, 2), (2.5, 1), (4.5, 1), (4.6, 1)]:
        timing.add_audio(now, seconds)
    assert (timing.first_audio, timing.underruns, timing.silent_seconds, timing.playback.ends_at) == (1, 1, 0.5, 6.5)
    smooth = ReplyTiming(first_audio=0.5, audio_seconds=1)
    assert meets_target(summary([smooth] * 99 + [timing], 1), 1) and not meets_target(
        summary([smooth] * 50 + [timing], 1), 1
    )
    assert not meets_target(summary([smooth], 1), 0.4)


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
        if ending:
            await response.write(f"data: {json.dumps(ending)}\n\n".encode())
        else:
            request.transport.close()
        return response

    (application := web.Application()).router.add_post("/chat/completions", chat)
    async with TestServer(application) as server, aiohttp.ClientSession(read_bufsize=2**24) as session:
        timing = await LoadClient(session, f"http://127.0.0.1:{server.port}", {}, False, 24000).ask()
    assert timing.error.startswith(error) and summary([timing], 1)["failures"] == bool(error)
    assert error or timing.audio_seconds == 10
