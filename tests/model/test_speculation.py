"""Law 3: speculation changes no token and no sample. Random weights, unless a test says otherwise."""

import asyncio
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, MellumConfig
from transformers.modeling_layers import MtpModel

from helpers import (
    FLOAT32,
    SMOL,
    VOICES,
    api_of,
    assert_idle,
    assert_same_audio,
    chain,
    launch,
    prompt,
    samples_of,
    stage_status,
)
from tiny_omni import conversation, image, text, write_omni
from tiny_thinkers import write_mtp_head, write_thinker
from voxmesh import AsyncClient
from voxmesh.client import make_options
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings, load_settings
from voxmesh.engine.drafters import NgramDrafter
from voxmesh.errors import StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.registry.loading import load_worker
from voxmesh.scheduling.scheduler import Span, TokenSequence
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh_services.gateway.routing.events import each

QUOTE = "The old clock in the hall struck nine, and the cat woke up."
COPY = f"Repeat this sentence twice, changing the animal the second time: {QUOTE}"


def watched(worker):
    """Counts how the worker's verifications turn out."""
    outcomes, record = Counter(), worker.record

    def counting(job, row, result):
        if result and result.num_drafts:
            accepted = len(result.tokens) - 1
            outcomes["none" if accepted == 0 else "full" if accepted == result.num_drafts else "partial"] += 1
        record(job, row, result)

    worker.record = counting
    return outcomes


def load(stage, **settings):
    return load_worker(stage, Settings(dtype="float32", device="cpu", **settings))[0]


async def replies(workers, requests):
    """For each (chunks, options): the thinker's tokens and text, the samples, and the usage. Steps overlap."""
    async with chain(*workers, device="cpu:1") as stages:

        async def one(chunks, options):
            with stages.caller.open(stages.route, make_options(**options)) as call:
                output = [chunk async for _, chunk in call.exchange(each(chunks))]
            texts, audio = ([chunk for chunk in output if chunk.kind == kind] for kind in ("text", "audio"))
            [usage] = [finish.usage for finish in call.finishes.values() if finish.usage.prompt_tokens]
            words = ([token for chunk in texts for token in chunk.tokens], "".join(chunk.text for chunk in texts))
            return words, samples_of(audio) if audio else None, usage

        results = await asyncio.gather(*(one(*request) for request in requests))
        await stages.idle()
        return results


def assert_same(speculated, plain, outcomes):
    for (words, samples, usage), (plain_words, plain_samples, plain_usage) in zip(speculated, plain, strict=True):
        assert words == plain_words
        assert usage.accepted_prediction_tokens <= usage.completion_tokens == plain_usage.completion_tokens
        assert plain_usage.accepted_prediction_tokens == plain_usage.rejected_prediction_tokens == 0
        if plain_samples is not None:
            assert_same_audio(samples, plain_samples)
    assert outcomes.keys() == {"full", "partial", "none"}


async def test_the_cascade_says_the_same_on_real_weights():
    model, speech = (
        load_chat_model(SMOL, FLOAT32, 2048),
        [load(stage, voice=VOICES[:1]) for stage in ("talker", "vocoder")],
    )
    base = {"max_tokens": 40, "seed": 1}
    variants = [{}, {"temperature": 0.7}, {"temperature": 0.5, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 2}]
    variants += [{"stop": "struck"}, {"stop": "ll str"}, {"max_tokens": 9}]
    requests = [([prompt(COPY)], base | variant) for variant in variants]
    # The reply starts with words of the prompt, so the draft is the prompt's next token, which is forbidden.
    *quoted, follower = model.template.encode_text(" ordered a banana split")
    misleading = {"forced_tokens": quoted, "logit_bias": {follower: -100}, "max_tokens": 12}
    requests.append(([prompt("Ann ordered a banana split. What did she order?")], base | misleading))
    plain = await replies([ThinkerWorker(model, Settings(speculate="off")), *speech], requests)
    thinker = ThinkerWorker(model, Settings(speculate="ngram"))
    thinker._scheduler.draft_policy.fixed_cost_tokens = 128  # or the drafts would depend on how the requests overlap
    outcomes = watched(thinker)
    together = await replies([thinker, *speech], requests)
    # Whether a step that is launched ahead gets drafts depends on timing, so this run takes one step at a time.
    thinker.max_steps_in_flight = 1
    num_rejected = outcomes["none"]
    alone = await replies([thinker], requests[-1:])
    assert alone[0][0] == plain[-1][0] and outcomes["none"] > num_rejected
    assert_same(together, plain, outcomes)
    assert "hall" in plain[3][0][1] and "struck" not in plain[3][0][1]


