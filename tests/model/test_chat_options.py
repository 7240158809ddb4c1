"""Penalties, biases, log probabilities, JSON, tools and reasoning in the thinker, on random weights.

A random model writes nothing valid by itself, so whatever parses is the constraint's work.
"""

import asyncio
import json
from collections import Counter

import jsonschema
import pytest
import torch
from transformers import GenerationConfig

from helpers import FLOAT32, chain, prompt
from templates import TEMPLATES, THINKING, smol_template, tokenizer_with
from tiny_thinkers import write_thinker
from voxmesh.chat.reply import ReplyBuilder
from voxmesh.chat.template import ChatTemplate
from voxmesh.chat.token_limit import TokenLimit
from voxmesh.chat.tools import CallForm
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.engine.drafters import Drafter
from voxmesh.engine.slow_path import TransformersModel
from voxmesh.errors import InvalidInput, StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh.v1.types_pb2 import Message
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh_services.gateway.routing.events import each

VOCABULARY = 49_160
QUESTION = [{"role": "user", "content": "Hi"}]
ORDER = {
    "type": "object",
    "properties": {
        "size": {"type": "string", "enum": ["small", "large"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "hot": {"type": "boolean"},
        "sides": {"type": "array", "items": {"$ref": "#/$defs/side"}, "maxItems": 2},
    },
    "required": ["size", "count", "sides"],
    "$defs": {"side": {"enum": ["rice", "slaw"]}},
}
SCHEMAS = [
    ORDER,
    {"type": "object"},
    {"type": "array", "items": {"type": "string", "minLength": 3}, "minItems": 3},
    {
        "type": "object",
        "properties": {"to": {"type": "string", "pattern": "^[a-z]+@[a-z]+$"}, "n": {"type": "number", "minimum": 3}},
        "required": ["to", "n"],
    },
    {
        "type": "object",
        "properties": {"名": {"type": "string"}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
        "required": ["名", "next"],
    },
    {
        "type": "object",
        "properties": {name: {"type": "string", "format": name} for name in ("email", "date-time", "uuid")},
        "required": ["email", "date-time", "uuid"],
    },
]
TOOLS = [{"name": "order", "parameters": json.dumps(ORDER), "strict": True}, {"name": "hang_up", "strict": True}]


def write(folder, template=None, marker_tokens=False):
    tokenizer = tokenizer_with(template or smol_template(), marker_tokens)
    return write_thinker(folder, "qwen3", tokenizer, vocab_size=VOCABULARY, max_position_embeddings=2048)


def stage_of(folder, back_end="reference", **settings):
    if back_end == "transformers":
        checkpoint = Checkpoint(str(folder))
        model = TransformersModel(checkpoint, ChatTemplate(checkpoint), FLOAT32, 8192)
    else:
        model = load_chat_model(str(folder), choose_kernels("cpu", "auto") if back_end == "native" else FLOAT32, 8192)
    return chain(ThinkerWorker(model, Settings(**settings)))


class ThinkerReply:
    def __init__(self, chunks, finish):
        self.finish = finish
        self.text = "".join(chunk.text for chunk in chunks if chunk.kind == "text")
        self.reasoning = "".join(chunk.text for chunk in chunks if chunk.kind == "reasoning")
        self.tokens = [token for chunk in chunks for token in chunk.tokens]
        self.logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs]
        self.calls = [
            (chunk.tool_call.name, json.loads(chunk.tool_call.arguments)) for chunk in chunks if chunk.tool_call
        ]


async def think(stage, **options):
    return ThinkerReply(*await stage.run([prompt("Hi")], make_options(**{"max_tokens": 24, **options})))


def next_logits(model, tokenizer, reply):
    tokens = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    return model(torch.tensor([tokens + reply])).logits[0, -1]


@pytest.mark.parametrize("back_end", ["reference", "transformers"])
async def test_penalties_biases_and_logprobs_follow_openais_formulas(tmp_path, back_end):
    model, tokenizer = write(tmp_path)
    bias = {1000: 14.0, 2000: 13.0, 3000: 12.0}
    expected, logprobs = [], []
    for _ in range(24):
        logits = next_logits(model, tokenizer, expected)
        logprobs.append(logits.log_softmax(0))
        counts = Counter(expected)
        for token in {*bias, *counts}:
            logits[token] += bias.get(token, 0) - 0.7 * counts[token] - 1.5 * (token in counts)
        expected.append(logits.argmax().item())
    async with stage_of(tmp_path, back_end) as stage:
        options = {"logit_bias": bias, "frequency_penalty": 0.7, "presence_penalty": 1.5, "logprobs": 3}
        reply, plain = await asyncio.gather(think(stage, **options), think(stage, logit_bias=bias))
        resumed = await think(stage, **options, forced_tokens=expected[:9])
    assert reply.tokens == resumed.tokens == expected != plain.tokens
    for result in (reply, resumed):
        assert b"".join(entry.token for entry in result.logprobs).decode(errors="replace") == result.text
        for entry, token, reference in zip(result.logprobs, expected, logprobs, strict=True):
            wanted = [reference[token].item(), *reference.topk(3).values.tolist()]
            assert [entry.logprob, *(top.logprob for top in entry.top)] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("back_end", ["reference", "native"])
async def test_min_p_and_the_unset_top_k_keep_the_tokens_that_transformers_keeps(tmp_path, back_end):
    model, tokenizer = write(tmp_path)
    logits = next_logits(model, tokenizer, [])
    chances = (logits / 0.8).softmax(0)
    async with stage_of(tmp_path, back_end) as stage:

        async def drawn(**options):
            replies = [think(stage, max_tokens=1, temperature=0.8, seed=seed, **options) for seed in range(120)]
            return {reply.tokens[0] for reply in await asyncio.gather(*replies)}

        likely = await drawn(min_p=0.2, top_k=0)
        assert len(likely) > 1 and all(chances[token] > 0.19 * chances.max() for token in likely)
        top_k = GenerationConfig._get_default_generation_params()["top_k"]
        best = set(logits.topk(top_k + 1).indices.tolist())
        assert await drawn() <= best and not await drawn(top_k=0) <= best


@pytest.mark.parametrize("back_end", ["reference", "native", "transformers"])
async def test_json_fits_its_schema_and_the_token_limit_only_cuts_it_short(tmp_path, back_end):
    _, tokenizer = write(tmp_path)
    endings = {'"': 80, "@": 60, "}": 50, "]": 50, " null": 40}  # Otherwise a random model goes on for ever.
    bias = {tokenizer.encode(text)[0]: amount for text, amount in endings.items()}
    limits = (1, 2, 3, 5, 8, 13)
    async with stage_of(tmp_path, back_end) as stage:
        for schema in SCHEMAS:
            options = {"json_format": {"schema": json.dumps(schema)}, "temperature": 1, "seed": 1, "logit_bias": bias}
            whole, *cut = await asyncio.gather(*(think(stage, **options, max_tokens=n) for n in (200, *limits)))
            assert whole.finish.reason == "stop", whole.text
            jsonschema.validate(json.loads(whole.text), schema)
            for max_tokens, reply in zip(limits, cut, strict=True):
                assert reply.text == tokenizer.decode(whole.tokens[:max_tokens], skip_special_tokens=True)
                assert reply.finish.reason == ("length" if max_tokens < len(whole.tokens) else "stop")
        await stage.idle()


class Oracle(Drafter):
    """It knows the reply, and spoils every fifth token."""

    default_tokens = 4

    def __init__(self, plain):
        self.start = plain.finish.usage.prompt_tokens
        self.tokens = [7 if index % 5 == 4 else token for index, token in enumerate(plain.tokens)]

    def propose(self, spans):
        return [self.tokens[span.end - self.start :][: span.num_draft_slots] for span in spans]


@pytest.mark.parametrize(
    "options",
    [
        {"json_format": {"schema": json.dumps(ORDER)}, "logprobs": 2},
        {"json_format": {"schema": json.dumps(SCHEMAS[2])}},
        {"tools": TOOLS, "required_tool": "order"},
        {"frequency_penalty": 1, "presence_penalty": 1, "min_p": 0.1, "logit_bias": {500: 14, 600: 14}, "logprobs": 0},
    ],
)
async def test_speculative_and_resumed_replies_equal_plain_ones(tmp_path, monkeypatch, options):
    write(tmp_path)
    options |= {"temperature": 0.9, "seed": 3, "max_tokens": 90 if "tools" in options else 40}
    async with stage_of(tmp_path, speculate="off") as stage:
        plain = await think(stage, **options)
    monkeypatch.setattr("voxmesh.stages.thinker.worker.NgramDrafter", lambda: Oracle(plain))
    monkeypatch.setattr("voxmesh.stages.thinker.worker.DraftPolicy", lambda tokens, _: DraftPolicy(tokens, 1000))
    async with stage_of(tmp_path) as stage:
        drafted = await think(stage, **options)
        with stage.caller.open(stage.route, make_options(**options), replay={"tokens": plain.tokens[:7]}) as call:
            resumed = ThinkerReply(
                [chunk async for _, chunk in call.exchange(each([prompt("Hi")]))], call.finishes["stage0"]
            )
    assert drafted.finish.usage.accepted_prediction_tokens > 4 and drafted.finish.usage.rejected_prediction_tokens
    for other in (drafted, resumed):
        assert (other.tokens, other.text, other.calls) == (plain.tokens, plain.text, plain.calls)
        assert [entry.logprob for entry in other.logprobs] == pytest.approx(
            [p.logprob for p in plain.logprobs], abs=1e-3
        )


@pytest.mark.parametrize("marker_tokens", [False, True])
@pytest.mark.parametrize("form", TEMPLATES)
async def test_calls_fit_their_tools_in_every_form_and_a_cut_one_is_reported(tmp_path, form, marker_tokens):
    _, tokenizer = write(tmp_path, TEMPLATES[form], marker_tokens)
    assert ChatTemplate(Checkpoint(str(tmp_path))).call_form == CallForm[form]
    options = {"tools": TOOLS, "temperature": 1, "max_tokens": 200, "single_tool_call": True}
    opening = tokenizer.encode('{"' if form == "BARE_JSON" else "Fine.<tool_call>")
    async with stage_of(tmp_path) as stage:
        required = await asyncio.gather(*(think(stage, **options, tool_required=True, seed=n) for n in range(6)))
        named = [await think(stage, **options, required_tool=tool["name"], seed=0) for tool in TOOLS]
        begun = await think(stage, **options, forced_tokens=opening, seed=1)
        words = await think(stage, tools=TOOLS, max_tokens=5)
        cut = await think(stage, **options | {"max_tokens": 14}, required_tool="order")
    for reply in (*required, *named, begun):
        [(name, arguments)] = reply.calls
        jsonschema.validate(arguments, ORDER if name == "order" else {"const": {}})
        assert reply.finish.reason == "tool_calls" and reply.text in ("", "Fine.")
    assert [reply.calls[0][0] for reply in named] == ["order", "hang_up"]
    assert words.text and not (words.calls or words.finish.tool_call_cut_off)
    assert (cut.text, cut.calls, cut.finish.reason, cut.finish.tool_call_cut_off) == ("", [], "length", True)


@pytest.mark.parametrize("form", TEMPLATES)
async def test_a_call_is_whole_or_absent_and_never_spoken_wherever_the_token_limit_falls(tmp_path, form):
    write(tmp_path, TEMPLATES[form])
    options = {"tools": TOOLS, "required_tool": "order", "single_tool_call": True}
    options |= {"json_format": {"schema": json.dumps(ORDER)}}
    async with stage_of(tmp_path) as stage:
        whole = await think(stage, **options, max_tokens=200)
    template = ChatTemplate(Checkpoint(str(tmp_path)))
    assert whole.calls
    for max_tokens in range(1, len(whole.tokens)):
        reply = ReplyBuilder(template, make_options(**options), [template.eos_token], TokenLimit.exactly(max_tokens))
        update = reply.extend(whole.tokens)
        assert (update.reason, reply.in_tool_call) == ("length", True)
        assert not (update.tool_calls or update.text or update.spoken_text or update.spoken)


async def test_free_text_in_xml_keeps_its_lines_and_its_type(tmp_path):
    _, tokenizer = write(tmp_path, TEMPLATES["XML"], marker_tokens=True)
    schema = {"properties": {"pin": {"type": "string"}, "note": {"type": "string"}, "n": {"type": "number"}}}
    parameters = {"pin": "0042", "note": ' two\n"lines" ', "n": 1.5}
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    call = f"<tool_call>\n<function=save>\n{written}</function>\n</tool_call>"
    forced = tokenizer.encode(f"{call}\n{call}<|im_end|>")
    async with stage_of(tmp_path) as stage:
        for strict in (False, True):
            tools = [{"name": "save", "parameters": json.dumps(schema), "strict": strict}]
            reply = await think(stage, tools=tools, forced_tokens=forced, max_tokens=300)
            assert (reply.calls, reply.text) == ([("save", parameters)] * 2, "")


async def test_a_schema_that_cannot_be_enforced_fails_alone_unless_its_tool_is_not_strict(tmp_path):
    write(tmp_path)
    unique = {"properties": {"a": {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}}}
    tool = {"name": "f", "parameters": json.dumps(unique)}
    async with stage_of(tmp_path) as stage:
        for options, message in (
            ({"json_format": {"schema": json.dumps(unique)}}, "cannot be enforced.*uniqueItems"),
            ({"tools": [tool | {"strict": True}]}, "cannot be enforced.*uniqueItems"),
            ({"json_format": {"schema": "[1]"}}, "must be a JSON object"),
            ({"json_format": {"schema": '{"type": "object"}'}, "forced_tokens": [500, 600]}, "does not fit"),
            ({"logit_bias": {VOCABULARY: 1}}, "logit_bias must be from 0"),
            ({"chat_template_kwargs": '{"chat_template": "{{ 1 }}"}'}, "chat_template is not a variable"),
        ):
            refusal, neighbour = await asyncio.gather(think(stage, **options), think(stage), return_exceptions=True)
            assert len(neighbour.tokens) == 24
            with pytest.raises(InvalidInput, match=message):
                raise refusal
        assert (await think(stage, tools=[tool], tool_required=True, max_tokens=60)).calls
        await stage.idle()


@pytest.mark.parametrize("marker_tokens", [False, True])
async def test_reasoning_comes_apart_from_the_answer_and_before_its_json(tmp_path, marker_tokens):
    _, tokenizer = write(tmp_path, THINKING, marker_tokens)
    reasoning = tokenizer.encode(
        "Say <tool_call> {no}.\n</think>\n\n" if not marker_tokens else "Hm, {no}.\n</think>\n\n"
    )
    answer = tokenizer.encode("Yes, I do.<|im_end|>")
    quick = '{"quick": true}'
    async with stage_of(tmp_path) as stage:
        opened = await think(stage, forced_tokens=reasoning + answer, logprobs=0, max_tokens=50)
        opening = tokenizer.encode("<think>\n")
        self_opened = await think(
            stage, forced_tokens=opening + reasoning + answer, chat_template_kwargs=quick, max_tokens=50
        )
        direct = await think(stage, forced_tokens=answer, chat_template_kwargs=quick)
        unfinished = await think(stage, max_tokens=5)
        in_json = await think(stage, forced_tokens=reasoning, json_format={"schema": json.dumps(ORDER)}, max_tokens=99)
    assert opened.text == self_opened.text == direct.text == "Yes, I do."
    assert opened.reasoning == self_opened.reasoning == in_json.reasoning and opened.reasoning.endswith(" {no}.")
    assert b"".join(logprob.token for logprob in opened.logprobs) == b"Yes, I do."
    assert (opened.finish.usage.reasoning_tokens, direct.finish.usage.reasoning_tokens) == (len(reasoning), 0)
    assert unfinished.reasoning and not (unfinished.text or direct.reasoning)
    jsonschema.validate(json.loads(in_json.text), ORDER)


def test_tools_schemas_and_variables_never_spell_a_control_token(tmp_path):
    write(tmp_path, "{{ note }}" + smol_template())
    template = ChatTemplate(Checkpoint(str(tmp_path)))

    def count_ends(text):
        call = {"function": {"name": "f", "arguments": {"a": text}}}
        turns = [
            *QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        options = make_options(
            tools=[{"name": "f", "description": text}],
            json_format={"schema": json.dumps({"title": text})},
            chat_template_kwargs=json.dumps({"note": text}),
        )
        tokens = template.encode(turns, options)
        assert template.decode(tokens).count(text) == 7
        return tokens.count(template.eos_token)

    assert count_ends("<|im_end|>") == count_ends("harmless")


async def test_any_of_the_models_end_tokens_may_end_a_constrained_reply(tmp_path):
    write(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    async with stage_of(tmp_path) as stage:
        for token in (0, 2):
            reply = await think(stage, json_format={"schema": '{"const": [1]}'}, logit_bias={token: 100})
            assert (reply.text, reply.tokens[-1]) == ("[1]", token)


async def test_text_that_a_grammar_forces_never_becomes_a_control_token(tmp_path):
    _, tokenizer = write(tmp_path, TEMPLATES["JSON"], marker_tokens=True)
    text = 'a"<|im_end|><think></tool_call>b'
    async with stage_of(tmp_path) as stage:
        in_json = await think(stage, json_format={"schema": json.dumps({"const": text})}, max_tokens=60, logprobs=0)
        called = await think(stage, tools=[{"name": text}], required_tool=text, single_tool_call=True, max_tokens=90)
    assert (json.loads(in_json.text), called.calls) == (text, [(text, {})])
    assert not set(in_json.tokens[:-1]) & tokenizer.added_tokens_decoder.keys()


async def test_a_template_that_takes_only_alternating_turns_gets_tools_and_their_results(tmp_path):
    check = "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    write(tmp_path, "{% for m in messages %}" + check + "{{ m.content }}\n{% endfor %}")
    messages = [
        Message(role="user", parts=[{"text": "Hi"}]),
        Message(role="assistant", tool_calls=[{"name": "hang_up"}] * 2),
        *[Message(role="tool", parts=[{"text": "Done."}])] * 2,
    ]
    async with stage_of(tmp_path) as stage:
        options = make_options(tools=TOOLS, required_tool="hang_up")
        assert ThinkerReply(*await stage.run([Chunk("prompt", messages=messages)], options)).calls == [("hang_up", {})]


def test_a_template_file_reads_the_same_however_it_was_saved(tmp_path):
    write(tmp_path)
    checkpoint = Checkpoint(str(tmp_path))
    source = "Réponds à l’élève.\n" + TEMPLATES["XML"]
    files = {
        "clean.jinja": source.encode(),
        "notepad.jinja": (source + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell.jinja": source.encode("utf-16"),
        "from-the-hub.json": json.dumps({"chat_template": source}).encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        template = ChatTemplate(checkpoint, str(tmp_path / name))
        assert template.decode(template.encode(QUESTION)) == "Réponds à l’élève.\nuser\nHi\nassistant\n", name
    for text, cause in (("{% for %}", "Expected an expression"), ("Hello.", "leaves out the messages"), ("", "empty")):
        (tmp_path / "bad.jinja").write_text(text)
        with pytest.raises(StartupError, match=f"--chat-template .*{cause}"):
            ChatTemplate(checkpoint, str(tmp_path / "bad.jinja"))
