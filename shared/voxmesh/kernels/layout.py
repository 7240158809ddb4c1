"""Where a step's tokens, packed end to end, live in the paged KV cache."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.blocks import BLOCK_TOKENS
from voxmesh.scheduling.scheduler import Span, TokenSequence, blocks_for

SHORT_SPAN_TOKENS = 16
SHORT_CONTEXT_TOKENS = 256
TILE_TOKENS = 8  # on a GPU, this many tokens of a span share one reading of its keys
NO_SEQUENCE = TokenSequence([])


def bare_span(start: int, count: int, blocks: Sequence[int]) -> Span:
    """A span that only gives a place in the cache, for tokens that belong to no scheduler."""
    return Span(NO_SEQUENCE, start, [0] * count, blocks, False)


def cache_slots(blocks: Sequence[int], positions: np.ndarray) -> np.ndarray:
    return np.asarray(blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS


class AttentionGroup:
    """Spans of like size, which attend as one padded batch.

    Padding repeats a span's own last query and last key, so no other request's data is ever read.
    """

    def __init__(self, spans: Sequence[Span], offsets: Sequence[int], device: torch.device, first_key: int) -> None:
        self.rows = len(spans)
        counts = np.array([[len(span.tokens)] for span in spans])
        steps = np.minimum(np.arange(counts.max()), counts - 1)
        keys = np.arange(first_key, max(span.end for span in spans))
        context = np.concatenate([cache_slots(span.blocks, np.minimum(keys, span.end - 1)) for span in spans])
        self.queries = torch.as_tensor((np.array(offsets)[:, None] + steps).ravel(), device=device)
        self.context = torch.as_tensor(context, device=device)
        positions = torch.as_tensor(np.array([[span.start] for span in spans]) + steps, device=device)
        self._distance = positions[:, None, :, None] - torch.as_tensor(keys, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """The additive attention mask, [rows, 1, queries, keys]."""
        if window not in self._masks:
            is_masked = self._distance < 0 if window is None else (self._distance < 0) | (self._distance >= window)
            self._masks[window] = torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)
        return self._masks[window]


class Layout:
    """A step's attention metadata. Each part is computed on first use, since back ends need different ones.

    No query attends to a position below `first_key`.
    """

    def __init__(self, spans: Sequence[Span], device: torch.device, first_key: int = 0) -> None:
        self.spans = spans
        self._device = device
        self.first_key = first_key

    @cached_property
    def _positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.end)]

    @cached_property
    def positions(self) -> Tensor:
        return upload(np.array(self._positions), self._device)

    @cached_property
    def offsets(self) -> list[int]:
        """Span i is the tokens from [i] up to [i + 1]."""
        return list(accumulate((len(span.tokens) for span in self.spans), initial=0))

    @cached_property
    def longest(self) -> int:
        """An upper bound on the tokens of any span's context."""
        return max(span.end for span in self.spans)

    @cached_property
    def sampled(self) -> Tensor:
        ends = zip(self.spans, self.offsets[1:], strict=True)
        rows = [row for span, end in ends if span.draws_token for row in range(end - 1 - span.num_drafts, end)]
        return upload(np.array(rows, np.int64), self._device)

    @cached_property
    def slots(self) -> Tensor:
        slots = [cache_slots(span.blocks, np.arange(span.start, span.end)) for span in self.spans]
        return upload(np.concatenate(slots), self._device)

    @cached_property
    def block_tables(self) -> list[np.ndarray]:
        """Three int32 arrays: each token's position, where its block table starts, and all the tables end to end."""
        starts: list[int] = []
        blocks = array("i")
        for span in self.spans:
            starts += [len(blocks)] * len(span.tokens)
            blocks.extend(span.blocks)  # the scheduler's tables are arrays too, so this is one memcpy
        return [np.array(values, np.int32) for values in (self._positions, starts, blocks)]

    @cached_property
    def state_runs(self) -> np.ndarray:
        """An int32 row per `StateRun`: source, target, first token, tokens with drafts, replayed tokens, drafts."""
        rows = []
        first = 0
        for span in self.spans:
            for run in span.state_runs:
                drafts = span.num_drafts if run is span.state_runs[-1] else 0
                rows.append((run.source, run.target, first, run.num_tokens + drafts, run.num_replayed, drafts))
                first += run.num_tokens + drafts
        assert first == self.offsets[-1], "a span lacks its state"
        return np.array(rows, np.int32)

    @cached_property
    def state_waves(self) -> list[Tensor]:
        """`state_runs` on the device, in tables of independent runs: each span's first, its second, and so on."""
        waves = np.concatenate([np.arange(len(span.state_runs)) for span in self.spans])
        return [upload(self.state_runs[waves == wave], self._device) for wave in range(waves.max() + 1)]

    def host_pages(self) -> tuple[np.ndarray, np.ndarray]:
        """`block_tables` for the GPU: an array [tokens, 3], and the tables.

        A token's row holds its position, where its table starts, and the size of the tile that it starts, or 0.
        """
        positions, starts, blocks = self.block_tables
        if len(positions) == len(self.spans):  # each token is a tile of its own
            return np.stack([positions, starts, np.ones_like(starts)], 1), blocks
        counts = np.diff(self.offsets)
        steps = np.arange(len(positions)) - np.repeat(self.offsets[:-1], counts)
        tiles = np.minimum(counts.repeat(counts) - steps, TILE_TOKENS) * (steps % TILE_TOKENS == 0)
        return np.stack([positions, starts, tiles.astype(np.int32)], 1), blocks

    @cached_property
    def pages(self) -> tuple[Tensor, ...]:
        return tuple(upload(values, self._device) for values in self.host_pages())

    @cached_property
    def groups(self) -> list[AttentionGroup]:
        members = defaultdict(list)
        for index, span in enumerate(self.spans):
            # Short spans group by the power of two of their context, which bounds the padding.
            size_class = (span.end // SHORT_CONTEXT_TOKENS).bit_length()
            is_short = len(span.tokens) <= SHORT_SPAN_TOKENS
            members[("short", size_class) if is_short else ("alone", index)].append(index)
        return [
            AttentionGroup(
                [self.spans[i] for i in indices], [self.offsets[i] for i in indices], self._device, self.first_key
            )
            for indices in members.values()
        ]

    @cached_property
    def uniform(self) -> bool:
        """Whether there is one group, and its queries are the packed tokens as they stand."""
        return len(self.groups) == 1 and len(self.groups[0].queries) == self.offsets[-1]


class UniformLayout(Layout):
    """Spans of `count` tokens each, given as arrays, so that the host does no work for each span.

    `starts` is [spans], and `tables` is [spans, blocks].
    """

    def __init__(self, starts: np.ndarray, count: int, tables: np.ndarray, device: torch.device) -> None:
        self._starts = starts
        self._count = count
        self._tables = tables
        self._device = device
        self.first_key = 0
        self.offsets = list(range(0, len(starts) * count + 1, count))
        positions = starts[:, None] + np.arange(count)
        table_starts = np.arange(0, tables.size, tables.shape[1]).repeat(count)
        self.block_tables = [values.astype(np.int32).ravel() for values in (positions, table_starts, tables)]

    @cached_property
    def spans(self) -> Sequence[Span]:  # type: ignore[override]
        pairs = zip(self._starts.tolist(), self._tables.tolist(), strict=True)
        return [bare_span(start, self._count, table) for start, table in pairs]

    @cached_property
    def longest(self) -> int:
        return int(self._starts.max()) + self._count

    def host_pages(self) -> tuple[np.ndarray, np.ndarray]:
        positions, table_starts, blocks = self.block_tables
        pages = np.zeros((len(positions), 3), np.int32)
        pages[:, 0] = positions
        pages[:, 1] = table_starts
        tiles = np.minimum(np.arange(self._count, 0, -TILE_TOKENS), TILE_TOKENS)
        pages.reshape(-1, self._count, 3)[:, ::TILE_TOKENS, 2] = tiles
        return pages, blocks


class BufferLayout(Layout):
    """The layout of whatever a graph's buffers hold when it runs."""

    def __init__(self, pages: Tensor, tables: Tensor, first_key: int, longest: int) -> None:
        self.pages = (pages, tables)
        self._device = pages.device
        self.first_key = first_key
        self.longest = longest

    @cached_property
    def spans(self) -> Sequence[Span]:  # type: ignore[override]
        """The spans are read back from the buffers, for kernels that are not captured."""
        pages, tables = self.pages
        return [
            bare_span(start, count, tables[table : table + blocks_for(start + count)].tolist())
            for start, table, count in pages.tolist()
            if count
        ]

    @cached_property
    def state_runs(self) -> np.ndarray:
        """The runs are read back from the `state_waves` that the step has set. A run of no tokens is padding."""
        runs = torch.cat(self.state_waves).cpu().numpy()
        return runs[runs[:, 3] > 0]