async def test_qwen3_omni_says_the_same(tmp_path):
    folder = str(write_omni(tmp_path, "a", endless=True))
    encoder, talker, vocoder = (load(stage, model=folder) for stage in ("encoder", "talker", "vocoder"))
    _, messages = conversation(("user", text("what is"), part := image(40, 30), text("this " * 9)))
    chunks = [
        Chunk("prompt", messages=messages),
        Chunk("image", tensors={"file": np.frombuffer(part[1].media.file, np.uint8)}),
    ]
    options = {"max_tokens": 90, "max_frames": 95, "ignore_eos": True, "top_k": 2}
    requests = [(chunks, options | {"seed": seed, "temperature": 0.15 * seed}) for seed in range(4)]
    plain = await replies([encoder, load("thinker", model=folder, speculate="off"), talker, vocoder], requests)
    outcomes = watched(thinker := load("thinker", model=folder, speculate="ngram"))
    thinker._scheduler.draft_policy.fixed_cost_tokens = 128  # as on a GPU; on a CPU a mixture drafts little
    assert_same(await replies([encoder, thinker, talker, vocoder], requests), plain, outcomes)


@pytest.fixture(scope="module")
def mellum(tmp_path_factory):
    """Three tokens are far likelier than the rest, so that a random head is often right."""
    model, _ = write_thinker(folder := tmp_path_factory.mktemp("mellum"), "mellum")
    likely = [260, 314, 2644]
    rows = model.lm_head.weight[likely[:2]]
    model.lm_head.weight.zero_()[likely] = 4 * torch.cat([rows, -rows.sum(0, True)])
    model.save_pretrained(folder, max_shard_size="2MB")
    write_mtp_head(folder, model)
    return str(folder), model


