"""A whole mesh with --thinker-url: against llama.cpp's server on SmolLM2's real weights, and against a mock."""

import json
import subprocess
import threading
import urllib.request
from contextlib import suppress

import openai
import pytest

from cluster import free_port, program, running
from harness.smol_gguf import write_gguf
from helpers import (
    QUESTION,
    api_of,
    assert_idle,
    assert_same_audio,
    audio_of,
    eventually,
    fetch,
    launch,
    libraries_of,
    metric,
    process_of,
    text_of,
    wait_for,
    wait_until_ready,
)
from realtime import call, question
from templates import REASONING_FORMS
from upstream import KEY, delta, ending, saying, serve_upstream
from voxmesh import Client
from voxmesh.errors import MeshError, Unavailable

OPENING = "This is how the reply begins, and it goes on for a while. "
REST = "Here is the rest of it. " * 6
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("llama") / "smol.gguf", "F16")
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --api-key {KEY} --ctx-size 512 --parallel 1 --threads 1 --jinja --offline"
    url = f"http://127.0.0.1:{port}"

    def is_up():
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    with running([program("llama-server"), "--model", path, *flags.split()], stderr=subprocess.DEVNULL):
        wait_for(is_up)
        yield url


@pytest.fixture(scope="module")
def llama_mesh(llama_url):
    with launch(thinker_url=llama_url, thinker_key=KEY) as mesh:
        yield mesh


