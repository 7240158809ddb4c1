"""Running any function of tensors as a CUDA graph: over fixed buffers, padded to one of a few sizes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels.check import agrees, stop_startup
from voxmesh.kernels.layout import BufferLayout, Layout
from voxmesh.kernels.reference import Kernels
from voxmesh.kernels.transfer import upload
from voxmesh.scheduling.scheduler import blocks_for

Inputs = Sequence[Any]  # NumPy arrays and device tensors, after a `Layout` if the step has a paged KV cache
ALIGNMENT_BYTES = 256
MAX_BUCKET_GAP = 128  # the most rows between two graph sizes, since padding costs as much as real rows do
MAX_TABLES = 512  # the buffer holds this many block tables of a full context
AVOID_GRAPHS = "Start with --cuda-graphs off to run without graphs, several times slower"


def buckets(limit: int) -> list[int]:
    """1, 2, 4, 8, 16, then 24, 32, 48, 64, 96 and so on, up to the limit itself."""
    powers = [2**exponent for exponent in range(limit.bit_length())]
    sizes = {
        *powers,
        *(power * 3 // 2 for power in powers if power >= 16),
        *range(MAX_BUCKET_GAP, limit, MAX_BUCKET_GAP),
    }
    return [*sorted(size for size in sizes if size < limit), limit]


@dataclass(frozen=True)
class Paging:
    """The KV cache that a step uses. Padding tokens live in `padding_block`, which no request holds."""

    padding_block: int
    first_key: int
    context_tokens: int
    row_tokens: int = 1  # the tokens that each row of the step's inputs holds


@dataclass
class _Graph:
    rows: int
    byte_offsets: list[int]  # where each input, then the pages, then the block tables start in the runner's buffer
    views: list[Tensor]
    replay: Callable[[], Tensor] | None = None


class GraphRunner:
    """Calls `step(*inputs)`, whose inputs and output have the same number of rows. With `paging`, a `Layout` is first.

    If the kernels capture graphs, a call of up to `max_rows` is padded with rows of zeros, which the step must accept,
    and replayed. Any other call runs the step directly, so a model has one forward path.

    `example(rows)` gives inputs of at most that many rows. Each graph must give the step's own output for them.
    """

    @torch.inference_mode()
    def __init__(
        self,
        name: str,
        kernels: Kernels,
        step: Callable[..., Tensor],
        example: Callable[[int], Inputs],
        max_rows: int,
        paging: Paging | None = None,
    ) -> None:
        self.name = name
        self._kernels = kernels
        self._step = step
        self._paging = paging
        self.sizes = buckets(max_rows) if kernels.max_graph_tokens and max_rows else []
        self._graphs: dict[int, _Graph] = {}
        if not self.sizes:
            return
        self._row_specs = [(row.shape[1:], row.dtype) for row in map(torch.as_tensor, example(1)[bool(paging) :])]
        self._table_capacity = 0
        if paging:
            self._table_capacity = 1 + min(max_rows * paging.row_tokens, MAX_TABLES) * blocks_for(paging.context_tokens)
        # One buffer holds all the inputs, so that one copy fills them.
        capacity = self._byte_offsets(max_rows)[-1] + self._table_capacity * torch.int32.itemsize
        self._buffer = torch.zeros(capacity, dtype=torch.uint8, device=kernels.device)
        for rows in reversed(self.sizes):  # the smaller graphs fit in the memory of the largest
            self._graphs[rows] = self._capture(rows, example(rows))

    def _input_specs(self, rows: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        specs = [((rows, *shape), dtype) for shape, dtype in self._row_specs]
        return [*specs, ((rows * self._paging.row_tokens, 3), torch.int32)] if self._paging else specs

    def _byte_offsets(self, rows: int) -> list[int]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._input_specs(rows)]
        return np.cumsum([0, *(size + -size % ALIGNMENT_BYTES for size in sizes)]).tolist()

    def _capture(self, rows: int, example: Inputs) -> _Graph:
        """A graph is captured on padding alone, so a value that was baked into the graph shows in the check."""
        byte_offsets = self._byte_offsets(rows)
        *parts, tables = self._buffer.tensor_split(byte_offsets[1:])
        specs = zip(parts, self._input_specs(rows), strict=True)
        views = [part.view(dtype)[: math.prod(shape)].view(shape) for part, (shape, dtype) in specs]
        graph = _Graph(rows, byte_offsets, [*views, tables.view(torch.int32)])
        name = f"the graph of {self.name} for {rows} rows"
        eager = partial(self._run_on_buffer, graph)
        layout, inputs = self._split(example)
        self._load(graph, layout and Layout([], self._kernels.device), [values[:0] for values in inputs])
        try:
            graph.replay = replay = self._kernels.capture(eager)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise StartupError(f"{name} could not be captured: {error}. {AVOID_GRAPHS}") from error
        self._load(graph, layout, inputs)
        num_rows = len(inputs[0])
        stop = partial(stop_startup, AVOID_GRAPHS)
        agrees(name, self._kernels.dtype, lambda: [replay()[:num_rows].clone()], lambda: [eager()[:num_rows]], stop)
        return graph

    def _split(self, inputs: Inputs) -> tuple[Layout | None, Inputs]:
        return (inputs[0], inputs[1:]) if self._paging else (None, inputs)

    def _run_on_buffer(self, graph: _Graph) -> Tensor:
        if self._paging is None:
            return self._step(*graph.views[:-1])
        *inputs, pages, tables = graph.views
        return self._step(BufferLayout(pages, tables, self._paging.first_key, self._paging.context_tokens), *inputs)

    def _padded_pages(self, layout: Layout, rows: int) -> list[np.ndarray]:
        paging = self._paging
        assert paging is not None
        pages, tables = layout.host_pages()
        padded = np.empty((rows * paging.row_tokens, 3), np.int32)
        padded[: len(pages)] = pages
        padded[len(pages) :] = paging.first_key, len(tables), 1
        return [padded, np.append(tables, np.int32(paging.padding_block))]

    def _load(self, graph: _Graph, layout: Layout | None, inputs: Inputs) -> None:
        paged = self._padded_pages(layout, graph.rows) if layout else []
        size = graph.byte_offsets[-1] + (paged[1].nbytes if paged else 0)
        staging = torch.empty(size, dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        host_bytes = staging.numpy()
        host_bytes.fill(0)
        for values, offset, view in zip([*inputs, *paged], graph.byte_offsets, graph.views, strict=False):
            if isinstance(values, np.ndarray):
                assert values.itemsize == view.itemsize and values.shape[1:] == view.shape[1:], self.name
                host_bytes[offset : offset + values.nbytes] = values.ravel().view(np.uint8)
        self._buffer[:size].copy_(staging, non_blocking=True)
        for values, view in zip(inputs, graph.views, strict=False):
            if isinstance(values, Tensor):
                view[: len(values)] = values

    def __call__(self, *inputs: Any) -> Tensor:
        """Return the step's output, without padding. Nothing here waits for the device."""
        layout, arrays = self._split(inputs)
        num_rows = len(arrays[0])
        index = bisect_left(self.sizes, num_rows)
        if index == len(self.sizes) or (layout and len(layout.block_tables[2]) >= self._table_capacity):
            device = self._kernels.device
            return self._step(*(upload(value, device) if isinstance(value, np.ndarray) else value for value in inputs))
        graph = self._graphs[self.sizes[index]]
        assert graph.replay is not None
        with torch.inference_mode():
            self._load(graph, layout, arrays)
            return graph.replay()[:num_rows].clone()
