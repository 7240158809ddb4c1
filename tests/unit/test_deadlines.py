"""Who goes first, on a simulated clock: the deadlines alone, then with the engine's scheduler, then in an actor."""

import asyncio
import math
from dataclasses import dataclass, field

import pytest
from test_transport import Relay, numbered, relay

from helpers import chain, eventually
from voxmesh.runtime.executor import MAX_YIELD_SECONDS, DeviceExecutor
from voxmesh.runtime.stage_table import StageTable
from voxmesh.scheduling.budget import Budget
from voxmesh.scheduling.deadline import CPU_HORIZONS, STARVED_SECONDS, Deadline, Priority, priority_of, rank
from voxmesh.scheduling.scheduler import Scheduler, TokenSequence
from voxmesh.v1.types_pb2 import Options


@dataclass(eq=False)
class Request:
    """It needs `steps` steps of `step_seconds`, each of which makes `audio_seconds`."""

    arrival: float
    steps: float
    step_seconds: float = 0.04
    audio_seconds: float = 0
    batch: bool = False
    lead_seconds: float = 0
    gaps: int = 0
    ended_at: float = math.inf
    due_in_seconds: float = 0
    is_urgent: bool = False
    deadline: Deadline = field(init=False)

    def __post_init__(self):
        self.deadline = Deadline(self.arrival, is_batch=self.batch, lead_seconds=self.lead_seconds)

    def add_audio(self, now, seconds):
        self.gaps += not self.deadline.awaits_first_audio and self.deadline.playback.ends_at < now
        self.deadline.extend(now, seconds)

    @property
    def seconds(self):
        return self.ended_at - self.arrival


def in_order(requests, now):
    ready = [request for request in requests if request.arrival <= now < request.ended_at]
    rank(ready, now, CPU_HORIZONS)
    return ready


def count_urgent(requests):
    return sum(request.is_urgent for request in requests)


def serve_one_by_one(requests, seconds):
    now = 1.0
    while now < seconds:
        ready = in_order(requests, now)
        now += ready[0].step_seconds if ready else 0.01
        for first in ready[:1]:
            first.deadline.charge(now, first.step_seconds)
            if first.audio_seconds:
                first.add_audio(now, first.audio_seconds)
            first.steps -= 1
            first.ended_at = math.inf if first.steps else now


@pytest.mark.parametrize("after_seconds", [0, 0.1, 1, 20])
@pytest.mark.parametrize("audio_seconds", [0, 0.001], ids=["no audio", "a trickle"])
@pytest.mark.parametrize("batch", [(False, False), (True, True), (True, False)])
def test_work_that_makes_no_audio_does_not_starve_a_short_request(after_seconds, audio_seconds, batch):
    heavy = Request(1, math.inf, audio_seconds=audio_seconds, batch=batch[0])
    short = Request(1 + after_seconds, 10, batch=batch[1])
    serve_one_by_one([heavy, short], 30)
    assert short.seconds <= 3 * 10 * short.step_seconds


def test_a_short_batch_job_goes_before_a_heavy_stream_that_has_had_its_share():
    short = Request(10, 10, batch=True)
    serve_one_by_one([Request(1, math.inf), short], 30)
    assert short.seconds <= 1.5 * 10 * short.step_seconds


def test_a_burst_of_newcomers_leaves_a_playing_listener_without_a_gap_and_all_start():
    listener, burst = Request(1, math.inf, audio_seconds=0.4), [Request(1.1, 10) for _ in range(40)]
    serve_one_by_one([listener, *burst], 30)
    assert listener.gaps == 0
    assert max(request.ended_at for request in burst) < 25


def test_batch_jobs_give_way_to_listeners_but_never_starve():
    listeners = [Request(1 + index / 4, math.inf, audio_seconds=0.404) for index in range(10)]
    jobs = [Request(6, 1, batch=True) for _ in range(5)]
    serve_one_by_one([*listeners, *jobs], 50)
    assert not any(listener.gaps for listener in listeners)
    assert all(5 < job.seconds < STARVED_SECONDS + 5 for job in jobs)