def llama_is_busy(url):
    request = urllib.request.Request(f"{url}/slots", headers={"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request) as response:
        return any(slot["is_processing"] for slot in json.load(response))


async def test_a_live_conversation_runs_through_llama_cpp_and_an_interruption_stops_it(llama_mesh, llama_url):
    async with call(llama_mesh, max_output_tokens=12, temperature=0) as line:
        await line.speak(question())
        first = (await line.until("response.done")).response
        assert "Paris" in first.output[0].content[0].transcript and len(line.audio()) > 48000
        await line.add("And of Italy?")
        second = await line.respond()
        assert "Rome" in second.output[0].content[0].transcript
        assert second.usage.input_token_details.cached_tokens >= first.usage.input_tokens > 0
        assert not line.all("conversation.item.deleted"), "an unknown context size is not a full context"

        await line.update(audio={"input": {"turn_detection": {"type": "server_vad", "create_response": False}}})
        await line.add("Tell me a long story.")
        await line.connection.response.create(response={"max_output_tokens": 400, "ignore_eos": True})
        await line.until("response.output_audio_transcript.delta")
        assert llama_is_busy(llama_url)
        await line.speak(question())
        assert (await line.until("response.done")).response.status == "cancelled"
        await eventually(lambda: not llama_is_busy(llama_url))
    assert_idle(llama_mesh)


def test_a_reply_is_what_llama_cpp_gives_directly(llama_mesh, llama_url):
    request = {"model": "any", "messages": [{"role": "user", "content": "Count to ten."}], "temperature": 0}
    direct = openai.OpenAI(base_url=f"{llama_url}/v1", api_key=KEY).chat.completions.create(**request, max_tokens=6)
    ours = api_of(llama_mesh).chat.completions.create(**request, max_tokens=6)
    assert ours.choices[0].message.content == direct.choices[0].message.content
    assert (ours.choices[0].finish_reason, ours.usage.total_tokens) == ("length", direct.usage.total_tokens)
    with Client(llama_mesh.grpc_address) as client:
        reply = client.upload([QUESTION.read_bytes()], temperature=0, max_tokens=12)
    assert reply.heard == ["What is the capital of France?"] and "Paris" in reply.text and reply.audio


async def test_a_conversation_that_outgrows_llama_cpps_context_forgets_its_oldest_turns(llama_mesh):
    async with call(llama_mesh, output_modalities=["text"], max_output_tokens=2) as line:
        first = await line.add("word " * 600)
        await line.add("Hello.")
        assert (await line.respond()).output[0].content[0].text
        assert (await line.until("conversation.item.deleted")).item_id == first


@pytest.fixture(scope="module")
def upstream():
    with serve_upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def mock_mesh(upstream):
    options = {"only": "text,speech", "dtype": "float32", "stream_window": 2}
    with launch(thinker_url=upstream.url, thinker="big", thinker_key=KEY, **options) as mesh:
        yield mesh


@pytest.fixture
def mesh(mock_mesh, upstream):
    upstream.bodies.clear()
    yield mock_mesh
    wait_until_ready(mock_mesh)
    assert_idle(mock_mesh)
    wait_for(lambda: not upstream.num_open)


def until_audio(stream):
    events = []
    while not (events and events[-1].audio):
        events.append(next(stream))
    return events


@pytest.mark.parametrize("stage", ["talker", "vocoder"])
def test_speech_starts_before_the_text_ends_and_resumes_without_asking_again(mesh, client, upstream, stage):
    go_on = threading.Event()
    upstream.response_steps = [delta(content=OPENING), go_on, *saying(REST)]
    before = metric(mesh, "voxmesh_resumes_total")
    events = until_audio(stream := client.chat("Hi", seed=1))
    process_of(mesh, stage).kill()
    go_on.set()
    events += stream
    assert (text_of(events), len(upstream.bodies)) == (OPENING + REST, 1)
    assert_same_audio(audio_of(events), audio_of(client.speak(OPENING + REST, seed=1)))
    assert metric(mesh, "voxmesh_resumes_total") > before


@pytest.mark.parametrize("text_only", [False, True])
def test_losing_the_thinker_in_mid_reply_is_an_error_and_never_a_splice(mesh, client, upstream, text_only):
    upstream.response_steps = [delta(content=OPENING), threading.Event()]
    stream = client.chat("Hi", text_only=text_only)
    assert next(stream).text == OPENING
    upstream.response_steps = saying("Quite another answer. " * 9)
    process_of(mesh, "thinker").kill()
    with pytest.raises(Unavailable, match="cannot resume"):
        assert not text_of(stream)
    assert len(upstream.bodies) == 1 and "seed" not in upstream.bodies[0]


def test_losing_the_thinker_before_its_first_word_asks_again(mesh, client, upstream):
    def script(_):
        if len(upstream.bodies) > 1:
            return saying("Second try.")
        process_of(mesh, "thinker").kill()
        return [threading.Event()]

    upstream.response_steps = script
    assert text_of(client.chat("Hi")) == "Second try."


def test_reasoning_and_malformed_calls_are_not_spoken(client, upstream):
    broken = delta(tool_calls=[{"index": 0, "function": {"name": "weather", "arguments": "{oops"}}])
    upstream.response_steps = [
        delta(reasoning_content="Let me see."),
        delta(content="<think>Hm.</think>Sure."),
        broken,
        *ending(),
    ]
    events = list(client.chat("Hi", seed=1, tools=[{"name": "weather"}]))
    assert text_of(events).startswith("Sure.<tool_call>")
    assert_same_audio(audio_of(events), audio_of(client.speak("Sure.", seed=1)))


def test_channels_and_calls_that_the_server_leaves_in_the_text_are_not_spoken(client, upstream):
    answer = 'Sure. {"name": "weather", "parameters": {"city": "Oslo"}}'
    upstream.response_steps = saying(*REASONING_FORMS["gpt-oss"][2].format(reasoning="Let me see.", answer=answer))
    events = list(client.chat("Hi", seed=1))
    assert (text_of(events), "".join(event.reasoning for event in events)) == (answer, "Let me see.")
    assert_same_audio(audio_of(events), audio_of(client.speak("Sure.", seed=1)))


async def test_the_reasoning_effort_and_the_user_go_on_from_each_api(mesh, upstream):
    upstream.response_steps = saying("Fine.")
    api = api_of(mesh)
    api.chat.completions.create(
        model="", messages=[{"role": "user", "content": "Hi"}], reasoning_effort="none", user="a"
    )
    api.responses.create(model="", input="Hi", reasoning={"effort": "low", "summary": "auto"}, user="b")
    async with call(mesh, output_modalities=["text"], reasoning={"effort": "high"}) as line:
        await line.add("Hi")
        await line.respond()
    sent = [(body["reasoning_effort"], body.get("user")) for body in upstream.bodies]
    assert sent == [("none", "a"), ("low", "b"), ("high", None)]


@pytest.mark.parametrize(("status", "ours"), [(429, 429), (503, 502)])
def test_retry_after_comes_back_in_http_and_grpc(mesh, client, upstream, status, ours):
    upstream.response_steps = [(status, {"error": "later"}, {"Retry-After": "17"})]
    create = api_of(mesh).with_options(max_retries=0).chat.completions.create
    for options in ({}, {"stream": True, "modalities": ["text", "audio"]}):
        with pytest.raises(openai.APIStatusError) as refusal:
            create(model="", messages=[{"role": "user", "content": "Hi"}], **options)
        assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (ours, "17")
    with pytest.raises(MeshError) as error:
        list(client.chat("Hi"))
    assert error.value.retry_after_seconds == 17


def test_a_tools_answer_reaches_the_server_with_the_id_of_its_call(mesh, upstream):
    made = {"index": 0, "id": "call_7", "function": {"name": "weather", "arguments": "{}"}}
    upstream.response_steps = [delta(tool_calls=[made]), *ending("tool_calls")]
    request = {"model": "", "tools": [TOOL], "modalities": ["text", "audio"]}
    messages = [{"role": "user", "content": "Weather?"}]
    [choice] = api_of(mesh).chat.completions.create(messages=messages, **request).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].id) == ("tool_calls", "call_7")
    messages += [choice.message, {"role": "tool", "tool_call_id": "call_7", "content": "Snow."}]
    api_of(mesh).chat.completions.create(messages=messages, **request)
    assert upstream.bodies[1]["messages"][2] == messages[2]


def test_a_refused_key_is_a_502_and_the_thinker_shows_no_key_and_holds_no_torch(mesh, upstream):
    upstream.response_steps = [(401, {"error": {"message": KEY}})]
    status, body = fetch(mesh, "POST", "/v1/chat/completions", '{"messages": [{"role": "user", "content": "Hi"}]}')
    state = fetch(mesh, "GET", "/v1/status")[1]
    assert status == 502 and KEY not in json.dumps([body, state])
    assert state["stages"][0]["gauges"]["upstream_failures_in_a_row"] >= 1
    assert state["stages"][0]["model"].startswith("big at ") and not state["stages"][0]["capabilities"]["replayable"]
    assert "libtorch" not in libraries_of(process_of(mesh, "thinker").pid)
    assert "libtorch" in libraries_of(process_of(mesh, "talker").pid)
