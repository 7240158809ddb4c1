"""Which tokens the next step computes. The one source of truth for how far each sequence has come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from voxmesh.scheduling.blocks import BLOCK_TOKENS, BlockPool, block_digest
from voxmesh.scheduling.speculation import Acceptance, DraftPolicy


@dataclass(eq=False)
class TokenSequence:
    """Two sequences with equal leading `tokens` must have equal keys and values there. Drafts are not among them."""

    tokens: list[int]
    max_tokens: int = 0  # the length at which it ends, which drafts must not pass
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its leading full blocks
    reused_tokens: int | None = None  # found in the prefix cache when it was first admitted
    acceptance: Acceptance = field(default_factory=Acceptance)

    def digest(self, index: int) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            parent = self.digests[-1] if self.digests else b""
            self.digests.append(block_digest(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.digests[index]


@dataclass(frozen=True)
class Span:
    """A sequence's share of one step: a snapshot that stays valid whatever happens to the sequence."""

    sequence: TokenSequence
    start: int
    tokens: Sequence[int]
    blocks: Sequence[int]
    samples: bool  # it reaches the last known token, so the next one is drawn
    room: int = 0  # the drafts that the budget and its blocks allow after `tokens`
    drafts: int = 0  # how many of `tokens` are drafts

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def with_drafts(self, drafts: Sequence[int]) -> "Span":
        assert len(drafts) <= self.room, "a drafter went past its reservation"
        return Span(self.sequence, self.start, [*self.tokens, *drafts], self.blocks, self.samples, drafts=len(drafts))


