"""The scheduler against a model of the cache, in which a slot holds the whole prefix that produced it."""

import random

from voxmesh.scheduling.blocks import BlockPool
from voxmesh.scheduling.budget import Budget
from voxmesh.scheduling.scheduler import Scheduler, TokenSequence
from voxmesh.scheduling.speculation import AcceptanceRate, DraftPolicy


def decoding(scheduler, count):
    sequences = [TokenSequence([index], 1000) for index in range(count)]
    for span in scheduler.schedule(sequences):
        span.sequence.tokens.append(0)
        scheduler.complete(span)
    return sequences


def test_drafts_are_reserved_before_a_prompt_is_cut_and_leave_it_a_share():
    for budget, rooms, chunk in ((32, [3, 3], 24), (8, [3, 0], 3)):
        scheduler = Scheduler(64, Budget(budget, 8), DraftPolicy(3, 1000))
        *decodes, prefill = scheduler.schedule([*decoding(scheduler, 2), TokenSequence([7] * 500)])
        assert ([span.num_draft_slots for span in decodes], len(prefill.tokens)) == (rooms, chunk)


def test_a_step_has_no_more_drafts_than_its_budget_allows():
    scheduler = Scheduler(64, Budget(1000, 8, max_drafts=7), DraftPolicy(3, 1000))
    assert [span.num_draft_slots for span in scheduler.schedule(decoding(scheduler, 4))] == [3, 3, 1, 0]


def test_draft_length_follows_acceptance_and_load():
    policy, good, fair, poor = DraftPolicy(7, 8), AcceptanceRate(), AcceptanceRate(), AcceptanceRate()
    for _ in range(30):
        good.observe(7, 7)
        fair.observe(7, 2)
        poor.observe(1, 0)
    assert [policy.lengths([row])[0] for row in (good, fair, poor)] == [7, 5, 0]
    assert [policy.lengths([fair] * rows)[0] for rows in (1, 8, 32)] == [5, 1, 0]
    for _ in range(16):
        poor.observe(0, 0)
    assert policy.lengths([poor])[0] == 1, "it tries again now and then"


def test_a_stalled_sequence_is_preempted_before_a_running_one():
    scheduler = Scheduler(2, Budget(64, 8))
    stalled, running, new = (TokenSequence([i] * 5) for i in range(3))
    for span in scheduler.schedule([stalled, running]):
        scheduler.complete(span)
        span.sequence.tokens.append(0)
    assert [span.sequence for span in scheduler.schedule([running, new])] == [running, new]
    assert not stalled.blocks


def test_blocks_are_counted_and_cached_until_evicted():
    for seed in range(200):
        rng, pool, held, contents = random.Random(seed), BlockPool(8), [], {}
        for step in range(200):
            if rng.random() < 0.4 and pool.num_free:
                block = pool.allocate()
                assert block not in held
                held.append(block)
                contents[block] = bytes([step])
                pool.publish(block, contents[block])
            elif rng.random() < 0.4 and contents:
                block = rng.choice(list(contents))
                pool.acquire(pool.find(contents[block]))
                held.append(block)
            elif held:
                pool.release([held.pop(rng.randrange(len(held)))])
            assert pool.num_free == 8 - len(set(held))
            old = bytes([rng.randint(0, step)])
            assert (pool.find(old) is not None) == (old in contents.values())
