"""The thinker of --thinker-url as one stage, against a server that misbehaves."""

import asyncio
import threading
import time
from email.utils import formatdate

import jinja2
import pytest

from cluster import free_port
from helpers import chain, eventually, prompt, text_of
from histories import random_history, words_in
from templates import STRICT_TEMPLATES
from upstream import DONE, KEY, delta, ending, saying, serve_upstream
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.sampling import MIN_LOGPROB
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, Overloaded, Reason, TimedOut, UpstreamFailed
from voxmesh.models.remote.thinker import RemoteThinker
from voxmesh.v1.types_pb2 import Message

NEVER = threading.Event()
PASSED_ON = {"reasoning_effort": "none", "user": "caller-7"}
TOOLS = [{"name": "weather", "parameters": '{"type": "object"}'}, {"name": "time"}]


@pytest.fixture
def upstream():
    with serve_upstream() as upstream:
        yield upstream


def stage_of(url, **settings):
    return chain(RemoteThinker(Settings(**{"thinker_url": url, "thinker_key": KEY, **settings})))


async def ask(upstream, chunks=None, **options):
    async with stage_of(upstream.url, thinker="big") as stage:
        return await stage.run(chunks or [prompt("Hi")], make_options(**options))


def call_delta(index, arguments, name=None, id=None):
    return delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


