"""In mid-reply, each stage is killed and drained in both families, and frozen in one. Sampling is on, in float32."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from helpers import (
    QUESTION,
    assert_idle,
    assert_same_audio,
    audio_of,
    encode_audio,
    fetch,
    launch,
    metric,
    process_of,
    stage_status,
    wait_for,
)
from realtime import call, question
from tiny_omni import write_omni
from voxmesh import Client
from voxmesh.core.settings import STAGES
from voxmesh.media.audio import decode_audio
from voxmesh.v1.types_pb2 import Message


@pytest.fixture(scope="module")
def omni_mesh(tmp_path_factory):
    folder = write_omni(tmp_path_factory.mktemp("omni"), "a")
    with launch(
        model=str(folder),
        dtype="float32",
        stream_window=2,
        silence_seconds=1.5,
        max_chunk_frames=2,
        batch_rows={"encoder": 1},
    ) as mesh:
        mesh.options, mesh.clips = {"max_tokens": 420, "max_frames": 420}, 24
        mesh.frozen = "encoder", "vocoder"
        yield mesh


@pytest.fixture(scope="module", params=["exact_mesh", "omni_mesh"])
def mesh(request, exact_mesh):
    exact_mesh.options, exact_mesh.clips = {"max_tokens": 56}, 2
    exact_mesh.frozen = "thinker", "talker"
    return request.getfixturevalue(request.param)


def ask(mesh, label):
    """`label` makes the clips new to the encoder's cache: it follows the end of their files."""
    clips = [encode_audio(np.pad(decode_audio(QUESTION.read_bytes(), 16000), 80 * n), 16000) for n in range(mesh.clips)]
    label = label.encode().ljust(32)
    parts = [
        {"media": {"kind": "audio", "file": clip + b"JUNK" + len(label).to_bytes(4, "little") + label}}
        for clip in clips
    ]
    options = {"temperature": 0.9, "seed": 5, "ignore_eos": True, **mesh.options}
    with Client(mesh.grpc_address) as client:
        yield from client.chat([Message(role="user", parts=parts)], timeline=True, **options)


@cache
def undisturbed(mesh):
    return list(ask(mesh, ""))


@contextmanager
def reply_in_progress(mesh, stage, label):
    """Yields once the encoder has taken a step, or for the other stages once the listener has some audio."""
    expected, stream, events = undisturbed(mesh), ask(mesh, f"{stage} {label}"), []
    for event in stream:
        events.append(event)
        if event.work.stage == stage == "encoder" or sum(bool(earlier.audio) for earlier in events) == 2:
            break
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(list, stream)
        yield
        events += rest.result()
    for field in ("text", "heard"):
        assert "".join(getattr(e, field) for e in events) == "".join(getattr(e, field) for e in expected)
    assert [t for e in events for t in e.tokens] == [t for e in expected for t in e.tokens]
    assert_same_audio(audio_of(events), audio_of(expected))
    assert events[-1].finish.usage.completion_tokens == expected[-1].finish.usage.completion_tokens
    wait_for(lambda: fetch(mesh, "GET", "/readyz")[0] == 200, 200)
    assert_idle(mesh)


def resumes(mesh):
    return metric(mesh, "voxmesh_resumes_total")


@pytest.mark.parametrize("turn", range(2))
def test_a_frozen_stage(mesh, turn):
    stage = mesh.frozen[turn]
    before, process = resumes(mesh), process_of(mesh, stage)
    with reply_in_progress(mesh, stage, "frozen"):
        process.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: resumes(mesh) > before, 20)
        finally:
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_stage(mesh, stage):
    before, process = resumes(mesh), process_of(mesh, stage)
    with reply_in_progress(mesh, stage, "killed"):
        process.kill()
    assert resumes(mesh) > before and stage_status(mesh)[stage].pid != process.pid


async def test_the_family_holds_a_live_conversation(mesh):
    hearing = {"input": {"transcription": {"model": "whisper-1"}}}
    async with call(mesh, audio=hearing, max_output_tokens=5, ignore_eos=True) as line:
        for _ in range(2):
            await line.speak(question())
            reply = (await line.until("response.done")).response
        assert line.audio() and reply.usage.input_token_details.cached_tokens >= 32
        while not line.all("conversation.item.input_audio_transcription.completed"):
            await line.until("conversation.item.input_audio_transcription.completed")
        await line.connection.conversation.item.truncate(item_id=reply.output[0].id, content_index=0, audio_end_ms=0)
        assert await line.remembered(reply.output[0].id) == ""


def test_every_stage_drains(mesh):
    before, processes = resumes(mesh), [process_of(mesh, stage) for stage in STAGES]
    with reply_in_progress(mesh, "encoder", "drained"):
        for process in processes:
            process.terminate()
        assert [process.wait(120) for process in processes] == [0] * 4
    assert resumes(mesh) == before
