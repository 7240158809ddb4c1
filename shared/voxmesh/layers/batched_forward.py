"""Letting the requests of a step share padded batches and graphs, while each one's code is written for itself alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.kernels.graphs import GraphRunner
from voxmesh.layers.padding import UNPADDED, RightPadding
from voxmesh.runtime.time_slicing import Sliceable, run_to_end

MAX_BATCH_SIZE = 16


def pads_batches(kernels: Kernels) -> bool:
    """On a CPU one request fills the cores, so padding would only add work and delay the most urgent request."""
    return bool(kernels.max_graph_tokens) or kernels.device.type != "cpu"


def random_inputs(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Return small values for an `example`, on which each graph is checked."""
    generator = torch.Generator().manual_seed(0)
    return [(0.1 * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


@dataclass
class _Call:
    inputs: Sequence[Tensor]
    output: Tensor | None = None

    @property
    def length(self) -> int:
        return len(self.inputs[0])


class BatchedForward:
    """Wraps `forward(padding, *inputs)`. A request calls this with its own inputs, of which the first sets its length.

    On a GPU a call yields once. The first call to resume runs all that are waiting by then, so requests that are
    advanced in turn, by `finish_together`, share batches. Each input is then padded to the length that it has in
    `example(size)`, for one of `sizes`, and the requests are joined end to end. At least `min_padding` positions follow
    each, so that no convolution reads its neighbour. There is a graph for each size and number of requests, up to
    `max_positions` in all. A request that fits no size runs alone, as every request does on a CPU.
    """

    def __init__(
        self,
        name: str,
        kernels: Kernels,
        forward: Callable[..., Sliceable[Tensor]],
        example: Callable[[int], Sequence[Tensor]],
        sizes: Sequence[int],
        max_positions: int,
        min_padding: int,
    ) -> None:
        self._forward = forward
        self._min_padding = min_padding
        self._waiting: list[_Call] = []
        self._runners: dict[int, GraphRunner] = {}
        self._input_lengths: dict[int, list[int]] = {}
        self._max_rows = {size: min(MAX_BATCH_SIZE, max(1, max_positions // size)) for size in sizes}
        for size in sorted(sizes, reverse=True) if pads_batches(kernels) else ():
            inputs = [tensor.to(kernels.device) for tensor in example(size)]
            self._input_lengths[size] = list(map(len, inputs))
            step = partial(self._step, size)
            batch = partial(_example_batch, size - min_padding, inputs)
            self._runners[size] = GraphRunner(f"{name} at length {size}", kernels, step, batch, self._max_rows[size])

    def __call__(self, *inputs: Tensor) -> Sliceable[Tensor]:
        call = _Call(inputs)
        if self._size_for(call) is None:
            return (yield from self._forward(UNPADDED, *inputs))
        self._waiting.append(call)
        yield
        if call.output is None:
            calls, self._waiting = self._waiting, []
            self._run(calls)
        assert call.output is not None
        return call.output

    def _size_for(self, call: _Call) -> int | None:
        return min((size for size in self._runners if size >= call.length + self._min_padding), default=None)

    def _step(self, size: int, lengths: Tensor, *inputs: Tensor) -> Tensor:
        padding = RightPadding(lengths, size)
        return padding.split(run_to_end(self._forward(padding, *(tensor.flatten(0, 1) for tensor in inputs))))

    def _run(self, calls: Sequence[_Call]) -> None:
        """The longest call sets a batch's size. Shorter ones join it, unless they fit in less than half of that."""
        calls = sorted(calls, key=lambda call: -call.length)
        while calls:
            size = self._size_for(calls[0])
            assert size is not None
            batch = [call for call in calls[: self._max_rows[size]] if 2 * (self._size_for(call) or 0) >= size]
            del calls[: len(batch)]
            columns = zip(*(call.inputs for call in batch), strict=True)
            inputs = map(_pad_and_stack, columns, self._input_lengths[size])
            outputs = self._runners[size](np.array([call.length for call in batch], np.int64), *inputs)
            for call, output in zip(batch, outputs, strict=True):
                call.output = output[: len(output) // size * call.length]


def _pad_and_stack(tensors: Sequence[Tensor], length: int) -> Tensor:
    stacked = tensors[0].new_zeros(len(tensors), length, *tensors[0].shape[1:])
    for row, tensor in zip(stacked, tensors, strict=True):
        row[: len(tensor)] = tensor
    return stacked


def _example_batch(length: int, inputs: Sequence[Tensor], rows: int) -> list[np.ndarray | Tensor]:
    return [np.full(rows, length, np.int64), *(tensor.expand(rows, *tensor.shape) for tensor in inputs)]
