"""The scheduler under thousands of random loads, with a stand-in for the model."""

import random
from collections import Counter

import pytest

from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.budget import Budget
from voxmesh.scheduling.scheduler import Scheduler, TokenSequence, blocks_for
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.scheduling.states import EMPTY


def compute(cache, states, span):
    """`states` holds the hash of each prefix of the sequence's known tokens."""
    tokens = span.sequence.tokens
    while len(states) <= span.start:
        states.append(hash((states[-1], tokens[len(states) - 1])))
    held = [state for block in span.blocks for state in cache[block]]
    assert held[: span.start] == states[1 : span.start + 1], "it attends to a rejected draft or another's keys"
    state = states[span.start]
    for position, token in enumerate(span.tokens, span.start):
        state = cache[span.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = hash((state, token))


def advance_states(slots, states, span):
    """A slot holds the hash of a prefix, and the drafts after it."""
    tokens = list(span.tokens)
    for run in span.state_runs:
        state, drafts = (0, []) if run.source == EMPTY else slots[run.source]
        assert run.num_tokens and run.num_replayed <= len(drafts)
        for token in drafts[: run.num_replayed]:
            state = hash((state, token))
        assert run is not span.state_runs[0] or state == states[span.start], "it goes on from a wrong state"
        for _ in range(run.num_tokens):
            state = hash((state, tokens.pop(0)))
        slots[run.target] = state, tokens[: span.drafts]
    assert len(tokens) == span.drafts


class Erratic(DraftPolicy):
    def lengths(self, rows):
        return [self.rng.randint(0, self.max_drafts) for _ in rows]


def simulate(seed, is_recurrent):
    rng, seen = random.Random(seed), Counter()
    blocks, budget, rows = (rng.randint(7, 24), rng.choice([3, 9, 16, 64] * 4 + [1]), rng.choice([1, 3, 64, 64]))
    if policy := rng.choice([None, DraftPolicy(7, 8), Erratic(rng.choice([2, 20]), 0)]):
        policy.rng = rng
    limits = Budget(budget, rows, rng.choice([0, 2, 64]), rng.choice([20, 1e9]))
    slots = [None] * (rng.choice([2, 4, 12]) if is_recurrent else 0)
    scheduler = Scheduler(blocks, limits, policy, num_states=len(slots))
    live, cache, shuffles = {}, [[0] * BLOCK_TOKENS for _ in range(blocks)], rng.choice([0, 0.05])
    stems = [[rng.randrange(2) for _ in range(70)] for _ in range(2)]
    arrivals, skill, stalls = rng.randint(1, 7), rng.random(), rng.choice([0, 0.1])
    for _ in range(5000):
        if arrivals and rng.random() < 0.4:
            arrivals -= 1
            tokens = [*rng.choice(stems)[: rng.randint(0, 70)], rng.randrange(2)]
            live[TokenSequence(tokens, len(tokens) + rng.randint(1, 30))] = [0]
        ready = [sequence for sequence in live if rng.random() >= stalls]
        if rng.random() < shuffles:
            rng.shuffle(ready)
        num_leaders = rng.choice([1, 2, None, None])
        spans = scheduler.schedule(ready, num_leaders)
        assert sum(len(span.tokens) + span.room for span in spans) <= budget and len(spans) <= rows
        assert all(span.tokens and span.sequence in ready for span in spans)
        assert all(span.end + span.room < span.sequence.max_tokens for span in spans)
        assert spans or not ready, "it idles while there is work"
        assert scheduler.pool.size - scheduler.pool.free == len({b for s in live for b in s.blocks})
        drafts = [[rng.randrange(2) for _ in range(rng.choice([span.room, span.room // 2]))] for span in spans]
        for span, own in zip(spans, drafts, strict=True):
            compute(cache, live[span.sequence], span.with_drafts(own))
            if is_recurrent:
                advance_states(slots, live[span.sequence], span.with_drafts(own))
        if rng.random() < 0.8:
            scheduler.plan_ahead(ready, num_leaders)
        if live and rng.random() < 0.01:  # a hang-up while the step runs
            scheduler.release(gone := rng.choice(list(live)))
            del live[gone]
        for span, own in zip(spans, drafts, strict=True):
            if (sequence := span.sequence) in live:
                accepted = next((n for n in range(len(own)) if rng.random() > skill), len(own))
                seen.update(
                    accepted=accepted,
                    rejected=len(own) - accepted,
                    mixed=bool(own) and any(len(other.tokens) > 1 for other in spans),
                )
                sequence.tokens += own[:accepted] + [rng.randrange(2)] * span.samples
                sequence.acceptance.observe(len(own), accepted)
                scheduler.complete(span, accepted)
                assert len(sequence.blocks) <= blocks_for(len(sequence.tokens)), "a rejected draft kept a block"
                if len(sequence.tokens) == sequence.max_tokens:
                    seen["reuse"] += bool(sequence.reused_tokens)
                    scheduler.release(sequence)
                    del live[sequence]
        assert all(own.num_running_tokens == 0 and own.num_computed_tokens < len(own.tokens) for own in live)
        if not live and not arrivals:
            assert sorted(scheduler.pool.allocate() for _ in range(blocks)) == list(range(blocks))
            assert scheduler.gauges().get("states_held", 0) == 0
            return seen + Counter(scheduler.gauges())
    raise AssertionError(f"somebody starved with seed {seed}")


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_random_loads_stay_in_budget_finish_and_leak_nothing(is_recurrent):
    seen = sum((simulate(seed, is_recurrent) for seed in range(2000)), Counter())
    for event in ("reuse", "preemptions", "accepted", "rejected", "mixed", "steps_planned_ahead"):
        assert seen[event] > 500, event
