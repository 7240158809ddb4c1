"""Qwen3.5's recurrent layers under the four laws, on random weights."""

import asyncio
from itertools import pairwise

import pytest
import torch

from helpers import DEVICE, chain, prompt
from tiny_qwen3_5 import FAMILIES, write_qwen3_5
from tiny_thinkers import reference_tokens
from voxmesh.client import make_options, make_request
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.engine.language_model import Prompt
from voxmesh.errors import StartupError
from voxmesh.kernels import choose_kernels
from voxmesh.models.causal_lm.loading import load_chat_model
from voxmesh.registry.loading import load_worker
from voxmesh.scheduling.budget import Budget
from voxmesh.scheduling.scheduler import Scheduler, TokenSequence
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.stages.thinker.worker import ThinkerWorker

BACK_ENDS = [(str(DEVICE), "float32", 1e-3), ("cpu", "float16", 0.1)]


@pytest.fixture(scope="module", params=FAMILIES)
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    return str(folder), *write_qwen3_5(folder, request.param)


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guessable")
    return str(folder), *write_qwen3_5(folder, "Qwen3_5Moe", likely_tokens=3)


def poisoned(model):
    for cache in model.decoder.caches:
        cache.fill_(torch.nan)
    return model


def thinker(folder, dtype="float32", **settings):
    worker = load_worker("thinker", Settings(thinker=folder, device="cpu", dtype=dtype, **settings))[0]
    worker.warm_up()
    poisoned(worker._model)
    if policy := worker._scheduler.draft_policy:
        policy.fixed_cost_tokens = 1000  # so that it drafts under any load
    return worker


def tokens_of(reply):
    return [token for chunk in reply[0] for token in chunk.tokens]


@pytest.mark.parametrize(("device", "dtype", "tolerance"), BACK_ENDS)
def test_logits_equal_transformers_whichever_drafts_are_accepted(written, device, dtype, tolerance):
    folder, reference, _, _ = written
    model = poisoned(load_chat_model(folder, choose_kernels(device, dtype), 4096))
    assert (model.decoder.caches[1].dtype == torch.float16) == (dtype == "float16"), "the native layers ran"
    scheduler = Scheduler(model.num_blocks, Budget(100, 8), DraftPolicy(8, 1e9), num_states=model.num_states)
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(200, (length + 70,), generator=generator).tolist() for length in (1, 2, 141)]
    sequences = {TokenSequence(text[:-70], len(text)): text for text in texts}
    errors = []
    for step in range(12):
        planned = scheduler.schedule(list(sequences))
        right = [min(span.num_draft_slots, step % 9) for span in planned]
        spans = [
            span.with_drafts(
                sequences[span.sequence][span.end : span.end + count] + [201] * (span.num_draft_slots - count)
            )
            for span, count in zip(planned, right, strict=True)
        ]
        logits = model.forward(spans, [Prompt([])] * len(spans)).cpu()
        expected = [
            reference(torch.tensor([[*span.sequence.tokens[: span.start], *span.tokens]])).logits[
                0, -1 - span.num_drafts :
            ]
            for span in spans
            if span.draws_token
        ]
        errors += (logits - torch.cat(expected)).abs().amax(1).tolist()
        for span, count in zip(planned, right, strict=True):
            span.sequence.tokens += sequences[span.sequence][span.end : span.end + count + span.draws_token]
            scheduler.complete(span, count)
    # At 16 bits a router's near tie may go the other way.
    assert len(errors) > 200 and sorted(errors)[-1 if dtype == "float32" else -10] < tolerance


async def test_batched_and_preempted_replies_equal_transformers(written):
    folder, reference, _, tokenizer = written
    texts = ["what is this " * count + "?" for count in (0, 1, 5, 5, 9, 17, 20)]
    expected = [reference_tokens(reference, tokenizer, text, 30) for text in texts]
    worker = thinker(folder, speculate="off", max_batch_tokens=23, kv_cache_tokens=304)
    async with chain(worker) as stage:
        replies = await asyncio.gather(*(stage.run([prompt(text)], make_options(max_tokens=30)) for text in texts))
        assert [tokens_of(reply) for reply in replies] == expected
        assert worker.gauges()["preemptions"] and worker.gauges()["states"] == 4
        resumed = make_options(max_tokens=30, forced_tokens=expected[-1][:19])
        assert tokens_of(await stage.run([prompt(texts[-1])], resumed)) == expected[-1]
        await stage.idle()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
