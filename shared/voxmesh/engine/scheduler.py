"""Which tokens the next step computes. The one source of truth for how far each sequence has come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from voxmesh.engine.blocks import BLOCK_TOKENS, BlockPool, block_digest


@dataclass(eq=False)
class TokenSequence:
    """Two sequences with equal leading `tokens` must have equal keys and values there."""

    tokens: list[int]
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its leading full blocks
    reused_tokens: int | None = None  # found in the prefix cache when it was first admitted

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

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

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Scheduler:
    def __init__(self, blocks: int, max_batch_tokens: int, max_batch_rows: int) -> None:
        self.pool = BlockPool(blocks)
        self._max_tokens, self._max_rows = max_batch_tokens, max_batch_rows
        self._resident: dict[TokenSequence, None] = {}  # those that hold blocks, oldest first
        self.preemptions = 0

    def schedule(self, ready: Sequence[TokenSequence]) -> list[Span]:
        """Plan a step for `ready`, most urgent first. A resident sequence that is not among them is stalled."""
        spans: list[Span] = []
        budget = self._max_tokens
        wanted = set(ready)
        stalled = [sequence for sequence in self._resident if sequence not in wanted]
        decoding = [sequence for sequence in ready if sequence.blocks and sequence.pending == 1]
        unplanned = dict.fromkeys(ready)

        def plan(sequence: TokenSequence) -> None:
            nonlocal budget
            start, count = sequence.computed, min(sequence.pending, budget)
            tokens = sequence.tokens[start : start + count]
            spans.append(Span(sequence, start, tokens, list(sequence.blocks), count == sequence.pending))
            budget -= count
            del unplanned[sequence]

        # Decodes come first, so that a long prompt never interrupts a reply. They may evict any other.
        for sequence in decoding:
            if budget == 0 or len(spans) == self._max_rows:
                return spans
            if sequence.blocks and self._reserve(sequence, stalled, unplanned):
                plan(sequence)
        admitting = True
        for sequence in list(unplanned):
            if budget == 0 or len(spans) == self._max_rows:
                break
            if not sequence.blocks and not admitting:
                continue
            if self._reserve(sequence, stalled, {} if spans or not sequence.blocks else unplanned):
                plan(sequence)
            else:
                admitting = False  # or short prompts would overtake a long one for ever
        return spans

    def _reserve(
        self, sequence: TokenSequence, stalled: list[TokenSequence], others: dict[TokenSequence, None]
    ) -> bool:
        """Give the sequence blocks for all its known tokens, preempting `stalled` and then `others`."""
        if len(sequence.blocks) >= blocks_for(len(sequence.tokens)):
            return True
        reused = [] if sequence.blocks else self._cached_prefix(sequence)
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks) - len(reused)
        while self.pool.free - self.pool.count_free(reused) < missing:
            victims = (other for other in reversed(others) if other.blocks and other is not sequence)
            victim = stalled.pop() if stalled else next(victims, None)
            if victim is None:
                return False
            self.release(victim)
            self.preemptions += 1
        if not sequence.blocks:
            self._resident[sequence] = None
            sequence.computed = len(reused) * BLOCK_TOKENS
            if sequence.reused_tokens is None:
                sequence.reused_tokens = sequence.computed
        for block in reused:
            self.pool.share(block)
        sequence.blocks += reused + [self.pool.allocate() for _ in range(missing)]
        return True

    def _cached_prefix(self, sequence: TokenSequence) -> list[int]:
        blocks = []
        for index in range(
            (len(sequence.tokens) - 1) // BLOCK_TOKENS
        ):  # the last token must run, for its logits
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            blocks.append(block)
        return blocks

    def complete(self, span: Span) -> None:
        """Record that the span's keys and values are in the cache."""
        sequence = span.sequence
        sequence.computed = span.end
        for index in range(span.start // BLOCK_TOKENS, span.end // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.digest(index))

    def release(self, sequence: TokenSequence) -> None:
        """Free its blocks. If it is scheduled again, it is recomputed from what the cache still has."""
        self.pool.release(sequence.blocks)
        self._resident.pop(sequence, None)
        sequence.blocks, sequence.computed = [], 0

    def gauges(self) -> dict[str, int]:
        return {
            "kv_blocks": self.pool.size,
            "kv_blocks_held": self.pool.size - self.pool.free,
            "preemptions": self.preemptions,
        }
