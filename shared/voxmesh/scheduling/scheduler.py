"""Which tokens the next step computes. The one source of truth for how far each sequence has come."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from voxmesh.scheduling.blocks import BLOCK_TOKENS, BlockPool, block_digest
from voxmesh.scheduling.budget import Allocation, Budget, divide_budget
from voxmesh.scheduling.speculation import AcceptanceRate, DraftPolicy
from voxmesh.scheduling.states import StatePool, StateRun

# A chat template may end a prompt differently from how it later writes the same turn, so a recurrent state's snapshot
# is taken at least this many tokens before the prompt's end.
PROMPT_END_TOKENS = 8
PLACEHOLDER = (0,)  # A span has these tokens while the step in flight is still drawing its input.


@dataclass(eq=False)
class TokenSequence:
    """Sequences with equal leading `tokens` must have equal keys and values there. `tokens` holds no drafts."""

    tokens: list[int]
    max_tokens: int = 0  # The sequence ends at this length, which drafts must not pass.
    cache_salt: str = ""  # Only sequences with the same salt share blocks.
    # The worker would draw this many more tokens after the next in the same step, each in a separate forward pass.
    num_lookahead_tokens: int = 0
    # The scheduler alone writes the next three.
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    num_computed_tokens: int = 0
    num_tokens_in_flight: int = 0  # This counts the tokens and draft slots of steps that are not complete.
    digests: list[bytes] = field(default_factory=list)  # These hash the leading full blocks.
    num_cached_tokens: int | None = None  # The prefix cache had this many at the sequence's first admission.
    acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)

    @property
    def num_expected_tokens(self) -> int:
        """An upper bound on its length once the steps in flight are complete. It is reached if no draft is rejected."""
        return max(len(self.tokens), self.num_computed_tokens + self.num_tokens_in_flight + 1)

    def digest(self, index: int) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            parent = self.digests[-1] if self.digests else hashlib.sha256(self.cache_salt.encode()).digest()
            self.digests.append(block_digest(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.digests[index]


@dataclass(eq=False, slots=True)
class Span:
    """A sequence's part of one step. It is a snapshot, which stays valid whatever happens to the sequence."""

    sequence: TokenSequence
    start: int
    tokens: Sequence[int]
    blocks: Sequence[int]
    draws_token: bool  # The span reaches the last known token, so the next one is drawn.
    num_draft_slots: int = 0  # This many drafts or lookahead tokens may follow `tokens`.
    num_drafts: int = 0  # This many of `tokens` are drafts.
    state_runs: Sequence[StateRun] = ()  # Recurrent layers run these, which cover all tokens but the drafts.
    # The span's one token is still being drawn, and `start` is an upper bound. `resolve` gives the true span.
    awaits_token: bool = False
    recent: Sequence[int] = ()  # These tokens end the span, and the sequence may not hold them yet.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def history(self, start: int = 0) -> list[int]:
        """Return the sequence's tokens from `start` to the end of this span, which must have no drafts."""
        num_held = self.end - len(self.recent)
        return [*self.sequence.tokens[start:num_held], *self.recent[max(0, start - num_held) :]]

    def resolve(self, previous_end: int, drawn: Sequence[int]) -> "Span":
        """Return the true span, given the previous span's end without its drafts, and the tokens that it added."""
        start = previous_end + len(drawn) - 1
        assert self.awaits_token and start <= self.start, "a step was planned below its true position"
        return Span(self.sequence, start, drawn[-1:], self.blocks, True, self.num_draft_slots, recent=drawn)

    def with_drafts(self, drafts: Sequence[int]) -> "Span":
        assert len(drafts) <= self.num_draft_slots, "a drafter went past its reservation"
        if not drafts:
            return self
        tokens = [*self.tokens, *drafts]
        return Span(self.sequence, self.start, tokens, self.blocks, self.draws_token, 0, len(drafts), self.state_runs)


