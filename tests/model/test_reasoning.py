"""Each model's reasoning in our own thinker: never spoken, and never the cause of an empty reply."""

import pytest

from helpers import FLOAT32, chain, prompt
from templates import REASONING_FORMS, tokenizer_with
from tiny_thinkers import write_thinker
from voxmesh.chat.reply import ReplyBuilder
from voxmesh.chat.token_limit import TokenLimit
from voxmesh.client import make_options
from voxmesh.core.settings import Settings
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh_services.gateway.routing.events import each

CONTEXT = 96
SCHEMA = {"schema": '{"enum": [[1], [2]]}'}


class Reasoner:
    def __init__(self, folder, template, special_tokens, reply):
        self.tokenizer = tokenizer_with(template)
        self.tokenizer.add_tokens(special_tokens, special_tokens=True)
        self.reply = reply
        self.opening = self.tokenizer.encode(reply.partition("{reasoning}")[0])
        write_thinker(folder, "qwen3", self.tokenizer, vocab_size=49_160, max_position_embeddings=CONTEXT)
        self.model = load_chat_model(str(folder), FLOAT32, 1024)

    def stage(self, **settings):
        return chain(ThinkerWorker(self.model, Settings(**settings)))


@pytest.fixture(scope="module", params=REASONING_FORMS)
def reasoner(request, tmp_path_factory):
    return Reasoner(tmp_path_factory.mktemp("reasoner"), *REASONING_FORMS[request.param])


def text_of_kind(chunks, kind):
    return "".join(chunk.text for chunk in chunks if chunk.kind == kind)


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


def test_only_the_answers_words_reach_either_kind_of_talker(reasoner):
    template = reasoner.model.template
    answer = 'One. <tool_call>{"name": "f"}</tool_call>Two {"a": 1}. {"name": "f", "parameters": {}}Three.'
    tokens = reasoner.tokenizer.encode(reasoner.reply.format(reasoning="Hm.", answer=answer) + "<|im_end|>")
    reply = ReplyBuilder(template, make_options(), [template.eos_token], TokenLimit.exactly(200))
    update = reply.extend(tokens)
    assert (update.reasoning, update.text, update.reason) == ("Hm.", answer, "stop")
    assert update.spoken_text == template.decode(update.spoken) == 'One. Two {"a": 1}. Three.'


def test_the_default_token_limit_counts_only_the_answer(reasoner):
    template = reasoner.model.template
    tokens = reasoner.tokenizer.encode(reasoner.reply.format(reasoning="so" + " so" * 2000, answer="go" + " go" * 2000))
    update = ReplyBuilder(template, make_options(), [], TokenLimit.of(0, 100_000)).extend(tokens)
    assert (len(update.reasoning.split()), len(update.text.split()), update.reason) == (2001, 1024, "length")
    update = ReplyBuilder(template, make_options(), [], TokenLimit.of(1500, 100_000)).extend(tokens)
    assert (update.text, update.reason) == ("", "length")


async def test_endless_reasoning_is_closed_at_the_same_token_when_plain_speculative_or_resumed(reasoner):
    bias = {reasoner.tokenizer.encode(" so")[0]: 100}  # It gives the n-gram drafter its matches too.
    options = make_options(forced_tokens=reasoner.opening, logit_bias=bias)
    async with reasoner.stage(speculate="off") as stage:
        chunks, finish = await stage.run([prompt("Hi")], options)
    usage = finish.usage
    assert set(text_of_kind(chunks, "reasoning").split()) == set(text_of_kind(chunks, "text").split()) == {"so"}
    assert usage.prompt_tokens + usage.completion_tokens == CONTEXT
    assert 10 < usage.completion_tokens - usage.reasoning_tokens < usage.reasoning_tokens
    async with reasoner.stage(speculate="ngram") as stage:
        drafted, finish = await stage.run([prompt("Hi")], options)
        assert tokens_of(drafted) == tokens_of(chunks) and finish.usage.accepted_prediction_tokens
        for length in (usage.reasoning_tokens - 9, usage.reasoning_tokens - 3, usage.reasoning_tokens):
            with stage.caller.open(stage.route, options, replay={"tokens": tokens_of(chunks)[:length]}) as call:
                resumed = [chunk async for _, chunk in call.exchange(each([prompt("Hi")]))]
            assert tokens_of(resumed) == tokens_of(chunks), length
        await stage.idle()


async def test_a_constrained_answer_comes_after_the_reasoning_or_without_any(reasoner):
    bias = {reasoner.tokenizer.encode(" so")[0]: 100}
    async with reasoner.stage() as stage:
        options = make_options(forced_tokens=reasoner.opening, logit_bias=bias, json_format=SCHEMA)
        reasoned, _ = await stage.run([prompt("Hi")], options)
        free, _ = await stage.run([prompt("Hi")], make_options(json_format=SCHEMA))
    assert set(text_of_kind(reasoned, "reasoning").split()) == {"so"}
    assert {text_of_kind(chunks, "text") for chunks in (reasoned, free)} <= {"[1]", "[2]"}
