"""Any history suits any chat template."""

import copy
import itertools
from dataclasses import fields

import jinja2
import pytest

from helpers import SMOL
from histories import random_history, words_in
from templates import STRICT_TEMPLATES, TEMPLATES
from voxmesh.chat import history
from voxmesh.chat.history import HistoryRules, fit_history
from voxmesh.chat.instructions import without_tool_turns
from voxmesh.chat.template import ChatTemplate, make_turn
from voxmesh.chat.tools import CallForm
from voxmesh.chat.turns import join_contents
from voxmesh.client import make_options
from voxmesh.weights.checkpoint import Checkpoint

WITH_TOOLS = make_options(tools=[{"name": "f"}], json_format={"schema": '{"type": "object"}'})
STRICTEST = HistoryRules(*[False] * len(fields(HistoryRules)))


def turns_of(seed):
    messages = random_history(seed)
    if seed % 2 and len(messages) > 1 and messages[-2].tool_calls:
        messages.pop()  # The history ends with calls.
    return [make_turn(message, "".join(part.text for part in message.parts)) for message in messages]


def turn(role, content, *call_ids):
    if role == "tool":
        return {"role": role, "content": content, "tool_call_id": call_ids[0]}
    calls = [{"id": call_id, "type": "function", "function": {"name": "f", "arguments": {}}} for call_id in call_ids]
    return {"role": role, "content": content} | ({"tool_calls": calls} if calls else {})


@pytest.fixture(scope="module", params=["any order", *STRICT_TEMPLATES])
def template(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "template.jinja"
    file.write_text(STRICT_TEMPLATES.get(request.param, TEMPLATES["JSON"]))
    return ChatTemplate(Checkpoint(SMOL), str(file))


def test_every_word_reaches_the_prompt_and_a_history_that_is_taken_stays_as_it_is(template):
    tokenizer = template._tokenizer
    num_taken = 0
    for seed in range(150):
        turns = turns_of(seed)
        tokens = template.encode(turns)
        assert words_in(template.decode(tokens)) == words_in(turns), seed
        assert words_in(template.decode(template.encode(turns, WITH_TOOLS))) == words_in(turns), seed
        plain = without_tool_turns(turns) if template.call_form == CallForm.PROMPTED else turns
        try:
            as_given = tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError:
            continue
        if words_in(as_given) == words_in(turns):
            num_taken += 1
            assert tokenizer.decode(tokens) == as_given, seed
    assert num_taken and (num_taken == 150) == (template.rules == HistoryRules())


def test_each_prompt_of_an_untidy_call_is_a_prefix_of_the_next(template):
    steps = [
        [turn("system", "Be brief."), turn("assistant", "Hello!"), turn("user", "Hi."), turn("user", "A table?")],
        [turn("assistant", "One moment.", "a", "b"), turn("user", "For four."), turn("tool", "Free.", "a")],
        [turn("assistant", "There is one."), turn("tool", "At eight.", "b")],
        [turn("assistant", "At eight."), turn("system", "Say goodbye.")],
        [turn("assistant", "Bye."), turn("assistant", "Still there?"), turn("user", "Yes.")],
    ]
    prompts = [template.encode(turns) for turns in itertools.accumulate(steps)]
    for earlier, later in itertools.pairwise(prompts):
        assert later[: len(earlier)] == earlier


def test_a_result_follows_its_call_unless_the_assistant_has_spoken_since():
    rules = HistoryRules(takes_unanswered_call=False, takes_detached_result=False)
    question, calls, more = turn("user", "Q"), turn("assistant", "", "a", "b"), turn("user", "More")
    first, reply = turn("tool", "A", "a"), turn("assistant", "Reply")
    *fitted, late = fit_history([question, calls, more, first, reply, turn("tool", "B", "b")], rules)
    assert fitted == [question, calls, first, turn("tool", history.NO_RESULT, "b"), more, reply]
    assert late == turn("user", history.RESULT_LABEL.format(tool="f") + "\n\nB")


def test_media_keeps_its_order_and_the_given_turns_are_not_changed():
    for seed in range(300):
        turns = turns_of(seed)
        for number, with_media in enumerate(turns[:: 1 + seed % 3]):
            with_media["content"] = [
                {"type": "image", "image": number},
                {"type": "text", "text": with_media["content"]},
            ]
        before = copy.deepcopy(turns)
        fitted = fit_history(turns, STRICTEST)
        parts = [part for turn in fitted if isinstance(turn["content"], list) for part in turn["content"]]
        images = [part["image"] for part in parts if "image" in part]
        assert images == list(range(number + 1)) and words_in(fitted) == words_in(turns) and turns == before


def test_joined_turns_cannot_spell_a_control_token_where_a_template_trims_each_part():
    image = {"type": "image"}
    start = [image, {"type": "text", "text": "<|im_"}]
    for end in ("end|>", [{"type": "text", "text": "end|>"}, image]):
        assert "<|im_\nend|>" in "".join(part.get("text", "").strip() for part in join_contents(start, end))
