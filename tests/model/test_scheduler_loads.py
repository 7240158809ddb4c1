"""The scheduler under thousands of random loads, with a stand-in for the model."""

import random
from collections import Counter, deque
from dataclasses import dataclass

import pytest

from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.budget import Budget
from voxmesh.scheduling.scheduler import Scheduler, Span, TokenSequence, blocks_for
from voxmesh.scheduling.speculation import DraftPolicy
from voxmesh.scheduling.states import EMPTY


def compute(cache, states, span, tokens):
    """`states` holds the hash of each prefix of the sequence's known tokens."""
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
        slots[run.target] = state, tokens[: span.num_drafts]
    assert len(tokens) == span.num_drafts


class Erratic(DraftPolicy):
    def lengths(self, rows):
        return [self.rng.randint(0, self.max_drafts) for _ in rows]


@dataclass
class Launched:
    planned: Span
    end: int  # the true one, without drafts
    num_drafts: int
    drawn: list[int]  # the accepted drafts, and one more


def launch(rng, skill, planned, before, cache, states, slots):
    """What the device does. `before` is the sequence's part of the step before, which may not be complete."""
    span = planned.resolve(before.end, before.drawn) if planned.awaits_token else planned
    drafts = [rng.randrange(2) for _ in range(rng.choice([span.num_draft_slots, span.num_draft_slots // 2]))]
    compute(cache, states, span.with_drafts(drafts), span.history())
    if slots:
        advance_states(slots, states, span.with_drafts(drafts))
    accepted = next((n for n in range(len(drafts)) if rng.random() > skill), len(drafts))
    return Launched(planned, span.end, len(drafts), drafts[:accepted] + [rng.randrange(2)] * span.draws_token)


def complete(scheduler, row):
    sequence, accepted = row.planned.sequence, max(0, len(row.drawn) - 1)
    sequence.tokens += row.drawn
    sequence.acceptance.observe(row.num_drafts, accepted)
    scheduler.complete(row.planned, accepted)
    assert sequence.num_computed_tokens == row.end + accepted, "the scheduler's count has drifted"
    assert len(sequence.blocks) <= blocks_for(sequence.num_expected_tokens), "a rejected draft kept a block"
    return accepted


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
    in_flight, overlap = deque(), 0 if is_recurrent else rng.choice([0.5, 1])
    for _ in range(5000):
        if arrivals and rng.random() < 0.4:
            arrivals -= 1
            tokens = [*rng.choice(stems)[: rng.randint(0, 70)], rng.randrange(2)]
            live[TokenSequence(tokens, len(tokens) + rng.randint(1, 30))] = [0]
        ready = [sequence for sequence in live if rng.random() >= stalls]
        if rng.random() < shuffles:
            rng.shuffle(ready)
        num_urgent = rng.choice([1, 2, None, None])
        spans = scheduler.schedule(ready, num_urgent)
        assert sum(len(span.tokens) + span.num_draft_slots for span in spans) <= budget and len(spans) <= rows
        assert all(span.tokens and span.sequence in ready for span in spans)
        assert all(span.end + span.num_draft_slots < span.sequence.max_tokens for span in spans)
        assert spans or in_flight or not ready, "it idles while there is work"
        assert scheduler.pool.size - scheduler.pool.num_free == len({b for s in live for b in s.blocks})
        before = in_flight[0] if in_flight else {}
        step = {
            s.sequence: launch(rng, skill, s, before.get(s.sequence), cache, live[s.sequence], slots) for s in spans
        }
        seen["overestimated"] += sum(row.end < row.planned.end for row in step.values())
        if step:
            in_flight.append(step)
        if live and rng.random() < 0.01:  # a hang-up while steps run
            scheduler.release(gone := rng.choice(list(live)))
            del live[gone]
        while len(in_flight) > (1 if step and rng.random() < overlap else 0):
            oldest = in_flight.popleft()
            for sequence, row in oldest.items():
                if sequence in live:
                    accepted = complete(scheduler, row)
                    is_mixed = row.num_drafts and any(len(other.planned.tokens) > 1 for other in oldest.values())
                    seen.update(accepted=accepted, rejected=row.num_drafts - accepted, mixed=bool(is_mixed))
                    assert len(sequence.tokens) <= sequence.max_tokens
                    is_stopped = row.drawn and rng.random() < 0.01
                    if is_stopped or len(sequence.tokens) == sequence.max_tokens:
                        seen["reuse"] += bool(sequence.num_cached_tokens)
                        scheduler.release(sequence)
                        del live[sequence]
        for sequence in live:
            planned = [step[sequence].planned for step in in_flight if sequence in step]
            assert sequence.num_tokens_in_flight == sum(len(span.tokens) + span.num_draft_slots for span in planned)
            assert sequence.num_computed_tokens < len(sequence.tokens)
        if not live and not arrivals:
            assert sorted(scheduler.pool.allocate() for _ in range(blocks)) == list(range(blocks))
            assert scheduler.gauges().get("states_held", 0) == 0
            return seen + Counter(scheduler.gauges())
    raise AssertionError(f"somebody starved with seed {seed}")


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_random_loads_stay_in_budget_finish_and_leak_nothing(is_recurrent):
    seen = sum((simulate(seed, is_recurrent) for seed in range(2000)), Counter())
    overlapping = () if is_recurrent else ("steps_overlapped", "overestimated")
    for event in ("reuse", "preemptions", "accepted", "rejected", "mixed", *overlapping):
        assert seen[event] > 500, event


def test_the_upper_bound_does_not_drift_over_thousands_of_overlapped_speculative_steps():
    rng, policy, sequence = random.Random(0), Erratic(7, 0), TokenSequence([1], 10**6)
    policy.rng = rng
    scheduler, before, errors = Scheduler(2000, Budget(64, 1), policy), None, Counter()
    for _ in range(5000):
        [planned] = scheduler.schedule([sequence])
        span = planned.resolve(before.end, before.drawn) if before else planned
        errors[planned.start - span.start] += 1
        row = Launched(planned, span.end, span.num_draft_slots, [1] * rng.randint(1, span.num_draft_slots + 1))
        if before:
            complete(scheduler, before)
        before = row
    assert set(errors) == set(range(8)), "it is off by the drafts of one step at most"