class _VictimInFlight(Exception):
    """A sequence must be preempted, but a step that holds it is not complete."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    """A step is `schedule`, then `complete` for each span. The next step may be scheduled between the two.

    Such a step is planned on an upper bound, as if every draft in flight were accepted. The bound is derived anew for
    each step from what `complete` has confirmed, so it cannot drift. A recurrent model takes one step at a time.

    Sequences are given most urgent first, and the first `num_urgent` are urgent (see `Budget`); by default all are. A
    sequence is running while it holds blocks, and stalled if it is running but not ready. With `num_states`, a running
    sequence holds a recurrent state too.
    """

    def __init__(
        self,
        num_blocks: int,
        budget: Budget,
        policy: DraftPolicy | None = None,
        enable_prefix_caching: bool = True,
        num_states: int = 0,
    ) -> None:
        self.budget = budget
        self.pool = BlockPool(num_blocks)
        self.states = StatePool(num_states) if num_states else None
        self.draft_policy = policy
        self._enable_prefix_caching = enable_prefix_caching
        self._running: dict[TokenSequence, None] = {}  # The oldest comes first.
        self._counts = dict.fromkeys(("preemptions", "steps_overlapped", "largest_step_tokens"), 0)

    def schedule(self, ready: Sequence[TokenSequence], num_urgent: int | None = None) -> list[Span]:
        """Return the next step's spans. There are none if a sequence in flight must be preempted: ask again later."""
        try:
            allocations = self._reserve(ready, num_urgent)
        except _VictimInFlight:
            return []
        self._counts["steps_overlapped"] += any(sequence.num_tokens_in_flight for sequence in allocations)
        num_tokens = 0
        spans = []
        for sequence, allocation in allocations.items():
            spans.append(span := self._make_span(sequence, allocation))
            num_tokens += len(span.tokens) + min(span.num_draft_slots, allocation.num_drafts)
        self._counts["largest_step_tokens"] = max(self._counts["largest_step_tokens"], num_tokens)
        return spans

    def _reserve(self, ready: Sequence[TokenSequence], num_urgent: int | None) -> dict[TokenSequence, Allocation]:
        """Return the sequences that get a part of the budget, after giving each the blocks for its tokens."""
        self._admit(ready, ready[:num_urgent])
        allocations = self._allocate_tokens(ready, set(ready[:num_urgent]))
        for sequence in allocations:
            if sequence.blocks and len(sequence.blocks) * BLOCK_TOKENS < sequence.num_expected_tokens:
                self._append_blocks(sequence, ready)
        kept = {sequence: allocation for sequence, allocation in allocations.items() if sequence.blocks}
        return self._reserve(ready, num_urgent) if allocations and not kept else kept

    def _allocate_tokens(
        self, ready: Sequence[TokenSequence], urgent: set[TokenSequence]
    ) -> dict[TokenSequence, Allocation]:
        running = [sequence for sequence in ready if sequence.blocks]
        if urgent.isdisjoint(running):  # The urgent sequences wait for blocks, which only the others can free.
            urgent = set(ready)
        allocations = {}
        for sequence in running:
            position = sequence.num_computed_tokens + sequence.num_tokens_in_flight
            num_pending_tokens = len(sequence.tokens) - position
            if num_pending_tokens <= 0 and position + 1 >= sequence.max_tokens:
                continue  # The step in flight may be the sequence's last.
            max_drafts = max(sequence.max_tokens - position - 2, 0)
            allocations[sequence] = Allocation(
                position, max(num_pending_tokens, 1), max_drafts, sequence.acceptance, sequence in urgent
            )
        divide_budget(self.budget, list(allocations.values()), self.draft_policy)
        return {sequence: allocation for sequence, allocation in allocations.items() if allocation.num_tokens}

    def _admit(self, ready: Sequence[TokenSequence], urgent: Sequence[TokenSequence]) -> None:
        """Give the urgent sequences blocks for all their known tokens.

        Only a new sequence may preempt one that is ready. Otherwise two long sequences could evict each other for ever.
        """
        for sequence in urgent[: self.budget.max_rows]:
            if sequence.blocks:
                continue
            is_new = sequence.num_cached_tokens is None
            victims = self._stalled(ready) + (list(reversed(ready[len(urgent) :])) if is_new else [])
            reused, snapshot = self._reusable_prefix(sequence, 0)
            num_new_blocks = blocks_for(len(sequence.tokens)) - len(reused)
            can_fit = self.pool.num_free + sum(len(victim.blocks) for victim in victims) >= num_new_blocks
            # The first that does not fit stops the rest, or short prompts would overtake a long one for ever.
            if not (can_fit and self._free_blocks(num_new_blocks, victims, reused)):
                return
            if self.states:
                if not self._preempt_until(partial(self.states.can_admit, snapshot), victims):
                    return
                self.states.admit(sequence, snapshot, len(reused) * BLOCK_TOKENS)
            for block in reused:
                self.pool.acquire(block)
            sequence.blocks.extend(reused + [self.pool.allocate() for _ in range(num_new_blocks)])
            sequence.num_computed_tokens = len(reused) * BLOCK_TOKENS
            if is_new:
                sequence.num_cached_tokens = sequence.num_computed_tokens
            self._running[sequence] = None

    def _append_blocks(self, sequence: TokenSequence, ready: Sequence[TokenSequence]) -> None:
        """Give a running sequence its next blocks, by preempting stalled or less urgent ones, or else preempt it."""
        num_new_blocks = blocks_for(sequence.num_expected_tokens) - len(sequence.blocks)
        if self.pool.num_free < num_new_blocks:
            less_urgent = ready[ready.index(sequence) + 1 :]
            if not self._free_blocks(num_new_blocks, [*self._stalled(ready), *reversed(less_urgent)]):
                return self._preempt(sequence)
        sequence.blocks.extend(self.pool.allocate() for _ in range(num_new_blocks))

    def _stalled(self, ready: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Return the running sequences that are not ready, newest first."""
        ready_set = set(ready)
        return [sequence for sequence in reversed(self._running) if sequence not in ready_set]

    def _free_blocks(self, num_blocks: int, victims: Sequence[TokenSequence], kept: Sequence[int] = ()) -> bool:
        """Preempt the victims in turn, until that many blocks are free apart from `kept`."""
        return self._preempt_until(lambda: self.pool.num_free - self.pool.count_free(kept) >= num_blocks, victims)

    def _preempt_until(self, is_satisfied: Callable[[], bool], victims: Sequence[TokenSequence]) -> bool:
        candidates = (victim for victim in victims if victim.blocks)
        while not is_satisfied():
            if (victim := next(candidates, None)) is None:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: TokenSequence) -> None:
        if sequence.num_tokens_in_flight:
            raise _VictimInFlight
        self.release(sequence)
        self._counts["preemptions"] += 1

    def _cached_blocks(self, sequence: TokenSequence, first: int) -> list[int]:
        """Return the cached blocks that match the sequence's from index `first` on, up to the first miss."""
        blocks = []
        # The last token is always computed, since its logits are needed.
        for index in range(first, (len(sequence.tokens) - 1) // BLOCK_TOKENS):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            blocks.append(block)
        return blocks

    def _reusable_prefix(self, sequence: TokenSequence, first: int) -> tuple[list[int], int | None]:
        """Return the cached blocks and a snapshot's slot. A recurrent model's prefix ends at its last snapshot."""
        blocks = self._cached_blocks(sequence, first)
        while self.states and blocks:
            if (snapshot := self.states.slots.find(sequence.digest(first + len(blocks) - 1))) is not None:
                return blocks, snapshot
            blocks.pop()
        return blocks, None

    def _wanted_snapshots(self, sequence: TokenSequence, start: int, end: int) -> dict[int, bytes]:
        """Return digests by position, for the snapshots worth taking in this span.

        One near the prompt's end serves the next turn. One where the prompt diverges from others serves more such
        prompts.
        """
        positions = [(len(sequence.tokens) - PROMPT_END_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS]
        first = start // BLOCK_TOKENS
        shared_tokens = (first + len(self._cached_blocks(sequence, first))) * BLOCK_TOKENS
        if shared_tokens > (sequence.num_cached_tokens or 0) + BLOCK_TOKENS:
            positions.append(shared_tokens)
        return {at: sequence.digest(at // BLOCK_TOKENS - 1) for at in positions if start < at <= end}

    def _adopt_cached_blocks(self, sequence: TokenSequence) -> None:
        """Take over what another sequence has computed of its prompt since it was admitted."""
        first = sequence.num_computed_tokens // BLOCK_TOKENS
        cached, snapshot = self._reusable_prefix(sequence, first)
        if cached:
            end = first + len(cached)
            if self.states and snapshot is not None:
                self.states.skip_to(sequence, snapshot, end * BLOCK_TOKENS)
            for block in cached:
                self.pool.acquire(block)
            self.pool.release(sequence.blocks[first:end])
            sequence.blocks[first:end] = array("i", cached)
            if sequence.num_cached_tokens == sequence.num_computed_tokens:
                sequence.num_cached_tokens = end * BLOCK_TOKENS
            sequence.num_computed_tokens = end * BLOCK_TOKENS

    def _make_span(self, sequence: TokenSequence, allocation: Allocation) -> Span:
        if allocation.num_pending_tokens > 1 and not sequence.num_tokens_in_flight:
            self._adopt_cached_blocks(sequence)
        start = sequence.num_computed_tokens + sequence.num_tokens_in_flight
        awaits_token = start >= len(sequence.tokens)
        tokens = PLACEHOLDER if awaits_token else sequence.tokens[start : start + allocation.num_tokens]
        end = start + len(tokens)
        draws_token = end >= len(sequence.tokens)
        num_slots = allocation.num_drafts
        if draws_token and not num_slots:
            num_slots = min(sequence.num_lookahead_tokens, sequence.max_tokens - end - 1)
        num_slots = self._reserve_draft_slots(sequence, end, num_slots) if num_slots > 0 else 0
        sequence.num_tokens_in_flight += len(tokens) + num_slots
        runs: Sequence[StateRun] = ()
        if self.states:
            assert not awaits_token, "a recurrent state cannot be planned ahead"
            runs = self.states.plan(sequence, start, end, self._wanted_snapshots(sequence, start, end))
        return Span(sequence, start, tokens, sequence.blocks[:], draws_token, num_slots, 0, runs, awaits_token)

    def _reserve_draft_slots(self, sequence: TokenSequence, end: int, wanted: int) -> int:
        """Reserve up to `wanted` slots after `end`, from free blocks alone, and return how many."""
        num_slots = min(wanted, (len(sequence.blocks) + self.pool.num_free) * BLOCK_TOKENS - end)
        for _ in range(blocks_for(end + num_slots) - len(sequence.blocks)):
            sequence.blocks.append(self.pool.allocate())
        return num_slots

    def complete(self, span: Span, accepted: int = 0) -> None:
        """Record that the span is computed, with `accepted` drafts, which must by now be among the tokens."""
        sequence = span.sequence
        start = sequence.num_computed_tokens  # This is the true start. The span's may be an upper bound.
        end = sequence.num_computed_tokens = start + len(span.tokens) + accepted
        sequence.num_tokens_in_flight -= len(span.tokens) + span.num_draft_slots
        if self.states:
            self.states.complete(sequence, span.state_runs[-1], span.end)
        if self._enable_prefix_caching:
            for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.digest(index))
        if accepted < span.num_draft_slots:  # Free the blocks that only rejected drafts used.
            kept = blocks_for(max(len(sequence.tokens), end + sequence.num_tokens_in_flight))
            self.pool.release(sequence.blocks[kept:])
            del sequence.blocks[kept:]

    def release(self, sequence: TokenSequence) -> None:
        """Free the sequence's blocks. If it is scheduled again, it is recomputed from what the cache still has.

        A step in flight may still write to those blocks. That is safe, since a device runs a stage's steps in order.
        """
        sequence.num_tokens_in_flight = 0
        if sequence.blocks:
            self.pool.release(sequence.blocks)
            del sequence.blocks[:]
            del self._running[sequence]
            if self.states:
                self.states.release(sequence)

    def gauges(self) -> dict[str, int]:
        gauges = {"kv_blocks": self.pool.size, "kv_blocks_held": self.pool.size - self.pool.num_free, **self._counts}
        if self.states:
            slots = self.states.slots
            gauges |= {"states": slots.size, "states_held": slots.size - slots.num_free}
        return gauges
