"""Admission by measured capacity, on a simulated clock."""

import asyncio
import random
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from helpers import eventually
from voxmesh.core.device_defaults import LARGE_CARD, gateway_limits
from voxmesh.core.settings import Settings
from voxmesh.errors import Overloaded, TimedOut
from voxmesh.v1.stages_pb2 import Description
from voxmesh_services.gateway.routing.admission import BACKLOG_SECONDS, NEW_REQUEST_WAIT_SECONDS, Admission
from voxmesh_services.gateway.routing.capacity import LATE_START_SECONDS, STALLED_SECONDS, CapacityEstimator, Playback
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.replicas import Replicas

CHUNK_SECONDS = 0.5
CPU_GUESS = Settings.model_fields["expected_listeners"].default
CARD_GUESS = LARGE_CARD["expected_listeners"]


@dataclass(eq=False)
class Reply:
    listener: Playback
    seconds_left: float
    has_gap: bool = False


def simulate(speed, times_capacity, reply_seconds, seconds, card_guess=None):
    """A mesh makes `speed` seconds of audio a second, for the listener nearest an underrun. A refused caller leaves."""
    rng, now, next_caller_at, live, replies, delivered = random.Random(0), 1.0, 1.0, [], [], 0
    estimator = CapacityEstimator(now, lambda: len(live), CPU_GUESS)
    if card_guess:
        estimator.reset(card_guess, batches_well=True)
    while now < seconds:
        while next_caller_at <= now:
            next_caller_at += rng.expovariate(times_capacity * speed / reply_seconds)
            if estimator.can_admit(now):
                live.append(Reply(estimator.add(now), reply_seconds * rng.uniform(0.5, 1.5)))
                replies.append(live[-1])
        first = min(live, key=lambda reply: reply.listener.clock.ends_at or now + 0.6, default=None)
        now += CHUNK_SECONDS / speed * rng.uniform(0.7, 1.3)
        if first:
            first.has_gap |= (first.listener.clock.ends_at or now) < now
            estimator.deliver(now, first.listener, CHUNK_SECONDS)
            first.seconds_left -= CHUNK_SECONDS
            delivered += CHUNK_SECONDS
            if first.seconds_left <= 0:
                estimator.remove(now, first.listener, keeps_playing=True)
                live.remove(first)
    return replies, delivered / seconds / speed, estimator


@pytest.mark.parametrize("times_capacity", [2, 5])
@pytest.mark.parametrize(("speed", "reply_seconds"), [(3.5, 14), (15, 3), (15, 14), (15, 120), (40, 14)])
def test_past_capacity_those_admitted_have_no_gap_and_the_mesh_stays_busy(speed, reply_seconds, times_capacity):
    replies, served, estimator = simulate(
        speed, times_capacity, reply_seconds, seconds=4000 / speed + 2 * reply_seconds
    )
    settled = [reply for reply in replies if reply.listener.admitted_at > 20]  # before that, the speed is a guess
    assert sum(reply.has_gap for reply in settled) <= 0.01 * len(settled)
    assert served >= 0.85
    assert estimator.speed == pytest.approx(speed, rel=0.1)


def test_well_under_capacity_the_share_in_use_follows_the_load():
    _, served, estimator = simulate(40, 0.4, 30, seconds=150)
    assert served == pytest.approx(0.4, abs=0.08)
    assert 0.2 < estimator.utilization(150, 0) < 0.65
    assert estimator.utilization(300, 0) == 0


def test_a_mesh_whose_speed_grows_with_its_batch_admits_32_listeners_within_two_seconds():
    """As on a GPU, each of its listeners gets ten seconds of audio a second."""
    listeners = []
    estimator = CapacityEstimator(1, lambda: len(listeners), CPU_GUESS)
    listeners.append(estimator.add(1))
    for tick in range(6200):
        now = 1 + tick / 100
        for listener in listeners:
            estimator.deliver(now, listener, 0.1)
        while tick >= 6000 and len(listeners) < 32 and estimator.can_admit(now):
            listeners.append(estimator.add(now))
    assert len(listeners) == 32


def burst_size(estimator, now):
    """How many callers who arrive together start at once."""
    count = 0
    while estimator.can_admit(now):
        estimator.add(now)
        count += 1
    return count


@pytest.mark.parametrize(("num_streams", "pace"), [(0, 0), (1, 10), (1, 1.1), (8, 6), (32, 2)])
def test_a_large_card_admits_a_burst_at_once_whatever_lighter_load_it_has_served(num_streams, pace):
    estimator = CapacityEstimator(1, lambda: num_streams, CPU_GUESS)
    estimator.reset(CARD_GUESS, batches_well=True)
    for start in range(1, 61):
        listeners = [estimator.add(start) for _ in range(num_streams)]
        for tick in range(10):
            for listener in listeners:
                estimator.deliver(start + tick / 10, listener, pace / 10)
        for listener in listeners:
            estimator.remove(start + 0.9, listener, keeps_playing=True)
    assert burst_size(estimator, 61) >= 64


