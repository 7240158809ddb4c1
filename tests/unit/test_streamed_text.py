"""Whatever cuts streamed text gives the same result however the text arrives."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmesh.chat.reasoning import ReasoningReader
from voxmesh.chat.tools import BareCallReader, ToolCallReader
from voxmesh.reading.clauses import ClauseCutter
from voxmesh.reading.sentences import MAX_SENTENCE_CHARACTERS, SentenceCutter
from voxmesh.v1.types_pb2 import Tool

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
WORDS = ["Hi", "Dr.", "and", "3.5", ".", "?", ",", '"', " ", " ", "\n", "。", "你", "<", "x" * 600, "so " * 200]
MARKS = ["<think>", "</think>", "<thi", "<tool_call>", "</tool_call>", CALL]


@st.composite
def pieces(draw):
    text = "".join(draw(st.lists(st.sampled_from(WORDS + MARKS), max_size=20)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def cut(cutter, texts):
    return [part for text in texts for part in cutter.push(text)] + cutter.flush()


def read_reasoning(texts, opened=False):
    reader = ReasoningReader(opened)
    results = [*(reader.push(text) for text in texts), reader.push("", final=True)]
    return tuple(map("".join, zip(*results, strict=True)))


def read_calls(texts, reader=None):
    reader = reader or ToolCallReader()
    results = [*(reader.push(text, False) for text in texts), reader.push("", True)]
    return "".join(outside for outside, _ in results), [call for _, calls in results for call in calls]


@given(pieces())
def test_sentences_add_up_to_the_text(texts):
    sentences = cut(SentenceCutter(), texts)
    assert sentences == cut(SentenceCutter(), ["".join(texts)])
    assert "".join(sentences) == "".join(texts)
    assert all(0 < len(sentence) <= MAX_SENTENCE_CHARACTERS for sentence in sentences)


def test_a_sentence_ends_at_its_stop_and_not_at_an_abbreviation_or_a_decimal_point():
    text = 'Dr. Lee paid 3.5 euros. "Why?" 好。Next\nline'
    assert cut(SentenceCutter(), text) == ["Dr. Lee paid 3.5 euros. ", '"Why?" ', "好。", "Next\nline"]


@given(pieces())
def test_clauses_keep_every_character_that_is_spoken(texts):
    clauses = cut(ClauseCutter(), texts)
    assert clauses == cut(ClauseCutter(), ["".join(texts)])
    assert "".join("".join(clauses).split()) == "".join("".join(texts).split())


@given(st.sampled_from(["", "<think>", "\n<think>"]), pieces())
def test_only_a_block_that_opens_a_reply_is_reasoning(opening, texts):
    whole = opening + "".join(texts)
    inside, _, after = whole.lstrip().removeprefix("<think>").partition("</think>")
    expected = (inside.strip(), after.lstrip()) if whole.lstrip().startswith("<think>") else ("", whole)
    assert read_reasoning([*opening, *texts]) == expected
    if opening:
        assert read_reasoning(texts, opened=True) == expected


@given(st.lists(st.sampled_from([*MARKS, '"', "\\", "}", "\n", "你"])).map("".join), st.integers(1, 9))
def test_a_calls_arguments_may_hold_any_text(value, size):
    arguments = json.dumps({"city": value}, ensure_ascii=False)
    tagged = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'
    bare = f' {{"name": "weather", "parameters": {arguments}}}'
    for text, reader in ((tagged, ToolCallReader()), (bare, BareCallReader([Tool(name="weather")]))):
        outside, [call] = read_calls([text[at : at + size] for at in range(0, len(text), size)], reader)
        assert (outside, call.name, call.arguments) == ("", "weather", arguments)


@pytest.mark.parametrize("text", ['{"name": "Ada", "parameters": {}}', '{"name": "weather"}', "Hi {", '{"na'])
def test_json_that_calls_no_tool_is_text(text):
    assert read_calls(text, BareCallReader([Tool(name="weather")])) == (text, [])


@given(pieces())
def test_tool_calls_are_read_alike_and_never_left_in_the_text(texts):
    outside, calls = read_calls(texts)
    assert (outside, calls) == read_calls(["".join(texts)])
    assert CALL not in outside


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_calls_are_cut_out_of_text_however_it_arrives(size):
    text, reader = f"a < b. {CALL}\n<tool_call>broken</tool_call> End <tool", ToolCallReader()
    pieces = [reader.push(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
    good, broken = (call for _, calls in pieces for call in calls)
    assert "".join(outside for outside, _ in pieces) == "a < b. End <tool"
    assert (good.name, good.arguments, broken) == ("weather", '{"city": "Oslo"}', "<tool_call>broken</tool_call>")
