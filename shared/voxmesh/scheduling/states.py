"""Accounting for recurrent states, which some layers keep in place of keys and values.

A state sums up all the tokens before it, so a prefix can be reused only up to where a snapshot of one was kept.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from voxmesh.scheduling.blocks import BlockPool

EMPTY = -1  # This takes the place of a slot for the state before the first token.
MAX_DRAFTS = 8  # A slot can hold the inputs of this many drafts.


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
class SequenceSlots:
    private: int  # The sequence may overwrite this slot.
    latest: int = EMPTY  # This slot holds the sequence's state. It is the private one, or a shared snapshot.
    position: int = 0  # The state in `latest` covers this many tokens.
    # The running step writes these slots. The values are their digests.
    snapshots: dict[int, bytes] = field(default_factory=dict)


class StatePool:
    """Slots are managed like KV blocks. A snapshot is a cached slot, keyed by the digest of the block that it ends."""

    def __init__(self, num_slots: int) -> None:
        self.slots = BlockPool(num_slots)
        self._held: dict[Hashable, SequenceSlots] = {}

    def can_admit(self, snapshot: int | None) -> bool:
        """Return whether there is a slot for one more sequence, which starts from `snapshot`."""
        return self.slots.num_free > self.slots.count_free([] if snapshot is None else [snapshot])

    def admit(self, sequence: Hashable, snapshot: int | None, position: int) -> None:
        if snapshot is not None:
            self.slots.acquire(snapshot)
        latest = EMPTY if snapshot is None else snapshot
        self._held[sequence] = SequenceSlots(self.slots.allocate(), latest, position)

    def skip_to(self, sequence: Hashable, snapshot: int, position: int) -> None:
        self.slots.acquire(snapshot)
        self._set_latest(self._held[sequence], snapshot, position)

    def plan(self, sequence: Hashable, start: int, end: int, wanted: Mapping[int, bytes]) -> list[StateRun]:
        """Return a span's runs.

        `wanted` maps positions to the digests of snapshots, which are taken if slots are free.
        """
        held = self._held[sequence]
        targets = {end: held.private}
        for position, digest in wanted.items():
            if self.slots.num_free and self.slots.find(digest) is None:
                targets[position] = self.slots.allocate()
                held.snapshots[targets[position]] = digest
        runs = []
        source = held.latest
        num_replayed = start - held.position
        for position, target in sorted(targets.items()):
            runs.append(StateRun(source, target, position - start, num_replayed))
            source = target
            start = position
            num_replayed = 0
        return runs

    def complete(self, sequence: Hashable, last_run: StateRun, end: int) -> None:
        held = self._held[sequence]
        for slot, digest in held.snapshots.items():
            self.slots.publish(slot, digest)
        self.slots.release([slot for slot in held.snapshots if slot != last_run.target])
        held.snapshots.clear()
        self._set_latest(held, last_run.target, end)

    def release(self, sequence: Hashable) -> None:
        held = self._held.pop(sequence)
        self._set_latest(held, EMPTY, 0)
        self.slots.release([held.private, *held.snapshots])

    def _set_latest(self, held: SequenceSlots, slot: int, position: int) -> None:
        if held.latest not in (EMPTY, held.private):
            self.slots.release([held.latest])
        held.latest = slot
        held.position = position