async def test_only_the_options_that_were_set_pass_through_and_usage_comes_back(upstream):
    upstream.response_steps = [
        b": keep-alive\r\n\r\n",
        delta(role="assistant"),
        delta(content="Hé "),
        *saying("there."),
    ]
    chunks, finish = await ask(upstream, temperature=0, top_p=0.5, seed=4, max_tokens=9, stop="x", **PASSED_ON)
    assert text_of(chunks) == "Hé there."
    usage = finish.usage
    assert (finish.reason, usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == ("stop", 7, 5, 3)
    await ask(upstream)
    always = {"model": "big", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    always["stream_options"] = {"include_usage": True}
    assert upstream.bodies == [
        always | {"temperature": 0, "top_p": 0.5, "seed": 4, "max_tokens": 9, "stop": ["x"]} | PASSED_ON,
        always,
    ]
    assert upstream.keys == [f"Bearer {KEY}"] * 2


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions"])
async def test_the_url_may_be_typed_in_any_usual_way_and_the_model_left_unnamed(upstream, path):
    async with stage_of(upstream.url.removesuffix("/v1") + path) as stage:
        chunks, _ = await stage.run([prompt("Hi")])
    assert (text_of(chunks), upstream.bodies[0]["model"]) == ("Hello.", "listed-first")


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_reasoning_is_set_apart_in_each_of_its_forms_and_the_finish_reason_kept(upstream, reason):
    texts = ["<thi", "nk>Hm.</th", "ink>\n\nYes."]
    upstream.response_steps = [
        delta(reasoning_content="Hm."),
        delta(reasoning="Hm."),
        *(delta(content=t) for t in texts),
    ]
    upstream.response_steps += ending(reason)
    chunks, finish = await ask(upstream)
    reasoning, answer = (text_of(chunk for chunk in chunks if chunk.kind == kind) for kind in ("reasoning", "text"))
    assert (reasoning, answer, finish.reason) == ("Hm.Hm.Hm.", "Yes.", reason)


async def test_penalties_schemas_and_logprobs_pass_through(upstream):
    upstream.response_steps = saying("Hi")
    upstream.response_steps[0]["choices"][0]["logprobs"] = {
        "content": [{"token": "Hi", "logprob": -0.5, "bytes": None}]
    }
    same = {"min_p": 0.1, "frequency_penalty": 1, "presence_penalty": -1}
    options = {"logit_bias": {7: -3}, "logprobs": 2, "chat_template_kwargs": '{"a": 1}'}
    options |= {
        "json_format": {"schema": '{"type": "array"}', "strict": True},
        "tools": [{"name": "f", "strict": True}],
    }
    chunks, _ = await ask(upstream, **same, **options)
    assert [(entry.token, entry.logprob) for chunk in chunks for entry in chunk.logprobs] == [(b"Hi", -0.5)]
    [body] = upstream.bodies
    expected = same | {"logit_bias": {"7": -3}, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": 1}}
    assert {key: body[key] for key in expected} == expected and body["tools"][0]["function"]["strict"]
    assert body["response_format"]["json_schema"] == {"name": "reply", "schema": {"type": "array"}, "strict": True}


async def test_tools_calls_and_their_answers_pass_through(upstream):
    upstream.response_steps = [
        call_delta(0, '{"city":', "weather", "a"),
        call_delta(1, "", "time", "b"),
        call_delta(0, '"Oslo"}'),
        *ending("stop"),
    ]
    messages = [
        Message(role="assistant", tool_calls=[{"id": "z", "name": "time"}]),
        Message(role="tool", tool_call_id="z", parts=[{"text": "Noon"}]),
    ]
    chunks, finish = await ask(upstream, [Chunk("prompt", messages=messages)], tools=TOOLS, required_tool="weather")
    calls = [
        (chunk.tool_call.id, chunk.tool_call.name, chunk.tool_call.arguments) for chunk in chunks if chunk.tool_call
    ]
    assert (calls, finish.reason) == ([("a", "weather", '{"city":"Oslo"}'), ("b", "time", "{}")], "tool_calls")
    [body] = upstream.bodies
    assert [tool["function"]["name"] for tool in body["tools"]] == ["weather"] and body["tool_choice"] == "required"
    assert body["messages"][0]["tool_calls"][0]["id"] == body["messages"][1]["tool_call_id"] == "z"


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ("a result after each call", 400),
        ("system only first", 500),
        ("every rule", 422),
        ("alternation, and no tools", 400),
    ],
)
async def test_a_server_gets_every_word_of_any_history_in_an_order_that_it_takes(upstream, rules, status):
    template = jinja2.Template(STRICT_TEMPLATES[rules])

    def refuse(message):
        raise jinja2.TemplateError(message)

    def answer(body):
        try:
            template.render(messages=body["messages"], raise_exception=refuse)
        except jinja2.TemplateError as error:
            return [(status, {"error": {"message": str(error)}})]
        return saying("Fine.")

    upstream.response_steps = answer
    async with stage_of(upstream.url, thinker="big") as stage:
        for seed in range(30):
            messages = random_history(seed)
            chunks, _ = await stage.run([Chunk("prompt", messages=messages)])
            assert text_of(chunks) == "Fine." and words_in(upstream.bodies[-1]) == words_in(messages)
    assert (len(upstream.bodies) == 30) == (rules == "a result after each call")


async def test_retry_after_comes_back_in_seconds_and_the_server_is_not_asked_again(upstream):
    in_an_hour = formatdate(time.time() + 3600, usegmt=True)
    cases = {"17": 17, "0.2": 1, in_an_hour: pytest.approx(3600, abs=300), "9" * 30: 86_400, "-1": 0, "nan": 0, "x": 0}
    async with stage_of(upstream.url, thinker="big") as stage:
        for header, seconds in cases.items():
            upstream.response_steps = [(429, {"error": "slow down"}, {"Retry-After": header})]
            with pytest.raises(Overloaded) as refusal:
                await stage.run([prompt("Hi")])
            assert refusal.value.retry_after_seconds == seconds
    assert len(upstream.bodies) == len(cases)


async def test_a_call_that_the_token_limit_cuts_off_is_not_made(upstream):
    upstream.response_steps = [call_delta(0, '{"ci', "weather", "a"), *ending("length")]
    chunks, finish = await ask(upstream, tools=TOOLS)
    assert not any(chunk.tool_call or chunk.text for chunk in chunks) and finish.reason == "length"
    assert finish.tool_call_cut_off


async def test_a_server_that_renames_max_tokens_gets_its_own_name(upstream):
    refusal = 400, {"error": {"code": "unsupported_parameter", "param": "max_tokens"}}
    upstream.response_steps = lambda body: [refusal] if "max_tokens" in body else saying("Fine.")
    chunks, _ = await ask(upstream, max_tokens=3)
    assert (text_of(chunks), upstream.bodies[-1]["max_completion_tokens"]) == ("Fine.", 3)


@pytest.mark.parametrize(
    ("script", "kind", "message"),
    [
        ([(401, {"error": {"message": f"Wrong key {KEY[:9]}***"}})], UpstreamFailed, "401; set VOXMESH_THINKER_KEY"),
        ([(404, {"detail": "no such model"})], UpstreamFailed, "check --thinker-url and --thinker: no such model"),
        ([(429, {"error": {"message": "slow down"}})], Overloaded, "rate limit.*slow down"),
        ([(400, {"error": "top_k is unknown"})], InvalidInput, "refused the request: top_k is unknown"),
        ([(503, f"down for\n{KEY}")], UpstreamFailed, r"status 503: .*\[hidden\]"),
        ([(200, {"choices": []})], UpstreamFailed, "not a stream"),
        ([delta(content="A"), {"error": {"message": "boom"}}], UpstreamFailed, "boom"),
        ([delta(content="A"), b"data: {oops\n\n"], UpstreamFailed, "not a chat completion chunk"),
        ([delta(content="A"), "cut"], UpstreamFailed, "broke off"),
        ([delta(content="A")], UpstreamFailed, "broke off"),
        ([delta(content="A"), DONE], UpstreamFailed, "broke off"),
        ([delta(content="A"), *ending("abort")], UpstreamFailed, "finish reason 'abort'"),
        ([delta("error", content="A"), *ending()], UpstreamFailed, "finish reason 'error'"),
        (ending(f"tired of {KEY}"), UpstreamFailed, "finish reason 'tired of"),
        ([delta("stop"), {"usage": {"prompt_tokens": 2**31}}], UpstreamFailed, "not a chat completion chunk"),
        ([delta("stop"), {"usage": {"completion_tokens": -1}}], UpstreamFailed, "not a chat completion chunk"),
        ([delta("stop"), {"usage": {"prompt_tokens_details": {"cached_tokens": 1e30}}}], UpstreamFailed, "not a chat"),
        ([delta(content="\ud800")], UpstreamFailed, "not a chat completion chunk"),
        ([b"data: " + b"x" * 2**24], UpstreamFailed, "not a chat completion chunk"),
        ([{"choices": [{}] * 10**5}, *ending()], UpstreamFailed, "not a chat completion chunk"),
        ([(500, b"[" * 2**20)], UpstreamFailed, r"status 500: \[{500}$"),
        ([(500, b'{"error":' * 900 + b"1" + b"}" * 900)], UpstreamFailed, "status 500"),
        ([(500, b'{"error": "\\ud800\xff"}')], UpstreamFailed, "status 500"),
        ([(500, {"error": {"code": [], "type": {}, "message": 10**400}})], UpstreamFailed, "status 500"),
        ([(500, None)], UpstreamFailed, "status 500"),
        (["keep alive"], TimedOut, "sent nothing for 1 s"),
        ([NEVER], TimedOut, "sent nothing for 1 s"),
        ([delta(content="A"), NEVER], TimedOut, "sent nothing for 1 s"),
    ],
)
async def test_each_fault_is_a_clear_error_without_the_key_and_the_stage_goes_on(
    upstream, caplog, script, kind, message
):
    async with stage_of(upstream.url, thinker_seconds=1 if kind is TimedOut else 60) as stage:
        upstream.response_steps = script
        with pytest.raises(kind, match=message) as failure:
            await stage.run([prompt("Hi")])
        assert KEY[:9] not in str(failure.value) + caplog.text
        gauges = stage.actors[0].worker.gauges
        num_failures = 0 if kind is InvalidInput else 1
        assert gauges() == {"upstream_failures": num_failures, "upstream_failures_in_a_row": num_failures}
        upstream.response_steps = saying("Fine.")
        assert text_of((await stage.run([prompt("Hi")]))[0]) == "Fine."
        assert gauges() == {"upstream_failures": num_failures, "upstream_failures_in_a_row": 0}
        await stage.idle()
        await eventually(lambda: not upstream.num_open)


@pytest.mark.parametrize(
    "error",
    [
        {"error": {"code": "context_length_exceeded", "message": "Too long."}},
        {"error": {"type": "exceed_context_size_error", "message": "Too long."}},
        {"object": "error", "message": "This model's maximum context length is 8 tokens."},
    ],
)
async def test_a_full_context_gets_its_typed_reason(upstream, error):
    upstream.response_steps = [(400, error)]
    with pytest.raises(InvalidInput) as refusal:
        await ask(upstream)
    assert refusal.value.reason == Reason.CONTEXT_FULL


@pytest.mark.parametrize("listed", [[], [{"id": "\ud800"}], [{"id": "x" * 2**23}]], ids=["none", "surrogate", "huge"])
async def test_a_list_of_models_that_cannot_be_used_is_an_error(upstream, listed):
    upstream.model_list = {"data": listed}
    async with stage_of(upstream.url) as stage:
        with pytest.raises(UpstreamFailed, match="lists no model"):
            await stage.run([prompt("Hi")])


async def test_logprobs_that_json_cannot_hold_are_clamped_and_another_name_for_stop_is_stop(upstream):
    upstream.response_steps = [delta(content="Hi"), *ending("eos_token")]
    entries = [{"token": "Hi", "logprob": float(value)} for value in ("nan", "-inf", "1e300")]
    upstream.response_steps[0]["choices"][0]["logprobs"] = {"content": [entries[0] | {"top_logprobs": entries}]}
    chunks, finish = await ask(upstream, logprobs=3)
    [chosen] = [entry for chunk in chunks for entry in chunk.logprobs]
    assert [entry.logprob for entry in (chosen, *chosen.top)] == [MIN_LOGPROB] * 3 + [0] and finish.reason == "stop"


async def test_a_server_that_is_down_is_named_without_the_secrets_in_its_url():
    async with stage_of(f"http://me:hush@127.0.0.1:{free_port()}/v1?key=hush", thinker_key="") as stage:
        with pytest.raises(UpstreamFailed, match=r"cannot connect to .* at http://127\.0\.0\.1") as failure:
            await stage.run([prompt("Hi")])
        assert "hush" not in str(failure.value) + stage.actors[0].worker.model_name


async def test_a_hang_up_closes_the_servers_request(upstream):
    upstream.response_steps = [delta(content="A"), NEVER]
    async with stage_of(upstream.url) as stage:
        reply = asyncio.create_task(stage.run([prompt("Hi")]))
        await eventually(lambda: upstream.num_open)
        reply.cancel()
        await eventually(lambda: not upstream.num_open, 20)
        await stage.idle()
