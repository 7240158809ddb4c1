"""The Responses API, with the openai package as the judge."""

import json
import threading

import openai
import pydantic
import pytest

from helpers import api_of, launch
from upstream import delta, ending, saying, serve_upstream

QUESTION = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOL = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}


@pytest.fixture
def api(mesh):
    with api_of(mesh) as api:
        yield api


def test_a_response_streamed_and_whole_is_the_reply_of_chat(api):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = api.chat.completions.create(model="", messages=messages, stop=None, max_tokens=40)
    request = {"model": "gpt-5", "instructions": "Be brief.", "input": QUESTION, "max_output_tokens": 40}
    request |= {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}, "top_logprobs": 1}
    whole = api.responses.create(**request)
    with api.responses.stream(**request) as stream:
        events = list(stream)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == whole.output_text == events[-1].response.output_text == chat.choices[0].message.content
    assert "".join(entry.token for entry in whole.output[0].content[0].logprobs) == text
    assert (whole.status, whole.usage.total_tokens) == ("completed", chat.usage.total_tokens)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type.removeprefix("response.") for event in events if "delta" not in event.type] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    short = api.responses.create(**request | {"max_output_tokens": 1})
    assert (short.status, short.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_conversation_goes_on_by_its_id_by_its_items_or_by_their_ids(api):
    def ask(**fields):
        return api.responses.create(model="", max_output_tokens=12, **fields)

    first = ask(input=QUESTION, instructions="These are not carried over.")
    question, follow_up = ({"role": "user", "content": text} for text in (QUESTION, "And of Italy?"))
    replies = [
        ask(input="And of Italy?", previous_response_id=first.id),
        ask(input=[question, *first.output, follow_up]),
        ask(input=[question, {"id": first.output[0].id}, follow_up], store=False),
    ]
    assert len({reply.usage.input_tokens for reply in replies}) == 1 and "Rome" in replies[0].output_text
    assert api.responses.retrieve(first.id) == first
    api.responses.delete(first.id)
    for gone in (first, replies[2]):
        with pytest.raises(openai.NotFoundError, match="unknown or expired"):
            ask(input="Hi", previous_response_id=gone.id)


def test_a_tool_is_called_and_its_output_is_read(api):
    request = {"model": "", "tools": [TOOL, TOOL | {"name": "time"}], "max_output_tokens": 60}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    with api.responses.stream(**request, input="Weather in Oslo?", tool_choice=choice) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, list(json.loads(call.arguments))) == ("weather", ["city"])
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing in Oslo."}
    by_id = api.responses.create(**request, input=[output], previous_response_id=first.id)
    whole = api.responses.create(**request, input=[{"role": "user", "content": "Weather in Oslo?"}, call, output])
    assert by_id.usage.input_tokens == whole.usage.input_tokens and "snow" in by_id.output_text


def test_on_a_websocket_the_last_response_goes_on_though_it_is_not_stored(api):
    def ask(**fields):
        connection.response.create(model="", max_output_tokens=12, store=False, **fields)
        return next(event for event in connection if event.type.endswith(("completed", "incomplete", "error")))

    with api.responses.connect() as connection:
        first = ask(input=QUESTION).response
        assert "must not be empty" in ask(input=[]).error.message
        assert "Rome" in ask(input="And of Italy?", previous_response_id=first.id).response.output_text
        assert ask(input="Hi", previous_response_id=first.id).status == 404


class Capital(pydantic.BaseModel):
    country: str
    city: str


def test_structured_output(api):
    assert api.responses.parse(model="", input=QUESTION, text_format=Capital).output_parsed.city == "Paris"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": []}, "must not be empty"),
        ({"input": "word " * 9000}, "context"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation: this option is not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "input_file"),
    ],
)
def test_what_cannot_be_done_gets_a_400_before_any_stream_opens(api, change, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.responses.create(**{"model": "", "input": "Hi", "stream": True} | change)


def test_reasoning_has_its_own_place_and_a_late_failure_raises():
    with serve_upstream() as upstream, launch(only="text", thinker_url=upstream.url) as mesh, api_of(mesh) as api:
        upstream.response_steps = [delta(reasoning_content="Hm."), *saying("Yes.")]
        with api.responses.stream(model="", input="Hi") as stream:
            thought, answer = stream.get_final_response().output
        assert (thought.content[0].text, answer.content[0].text) == ("Hm.", "Yes.")
        chat = {"model": "", "messages": [{"role": "user", "content": "Hi"}]}
        with api.chat.completions.stream(**chat) as stream:
            for completion in (stream.get_final_completion(), api.chat.completions.create(**chat)):
                message = completion.choices[0].message
                assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
        upstream.response_steps = ending()
        assert api.responses.create(model="", input=[thought, answer, *chat["messages"]]).output[0].type == "message"

        upstream.response_steps = [delta(content="A"), has_begun := threading.Event(), "cut"]
        events = api.responses.create(model="", input="Hi", stream=True)
        has_begun.set()
        with pytest.raises(openai.APIError, match="broke off"):
            list(events)