@dataclass
class Plan:
    """The budget shared among resident sequences. It holds no positions, since those may still change."""

    covers: set[TokenSequence]
    shares: list[tuple[TokenSequence, int, int]]  # known tokens, and drafts


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    """A step is `schedule`, then `complete` for each span. Between them, `plan_ahead` may plan the next.

    Sequences come most urgent first. One that holds blocks is resident, and if it is not ready it is stalled.
    """

    def __init__(
        self,
        blocks: int,
        max_batch_tokens: int,
        max_batch_rows: int,
        policy: DraftPolicy | None = None,
        enable_prefix_caching: bool = True,
    ) -> None:
        self._enable_prefix_caching = enable_prefix_caching
        self.pool = BlockPool(blocks)
        self._max_tokens = max_batch_tokens
        self._max_rows = max_batch_rows
        self._policy = policy
        self.slots: dict[TokenSequence, int] = {}  # each resident's index in the arrays, oldest first
        self._free_slots = list(range(blocks))
        self.computed = np.zeros(blocks, np.int64)
        # What `computed` becomes if the running step's drafts are all accepted. It is only an upper bound.
        self.bound = np.zeros(blocks, np.int64)
        self._ahead: Plan | None = None
        self._counts = dict.fromkeys(("preemptions", "steps_planned_ahead", "largest_step_tokens"), 0)

    def plan_ahead(self, ready: Sequence[TokenSequence]) -> None:
        self._ahead = self._plan(ready)

    def _plan(self, ready: Sequence[TokenSequence]) -> Plan:
        """The one place that divides the budget: a token for each decode, then their drafts, then prefills."""
        resident = [sequence for sequence in ready if sequence.blocks]
        facts = np.array([(self.slots[s], len(s.tokens), s.max_tokens) for s in resident], np.int64).reshape(-1, 3)
        slots, known, limits = facts.T
        bound = self.bound[slots]
        pending = np.maximum(known - bound, 1)  # a sequence that is sampling now will have one new token
        decodes = np.flatnonzero(pending == 1)[: min(self._max_rows, self._max_tokens)]
        prefills = np.flatnonzero(pending > 1)[: self._max_rows - len(decodes)]
        left = self._max_tokens - len(decodes)
        drafts = np.zeros(len(decodes), np.int64)
        if self._policy:
            wanted = self._policy.lengths([resident[index].acceptance for index in decodes])
            wanted = wanted.clip(0, np.maximum(limits[decodes] - bound[decodes] - 2, 0))
            drafts = _in_turn(wanted, left if len(decodes) == len(ready) else left // 2)  # prompts keep a share
        chunks = _in_turn(pending[prefills], left - drafts.sum())
        shares = [(resident[index], 1, count) for index, count in zip(decodes, drafts.tolist(), strict=True)]
        shares += [(resident[index], count, 0) for index, count in zip(prefills, chunks.tolist(), strict=True) if count]
        return Plan(set(resident), shares)

    def schedule(self, ready: Sequence[TokenSequence]) -> list[Span]:
        """The next step, at the true positions. What the plan leaves of the budget admits new sequences."""
        self.bound[:] = self.computed  # refreshed, never advanced, so rejected drafts cannot make it drift
        plan = self._ahead
        self._ahead = None
        if plan and plan.shares and plan.covers == {sequence for sequence in ready if sequence.blocks}:
            self._counts["steps_planned_ahead"] += 1
        else:
            plan = self._plan(ready)
        wanted = set(ready)
        spans = []
        stalled = [sequence for sequence in self.slots if sequence not in wanted]
        unplaced = dict.fromkeys(ready)
        placed = []
        for sequence, count, drafts in plan.shares:
            del unplaced[sequence]
            if sequence.blocks and self._reserve(sequence, stalled, unplaced):
                placed.append((sequence, count, drafts))
        for sequence, count, drafts in placed:  # drafts take only blocks that are spare
            length = len(sequence.tokens)
            drafts = min(drafts, (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS - length)
            sequence.blocks += [self.pool.allocate() for _ in range(blocks_for(length + drafts) - len(sequence.blocks))]
            spans.append(self._span(sequence, count, drafts))
        budget = self._max_tokens - sum(len(span.tokens) + span.room for span in spans)
        for sequence in (sequence for sequence in ready if not sequence.blocks):
            # The first that does not fit stops the rest, or short prompts would overtake a long one for ever.
            if budget == 0 or len(spans) == self._max_rows or not self._reserve(sequence, stalled, {}):
                break
            spans.append(self._span(sequence, budget))
            budget -= len(spans[-1].tokens)
        self.bound[[self.slots[span.sequence] for span in spans]] = [span.end + span.room for span in spans]
        self._counts["largest_step_tokens"] = max(self._counts["largest_step_tokens"], self._max_tokens - budget)
        return spans

    def _span(self, sequence: TokenSequence, count: int, room: int = 0) -> Span:
        start = int(self.computed[self.slots[sequence]])
        samples = start + count >= len(sequence.tokens)
        return Span(sequence, start, sequence.tokens[start : start + count], list(sequence.blocks), samples, room)

    def _reserve(
        self, sequence: TokenSequence, stalled: list[TokenSequence], others: dict[TokenSequence, None]
    ) -> bool:
        """Give the sequence blocks for all its known tokens, preempting `stalled` and then `others`."""
        if len(sequence.blocks) >= blocks_for(len(sequence.tokens)):
            return True
        reused = [] if sequence.blocks else self._cached_prefix(sequence)
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks) - len(reused)
        while self.pool.free - self.pool.count_free(reused) < missing:
            victim = stalled.pop() if stalled else next((other for other in reversed(others) if other.blocks), None)
            if victim is None:
                return False
            self.release(victim)
            self._counts["preemptions"] += 1
        if not sequence.blocks:
            slot = self.slots[sequence] = self._free_slots.pop()
            self.computed[slot] = len(reused) * BLOCK_TOKENS
            if sequence.reused_tokens is None:
                sequence.reused_tokens = len(reused) * BLOCK_TOKENS
        for block in reused:
            self.pool.share(block)
        sequence.blocks += reused + [self.pool.allocate() for _ in range(missing)]
        return True

    def _cached_prefix(self, sequence: TokenSequence) -> list[int]:
        blocks = []
        for index in range((len(sequence.tokens) - 1) // BLOCK_TOKENS):  # the last token must run, for its logits
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            blocks.append(block)
        return blocks

    def complete(self, span: Span, accepted: int = 0) -> None:
        """Record that the span is computed, with `accepted` drafts, which must by now be among the tokens."""
        sequence = span.sequence
        end = span.end + accepted
        self.computed[self.slots[sequence]] = end
        if self._enable_prefix_caching:
            for index in range(span.start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.digest(index))
        kept = blocks_for(len(sequence.tokens))
        self.pool.release(sequence.blocks[kept:])  # those that only rejected drafts used
        del sequence.blocks[kept:]

    def release(self, sequence: TokenSequence) -> None:
        """Free its blocks. If it is scheduled again, it is recomputed from what the cache still has."""
        if sequence.blocks:
            self.pool.release(sequence.blocks)
            self._free_slots.append(self.slots.pop(sequence))
            sequence.blocks = []

    def gauges(self) -> dict[str, int]:
        return {"kv_blocks": self.pool.size, "kv_blocks_held": self.pool.size - self.pool.free, **self._counts}


def _in_turn(wanted: np.ndarray, budget: int) -> np.ndarray:
    """Each gets what it wants until the budget is spent."""
    return np.diff(np.minimum(wanted.cumsum(), budget), prepend=0)
