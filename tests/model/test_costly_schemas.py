"""Schemas with huge bounds, and those that crash llguidance or make it run away, on random weights."""

import asyncio
import json
import random

import jsonschema
import numpy as np
import psutil
import pytest

from helpers import FLOAT32, chain, prompt, wait_for
from schemas import random_schema
from templates import TEMPLATES, tokenizer_with
from tiny_thinkers import write_thinker
from voxmesh.chat.constraint import Constraint
from voxmesh.chat.grammar import Grammar
from voxmesh.chat.reasoning import Reasoning
from voxmesh.chat.schema_bounds import SchemaBounds, TokenCapacity
from voxmesh.client import make_options
from voxmesh.core.settings import Settings
from voxmesh.errors import InvalidInput, TooLarge
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.stages.thinker.worker import ThinkerWorker

CONTEXT_TOKENS = 2048
DIGITS = {"type": "array", "items": {"enum": [1, 2]}}


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def as_format(schema):
    return {"json_format": {"schema": json.dumps(schema)}}


def as_tool(schema, strict):
    tools = [{"name": "f", "parameters": json.dumps(schema), "strict": strict}]
    return {"tools": tools, "tool_required": True, "single_tool_call": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    write_thinker(folder, "qwen3", tokenizer_with(TEMPLATES["XML"]), max_position_embeddings=CONTEXT_TOKENS)
    return load_chat_model(str(folder), FLOAT32, 4 * CONTEXT_TOKENS)


def stage_of(model):
    return chain(ThinkerWorker(model, Settings()))


async def think(stage, **options):
    chunks, finish = await stage.run([prompt("Hi")], make_options(**{"max_tokens": 90, **options}))
    return "".join(chunk.tool_call.arguments if chunk.tool_call else chunk.text for chunk in chunks), finish


def constraint_for(model, **options):
    vocabulary = model.token_vocabulary
    bounds = SchemaBounds(vocabulary.capacity, 60, CONTEXT_TOKENS)
    return Constraint(vocabulary, Grammar(make_options(**options), model.template, Reasoning.NONE, bounds))


async def test_huge_maximums_work_and_small_ones_beside_them_hold(model):
    schema = holding(
        many=DIGITS | {"maxItems": 2**31 - 1},
        few=DIGITS | {"minItems": 2, "maxItems": 2},
        text={"type": "string", "pattern": "^[ab]$", "maxLength": 2**63 - 1},
        long={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        double={"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        maxItems={"const": {"maxItems": 2**31 - 1}},
    ) | {"maxProperties": 2**63 - 1}
    ending = {model.template.encode_text(text)[0]: 50 for text in ("]", ",")}
    async with stage_of(model) as stage:
        for options in (as_format(schema), as_tool(schema, strict=True), as_tool(schema, strict=False)):
            text, _ = await think(stage, **options, max_tokens=200, logit_bias=ending)
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("items_per_token", [1, 3])
@pytest.mark.parametrize("maximum", [5, 1024, 1025, 10_000, 10_001, 65_535, 2**31 - 1])
@pytest.mark.parametrize("max_tokens", [1024, 100_000])
def test_a_maximum_is_dropped_only_where_the_reply_cannot_pass_it(items_per_token, maximum, max_tokens):
    bounds = SchemaBounds(TokenCapacity(80, items_per_token), max_tokens, 200_000)
    if bounds.apply({"maxItems": maximum}):
        assert maximum <= 10_000 and bounds.max_tokens == max_tokens
    else:
        assert bounds.max_tokens == min(max_tokens, (maximum - 1) // items_per_token)


async def test_a_costly_schema_fails_alone_and_names_the_limit(model):
    endless = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    cases = [
        (as_tool(holding(a=DIGITS | {"minItems": 10**9}), strict=False), "minItems is over the limit of"),
        (as_format({"type": "string", "minLength": 10**9}), "minLength is over the limit of"),
        (as_format({"type": "object", "minProperties": 10**9}), "minProperties is over the limit of"),
        (as_format({"type": "integer", "minimum": 10**30}), "minimum allows no number within the limit"),
        (as_format(endless), "within the limits: 96 MiB"),
        (as_format(holding(first={"type": "boolean"}, later=endless)), "limits: 96 MiB|too complex"),
    ]
    async with stage_of(model) as stage:
        neighbour = as_format(DIGITS | {"minItems": 20, "maxItems": 20})
        solo, _ = await think(stage, **neighbour)
        for options, message in cases:
            refusal, (text, _) = await asyncio.gather(
                think(stage, **options), think(stage, **neighbour), return_exceptions=True
            )
            assert text == solo
            with pytest.raises(InvalidInput, match=message):
                raise refusal
        await stage.idle()


async def test_references_too_deep_for_the_stack_and_too_many_copies_of_them_are_refused(model):
    chained = {"$defs": {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {}}}
    with pytest.raises(InvalidInput, match="nest no deeper than the stack"):
        await constraint_for(model, **as_format(chained | {"$ref": "#/$defs/d0"})).compiled()
    with pytest.raises(TooLarge, match=r"grammar .* over the limit"):
        constraint_for(model, **as_tool(chained | holding(**{f"p{n}": DIGITS for n in range(1000)}), strict=True))


async def test_a_tool_that_is_not_strict_and_cannot_be_compiled_still_gets_values_of_its_types(model):
    schema = holding(a={"type": "boolean", "$ref": "#/$defs/absent"}, b={"type": "integer", "const": 4})
    async with stage_of(model) as stage:
        text, _ = await think(stage, **as_tool(schema, strict=False))
    assert json.loads(text) in ({"a": True, "b": 4}, {"a": False, "b": 4})


async def test_a_matcher_ends_with_its_request_and_a_dead_server_is_replaced(model):
    before = set(psutil.Process().children())
    model.__dict__.pop("token_vocabulary", None)
    async with stage_of(model) as stage:
        first, _ = await think(stage, **as_format(DIGITS))
        [server] = set(psutil.Process().children()) - before
        wait_for(lambda: not server.children())
        server.kill()
        wait_for(lambda: server.status() == psutil.STATUS_ZOMBIE)
        assert (await think(stage, **as_format(DIGITS)))[0] == first


async def random_reply(model, schema, rng):
    """Return the text of a random walk through the masks, or None if it does not end within 60 tokens."""
    constraint = constraint_for(model, **as_format(schema))
    await constraint.compiled()
    endings = [*model.token_vocabulary.eos_tokens, *(model.template.encode_text(text)[0] for text in '"]}')]
    tokens = []
    while len(tokens) < 60:
        constraint.advance(tokens[-1:], [])
        [forbidden] = constraint.forbidden()
        allowed = [token for token in endings if not forbidden[token] and rng.random() < 0.5]
        token = int(rng.choice(allowed or np.flatnonzero(~forbidden)))
        if token in model.eos_tokens:
            return model.template.decode(tokens)
        tokens.append(token)
    return None


async def test_a_random_schema_is_refused_or_holds(model):
    num_valid = 0
    for seed in range(120):
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            text = await random_reply(model, schema, rng)
        except InvalidInput:
            continue
        if text is not None:
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            num_valid += 1
    assert num_valid > 20
