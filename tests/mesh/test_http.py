"""The HTTP API, with the openai package as the client."""

import base64
import gzip
import io
import json
import socket
import time
import wave

import openai
import openapi_spec_validator
import pydantic
import pytest

from helpers import QUESTION, VOICES, api_of, assert_idle, fetch, launch, metric, process_of, wait_for
from voxmesh.core.settings import STAGES
from voxmesh.media.audio import decode_audio

HELLO = [{"role": "user", "content": "Say hello."}]


@pytest.fixture
def api(mesh):
    with api_of(mesh) as api:
        yield api


def test_text_streamed_and_whole(api):
    request = {"model": "cascade", "messages": HELLO, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    whole = api.chat.completions.create(**request)
    *chunks, last = api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert whole.usage.completion_tokens == last.usage.completion_tokens == 6


def test_several_choices_with_logprobs_streamed_and_whole(api):
    messages = [{"role": "user", "content": "Tell me a story about a lighthouse keeper and a storm."}]
    request = {"model": "", "messages": messages, "max_tokens": 6, "temperature": 2, "seed": 5, "n": 3}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = api.chat.completions.create(**request)
    chunks = list(api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.completion_tokens == chunks[-1].usage.completion_tokens == 18
    for index, choice in enumerate(whole.choices):
        parts = [chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == index]
        streamed = [entry.token for part in parts if part.logprobs for entry in part.logprobs.content]
        assert "".join(streamed) == "".join(part.delta.content or "" for part in parts)
        assert (len(streamed), parts[0].delta.role, parts[-1].finish_reason) == (6, "assistant", "length")
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
        assert all(entry.logprob <= entry.top_logprobs[0].logprob < 0 for entry in choice.logprobs.content)


def test_logprobs_leave_out_a_stop_string_and_the_end_token(api):
    for stop in (None, " of France"):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        [choice] = api.chat.completions.create(model="", messages=messages, logprobs=True, stop=stop).choices
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content != ""


class Capital(pydantic.BaseModel):
    country: str
    city: str


def test_the_default_thinker_answers_in_json(api):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    parsed = api.chat.completions.parse(model="", messages=messages, response_format=Capital).choices[0].message.parsed
    assert parsed.city == "Paris"
    loose = api.chat.completions.create(
        model="", messages=messages, response_format={"type": "json_object"}, max_tokens=30
    )
    assert isinstance(json.loads(loose.choices[0].message.content), dict)


def test_hints_nulls_and_echoed_keys_change_nothing(api):
    def reply(earlier, **hints):
        messages = [*HELLO, {"role": "assistant", "content": "Hello."} | earlier, *HELLO]
        answer = api.chat.completions.create(model="gpt-5", messages=messages, max_tokens=3, **hints)
        return answer.choices[0].message.content, answer.usage.prompt_tokens

    echoed = {"refusal": None, "annotations": [], "reasoning_content": "Hm.", "provider_specific_fields": {"a": 1}}
    hints = {"store": True, "service_tier": "flex", "verbosity": "low", "reasoning_effort": "minimal"}
    hints |= {"prediction": {"type": "content", "content": "Hi"}, "prompt_cache_retention": "24h"}
    hints |= dict.fromkeys(["n", "stop", "logit_bias", "logprobs", "top_logprobs", "tools", "response_format"])
    assert reply(echoed | {"function_call": None, "tool_calls": None}, **hints) == reply({})


def test_the_openapi_document_is_valid_and_has_the_requests_fields(mesh):
    document = fetch(mesh, "GET", "/openapi.json")[1]
    openapi_spec_validator.validate(document)
    assert all(operation["summary"] for path in document["paths"].values() for operation in path.values())
    for path, field in (("/v1/chat/completions", "logit_bias"), ("/v1/responses", "previous_response_id")):
        reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        assert field in document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]


def test_audio_in_and_out_streamed_and_whole(api):
    clip = {"data": base64.b64encode(QUESTION.read_bytes()).decode(), "format": "wav"}
    messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": clip}]}]
    request = {"model": "cascade", "messages": messages, "modalities": ["text", "audio"], "max_tokens": 8, "seed": 1}
    whole = api.chat.completions.create(**request, audio={"voice": VOICES[0], "format": "wav"}).choices[0].message.audio
    with api.chat.completions.stream(**request, audio={"voice": "alloy", "format": "pcm16"}, stop=".") as stream:
        streamed = stream.get_final_completion().choices[0].message.audio
    assert "Paris" in whole.transcript and whole.transcript.startswith(streamed.transcript)
    chunks = api.chat.completions.create(**request, audio={"voice": "alloy", "format": "pcm16"}, stream=True)
    deltas = [chunk.choices[0].delta.to_dict().get("audio", {}) for chunk in chunks]
    with wave.open(io.BytesIO(base64.b64decode(whole.data))) as file:
        assert (file.getframerate(), file.getnchannels()) == (24000, 1)
        assert 2 * file.getnframes() == sum(len(base64.b64decode(delta.get("data", ""))) for delta in deltas)


@pytest.mark.parametrize("name", ["wav", "mp3", "opus", "aac", "flac"])
def test_speech_formats(api, name):
    request = {"model": "tts-1", "voice": VOICES[0], "input": "Hello there, friend.", "extra_body": {"seed": 1}}
    pcm = api.audio.speech.create(**request, response_format="pcm").content
    file = api.audio.speech.create(**request, response_format=name).content
    assert 0 <= len(decode_audio(file, 24000)) - len(pcm) // 2 < 2400
    assert file.count(b"WAVEfmt ") == (name == "wav")


def test_speech_as_events_at_another_speed_and_for_a_telephone(api):
    request = {"model": "gpt-4o-mini-tts", "voice": {"id": VOICES[0]}, "input": "Hello there, my good friend."}
    request |= {"response_format": "pcm", "instructions": "Be cheerful.", "extra_body": {"seed": 1}}
    pcm = api.audio.speech.create(**request).content
    lines = api.audio.speech.create(**request, stream_format="sse").text.split("\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert sum(len(base64.b64decode(delta["audio"])) for delta in deltas) == len(pcm)
    assert len(deltas) > 1 and done["type"] == "speech.audio.done"
    assert 0.4 < len(api.audio.speech.create(**request, speed=2).content) / len(pcm) < 0.75
    request["extra_body"]["sample_rate"] = 8000
    assert abs(len(api.audio.speech.create(**request).content) - len(pcm) / 3) < 4
    with pytest.raises(openai.BadRequestError, match="speed must be from"):
        api.audio.speech.create(**request, speed=9)
    assert [voice["id"] for voice in api.get("/audio/voices", cast_to=object)["data"]] == VOICES


def test_an_earlier_spoken_reply_comes_back_by_its_id_or_whole(api):
    request = {"model": "gpt-audio", "modalities": ["text", "audio"], "audio": {"voice": "coral", "format": "pcm16"}}
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    with api.chat.completions.stream(**request, messages=turns, stop=[".", "!"]) as stream:
        reply = stream.get_final_completion().choices[0].message
    lengths = {
        api.chat.completions.create(
            model="gpt-4o", messages=[*turns, earlier, *HELLO], max_tokens=1
        ).usage.prompt_tokens
        for earlier in (
            {"role": "assistant", "audio": {"id": reply.audio.id}},
            {"role": "assistant", "content": reply.audio.transcript},
            reply,
        )
    }
    assert len(lengths) == 1


def test_models_health_and_status(mesh, api):
    assert [model.id for model in api.models.list()] == ["cascade"]
    assert fetch(mesh, "GET", "/healthz")[0] == fetch(mesh, "GET", "/readyz")[0] == 200
    stages = fetch(mesh, "GET", "/v1/status")[1]["stages"]
    assert [(s["stage"], s["pid"], s["serving"], s["active"]) for s in stages] == [
        (stage, process_of(mesh, stage).pid, True, 0) for stage in STAGES
    ]
    assert all({"address", "largest_batch"} <= stage.keys() for stage in stages)


def part(kind, **content):
    return {"messages": [{"role": "user", "content": [{"type": kind, kind: content}]}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [{"role": "user", "content": ""}]}, "blank"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "context"),
        (part("input_audio", data="!!", format="wav"), "base64"),
        (part("input_audio", data="AAAA", format="wav"), "cannot decode"),
        (part("image_url", url="file:///picture.png"), "data: URL"),
        ({"modalities": ["text", "audio"], "audio": {"voice": "nobody", "format": "pcm16"}}, "unknown voice"),
        ({"web_search_options": {}}, "web_search_options: this option is not supported"),
        ({"logit_bias": {"1": 101}}, "logit_bias must be"),
        ({"logit_bias": {"-1": 1}}, "logit_bias must be"),
        ({"frequency_penalty": 3}, "frequency_penalty must be"),
        ({"n": 17}, "n: "),
        ({"n": 2, "modalities": ["text", "audio"]}, "n must be 1"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "holds a json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "sting"}}}}, "sting"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}, *HELLO]}, "unknown or expired"),
        ({"max_tokens": 2**40}, "max_tokens"),
    ],
)
def test_bad_chat_input_gets_a_400_before_any_stream_opens(api, change, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.chat.completions.create(**{"model": "cascade", "messages": HELLO, "stream": True} | change)


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [(" ", 400, "blank"), ("a" * 100_001, 413, "limit")],
    ids=range(2),
)
def test_bad_speech_input(api, text, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        api.audio.speech.create(model="tts-1", voice="alloy", input=text)
    assert refusal.value.status_code == status


def test_malformed_requests_get_errors_in_openais_shape(mesh):
    chat = "/v1/chat/completions"
    for expected, request in [
        (400, ("POST", chat, b"{")),
        (400, ("POST", chat, b'{"messages": [{"role": "user", "content": "\\ud800"}]}')),
        (413, ("POST", chat, b"", {"Content-Length": str(2**30)})),
        (404, ("GET", "/nothing")),
        (405, ("GET", chat)),
    ]:
        status, body = fetch(mesh, *request)
        assert status == expected and body["error"]["message"]


def test_a_hang_up_cancels_streamed_and_whole_replies(mesh, api):
    request = {"model": "cascade", "messages": HELLO, "modalities": ["text", "audio"], "max_tokens": 8000}
    with api.chat.completions.create(**request, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        api.chat.completions.create(**request, timeout=1, extra_body={"ignore_eos": True})
    assert_idle(mesh)


def test_a_foreign_page_cannot_drive_a_local_mesh_even_under_a_name_that_points_here(mesh):
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}'
    for status, headers in [
        (200, {"Origin": mesh.http_url}),
        (403, {"Origin": "http://evil.example"}),
        (403, {"Origin": "http://evil.example:8000", "Host": "evil.example:8000"}),
    ]:
        assert fetch(mesh, "POST", "/v1/chat/completions", body, headers)[0] == status
    assert fetch(mesh, "GET", "/v1/status", None, {"Host": "evil.example:8000"})[0] == 403


def raw_post(mesh, path, headers, body):
    connection = socket.create_connection(("127.0.0.1", int(mesh.http_url.rpartition(":")[2])))
    head = "".join(f"{name}: {value}\r\n" for name, value in {"Content-Length": len(body), **headers}.items())
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: [::1]\r\n{head}\r\n".encode() + body)
    return connection


def test_a_hang_up_in_the_first_moments_of_a_whole_reply_still_cancels_it(mesh):
    body = json.dumps({"messages": HELLO, "max_tokens": 8000, "ignore_eos": True}).encode()

    def num_ended(code):
        return metric(mesh, "voxmesh_requests_total", stage="thinker", code=code)

    num_cancelled, num_completed = num_ended("CANCELLED"), num_ended("OK")
    # The hang-ups come later in each sweep, until some of them fall after the request has reached the thinker.
    for step_seconds in (0.0002, 0.002, 0.02, 0.2):
        for trial in range(50):
            with raw_post(mesh, "/v1/chat/completions", {}, body):
                time.sleep(trial % 10 * step_seconds)
            time.sleep(0.01)
        wait_for(lambda: metric(mesh, "voxmesh_active_requests") == 0)
        assert num_ended("OK") == num_completed, "a request ran to its end"
        if num_ended("CANCELLED") > num_cancelled:
            return
    pytest.fail("no request reached the thinker")


def test_broken_uploads_get_a_400_and_neither_they_nor_a_hang_up_log_a_traceback(capfd):
    chat, transcribe = "/v1/chat/completions", "/v1/audio/transcriptions"
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    named = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n'
    end = b"\r\nabc\r\n--b--\r\n"
    with launch(only="text", thinker_url="http://127.0.0.1:1") as mesh:
        for path, headers, body in [
            (chat, {"Content-Encoding": "gzip"}, b"this is not gzip"),
            (chat, {"Content-Encoding": "deflate"}, b"this is not deflate"),
            (chat, {"Content-Encoding": "gzip"}, gzip.compress(b"{}" * 999)[:20]),
            (transcribe, form | {"Content-Encoding": "gzip"}, named + end),
            (transcribe, {"Content-Type": "multipart/form-data"}, named + end),
            (transcribe, {"Content-Type": "application/x-www-form-urlencoded; charset=nope"}, b"a=1"),
            (transcribe, form, b"--b\r\nno colon here\r\n" + end),
            (transcribe, form, b"--b\r\nX: " + b"y" * 99999 + b"\r\n" + end),
            (transcribe, form, b"--b\r\nContent-Type: text/plain\r\n" + end),
            (transcribe, form, named + b"Content-Transfer-Encoding: nope\r\n" + end),
            (transcribe, form, named + b"Content-Transfer-Encoding: base64\r\n" + end),
            (transcribe, form, named + b"Content-Type: multipart/mixed; boundary=c\r\n" + end),
            (transcribe, form, named + b"\r\nno closing boundary"),
        ]:
            with raw_post(mesh, path, headers, body) as connection:
                assert connection.recv(12).endswith(b" 400"), (headers, body[:99])
        for path, headers in ((chat, {}), (transcribe, form)):
            for pause in (0, 0.001, 0.1):
                with raw_post(mesh, path, headers | {"Content-Length": 10**6}, named + b"\r\n" + bytes(9999)):
                    time.sleep(pause)
        assert fetch(mesh, "GET", "/readyz")[0] == 200
    assert "Traceback" not in capfd.readouterr().err


def test_a_small_compressed_body_cannot_cost_much(mesh):
    def post(path, body, content_type="application/json"):
        headers = {"Content-Encoding": "gzip", "Content-Type": content_type}
        status, reply = fetch(mesh, "POST", path, gzip.compress(body), headers)
        return status, json.dumps(reply)

    chat = "/v1/chat/completions"
    status, reply = post(chat, b'{"messages": [' + b"{}," * 10**6 + b"{}]}")
    assert status == 413 and "100,000 JSON values" in reply
    status, reply = post(chat, b'{"user": "' + b"a" * 2**24 + b'"}')
    assert status == 413 and "inflates past the limit" in reply
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(2**24) + b"\r\n--b--\r\n"
    status, reply = post("/v1/audio/transcriptions", form, "multipart/form-data; boundary=b")
    assert status == 413 and "inflates past the limit" in reply
    assert (
        post(chat, json.dumps({"messages": HELLO, "max_tokens": 1, "prompt_cache_key": "[{," * 10**6}).encode())[0]
        == 200
    )


def test_a_body_of_nearly_the_limit_is_served(mesh):
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "prompt_cache_key": "A" * (2**26 - 1000)}).encode()
    assert fetch(mesh, "POST", "/v1/chat/completions", body)[0] == 200


@pytest.mark.parametrize("name", ["a" * 5000, "a/" * 3000, "%00", "..%2Fhttp_api.py", ""], ids=range(5))
def test_a_path_that_is_no_file_of_the_playground_gets_a_404(mesh, name):
    assert fetch(mesh, "GET", f"/playground/{name}")[0] == 404
