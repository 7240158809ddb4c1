"""Which turns a live conversation leaves out when its prompt does not fit."""

from voxmesh.v1.types_pb2 import Message, Part
from voxmesh_services.gateway.live.history import Entry, entries_to_omit


def entry(role, length):
    return Entry(Message(role=role, parts=[Part(text="a" * length)]))


def test_a_very_long_turn_goes_alone_and_otherwise_the_older_half_goes():
    earlier = [entry("system", 90_000), entry("user", 30), entry("assistant", 30)]
    long_turn = [entry("user", 60_000), entry("assistant", 0)]
    assert entries_to_omit([*earlier, *long_turn, entry("user", 10)]) == long_turn
    assert entries_to_omit([*earlier, *long_turn]) == earlier[1:], "the last turn is the one to answer"
    assert entries_to_omit(long_turn) == []
    even = [entry(role, 30) for role in ("user", "assistant") * 4]
    assert entries_to_omit(even) == even[:4]