async def test_an_mtp_head_changes_nothing_with_small_budgets_preemption_and_forced_prefixes(mellum):
    folder, speech = mellum[0], [load(stage, voice=VOICES[:1]) for stage in ("talker", "vocoder")]
    requests = [
        (
            [prompt("why so? " * 3 * i + "Tell me.")],
            {"max_tokens": 40, "seed": i, "temperature": i % 2 / 4, "top_k": 3, "forced_tokens": [260] * (i % 3)},
        )
        for i in range(6)
    ]
    plain = await replies([load("thinker", model=folder, speculate="off"), *speech], requests)
    thinker = load("thinker", model=folder, speculate="mtp", draft_tokens=3, max_batch_tokens=11, kv_cache_tokens=176)
    thinker._scheduler.draft_policy.fixed_cost_tokens = 128
    outcomes = watched(thinker)
    assert_same(await replies([thinker, *speech], requests), plain, outcomes)
    gauges = thinker.gauges()
    assert gauges["preemptions"] and gauges["steps_overlapped"] and gauges["largest_step_tokens"] == 11


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.1)])
async def test_draft_logits_equal_those_of_transformers_mtp_module(mellum, dtype, tolerance):
    if not hasattr(MellumConfig, "num_mtp_layers"):
        pytest.skip("this transformers cannot load Mellum's MTP head")
    folder, reference = mellum
    head = MtpModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), device_map={"": "cpu"}).eval()
    model = load_chat_model(folder, choose_kernels("cpu", dtype), 1024, with_mtp=True)
    for cache in (*model.mtp._decoder.caches, model.mtp._hidden):
        cache.fill_(torch.nan)
    propose, project, proposals = model.mtp.propose, model.head, []

    def recording(spans):
        logits = []
        model.head = lambda hidden: logits.append(project(hidden)) or logits[-1]
        drafts, model.head = propose(spans), project
        for index, span in enumerate(spans):
            rows = [
                sum(other.num_draft_slots > depth for other in spans[:index]) for depth in range(span.num_draft_slots)
            ]
            proposals.append((span.history(), [logits[depth][row] for depth, row in enumerate(rows)]))
        return drafts

    model.mtp.propose = recording
    thinker = ThinkerWorker(model, Settings(speculate="mtp", draft_tokens=3, max_batch_tokens=17))
    thinker._scheduler.draft_policy.fixed_cost_tokens = 128
    # They share the system prompt, so the head's keys come from reused blocks too.
    await replies([thinker], [([prompt("why? " * count)], {"max_tokens": 14}) for count in (1, 4, 9)])
    assert len(proposals) > 10 and max(len(draft_logits) for _, draft_logits in proposals) == 3
    for tokens, draft_logits in proposals:
        hidden = reference.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for logits in draft_logits:
            ids, positions = torch.tensor([tokens[1:]]), torch.arange(1, len(tokens))[None]
            last = head.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
            torch.testing.assert_close(logits, reference.lm_head(last)[0, 0], atol=tolerance, rtol=0)
            tokens, hidden = [*tokens, int(logits.argmax())], torch.cat([hidden, last], 1)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3], [4, 5, 6, 7]),
        ([9, 1, 2, 3, 4, 0, 1, 2, 3, 5, 9, 1, 2, 3], [4, 0, 1, 2]),  # the longer match beats the later
        ([1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 3, 4, -77, -77, 1, 2, 3], [4]),  # never a media row
        ([1, 2, 3, 4, 2, 3], []),
        ([1], []),
    ],
)
def test_ngram_drafts(tokens, expected):
    span = Span(TokenSequence(tokens), len(tokens) - 1, tokens[-1:], [], True, num_draft_slots=4)
    assert NgramDrafter().propose([span]) == [expected]


def test_what_cannot_speculate_is_refused_at_start_up(tmp_path):
    write_thinker(tmp_path / "headless", "mellum")
    for folder in (tmp_path / "headless", write_omni(tmp_path / "omni", "a")):
        with pytest.raises(StartupError, match="has no MTP head"):
            load("thinker", model=str(folder), speculate="mtp")
    with pytest.raises(StartupError, match="--max-batch-tokens 4 is too small for one request's drafts"):
        load_settings(speculate="ngram", draft_tokens=4, max_batch_tokens=4)


async def test_a_sweep_through_the_mesh_with_long_prompts_and_a_small_budget():
    """Real weights and default precision."""
    with launch("thinker", speculate="ngram", max_batch_tokens=48, kv_cache_tokens=2048) as mesh:
        async with AsyncClient(mesh.grpc_address) as client:

            async def ask(index):
                question = f"Note {index % 8}. {f'{QUOTE} ' * 12}Say all of that again."
                events = client.chat(question, text_only=True, max_tokens=24, ignore_eos=True)
                return [len(event.tokens) async for event in events if event.tokens]

            for streams in (1, 2, 4, 8, 16, 32):
                runs = await asyncio.gather(*map(ask, range(streams)))
                assert [sum(run) for run in runs] == [24] * streams and max(map(max, runs)) > 1
        assert stage_status(mesh)["thinker"].gauges["largest_step_tokens"] == 48
        api = api_of(mesh)
        copy = partial(
            api.chat.completions.create, model="", messages=[{"role": "user", "content": COPY}], max_tokens=40
        )
        assert copy().usage.completion_tokens_details.accepted_prediction_tokens > 5
        wayward = (copy(temperature=0.9, seed=seed).usage.completion_tokens_details for seed in range(20))
        assert any(details.rejected_prediction_tokens for details in wayward)
        assert_idle(mesh)