BUDGET = Budget(64, 64, piggyback_tokens=16, attention_tokens=1200)


def chat(arrival, prompt_tokens, reply_tokens, first_token=0, **more):
    request = Request(arrival, reply_tokens, **more)
    request.sequence = TokenSequence([first_token, *range(prompt_tokens - 1)], prompt_tokens + reply_tokens)
    return request


def serve_in_engine(requests, seconds, blocks=1100):
    """A step costs what it does on two cores. Returns the longest."""
    scheduler, now, longest = Scheduler(blocks, BUDGET), 1.0, 0
    while now < seconds:
        ready = in_order(requests, now)
        owners = {request.sequence: request for request in ready}
        spans = scheduler.schedule(list(owners), count_urgent(ready))
        step = 0.012 + sum(0.001 * len(span.tokens) * (1 + span.start / BUDGET.attention_tokens) for span in spans)
        now, longest = now + step, max(longest, step)
        for span in spans:
            request = owners[span.sequence]
            request.deadline.charge(now, step * len(span.tokens) / sum(len(other.tokens) for other in spans))
            span.sequence.tokens += [7] * span.draws_token
            scheduler.complete(span)
            if span.draws_token:
                request.add_audio(now, request.audio_seconds or 0.05)
            if len(span.sequence.tokens) == span.sequence.max_tokens:
                request.ended_at = now
                scheduler.release(span.sequence)
    return longest


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    ("others", "blocks"),
    [
        pytest.param(lambda batch: [chat(1, 2000, 1, batch=batch)], 1100, id="2,000 tokens"),
        pytest.param(lambda batch: [chat(1, 8000, 1, batch=batch)], 1100, id="8,000 tokens"),
        pytest.param(lambda batch: [chat(1, 8000, 1, batch=batch)], 501, id="8,000 tokens that fill the cache"),
    ],
)
def test_a_short_chat_takes_at_most_three_times_as_long_beside(others, blocks, batch):
    alone, short = (chat(2.5, 30, 10, -1, batch=batch) for _ in range(2))
    serve_in_engine([alone], 5)
    heavy = others(batch)
    assert serve_in_engine([*heavy, short], 60, blocks) < 0.1
    assert short.seconds <= 3 * alone.seconds
    assert all(request.ended_at < 60 for request in heavy)


@pytest.mark.parametrize(("batch", "most_seconds"), [(False, 0.5), (True, 2)])
def test_a_newcomer_does_not_wait_for_64_resident_batch_jobs_to_end(batch, most_seconds):
    short = chat(2.5, 30, 10, -1, batch=batch)
    serve_in_engine([*(chat(1, 2, 300, index, batch=True) for index in range(64)), short], 5)
    assert short.seconds < most_seconds


def test_a_playing_listener_has_no_gap_beside_a_long_prompt():
    listener, heavy = chat(1, 30, 200, -1, audio_seconds=0.25), chat(1.5, 8000, 1)
    serve_in_engine([listener, heavy], 60)
    assert listener.gaps == 0 and listener.ended_at < 60 and heavy.ended_at < 60


@pytest.mark.parametrize("slack_seconds", [1.4, 0.9, 0.6])
def test_a_newcomer_shares_the_steps_that_write_a_second_clause_but_comes_after_it(slack_seconds):
    listener, newcomer = Request(0, 1, lead_seconds=1.2), Request(1, 1, lead_seconds=1.2)
    listener.add_audio(1, slack_seconds)
    assert count_urgent(in_order([newcomer, listener], 1)) == 2
    assert listener.due_in_seconds <= newcomer.due_in_seconds


def test_two_long_prompts_that_do_not_fit_together_both_finish():
    requests = [chat(1, 4000, 5, 1), chat(3, 4000, 5, 2)]
    serve_in_engine(requests, 40, blocks=300)
    assert all(request.ended_at < 40 for request in requests)


