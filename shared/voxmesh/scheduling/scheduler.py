"""Which tokens the next step computes. The one source of truth for how far each sequence has come."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from voxmesh.scheduling.blocks import BLOCK_TOKENS, BlockPool, block_digest
from voxmesh.scheduling.budget import Budget, Share, divide
from voxmesh.scheduling.speculation import Acceptance, DraftPolicy
from voxmesh.scheduling.states import StatePool, StateRun

# A template may end a prompt otherwise than it writes the same turn later, so a state is kept from before that.
PROMPT_END_TOKENS = 8
PLACEHOLDER = (0,)  # the tokens of a span whose input the step in flight is still drawing


@dataclass(eq=False)
class TokenSequence:
    """Two sequences with equal leading `tokens` must have equal keys and values there. Drafts are not among them."""

    tokens: list[int]
    max_tokens: int = 0  # the length at which it ends, which drafts must not pass
    # Tokens after the next one that the worker would draw in the same step, each in a forward pass of its own.
    num_lookahead_tokens: int = 0
    # The scheduler alone writes the next three.
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    num_computed_tokens: int = 0
    num_tokens_in_flight: int = 0  # in steps that are not complete, with the room for their drafts
    digests: list[bytes] = field(default_factory=list)  # of its leading full blocks
    reused_tokens: int | None = None  # found in the prefix cache when it was first admitted
    acceptance: Acceptance = field(default_factory=Acceptance)

    @property
    def num_expected_tokens(self) -> int:
        """An upper bound on its length once the steps in flight are complete. It is reached if no draft is rejected."""
        return max(len(self.tokens), self.num_computed_tokens + self.num_tokens_in_flight + 1)

    def digest(self, index: int) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            parent = self.digests[-1] if self.digests else b""
            self.digests.append(block_digest(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.digests[index]


@dataclass(eq=False, slots=True)
class Span:
    """A sequence's share of one step: a snapshot that stays valid whatever happens to the sequence."""

    sequence: TokenSequence
    start: int
    tokens: Sequence[int]
    blocks: Sequence[int]
    samples: bool  # it reaches the last known token, so the next one is drawn
    num_draft_slots: int = 0  # the drafts, or lookahead tokens, that the budget and its blocks allow after `tokens`
    drafts: int = 0  # how many of `tokens` are drafts
    state_runs: Sequence[StateRun] = ()  # for a model with recurrent layers; they cover all but the drafts
    # Its one token is still being drawn, and `start` is an upper bound. `after` gives the true span.
    awaits_token: bool = False
    recent: Sequence[int] = ()  # the tokens up to its end that the sequence may not hold yet

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def history(self, start: int = 0) -> list[int]:
        """The sequence's tokens from `start` to the end of this span, which has no drafts."""
        num_held = self.end - len(self.recent)
        return [*self.sequence.tokens[start:num_held], *self.recent[max(0, start - num_held) :]]

    def after(self, previous_end: int, drawn: Sequence[int]) -> "Span":
        """Given where the step before ended without its drafts, and the tokens that it added."""
        start = previous_end + len(drawn) - 1
        assert self.awaits_token and start <= self.start, "a step was planned below its true position"
        return Span(self.sequence, start, drawn[-1:], self.blocks, True, self.num_draft_slots, recent=drawn)

    def with_drafts(self, drafts: Sequence[int]) -> "Span":
        assert len(drafts) <= self.num_draft_slots, "a drafter went past its reservation"
        if not drafts:
            return self
        tokens = [*self.tokens, *drafts]
        return Span(self.sequence, self.start, tokens, self.blocks, self.samples, 0, len(drafts), self.state_runs)


