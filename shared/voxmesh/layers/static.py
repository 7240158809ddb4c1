"""A step over fixed buffers, padded to one of a few sizes: the form that a CUDA graph can replay."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from voxmesh.kernels.check import agrees
from voxmesh.kernels.layout import BufferLayout, Layout
from voxmesh.scheduling.scheduler import Span

if TYPE_CHECKING:
    from voxmesh.layers.decoder import Decoder

log = logging.getLogger(__name__)
Inputs = Sequence[np.ndarray | Tensor]
ALIGNMENT = 256


def buckets(limit: int) -> list[int]:
    """1, 2, 4, 8, 16, then 24, 32, 48, 64, 96 and so on, up to the limit itself."""
    powers = [2**exponent for exponent in range(limit.bit_length())]
    sizes = [*powers, *(power * 3 // 2 for power in powers if power >= 16)]
    return [*sorted(size for size in sizes if size < limit), limit]


class StaticStep:
    """Runs `step(layout, *inputs)`, whose inputs and output have a row for each `row_tokens` tokens.

    A padding row is all zeros, which the step must accept, and its tokens live in the decoder's spare block.
    `example(rows)` gives the spans and inputs of at most that many rows, on which each graph is checked.
    """

    @torch.inference_mode()
    def __init__(
        self,
        name: str,
        decoder: "Decoder",
        step: Callable[..., Tensor],
        example: Callable[[int], tuple[Sequence[Span], Inputs]],
        max_rows: int,
        row_tokens: int = 1,
    ) -> None:
        self._decoder = decoder
        self._step = step
        self._device = decoder.kernels.device
        self.name = name
        self.max_rows = max_rows
        self._row_tokens = row_tokens
        self._forms = [(own.shape[1:], own.dtype) for own in map(torch.as_tensor, example(1)[1])]
        # One buffer holds all the inputs, so one copy fills them. The block tables are last, and vary in length.
        capacity = self._offsets(max_rows)[-1] + 4 * max_rows * row_tokens * decoder.blocks
        self._buffer = torch.zeros(capacity, dtype=torch.uint8, device=self._device)
        sizes = buckets(max_rows)[::-1]  # the later graphs fit in the memory of the first
        self._views = {rows: self._carve(self._buffer, rows) for rows in sizes}
        self._replays = {rows: self._capture(rows, *example(rows)) for rows in sizes}

    def _fields(self, rows: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        pages = ((rows * self._row_tokens, 3), torch.int32)
        return [*(((rows, *shape), dtype) for shape, dtype in self._forms), pages]

    def _offsets(self, rows: int) -> list[int]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._fields(rows)]
        return np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()

    def _carve(self, memory: Tensor, rows: int) -> list[Tensor]:
        """The inputs, the pages and the block tables."""
        *parts, tables = memory.tensor_split(self._offsets(rows)[1:])
        fields = zip(parts, self._fields(rows), strict=True)
        views = [part.view(dtype)[: math.prod(shape)].view(shape) for part, (shape, dtype) in fields]
        return [*views, tables.view(torch.int32)]

    def _load(self, rows: int, spans: Sequence[Span], inputs: Inputs) -> None:
        missing = rows * self._row_tokens - sum(len(span.tokens) for span in spans)
        pages, tables = Layout([*spans, *[self._decoder.padding] * missing], self._device).host_pages()
        size = self._offsets(rows)[-1] + tables.nbytes
        pinned = self._device.type == "cuda"
        staging = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
        staging.numpy().fill(0)
        for view, values in zip(self._carve(staging, rows), [*inputs, pages, tables], strict=True):
            if isinstance(values, np.ndarray):
                view.numpy()[: len(values)] = values
        self._buffer[:size].copy_(staging, non_blocking=True)
        for view, values in zip(self._views[rows], inputs, strict=False):
            if isinstance(values, Tensor):
                view[: len(values)] = values

    def _run(self, rows: int) -> Tensor:
        *inputs, pages, tables = self._views[rows]
        decoder = self._decoder
        return self._step(BufferLayout(pages, tables, decoder.first_key, decoder.context_tokens), *inputs)

    def _capture(self, rows: int, spans: Sequence[Span], inputs: Inputs) -> Callable[[], Tensor]:
        """It is captured on padding alone, so a value that was baked into the graph shows in the check."""
        kernels = self._decoder.kernels
        eager = partial(self._run, rows)
        replay = None
        name = f"the graph of {self.name} for {rows} rows"
        self._load(rows, [], [own[:0] for own in inputs])
        try:
            replay = kernels.capture(eager)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.error("%s could not be captured, and runs without: %s", name, error)
        if not self._decoder.min_over_ranks(replay is not None) or replay is None:
            return eager
        self._load(rows, spans, inputs)
        used = len(inputs[0])
        sound = agrees(name, kernels.dtype, lambda: [replay()[:used].clone()], lambda: [eager()[:used]])
        return replay if self._decoder.min_over_ranks(sound) else eager

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], *inputs: np.ndarray | Tensor) -> Tensor:
        """The output's true rows. Nothing here waits for the device."""
        used = len(inputs[0])
        rows = min(size for size in self._replays if size >= used)
        self._load(rows, spans, inputs)
        return self._replays[rows]()[:used].clone()