def test_equal_prompts_that_arrive_together_are_computed_about_once():
    alone, together = chat(1, 2000, 1), [chat(1, 2000, 1) for _ in range(8)]
    serve_in_engine([alone], 30)
    serve_in_engine(together, 30)
    assert max(request.seconds for request in together) < 1.5 * alone.seconds


@pytest.mark.parametrize(
    ("slack_seconds", "makes_speech", "priority"),
    [
        (2, True, Priority.CAN_WAIT),
        (0.7, True, Priority.URGENT),
        (0, False, Priority.URGENT),
        (0, True, Priority.FIRST_AUDIO),
        (0.3, False, Priority.NEAR_UNDERRUN),
    ],
)
def test_a_steps_priority_follows_its_nearest_deadline(slack_seconds, makes_speech, priority):
    request = Request(1, 1)
    if slack_seconds:
        request.add_audio(1, slack_seconds)
    assert priority_of(in_order([request], 1), CPU_HORIZONS, makes_speech) == priority


@pytest.mark.parametrize("slack_seconds", [1e300, math.inf])
def test_the_first_request_is_urgent_however_late_it_is_due(slack_seconds):
    request = Request(1, 1)
    request.deadline.postpone(slack_seconds)
    assert rank([request], 1, CPU_HORIZONS) == [request]


def queues(*stages, device="cpu", table=None):
    """Each in an executor of its own, as in separate processes."""
    table = table or StageTable()
    first_slot = sum(map(bool, table.device))
    return [DeviceExecutor(device, table).add_stage(stage, slot) for slot, stage in enumerate(stages, first_slot)]


@pytest.mark.parametrize("theirs", [None, *Priority])
@pytest.mark.parametrize("ours", Priority)
async def test_a_stage_yields_to_a_higher_priority_on_its_device_alone_and_not_for_ever(ours, theirs):
    table = StageTable()
    thinker, vocoder = queues("thinker", "vocoder", table=table)
    [elsewhere] = queues("talker", device="cpu:1", table=table)
    vocoder.publish(theirs)
    assert elsewhere.may_launch(ours, 100)
    assert [thinker.may_launch(ours, now) for now in (100, 100.1)] == [ours >= (theirs or 0)] * 2
    assert thinker.may_launch(ours, 100 + MAX_YIELD_SECONDS)


async def test_the_device_is_kept_free_between_two_stages_of_a_first_audio(monkeypatch):
    monkeypatch.setattr("voxmesh.runtime.executor.HANDOFF_SECONDS", 1000)
    thinker, talker, vocoder = queues("thinker", "talker", "vocoder")
    thinker.hand_off()
    assert [queue.may_launch(Priority.URGENT, 100) for queue in (thinker, talker, vocoder)] == [False, True, True]
    assert talker.may_launch(Priority.FIRST_AUDIO, 100)
    talker.publish(Priority.FIRST_AUDIO)
    talker.publish(None)
    assert thinker.may_launch(Priority.CAN_WAIT, 100)
    [alone] = queues("thinker")
    alone.hand_off()
    assert alone.may_launch(Priority.CAN_WAIT, 100)


@pytest.mark.parametrize("in_one_process", [False, True])
async def test_an_urgent_request_does_not_wait_for_a_step_that_yields(in_one_process):
    """The clock stands still, so the batch job would yield for ever."""
    executor = DeviceExecutor("cpu")
    neighbour = (executor if in_one_process else DeviceExecutor("cpu", executor.table)).add_stage("vocoder", 9)
    neighbour.publish(Priority.URGENT)
    async with chain(Relay(), executor=executor, clock=lambda: 100.0) as stages:
        waiting = asyncio.create_task(stages.run(list(numbered([1])), Options(batch=True)))
        await eventually(lambda: executor.queues[-1].is_yielding)
        assert await relay(stages, [2]) == [2]
        assert not waiting.done()
        neighbour.publish(None)
        assert len((await waiting)[0]) == 1
