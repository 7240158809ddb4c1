"""Admission by slack, on a simulated clock."""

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
from voxmesh_services.gateway.routing.admission import NEWCOMER_WAIT_SECONDS, STANDING_SECONDS, Admission
from voxmesh_services.gateway.routing.mesh import Mesh
from voxmesh_services.gateway.routing.replicas import Replicas
from voxmesh_services.gateway.routing.slack import LATE_START_SECONDS, LOST_SECONDS, Playback, Slack

CHUNK_SECONDS = 0.5
CPU_GUESS = Settings.model_fields["expected_listeners"].default
CARD_GUESS = LARGE_CARD["expected_listeners"]


@dataclass(eq=False)
class Reply:
    listener: Playback
    seconds_left: float
    has_gap: bool = False


def simulate(speed, times_capacity, reply_seconds, seconds, card_guess=None):
    """A mesh makes `speed` seconds of audio a second, for whoever is nearest to dry. A refused caller goes away."""
    rng, now, next_caller_at, live, replies, delivered = random.Random(0), 1.0, 1.0, [], [], 0
    slack = Slack(now, lambda: len(live), CPU_GUESS)
    if card_guess:
        slack.expect(card_guess, batches_well=True)
    while now < seconds:
        while next_caller_at <= now:
            next_caller_at += rng.expovariate(times_capacity * speed / reply_seconds)
            if slack.has_room(now):
                live.append(Reply(slack.add(now), reply_seconds * rng.uniform(0.5, 1.5)))
                replies.append(live[-1])
        first = min(live, key=lambda reply: reply.listener.dry_at or now + 0.6, default=None)
        now += CHUNK_SECONDS / speed * rng.uniform(0.7, 1.3)
        if first:
            first.has_gap |= (first.listener.dry_at or now) < now
            slack.deliver(now, first.listener, CHUNK_SECONDS)
            first.seconds_left -= CHUNK_SECONDS
            delivered += CHUNK_SECONDS
            if first.seconds_left <= 0:
                slack.remove(now, first.listener, plays_on=True)
                live.remove(first)
    return replies, delivered / seconds / speed, slack


@pytest.mark.parametrize("times_capacity", [2, 5])
@pytest.mark.parametrize(("speed", "reply_seconds"), [(3.5, 14), (15, 3), (15, 14), (15, 120), (40, 14)])
def test_past_capacity_those_admitted_have_no_gap_and_the_mesh_stays_busy(speed, reply_seconds, times_capacity):
    replies, served, slack = simulate(speed, times_capacity, reply_seconds, seconds=4000 / speed + 2 * reply_seconds)
    settled = [reply for reply in replies if reply.listener.admitted_at > 20]  # before that, the speed is a guess
    assert sum(reply.has_gap for reply in settled) <= 0.01 * len(settled)
    assert served >= 0.85
    assert slack.speed == pytest.approx(speed, rel=0.1)


def test_well_under_capacity_the_share_in_use_follows_the_load():
    _, served, slack = simulate(40, 0.4, 30, seconds=150)
    assert served == pytest.approx(0.4, abs=0.08)
    assert 0.2 < slack.used_share(150, 0) < 0.65
    assert slack.used_share(300, 0) == 0


def test_a_mesh_whose_speed_grows_with_its_batch_admits_a_crowd_within_two_seconds():
    """As on a GPU, each of its listeners gets ten seconds of audio a second."""
    listeners = []
    slack = Slack(1, lambda: len(listeners), CPU_GUESS)
    listeners.append(slack.add(1))
    for tick in range(6200):
        now = 1 + tick / 100
        for listener in listeners:
            slack.deliver(now, listener, 0.1)
        while tick >= 6000 and len(listeners) < 32 and slack.has_room(now):
            listeners.append(slack.add(now))
    assert len(listeners) == 32


def burst_size(slack, now):
    """How many callers who arrive together start at once."""
    count = 0
    while slack.has_room(now):
        slack.add(now)
        count += 1
    return count


@pytest.mark.parametrize(("num_streams", "pace"), [(0, 0), (1, 10), (1, 1.1), (8, 6), (32, 2)])
def test_a_large_card_admits_a_burst_at_once_whatever_lighter_load_it_has_served(num_streams, pace):
    slack = Slack(1, lambda: num_streams, CPU_GUESS)
    slack.expect(CARD_GUESS, batches_well=True)
    for start in range(1, 61):
        listeners = [slack.add(start) for _ in range(num_streams)]
        for tick in range(10):
            for listener in listeners:
                slack.deliver(start + tick / 10, listener, pace / 10)
        for listener in listeners:
            slack.remove(start + 0.9, listener, plays_on=True)
    assert burst_size(slack, 61) >= 64


@pytest.mark.parametrize("speed", [40, 300])
def test_a_large_card_under_overload_learns_its_true_speed_and_then_leaves_no_gap(speed):
    replies, served, slack = simulate(speed, 3, 10, seconds=150, card_guess=CARD_GUESS)
    settled = [reply for reply in replies if reply.listener.admitted_at > 75]
    assert sum(reply.has_gap for reply in settled) <= 0.01 * len(settled)
    assert served >= 0.85
    assert slack.speed == pytest.approx(speed, rel=0.1)


