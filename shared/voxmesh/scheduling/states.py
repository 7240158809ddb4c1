"""Accounting for recurrent states, which some layers keep in place of keys and values.

A state sums up all the tokens before it, so a prefix can be reused only up to where a snapshot of one was kept.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from voxmesh.scheduling.blocks import BlockPool

EMPTY = -1  # in place of a slot: the state before the first token
MAX_DRAFTS = 8  # whose inputs a slot has room for


@dataclass(frozen=True)
class StateRun:
    """Some tokens of a span, which take the state in the slot `source` to the slot `target`.

    Drafts never change a state. They leave their inputs in its slot, and the next run first replays the accepted ones.
    """

    source: int
    target: int
    num_tokens: int
    num_replayed: int = 0


@dataclass
class Holding:
    own: int  # the slot that it may overwrite
    latest: int = EMPTY  # the slot with its state: its own, or a snapshot that it shares
    position: int = 0  # of that state
    snapshots: dict[int, bytes] = field(default_factory=dict)  # that the running step writes, with their digests


class StatePool:
    """Slots are counted as blocks are. A snapshot is a cached slot, named by the digest of the block that it ends."""

    def __init__(self, num_slots: int) -> None:
        self.slots = BlockPool(num_slots)
        self._holdings: dict[Hashable, Holding] = {}

    def has_room(self, snapshot: int | None) -> bool:
        """For one more sequence, which starts from that snapshot."""
        return self.slots.free > self.slots.count_free([] if snapshot is None else [snapshot])

    def admit(self, sequence: Hashable, snapshot: int | None, position: int) -> None:
        if snapshot is not None:
            self.slots.share(snapshot)
        latest = EMPTY if snapshot is None else snapshot
        self._holdings[sequence] = Holding(self.slots.allocate(), latest, position)

    def skip_to(self, sequence: Hashable, snapshot: int, position: int) -> None:
        self.slots.share(snapshot)
        self._move(self._holdings[sequence], snapshot, position)

    def plan(self, sequence: Hashable, start: int, end: int, wanted: Mapping[int, bytes]) -> list[StateRun]:
        """The runs of a span. `wanted` has digests by position, for the snapshots to take if slots are spare."""
        holding = self._holdings[sequence]
        targets = {end: holding.own}
        for position, digest in wanted.items():
            if self.slots.free and self.slots.find(digest) is None:
                targets[position] = self.slots.allocate()
                holding.snapshots[targets[position]] = digest
        runs = []
        source = holding.latest
        num_replayed = start - holding.position
        for position, target in sorted(targets.items()):
            runs.append(StateRun(source, target, position - start, num_replayed))
            source = target
            start = position
            num_replayed = 0
        return runs

    def complete(self, sequence: Hashable, last_run: StateRun, end: int) -> None:
        holding = self._holdings[sequence]
        for slot, digest in holding.snapshots.items():
            self.slots.publish(slot, digest)
        self.slots.release([slot for slot in holding.snapshots if slot != last_run.target])
        holding.snapshots.clear()
        self._move(holding, last_run.target, end)

    def release(self, sequence: Hashable) -> None:
        holding = self._holdings.pop(sequence)
        self._move(holding, EMPTY, 0)
        self.slots.release([holding.own, *holding.snapshots])

    def _move(self, holding: Holding, slot: int, position: int) -> None:
        if holding.latest not in (EMPTY, holding.own):
            self.slots.release([holding.latest])
        holding.latest = slot
        holding.position = position
