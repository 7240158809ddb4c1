"""--hooks on the cascade's real weights, in float32."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import pytest

from helpers import (
    QUESTION,
    ROOT,
    assert_idle,
    assert_same_audio,
    audio_of,
    eventually,
    launch,
    metric,
    process_of,
    text_of,
    wait_until_ready,
)
from realtime import call, question
from templates import smol_tokenizer
from upstream import saying, serve_upstream
from voxmesh import MeshError, StartupError, start_mesh
from voxmesh.errors import InvalidInput, TimedOut


@pytest.fixture(scope="module")
def hooked_mesh():
    options = {"dtype": "float32", "stream_window": 2, "hook_seconds": 3}
    with chdir(ROOT / "tests/support"), launch(hooks="moody_hooks:Moody", **options) as mesh:
        yield mesh


@pytest.fixture
def mesh(hooked_mesh):
    yield hooked_mesh
    wait_until_ready(hooked_mesh)
    assert_idle(hooked_mesh)


def forced(text, end="<|im_end|>"):
    return smol_tokenizer().encode(text + end)


def test_one_hook_reads_the_transcript_and_the_other_changes_what_is_shown_and_spoken(client):
    events = list(client.chat(audio=QUESTION, max_tokens=8, seed=1))
    assert events[0].heard == "What is the capital of France?"
    assert text_of(events).strip() == "The capital of Italy is a secret."
    assert not any(event.tokens for event in events) and events[-1].finish.usage.completion_tokens == 8
    assert_same_audio(audio_of(events), audio_of(client.speak(text_of(events), seed=1)))
    assert text_of(client.chat("Hi", forced_tokens=forced("One. Drop this. Two."), text_only=True)) == "One. Two."


async def test_hooks_get_the_session_and_at_its_end_what_was_heard_and_played(mesh, client, tmp_path):
    with pytest.raises(InvalidInput, match="no session"):
        list(client.chat("whose session"))
    story = "Once upon a time there was a dragon. It lived on a hill and counted the clouds all day long."
    async with call(mesh, tracing={"metadata": {"customer": 7, "save_as": str(record := tmp_path / "record")}}) as line:
        session_id = line.seen[0].session.id
        typed = await line.add("whose session")
        await line.connection.response.create()
        assert (await line.until("error")).error.message == f"{session_id} of 7"
        await line.until("response.done")
        await line.connection.conversation.item.delete(item_id=typed)
        [said] = (await line.respond(say=story)).output
        await line.connection.conversation.item.truncate(item_id=said.id, content_index=0, audio_end_ms=1000)
        await line.until("conversation.item.truncated")
        await line.speak(question(after=0))
        await line.until("input_audio_buffer.speech_started")
        await line.update(instructions="Once this is answered, the gateway has all the audio.")
    await eventually(record.exists)
    saved_id, transcript = json.loads(record.read_text())
    assert saved_id == session_id and [item["role"] for item in transcript] == ["user", "assistant", "user"]
    first, played, last = (item["content"] for item in transcript)
    assert first == "whose session" and "capital of France" in last
    assert story.startswith(played) and len(played) < len(story) / 2


async def test_a_live_conversation_passes_through_them(mesh):
    async with call(mesh, max_output_tokens=8) as line:
        await line.speak(question())
        [item] = (await line.until("response.done")).response.output
        assert "Italy is a secret" in await line.remembered(item.id) and line.audio()


@pytest.mark.parametrize(
    ("text", "reply", "kind", "message"),
    [
        ("fail", "", MeshError, "before_thinker failed with KeyError; see"),
        ("exit", "", MeshError, "before_thinker failed with SystemExit"),
        ("junk", "", MeshError, "must return a list of messages"),
        ("refuse", "", InvalidInput, "we do not talk about that"),
        ("hang", "", TimedOut, "before_thinker took over 3 s"),
        ("Hi", "Fine. Now hang.", TimedOut, "filter_text took over 3 s"),
        ("Hi", "Say nothing.", MeshError, "must return a str"),
    ],
)
def test_a_hook_that_fails_or_hangs_fails_its_own_request_alone(client, text, reply, kind, message):
    with ThreadPoolExecutor(8) as pool:
        bad = [pool.submit(list, client.chat(text, forced_tokens=forced(reply), text_only=True)) for _ in range(8)]
        assert text_of(client.chat("Hi", forced_tokens=forced("All is well."))) == "All is well."
        for future in bad:
            with pytest.raises(kind, match=message):
                future.result()


@pytest.mark.parametrize("stage", ["thinker", "talker"])
def test_a_reply_resumes_and_no_sentence_is_filtered_twice(mesh, client, stage):
    """The filter numbers its calls, so it would not repeat itself."""
    opening = forced("It is COUNT. Now it is COUNT. Once upon a", end="")
    request = {"forced_tokens": opening, "max_tokens": 70, "ignore_eos": True, "seed": 1}
    undisturbed = text_of(client.chat("Tell a story.", text_only=True, **request))
    before = metric(mesh, "voxmesh_resumes_total")
    stream = client.chat("Tell a story.", **request)
    events = [next(stream)]
    while stage == "talker" and not events[-1].audio:
        events.append(next(stream))
    process_of(mesh, stage).kill()
    events += stream
    assert metric(mesh, "voxmesh_resumes_total") > before
    assert text_of(events).partition("Once")[2] == undisturbed.partition("Once")[2]
    assert text_of(events).count("Now it is") == 1
    assert_same_audio(audio_of(events), audio_of(client.speak(text_of(events), seed=1)))


def test_the_example_hooks():
    with serve_upstream() as upstream, chdir(ROOT / "examples"):
        upstream.response_steps = saying("Use 4111 1111 ", "1111 1111 to pay.")
        with start_mesh(only="text", thinker_url=upstream.url, hooks="shop_hooks:Shop") as client:
            assert text_of(client.chat("When are you open?", text_only=True)) == "Use a card number to pay."
    assert "nine to five" in upstream.bodies[0]["messages"][0]["content"]


@pytest.mark.parametrize(("hooks", "message"), [("absent:x", "No module named 'absent'"), ("json:loads", "none of")])
def test_hooks_that_cannot_be_used_stop_the_start(hooks, message):
    with pytest.raises(StartupError, match=message):
        start_mesh(only="text", thinker_url="http://127.0.0.1:1", hooks=hooks).__enter__()