async def test_turns_and_shared_instructions_go_on_from_a_snapshot(written, dtype):
    async def say(stage, turns):
        reply = await stage.run([Chunk("prompt", messages=make_request(turns).messages)], make_options(max_tokens=8))
        return tokens_of(reply), reply[1].usage

    rules = {"role": "system", "content": "what is this " * 30}
    conversations = [[rules, {"role": "user", "content": f"{number} " + "this is " * 20}] for number in range(3)]
    for number in range(1, 17):  # so that prompts end at every place in a block
        turns = [{"role": "assistant", "content": "this"}, {"role": "user", "content": "?" * number}]
        conversations.append(conversations[-1] + turns)
    async with chain(thinker(written[0], dtype)) as stage:
        replies = [await say(stage, turns) for turns in conversations]
        await stage.idle()
    usages = [usage for _, usage in replies]
    assert usages[2].cached_tokens > 64
    for before, after in pairwise(usages[2:]):
        assert before.prompt_tokens - 24 < after.cached_tokens < before.prompt_tokens
    for index in (2, -1):
        async with chain(thinker(written[0], dtype)) as fresh:
            assert (await say(fresh, conversations[index]))[0] == replies[index][0]


@pytest.mark.parametrize(("device", "dtype", "tolerance"), BACK_ENDS)
async def test_draft_logits_equal_a_head_of_transformers_layers(written, device, dtype, tolerance):
    folder, reference, head, _ = written
    model = poisoned(load_chat_model(folder, choose_kernels(device, dtype), 1024, with_mtp=True))
    propose, project, proposals = model.mtp.propose, model.head, []

    def recording(spans):
        logits = []
        model.head = lambda hidden: logits.append(project(hidden)) or logits[-1]
        drafts, model.head = propose(spans), project
        proposals.extend((list(span.sequence.tokens), logits) for span in spans)
        return drafts

    model.mtp.propose = recording
    worker = ThinkerWorker(model, Settings(speculate="mtp", draft_tokens=3, max_batch_tokens=17))
    worker._scheduler.draft_policy.fixed_cost_tokens = 1000
    async with chain(worker) as stage:
        for _ in range(2):  # the second time, the head's keys come from reused blocks
            _, finish = await stage.run([prompt("what is this " * 15)], make_options(max_tokens=6, ignore_eos=True))
    assert finish.usage.cached_tokens and max(len(draft_logits) for _, draft_logits in proposals) == 3
    for tokens, draft_logits in proposals:
        hidden = reference.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for [logits] in draft_logits:
            last = head(reference.model, torch.tensor([tokens[1:]]), hidden)[:, -1:]
            torch.testing.assert_close(logits.cpu(), reference.lm_head(last)[0, 0], atol=tolerance, rtol=0)
            tokens, hidden = [*tokens, int(logits.argmax())], torch.cat([hidden, last], 1)


def audited(worker, budget):
    """Each step must fit the budget with its drafts, and each span must start where the last one's result ended."""
    run, record, positions = worker.run, worker.record, {}
    faults = []

    def checking_run(rows):
        if sum(len(row.span.tokens) + row.span.num_draft_slots for row in rows) > budget:
            faults.append("over the budget")
        return run(rows)

    def checking_record(job, row, result):
        span = row.span
        if span.start != positions.get(span.sequence, span.start) and not worker.gauges()["preemptions"]:
            faults.append(f"it starts at {span.start}, not {positions[span.sequence]}")
        record(job, row, result)
        positions[span.sequence] = len(span.sequence.tokens) - 1 if result else span.end
        if span.sequence.num_computed_tokens != positions[span.sequence]:
            faults.append("the count drifted")

    worker.run, worker.record = checking_run, checking_record
    return faults


@pytest.mark.parametrize("speculate", ["mtp", "ngram"])
async def test_three_drafts_under_chunked_prefill_and_overlap_equal_plain(guessable, speculate):
    async def ask(worker, indices):
        async with chain(worker) as stage:
            runs = (
                stage.run(
                    [prompt(f"{index} " + "what is this " * (30 + index % 7))],
                    make_options(max_tokens=16, seed=index, temperature=index % 2 / 2, top_k=3),
                )
                for index in indices
            )
            replies = await asyncio.gather(*runs)
            await stage.idle()
            return replies

    sizes = {"max_batch_tokens": 48, "kv_cache_tokens": 64 * 512}
    plain = [tokens_of(reply) for reply in await ask(thinker(guessable[0], speculate="off", **sizes), range(64))]
    for count in (1, 4, 16, 64):
        worker = thinker(guessable[0], speculate=speculate, draft_tokens=3, **sizes)
        faults = audited(worker, 48)
        replies = await ask(worker, range(count))
        assert [tokens_of(reply) for reply in replies] == plain[:count] and not faults
    gauges = worker.gauges()
    assert not gauges["steps_overlapped"] and gauges["largest_step_tokens"] == 48
    assert sum(finish.usage.accepted_prediction_tokens for _, finish in replies) > 20
    assert sum(finish.usage.rejected_prediction_tokens for _, finish in replies) > 20


def test_more_drafts_than_a_slot_holds_are_refused(guessable):
    with pytest.raises(StartupError, match="--draft-tokens can be at most 8"):
        thinker(guessable[0], draft_tokens=9)