class _VictimInFlight(Exception):
    """A sequence must be preempted, but a step that holds it is not complete."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    """A step is `schedule`, then `complete` for each span. The next step may be scheduled between the two.

    It is then planned on an upper bound: as if every draft in flight were accepted. The bound is derived anew for each
    step from what `complete` has confirmed, so it cannot drift. A model with recurrent states takes one step at a time.

    Sequences come most urgent first, and the first `num_urgent` are urgent (see `Budget`); by default all are. One that
    holds blocks is resident, and if it is not ready it is stalled. With `num_states`, it holds a recurrent state too.
    """

    def __init__(
        self,
        blocks: int,
        budget: Budget,
        policy: DraftPolicy | None = None,
        enable_prefix_caching: bool = True,
        num_states: int = 0,
    ) -> None:
        self.budget = budget
        self.pool = BlockPool(blocks)
        self.states = StatePool(num_states) if num_states else None
        self._policy = policy
        self._enable_prefix_caching = enable_prefix_caching
        self._residents: dict[TokenSequence, None] = {}  # oldest first
        self._counts = dict.fromkeys(("preemptions", "steps_overlapped", "largest_step_tokens"), 0)

    def schedule(self, ready: Sequence[TokenSequence], num_urgent: int | None = None) -> list[Span]:
        """The next step. It is empty if it would preempt a sequence in flight: ask again when that is complete."""
        try:
            shares = self._reserve(ready, num_urgent)
        except _VictimInFlight:
            return []
        self._counts["steps_overlapped"] += any(sequence.num_tokens_in_flight for sequence in shares)
        num_tokens = 0
        spans = []
        for sequence, share in shares.items():
            spans.append(span := self._span(sequence, share))
            num_tokens += len(span.tokens) + min(span.num_draft_slots, share.num_drafts)
        self._counts["largest_step_tokens"] = max(self._counts["largest_step_tokens"], num_tokens)
        return spans

    def _reserve(self, ready: Sequence[TokenSequence], num_urgent: int | None) -> dict[TokenSequence, Share]:
        """The sequences that get a part of the budget, each with blocks for its tokens."""
        self._admit(ready, ready[:num_urgent])
        shares = self._divide_budget(ready, set(ready[:num_urgent]))
        for sequence in shares:
            if sequence.blocks and len(sequence.blocks) * BLOCK_TOKENS < sequence.num_expected_tokens:
                self._grow(sequence, ready)
        kept = {sequence: share for sequence, share in shares.items() if sequence.blocks}
        return self._reserve(ready, num_urgent) if shares and not kept else kept

    def _divide_budget(self, ready: Sequence[TokenSequence], urgent: set[TokenSequence]) -> dict[TokenSequence, Share]:
        residents = [sequence for sequence in ready if sequence.blocks]
        if urgent.isdisjoint(residents):  # they wait for blocks, which only the others can free
            urgent = set(ready)
        shares = {}
        for sequence in residents:
            position = sequence.num_computed_tokens + sequence.num_tokens_in_flight
            num_pending_tokens = len(sequence.tokens) - position
            if num_pending_tokens > 0 or position + 1 < sequence.max_tokens:  # or the step in flight may be its last
                max_drafts = max(sequence.max_tokens - position - 2, 0)
                share = Share(position, max(num_pending_tokens, 1), max_drafts, sequence.acceptance, sequence in urgent)
                shares[sequence] = share
        divide(self.budget, list(shares.values()), self._policy)
        return {sequence: share for sequence, share in shares.items() if share.num_tokens}

    def _admit(self, ready: Sequence[TokenSequence], urgent: Sequence[TokenSequence]) -> None:
        """Give the urgent sequences blocks for all their known tokens.

        Only a new sequence may take them from one that is ready. Or two long ones could evict each other for ever.
        """
        for sequence in urgent[: self.budget.max_rows]:
            if sequence.blocks:
                continue
            is_new = sequence.reused_tokens is None
            victims = self._stalled(ready) + (list(reversed(ready[len(urgent) :])) if is_new else [])
            reused, snapshot = self._reusable(sequence, 0)
            missing = blocks_for(len(sequence.tokens)) - len(reused)
            within_reach = self.pool.free + sum(len(victim.blocks) for victim in victims) >= missing
            # The first that does not fit stops the rest, or short prompts would overtake a long one for ever.
            if not (within_reach and self._make_room(missing, victims, reused)):
                return
            if self.states:
                if not self._preempt_until(partial(self.states.has_room, snapshot), victims):
                    return
                self.states.admit(sequence, snapshot, len(reused) * BLOCK_TOKENS)
            for block in reused:
                self.pool.share(block)
            sequence.blocks.extend(reused + [self.pool.allocate() for _ in range(missing)])
            sequence.num_computed_tokens = len(reused) * BLOCK_TOKENS
            if is_new:
                sequence.reused_tokens = sequence.num_computed_tokens
            self._residents[sequence] = None

    def _grow(self, sequence: TokenSequence, ready: Sequence[TokenSequence]) -> None:
        """Give a resident its next block, from those that are stalled or less urgent. Failing that, it is preempted."""
        missing = blocks_for(sequence.num_expected_tokens) - len(sequence.blocks)
        if self.pool.free < missing:
            less_urgent = ready[ready.index(sequence) + 1 :]
            if not self._make_room(missing, [*self._stalled(ready), *reversed(less_urgent)]):
                return self._preempt(sequence)
        sequence.blocks.extend(self.pool.allocate() for _ in range(missing))

    def _stalled(self, ready: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Newest first."""
        running = set(ready)
        return [sequence for sequence in reversed(self._residents) if sequence not in running]

    def _make_room(self, num_blocks: int, victims: Sequence[TokenSequence], kept: Sequence[int] = ()) -> bool:
        """Preempt the victims in turn, until that many blocks are free apart from `kept`."""
        return self._preempt_until(lambda: self.pool.free - self.pool.count_free(kept) >= num_blocks, victims)

    def _preempt_until(self, has_room: Callable[[], bool], victims: Sequence[TokenSequence]) -> bool:
        holders = (victim for victim in victims if victim.blocks)
        while not has_room():
            if (victim := next(holders, None)) is None:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: TokenSequence) -> None:
        if sequence.num_tokens_in_flight:
            raise _VictimInFlight
        self.release(sequence)
        self._counts["preemptions"] += 1

    def _cached_blocks(self, sequence: TokenSequence, first: int) -> list[int]:
        """Those that hold the sequence's blocks from number `first` on, up to the first that is missing."""
        blocks = []
        for index in range(first, (len(sequence.tokens) - 1) // BLOCK_TOKENS):  # the last token must run, for logits
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            blocks.append(block)
        return blocks

    def _reusable(self, sequence: TokenSequence, first: int) -> tuple[list[int], int | None]:
        """The cached blocks. If there are states: only up to the last that has a snapshot, and its slot."""
        blocks = self._cached_blocks(sequence, first)
        while self.states and blocks:
            if (snapshot := self.states.slots.find(sequence.digest(first + len(blocks) - 1))) is not None:
                return blocks, snapshot
            blocks.pop()
        return blocks, None

    def _wanted_snapshots(self, sequence: TokenSequence, start: int, end: int) -> dict[int, bytes]:
        """Near the prompt's end, for its next turn, and where it parts from other prompts, for more such."""
        positions = [(len(sequence.tokens) - PROMPT_END_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS]
        first = start // BLOCK_TOKENS
        shared_tokens = (first + len(self._cached_blocks(sequence, first))) * BLOCK_TOKENS
        if shared_tokens > (sequence.reused_tokens or 0) + BLOCK_TOKENS:
            positions.append(shared_tokens)
        return {at: sequence.digest(at // BLOCK_TOKENS - 1) for at in positions if start < at <= end}

    def _catch_up(self, sequence: TokenSequence) -> None:
        """Take over what another sequence has computed of its prompt since it was admitted."""
        first = sequence.num_computed_tokens // BLOCK_TOKENS
        cached, snapshot = self._reusable(sequence, first)
        if cached:
            end = first + len(cached)
            if self.states and snapshot is not None:
                self.states.skip_to(sequence, snapshot, end * BLOCK_TOKENS)
            for block in cached:
                self.pool.share(block)
            self.pool.release(sequence.blocks[first:end])
            sequence.blocks[first:end] = array("i", cached)
            if sequence.reused_tokens == sequence.num_computed_tokens:
                sequence.reused_tokens = end * BLOCK_TOKENS
            sequence.num_computed_tokens = end * BLOCK_TOKENS

    def _span(self, sequence: TokenSequence, share: Share) -> Span:
        if share.num_pending_tokens > 1 and not sequence.num_tokens_in_flight:
            self._catch_up(sequence)
        start = sequence.num_computed_tokens + sequence.num_tokens_in_flight
        awaits_token = start >= len(sequence.tokens)
        tokens = PLACEHOLDER if awaits_token else sequence.tokens[start : start + share.num_tokens]
        end = start + len(tokens)
        samples = end >= len(sequence.tokens)
        room = share.num_drafts or (samples and min(sequence.num_lookahead_tokens, sequence.max_tokens - end - 1))
        room = self._reserve_room(sequence, end, room) if room > 0 else 0
        sequence.num_tokens_in_flight += len(tokens) + room
        runs: Sequence[StateRun] = ()
        if self.states:
            assert not awaits_token, "a recurrent state cannot be planned ahead"
            runs = self.states.plan(sequence, start, end, self._wanted_snapshots(sequence, start, end))
        return Span(sequence, start, tokens, sequence.blocks[:], samples, room, 0, runs, awaits_token)

    def _reserve_room(self, sequence: TokenSequence, end: int, wanted: int) -> int:
        """For tokens after `end`, from blocks that are spare."""
        room = min(wanted, (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS - end)
        for _ in range(blocks_for(end + room) - len(sequence.blocks)):
            sequence.blocks.append(self.pool.allocate())
        return room

    def complete(self, span: Span, accepted: int = 0) -> None:
        """Record that the span is computed, with `accepted` drafts, which must by now be among the tokens."""
        sequence = span.sequence
        start = sequence.num_computed_tokens  # the true one, where the span's may be an upper bound
        end = sequence.num_computed_tokens = start + len(span.tokens) + accepted
        sequence.num_tokens_in_flight -= len(span.tokens) + span.num_draft_slots
        if self.states:
            self.states.complete(sequence, span.state_runs[-1], span.end)
        if self._enable_prefix_caching:
            for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.digest(index))
        if accepted < span.num_draft_slots:  # free the blocks that only rejected drafts used
            kept = blocks_for(max(len(sequence.tokens), end + sequence.num_tokens_in_flight))
            self.pool.release(sequence.blocks[kept:])
            del sequence.blocks[kept:]

    def release(self, sequence: TokenSequence) -> None:
        """Free its blocks. If it is scheduled again, it is recomputed from what the cache still has.

        A step in flight may still write to them. That is safe, since a device runs a stage's steps in order.
        """
        sequence.num_tokens_in_flight = 0
        if sequence.blocks:
            self.pool.release(sequence.blocks)
            del sequence.blocks[:]
            del self._residents[sequence]
            if self.states:
                self.states.release(sequence)

    def gauges(self) -> dict[str, int]:
        gauges = {"kv_blocks": self.pool.size, "kv_blocks_held": self.pool.size - self.pool.free, **self._counts}
        if self.states:
            slots = self.states.slots
            gauges |= {"states": slots.size, "states_held": slots.size - slots.free}
        return gauges
