"""The scheduler against a model of the cache, in which a slot holds the whole prefix that produced it."""

import random
from collections import Counter

from voxmesh.engine.blocks import BLOCK_TOKENS, BlockPool
from voxmesh.engine.scheduler import Scheduler, TokenSequence


def compute(cache, span):
    known = [*span.sequence.tokens[: span.start], *span.tokens]
    state = 0
    for position, token in enumerate(known):
        state = hash((state, token))
        slot = span.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
        if position < span.start:
            assert cache[slot] == state, "it attends to another sequence's keys"
        cache[slot] = state


def simulate(seed):
    rng, seen = random.Random(seed), Counter()
    blocks, budget, rows = rng.randint(7, 24), rng.choice([1, 3, 16, 64]), rng.choice([1, 3, 64])
    scheduler, cache, live = Scheduler(blocks, budget, rows), {}, {}
    stems = [[rng.randrange(9) for _ in range(70)] for _ in range(2)]
    arrivals = rng.randint(1, 10)
    for _ in range(20_000):
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            tokens = [*rng.choice(stems)[: rng.randint(0, 70)], rng.randrange(9)]
            live[TokenSequence(tokens)] = len(tokens) + rng.randint(1, 40)
        ready = [sequence for sequence in live if rng.random() < 0.9]
        spans = scheduler.schedule(ready)
        assert sum(len(span.tokens) for span in spans) <= budget and len(spans) <= rows
        assert all(span.tokens and span.sequence in ready for span in spans)
        assert spans or not ready, "it idles while there is work"
        assert scheduler.pool.size - scheduler.pool.free == len({b for s in live for b in s.blocks})
        for span in spans:
            compute(cache, span)
        if live and rng.random() < 0.01:  # a hang-up while the step runs
            scheduler.release(gone := rng.choice(list(live)))
            del live[gone]
        for span in spans:
            if (sequence := span.sequence) in live:
                scheduler.complete(span)
                sequence.tokens += [rng.randrange(9)] * span.samples
                if len(sequence.tokens) == live[sequence]:
                    seen["reuse"] += bool(sequence.reused_tokens)
                    scheduler.release(sequence)
                    del live[sequence]
        if not live and not arrivals:
            assert sorted(scheduler.pool.allocate() for _ in range(blocks)) == list(range(blocks))
            return seen + Counter(preemption=scheduler.preemptions)
    raise AssertionError(f"somebody starved with seed {seed}")


def test_random_loads_stay_in_budget_finish_and_leak_nothing():
    seen = sum(map(simulate, range(400)), Counter())
    assert seen["reuse"] > 100 and seen["preemption"] > 100


def test_a_stalled_sequence_is_preempted_before_a_running_one():
    scheduler = Scheduler(2, 64, 8)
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
            if rng.random() < 0.4 and pool.free:
                block = pool.allocate()
                assert block not in held
                held.append(block)
                contents[block] = bytes([step])
                pool.publish(block, contents[block])
            elif rng.random() < 0.4 and contents:
                block = rng.choice(list(contents))
                pool.share(pool.find(contents[block]))
                held.append(block)
            elif held:
                pool.release([held.pop(rng.randrange(len(held)))])
            assert pool.free == 8 - len(set(held))
            old = bytes([rng.randint(0, step)])
            assert (pool.find(old) is not None) == (old in contents.values())
