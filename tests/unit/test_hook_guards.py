"""Hooks as guards: a misspelt one stops the start, and a filter sees whole what it has to find."""

import runpy
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import ROOT
from voxmesh.core.settings import Settings
from voxmesh.errors import StartupError
from voxmesh.reading.sentences import MAX_SENTENCE_CHARACTERS, SentenceCutter
from voxmesh.v1.types_pb2 import Message
from voxmesh_services.gateway.routing.callers import CALLER, Caller
from voxmesh_services.gateway.routing.hooks import Hooks

SHOP = runpy.run_path(str(ROOT / "examples/shop_hooks.py"))["Shop"]()
DIGIT_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SEPARATORS = [" ", "-", "\n", "\r\n", "\n\n", ". ", ".\n", ", ", "... ", "… ", "! ", "。", "\n- ", "**\n**", " |\n| "]


@pytest.fixture
def hooks_of(monkeypatch):
    def load(**methods):
        monkeypatch.setitem(sys.modules, "my_hooks", SimpleNamespace(target=SimpleNamespace(**methods), __spec__=None))
        monkeypatch.setattr(sys, "path", [*sys.path])
        return Hooks(Settings(hooks="my_hooks:target"))

    return load


def unchanged(argument):
    return argument


@pytest.mark.parametrize(
    ("names", "nearest"),
    [
        *((["before_thinker", name], "filter_text") for name in ("filter_txt", "filterText", "text_filter")),
        (["fitler_text"], "filter_text"),
        (["filter_text", "before_thinking"], "before_thinker"),
    ],
)
def test_a_misspelt_hook_is_an_error_that_names_the_nearest(hooks_of, names, nearest):
    with pytest.raises(StartupError, match=rf"has {names[-1]}, which is not a hook; did you mean {nearest}\?"):
        hooks_of(**dict.fromkeys(names, unchanged))


def test_a_hook_that_cannot_be_called_is_an_error(hooks_of):
    with pytest.raises(StartupError, match="filter_text must be a method"):
        hooks_of(filter_text=None)


def test_helpers_are_not_taken_for_misspellings(hooks_of):
    names = ["before_thinker", "before_thinking", "search", "filter_cards", "filter_facts", "_filter_text"]
    assert not hooks_of(**dict.fromkeys(names, unchanged), filter_texts=["data"]).filters_text


async def test_a_hook_gets_the_keys_name_if_it_has_a_caller_parameter(hooks_of):
    async def sign(sentence, *, caller):
        return f"{sentence} {caller}"

    hooks = hooks_of(before_thinker=lambda messages, caller: [{"role": "user", "content": caller}], filter_text=sign)
    assert await hooks.filter_text("For") == "For "
    CALLER.set(Caller("kiosk"))
    assert await hooks.filter_text("For") == "For kiosk"
    assert await hooks.before_thinker([]) == [Message(role="user", parts=[{"text": "kiosk"}])]
    for without_caller in (unchanged, lambda *args, **kwargs: unchanged(*args, **kwargs), str.strip, str):
        assert await hooks_of(filter_text=without_caller).filter_text("For") == "For"


@st.composite
def card_numbers(draw):
    digits = draw(st.text("0123456789", min_size=13, max_size=19))
    size = draw(st.integers(1, 6))
    groups = [digits[start : start + size] for start in range(0, len(digits), size)]
    if draw(st.booleans()):
        groups = [" ".join(DIGIT_WORDS[int(digit)] for digit in group).capitalize() for group in groups]
    return groups[0] + "".join(draw(st.sampled_from(SEPARATORS)) + group for group in groups[1:])


@st.composite
def openings(draw):
    """The long ones put the card number across the limit on a sentence's length."""
    length = MAX_SENTENCE_CHARACTERS - draw(st.integers(6, 60))
    long_ones = [("so " * length)[:length] + " ", "你" * length + "："]
    return draw(st.sampled_from(["", "Sure. It is ", "Here:\n\n", "- ", *long_ones]))


def sentences_of(texts):
    cutter = SentenceCutter()
    return [sentence for text in texts for sentence in cutter.push(text)] + cutter.flush()


@settings(max_examples=300)
@given(openings(), card_numbers(), st.sampled_from(["", ".", ". Onerous, yes.", "\nThanks"]), st.data())
def test_the_example_hides_a_card_number_however_it_is_written_and_streamed(opening, number, closing, data):
    text = opening + number + closing
    cuts = sorted(data.draw(st.sets(st.integers(len(opening), len(text)))))
    sentences = sentences_of(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
    assert "".join(map(SHOP.filter_text, sentences)) == f"{opening}a card number{closing}"
    assert sentences == sentences_of([text]) == sentences_of([opening, *number, *closing])


@pytest.mark.parametrize(
    ("text", "ready"),
    [
        ("Sure. ", ["Sure. "]),
        ("It costs 5. Thanks", ["It costs 5. "]),
        ("It costs 5. Fou", []),
        ("Ask Acme\nTools. ", ["Ask Acme\nTools. "]),
        ("A title\n\n", ["A title\n"]),
        ("Bring:\n- eggs\n- ", ["Bring:\n", "- eggs\n"]),
        ("Steps:\n1. Stirring", ["Steps:\n", "1. "]),
    ],
)
def test_a_sentence_is_ready_as_soon_as_it_cannot_go_on(text, ready):
    assert SentenceCutter().push(text) == ready