def test_an_event_costs_the_same_among_many_listeners():
    def count_looks(num_listeners):
        looks = []
        slack = Slack(1, lambda: num_listeners, CPU_GUESS)
        listeners = [slack.add(1, awaits_text=lambda: looks.append(1)) for _ in range(num_listeners)]
        for listener in listeners:
            slack.deliver(1, listener, 1)
        looks.clear()
        slack.deliver(1.1, listeners[0], 1)
        slack.hold(listeners[0])
        slack.release(1.1, listeners[0])
        slack.has_room(1.1)
        return len(looks)

    assert 0 < count_looks(2) == count_looks(500)


def test_the_time_that_a_client_takes_to_read_is_not_the_meshs():
    slack = Slack(1, lambda: 1, CPU_GUESS)
    listener = slack.add(1)
    slack.deliver(1, listener, 10)
    slack.hold(listener)
    slack.release(6, listener)
    slack.measure(6)
    assert slack.speed == CPU_GUESS


async def test_the_gateway_takes_the_limits_of_its_stages_unless_it_was_given_them(monkeypatch):
    description = Description(limits=gateway_limits(Settings(**LARGE_CARD)))
    monkeypatch.setattr(Replicas, "all", [SimpleNamespace(admits=True, description=description)])
    mesh = Mesh(Settings(max_conversations=1))
    mesh.adopt_stage_limits()
    assert burst_size(mesh.admission.slack, 1) >= 64
    with ExitStack() as held:
        for what, limit in (("requests", LARGE_CARD["max_requests"]), ("conversations", 1)):
            for _ in range(limit):
                held.enter_context(mesh.admit(what))
            with pytest.raises(Overloaded, match=f"limit of {limit} "):
                held.enter_context(mesh.admit(what))


def test_a_mesh_that_is_slower_than_speech_refuses_nobody():
    _, _, slack = simulate(0.4, 1, 14, seconds=400)
    for _ in range(20):
        slack.add(400)
    assert slack.has_room(400)


@pytest.mark.parametrize("audio_seconds", [0, 1], ids=["never started", "ran dry"])
def test_requests_that_wait_for_something_else_do_not_lock_others_out(audio_seconds):
    slack = Slack(1, lambda: 30, CPU_GUESS)
    for listener in [slack.add(1, awaits_text=lambda: True) for _ in range(30)] * audio_seconds:
        slack.deliver(1, listener, audio_seconds)
    speed = slack.speed
    assert not slack.has_room(1)
    later = 1 + max(LATE_START_SECONDS, audio_seconds + LOST_SECONDS)
    slack.measure(later)
    assert slack.has_room(later) and slack.speed == speed


class Gateway:
    """Its clock moves only when told. It is full from the start, until `make_room`."""

    def __init__(self):
        self.now, self.started = 1.0, []
        self.admission = Admission(True, lambda: 0, CPU_GUESS, lambda: self.now)
        self._listeners = []
        while self.admission.slack.has_room(self.now):
            self._listeners.append(self.admission.slack.add(self.now + 100))

    def make_room(self):
        self.admission.slack.remove(self.now, self._listeners.pop(), plays_on=False)

    async def call(self, name, is_turn=False, expires_at=None):
        async def listen():
            listener = await self.admission.admit(is_turn, lambda: False, expires_at)
            self.started.append(name)
            self.admission.slack.remove(self.now, listener, plays_on=True)

        task = asyncio.create_task(listen())
        await asyncio.sleep(0)
        return task


async def test_a_turn_goes_before_newcomers_who_came_first():
    gateway = Gateway()
    calls = [await gateway.call(name, name == "turn") for name in ("first", "gone", "second", "turn")]
    calls.pop(1).cancel()
    await eventually(lambda: gateway.admission.num_waiting == 3)
    gateway.make_room()
    await asyncio.gather(*calls)
    assert gateway.started == ["turn", "first", "second"]


async def test_a_deadline_that_passes_in_the_queue_ends_the_request_and_frees_its_place():
    gateway = Gateway()
    with pytest.raises(TimedOut, match="admitted"):
        await (await gateway.call("hasty", expires_at=gateway.now + 0.01))
    assert not gateway.started and gateway.admission.num_waiting == 0


async def test_a_newcomer_waits_briefly_and_behind_a_standing_queue_not_at_all():
    gateway = Gateway()
    first, turn = await gateway.call("first"), await gateway.call("turn", is_turn=True)
    gateway.now += STANDING_SECONDS + 0.1
    with pytest.raises(Overloaded, match="without gaps"):
        await (await gateway.call("late"))
    assert not first.done()
    gateway.now += NEWCOMER_WAIT_SECONDS
    with pytest.raises(Overloaded):
        await first
    gateway.make_room()
    await turn
    assert gateway.started == ["turn"] and gateway.admission.num_waiting == 0
