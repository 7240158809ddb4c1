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


@dataclass(eq=False)
class TokenSequence:
    """Two sequences with equal leading `tokens` must have equal keys and values there. Drafts are not among them."""

    tokens: list[int]
    max_tokens: int = 0  # the length at which it ends, which drafts must not pass
    # The scheduler alone writes the next three.
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    num_computed_tokens: int = 0
    num_running_tokens: int = 0  # in the step that is under way, with the room for its drafts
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
    state_runs: Sequence[StateRun] = ()  # for a model with recurrent layers; they cover all but the drafts

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def with_drafts(self, drafts: Sequence[int]) -> "Span":
        assert len(drafts) <= self.room, "a drafter went past its reservation"
        tokens = [*self.tokens, *drafts]
        return Span(self.sequence, self.start, tokens, self.blocks, self.samples, 0, len(drafts), self.state_runs)


@dataclass
class Plan:
    """The budget shared among resident sequences. It holds no positions, since those may still change."""

    leaders: set[TokenSequence]
    shares: dict[TokenSequence, Share]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    """A step is `schedule`, then `complete` for each span. Between them, `plan_ahead` may plan the next.

    Sequences come most urgent first, and the first `num_leaders` lead (see `Budget`); by default all do. One that holds
    blocks is resident, and if it is not ready it is stalled. With `num_states`, a resident holds a recurrent state too.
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
        self._ahead: Plan | None = None
        self._counts = dict.fromkeys(("preemptions", "steps_planned_ahead", "largest_step_tokens"), 0)

    def plan_ahead(self, ready: Sequence[TokenSequence], num_leaders: int | None = None) -> None:
        self._ahead = self._plan([sequence for sequence in ready if sequence.blocks], set(ready[:num_leaders]))

    def _plan(self, residents: Sequence[TokenSequence], leaders: set[TokenSequence]) -> Plan:
        shares = {}
        for sequence in residents:
            # Only an upper bound while a step runs, since its drafts may be rejected.
            position = sequence.num_computed_tokens + sequence.num_running_tokens
            shares[sequence] = Share(
                position,
                num_pending_tokens=max(len(sequence.tokens) - position, 1),  # one that is sampling will have a new one
                max_drafts=max(sequence.max_tokens - position - 2, 0),
                acceptance=sequence.acceptance,
                leads=sequence in leaders,
            )
        divide(self.budget, list(shares.values()), self._policy)
        return Plan(leaders, shares)

    def schedule(self, ready: Sequence[TokenSequence], num_leaders: int | None = None) -> list[Span]:
        """The next step, at the true positions."""
        self._admit(ready, ready[:num_leaders])
        residents = [sequence for sequence in ready if sequence.blocks]
        leaders = set(ready[:num_leaders])
        if leaders.isdisjoint(residents):  # they wait for blocks, which only the others can free
            leaders = set(ready)
        for sequence in residents:
            sequence.num_running_tokens = 0
        plan = self._ahead
        self._ahead = None
        if plan and plan.leaders == leaders and plan.shares.keys() == set(residents):
            self._counts["steps_planned_ahead"] += 1
        else:
            plan = self._plan(residents, leaders)
        chosen = [sequence for sequence in residents if plan.shares[sequence].num_tokens]
        for sequence in chosen:
            if sequence.blocks and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
                self._grow(sequence, ready)
        spans = [self._span(sequence, plan.shares[sequence]) for sequence in chosen if sequence.blocks]
        if chosen and not spans:  # each gave up its blocks
            return self.schedule(ready, num_leaders)
        num_tokens = sum(span.sequence.num_running_tokens for span in spans)
        self._counts["largest_step_tokens"] = max(self._counts["largest_step_tokens"], num_tokens)
        return spans

    def _admit(self, ready: Sequence[TokenSequence], leaders: Sequence[TokenSequence]) -> None:
        """Give leaders blocks for all their known tokens.

        Only a new sequence may take them from one that is ready. Or two long ones could evict each other for ever.
        """
        for sequence in leaders[: self.budget.max_rows]:
            if sequence.blocks:
                continue
            is_new = sequence.reused_tokens is None
            victims = self._stalled(ready) + (list(reversed(ready[len(leaders) :])) if is_new else [])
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
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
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
        self._catch_up(sequence)
        length = len(sequence.tokens)
        spare_tokens = (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS - length
        room = min(share.num_drafts, spare_tokens)  # drafts take only blocks that are spare
        sequence.blocks.extend(self.pool.allocate() for _ in range(blocks_for(length + room) - len(sequence.blocks)))
        start = sequence.num_computed_tokens
        tokens = sequence.tokens[start : start + share.num_tokens]
        sequence.num_running_tokens = len(tokens) + room
        end = start + len(tokens)
        runs = []
        if self.states:
            runs = self.states.plan(sequence, start, end, self._wanted_snapshots(sequence, start, end))
        return Span(sequence, start, tokens, sequence.blocks[:], end == length, room, state_runs=runs)

    def complete(self, span: Span, accepted: int = 0) -> None:
        """Record that the span is computed, with `accepted` drafts, which must by now be among the tokens."""
        sequence = span.sequence
        end = span.end + accepted
        sequence.num_computed_tokens = end
        sequence.num_running_tokens = 0
        if self.states:
            self.states.complete(sequence, span.state_runs[-1], span.end)
        if self._enable_prefix_caching:
            for index in range(span.start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self.pool.publish(sequence.blocks[index], sequence.digest(index))
        kept = blocks_for(len(sequence.tokens))
        self.pool.release(sequence.blocks[kept:])  # those that only rejected drafts used
        del sequence.blocks[kept:]

    def release(self, sequence: TokenSequence) -> None:
        """Free its blocks. If it is scheduled again, it is recomputed from what the cache still has."""
        self._ahead = None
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