@pytest.mark.parametrize("speed", [40, 300])
def test_a_large_card_under_overload_learns_its_true_speed_and_then_leaves_no_gap(speed):
    replies, served, estimator = simulate(speed, 3, 10, seconds=150, card_guess=CARD_GUESS)
    settled = [reply for reply in replies if reply.listener.admitted_at > 75]
    assert sum(reply.has_gap for reply in settled) <= 0.01 * len(settled)
    assert served >= 0.85
    assert estimator.speed == pytest.approx(speed, rel=0.1)


def test_an_event_costs_the_same_among_many_listeners():
    def count_looks(num_listeners):
        looks = []
        estimator = CapacityEstimator(1, lambda: num_listeners, CPU_GUESS)
        listeners = [estimator.add(1, awaits_text=lambda: looks.append(1)) for _ in range(num_listeners)]
        for listener in listeners:
            estimator.deliver(1, listener, 1)
        looks.clear()
        estimator.deliver(1.1, listeners[0], 1)
        estimator.begin_write(listeners[0])
        estimator.end_write(1.1, listeners[0])
        estimator.can_admit(1.1)
        return len(looks)

    assert 0 < count_looks(2) == count_looks(500)


def test_the_time_that_a_client_takes_to_read_is_not_the_meshs():
    estimator = CapacityEstimator(1, lambda: 1, CPU_GUESS)
    listener = estimator.add(1)
    estimator.deliver(1, listener, 10)
    estimator.begin_write(listener)
    estimator.end_write(6, listener)
    estimator.measure(6)
    assert estimator.speed == CPU_GUESS


async def test_the_gateway_takes_the_limits_of_its_stages_unless_it_was_given_them(monkeypatch):
    description = Description(limits=gateway_limits(Settings(**LARGE_CARD)))
    monkeypatch.setattr(Replicas, "all", [SimpleNamespace(admits=True, description=description)])
    mesh = Mesh(Settings(max_conversations=1))
    mesh.adopt_stage_limits()
    assert burst_size(mesh.limits.admission.estimator, 1) >= 64
    with ExitStack() as held:
        for what, limit in (("requests", LARGE_CARD["max_requests"]), ("conversations", 1)):
            for _ in range(limit):
                held.enter_context(mesh.limits.admit(what))
            with pytest.raises(Overloaded, match=f"limit of {limit} "):
                held.enter_context(mesh.limits.admit(what))


def test_a_mesh_that_is_slower_than_speech_refuses_nobody():
    _, _, estimator = simulate(0.4, 1, 14, seconds=400)
    for _ in range(20):
        estimator.add(400)
    assert estimator.can_admit(400)


@pytest.mark.parametrize("audio_seconds", [0, 1], ids=["never started", "underran"])
def test_requests_that_wait_for_something_else_do_not_lock_others_out(audio_seconds):
    estimator = CapacityEstimator(1, lambda: 30, CPU_GUESS)
    for listener in [estimator.add(1, awaits_text=lambda: True) for _ in range(30)] * audio_seconds:
        estimator.deliver(1, listener, audio_seconds)
    speed = estimator.speed
    assert not estimator.can_admit(1)
    later = 1 + max(LATE_START_SECONDS, audio_seconds + STALLED_SECONDS)
    estimator.measure(later)
    assert estimator.can_admit(later) and estimator.speed == speed


class Gateway:
    """Its clock moves only when told. It is full from the start, until `free_slot`."""

    def __init__(self):
        self.now, self.started = 1.0, []
        self.admission = Admission(True, lambda: 0, CPU_GUESS, lambda: self.now)
        self._listeners = []
        while self.admission.estimator.can_admit(self.now):
            self._listeners.append(self.admission.estimator.add(self.now + 100))

    def free_slot(self):
        self.admission.estimator.remove(self.now, self._listeners.pop(), keeps_playing=False)

    async def call(self, name, is_turn=False, expires_at=None):
        async def listen():
            listener = await self.admission.admit(is_turn, lambda: False, expires_at)
            self.started.append(name)
            self.admission.estimator.remove(self.now, listener, keeps_playing=True)

        task = asyncio.create_task(listen())
        await asyncio.sleep(0)
        return task


async def test_a_turn_goes_before_new_requests_that_came_first():
    gateway = Gateway()
    calls = [await gateway.call(name, name == "turn") for name in ("first", "gone", "second", "turn")]
    calls.pop(1).cancel()
    await eventually(lambda: gateway.admission.num_waiting == 3)
    gateway.free_slot()
    await asyncio.gather(*calls)
    assert gateway.started == ["turn", "first", "second"]


async def test_a_deadline_that_passes_in_the_queue_ends_the_request_and_frees_its_place():
    gateway = Gateway()
    with pytest.raises(TimedOut, match="admitted"):
        await (await gateway.call("hasty", expires_at=gateway.now + 0.01))
    assert not gateway.started and gateway.admission.num_waiting == 0


async def test_a_new_request_waits_briefly_and_behind_a_backlog_not_at_all():
    gateway = Gateway()
    first, turn = await gateway.call("first"), await gateway.call("turn", is_turn=True)
    gateway.now += BACKLOG_SECONDS + 0.1
    with pytest.raises(Overloaded, match="without gaps"):
        await (await gateway.call("late"))
    assert not first.done()
    gateway.now += NEW_REQUEST_WAIT_SECONDS
    with pytest.raises(Overloaded):
        await first
    gateway.free_slot()
    await turn
    assert gateway.started == ["turn"] and gateway.admission.num_waiting == 0
