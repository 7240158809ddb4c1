"""No reasoning and no tool call is spoken, however the text arrives."""

import json

import pytest

from voxmesh.chat.reasoning import ReasoningReader
from voxmesh.chat.speech_filter import SpeechFilter
from voxmesh.chat.tools import ToolCallReader
from voxmesh.v1.types_pb2 import Tool

SIZES = (1, 2, 3, 7, 1000)
ANALYSIS = "<|channel|>analysis<|message|>Hm, 1 < 2.<|end|><|start|>assistant"
ARGUMENTS = json.dumps({"city": 'a"}</tool_call>\\'})


def pieces(text, size):
    return [(text[at : at + size], False) for at in range(0, len(text), size)] + [("", True)]


def read(text, size):
    reader = ReasoningReader()
    return tuple(map("".join, zip(*(reader.push(*piece) for piece in pieces(text, size)), strict=True)))


def spoken(text, size):
    speech = SpeechFilter([Tool(name="weather")])
    return "".join(speech.push(*piece) for piece in pieces(text, size))


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes."),
        ("<|channel>thought\n<channel|>Yes.", "", "Yes."),
        ("<|channel>thought\nHm", "Hm", ""),
        ("[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        (f"{ANALYSIS}<|channel|>final<|message|>Yes.<|return|>", "Hm, 1 < 2.", "Yes."),
        ("<|start|>assistant<|channel|>final <|constrain|>json<|message|>\n [1]", "", "[1]"),
        (f"{ANALYSIS}<|channel|>fin", "Hm, 1 < 2.", ""),
        (
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{ANALYSIS}<|channel|>final<|message|>Yes.",
            "Hm, 1 < 2.",
            "Wait.\n\nYes.",
        ),
        ("to be [THINK]", "", "to be [THINK]"),
        ("[", "", "["),
    ],
)
def test_each_models_reasoning_comes_apart_from_its_answer(text, reasoning, answer):
    assert {read(text, size) for size in SIZES} == {(reasoning, answer)}


@pytest.mark.parametrize(
    "header",
    [
        f"{ANALYSIS}<|channel|>commentary to=functions.weather<|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
    ],
)
@pytest.mark.parametrize("ending", ["", "<|call|>"])
def test_a_message_to_a_function_is_a_call(header, ending):
    for size in SIZES:
        _, answer = read(f"{header}<|message|>{ARGUMENTS}{ending}", size)
        outside, [call] = ToolCallReader().push(answer, True)
        assert (outside, spoken(answer, size), call.name, call.arguments) == ("", "", "weather", ARGUMENTS)


@pytest.mark.parametrize(
    "markup",
    [
        f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {oops}</tool_call>',
        '<tool_call>\n<function=saw>\n<parameter=length>\n5"\n</parameter>\n</function>\n</tool_call>',
        f"<function=weather>{ARGUMENTS}</function>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
        '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>',
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>',
        f'{{"name": "other", "parameters": {ARGUMENTS}}}',
        f'{{\n  "arguments": {ARGUMENTS},\n  "name": "other"\n}}',
        '{"type": "function", "function": {"name": "weather"}}',
        "<think>Second thoughts.</think>",
        "<|channel>thought\nSecond thoughts.<channel|>",
    ],
)
def test_a_call_or_later_reasoning_is_silent_whole_or_cut_off(markup):
    assert {spoken(f"Well. {markup} So.", size) for size in SIZES} == {"Well.  So."}
    assert {spoken(f"Well. {markup[:-1]}", size) for size in SIZES} == {"Well. "}


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "likes": "weather"} Yes.', "a < b, [c] and {d} or { \\", '{"open": "\\', "<thin", "{"]
)
def test_other_text_is_spoken_as_it_is(text):
    assert {spoken(text, size) for size in SIZES} == {text}
