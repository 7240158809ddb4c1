"""Tool calls and reasoning, through the whole mesh on real weights."""

import json

import pytest

from helpers import api_of, assert_idle, assert_same_audio, audio_of, launch, text_of
from realtime import call
from templates import smol_tokenizer
from voxmesh import Client
from voxmesh.media.formats import make_encoder

FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"name": "weather", "parameters": json.dumps(FUNCTION["parameters"])}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
EXAMPLES = ["Rome", "Lima", "Kyiv"]


@pytest.fixture
def mesh(exact_mesh):
    yield exact_mesh
    assert_idle(exact_mesh)


def test_a_call_is_not_spoken_and_does_not_wait_for_the_words_before_it(client):
    words = "Let me look that up for you, which will only take a moment. " * 4
    forced = smol_tokenizer().encode(words + CALL + "<|im_end|>")
    events = list(client.chat("Weather in Oslo?", tools=TOOLS, forced_tokens=forced, seed=1))
    [at] = (index for index, event in enumerate(events) if event.HasField("tool_call"))
    assert json.loads(events[at].tool_call.arguments) == {"city": "Oslo"} and events[-1].finish.reason == "tool_calls"
    assert "".join(event.text for event in events) == words and not len(audio_of(events[:at]))
    assert_same_audio(audio_of(events), audio_of(client.speak(words, seed=1)))


def test_chat_completions_call_a_tool_and_read_its_answer(mesh):
    messages = []
    for city in EXAMPLES:
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        messages.append({"role": "user", "content": f"Weather in {city}?"})
        messages.append({"role": "assistant", "tool_calls": [{"id": city, "type": "function", "function": function}]})
    messages.append({"role": "user", "content": "Weather in Oslo?"})
    request = {"model": "gpt-4o", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    request |= {"max_tokens": 60, "parallel_tool_calls": False}
    chat = api_of(mesh).chat.completions
    [whole] = chat.create(**request, modalities=["text", "audio"]).choices
    with chat.stream(**request, tool_choice={"type": "function", "function": {"name": "weather"}}) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        [made] = choice.message.tool_calls
        assert (made.function.name, json.loads(made.function.arguments)) == ("weather", {"city": "Oslo"})
        assert choice.finish_reason == "tool_calls" and not (choice.message.content or choice.message.audio)
    before = chat.create(**request | {"max_tokens": 1}).usage.prompt_tokens
    messages += [streamed.message, {"role": "tool", "tool_call_id": made.id, "content": "It is snowing."}]
    assert chat.create(**request | {"max_tokens": 1}).usage.prompt_tokens > before + 30


async def test_a_live_conversation_calls_a_tool_and_takes_its_answer(mesh):
    async with call(mesh, tools=[{"type": "function", **FUNCTION}], max_output_tokens=60) as line:
        create = line.connection.conversation.item.create
        for city in EXAMPLES:
            await line.add(f"Weather in {city}?")
            await create(item={"type": "function_call", "name": "weather", "arguments": json.dumps({"city": city})})
            await line.until("conversation.item.done")
        await line.add("Weather in Oslo?")
        first = await line.respond(tool_choice="required", parallel_tool_calls=False)
        [made], [done] = first.output, line.all("response.function_call_arguments.done")
        assert (made.type, made.call_id, json.loads(done.arguments)) == (
            "function_call",
            done.call_id,
            {"city": "Oslo"},
        )
        assert not line.audio() and first.status == "completed"
        await create(item={"type": "function_call_output", "call_id": made.call_id, "output": "It is snowing."})
        assert (await line.until("conversation.item.done")).previous_item_id == made.id
        assert (await line.respond(max_output_tokens=1)).usage.input_tokens > first.usage.total_tokens


def test_the_template_gets_the_id_of_the_call_that_a_tool_answers(mesh):
    def prompt_tokens(call_id):
        messages = [{"role": "user", "content": "Hi"}, {"role": "tool", "tool_call_id": call_id, "content": "Snow."}]
        request = {"model": "", "tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 1}
        return api_of(mesh).chat.completions.create(messages=messages, **request).usage.prompt_tokens

    assert prompt_tokens("1234567") == prompt_tokens("1") + 6


def test_reasoning_is_returned_and_never_spoken(client):
    words = "The answer is four."
    forced = smol_tokenizer().encode(f"<think>\nTwo and two.\n</think>\n\n{words}<|im_end|>")
    events = list(client.chat("Sum?", forced_tokens=forced, seed=1))
    assert ("".join(event.reasoning for event in events), text_of(events)) == ("Two and two.", words)
    assert_same_audio(audio_of(events), audio_of(client.speak(words, seed=1)))


def test_a_call_that_the_token_limit_cuts_off_is_reported_and_not_shown(mesh):
    request = {"model": "", "messages": [{"role": "user", "content": "Weather in Oslo?"}], "tool_choice": "required"}
    request |= {"tools": [{"type": "function", "function": FUNCTION}], "max_tokens": 12}
    [choice] = api_of(mesh).chat.completions.create(**request).choices
    assert (choice.finish_reason, choice.tool_call_cut_off) == ("length", True)
    assert not (choice.message.content or choice.message.tool_calls)


async def test_a_spoken_round_trip_with_a_thinker_whose_template_has_no_tools():
    """The model is led by nothing but the tool's description."""
    parameters = FUNCTION["parameters"] | {"required": ["city"]}
    tool = {"type": "function", "name": "get_weather", "description": "Get the current weather in a city."}
    with launch(thinker="HuggingFaceTB/SmolLM2-360M-Instruct") as mesh, Client(mesh.grpc_address) as client:
        asked = b"".join(event.audio for event in client.speak("What is the weather in Paris?", seed=1))
        async with call(mesh, tools=[tool | {"parameters": parameters}]) as line:
            await line.speak(bytes(14_400) + asked + bytes(48_000))
            [made] = (await line.until("response.done")).response.output
            assert (made.name, json.loads(made.arguments), line.audio()) == ("get_weather", {"city": "Paris"}, b"")
            output = {"type": "function_call_output", "call_id": made.call_id, "output": "It is snowing in Paris."}
            await line.connection.conversation.item.create(item=output)
            [answer] = (await line.respond()).output
            assert "snow" in answer.content[0].transcript
        assert "snow" in client.transcribe(make_encoder("wav", 24000).encode(line.audio(), last=True)).text
        assert_idle(mesh)
