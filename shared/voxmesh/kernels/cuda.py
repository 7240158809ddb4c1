"""The CUDA back end: cuBLAS for 16-bit dense products, Triton for the rest, and graphs.

Each Triton kernel is tried against the reference when a model first asks for it, at that model's sizes.
The trials reach every variant of a kernel, so they also compile all that serving needs. A failure stops start-up.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from voxmesh.core.sampling import SamplingParams, sampling_settings
from voxmesh.errors import StartupError
from voxmesh.kernels.check import agrees
from voxmesh.kernels.fused import attention, experts, pointwise, products, sampling
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.quantized import Quantize, QuantizedDense, QuantizedMatrix, bits_for, quantize_matrix
from voxmesh.kernels.reference import Attend, Kernels, Linear, Mix, RmsNorm, Rotate, Sampling, gate
from voxmesh.kernels.sampler import Sampler
from voxmesh.scheduling.blocks import BLOCK_TOKENS

Piece = TypeVar("Piece")
TRIAL_BLOCKS = 40
CLOSE_CALL = 1e-3  # a trial draw is not compared if this relative change of temperature and top-p changes it


def _stop_startup(failure: str) -> None:
    raise StartupError(f"{failure}\nStart with --triton-kernels off to run on PyTorch's slower kernels")


def _stacked(weights: Sequence[Any]) -> Tensor | QuantizedMatrix:
    if isinstance(weights[0], Tensor):
        return torch.stack(list(weights))
    if len({weight.bits for weight in weights}) > 1:
        raise StartupError("the experts of one layer are quantized in different ways; use --quantize int8")
    values = torch.stack([weight.values for weight in weights])
    return QuantizedMatrix(values, torch.stack([weight.scales for weight in weights]), weights[0].inputs)


class Cuda(Kernels):
    has_graphs = True

    def __init__(self, device: torch.device, dtype: torch.dtype, quantize: Quantize | None = None) -> None:
        super().__init__(device, dtype)
        self._quantize = quantize
        self._passed: set[tuple[Any, ...]] = set()  # the name and sizes of each kernel that has been checked
        self._graphs: list[torch.cuda.CUDAGraph] = []  # failed ones too: their pool ends with its last graph
        self._capture_streams: dict[int, torch.cuda.Stream] = {}  # by priority

    def _checked(
        self, key: tuple[Any, ...], fast: Piece, reference: Piece, trial: Callable[[Piece], Sequence[Tensor]]
    ) -> Piece:
        if key not in self._passed:
            name = f"the {key[0]} kernel for sizes {list(key[1:])}"
            agrees(name, self.dtype, lambda: trial(fast), lambda: trial(reference), _stop_startup)
            self._passed.add(key)
        return fast

    def _noise(self, *shape: int, seed: int = 0) -> Tensor:
        values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
        return self.place(torch.from_numpy(values))

    def _trial_layouts(self) -> list[Layout]:
        """A long context alone; then decoding, verification and prefill together, in scattered blocks."""
        blocks = np.random.default_rng(0).permutation(TRIAL_BLOCKS).tolist()
        mixed = [bare_span(70, 1, blocks[:5]), bare_span(14, 4, blocks[5:7]), bare_span(1, 19, blocks[7:9])]
        return [Layout([bare_span(600, 2, blocks)], self.device), Layout(mixed, self.device, first_key=1)]

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if self._quantize is None:
            return super().linear(weight, bias)
        weight = weight.to(self.device)
        matrix = quantize_matrix(weight, bits_for(self._quantize, weight))
        bias = None if bias is None else self.place(bias)

        def trial(multiply: Linear) -> list[Tensor]:
            return [multiply(self._noise(rows, matrix.inputs)) for rows in (3, products.MANY_ROWS + 3)]

        key = ("product", *matrix.shape, matrix.bits, bias is not None)
        return self._checked(key, products.FusedDense(matrix, bias), QuantizedDense(matrix, bias), trial)

    def head(self, weight: Tensor) -> Linear:
        return super().linear(weight)

    def rms_norm(self, weight: Tensor, eps: float) -> RmsNorm:
        reference = super().rms_norm(weight, eps)
        if weight.ndim > 1:  # a norm for each head is part of the rotation
            return reference

        def trial(norm: RmsNorm) -> list[Tensor]:
            x = self._noise(6, len(weight))
            return [norm(x[1::2]), *norm.after(x, self._noise(*x.shape, seed=1))]

        return self._checked(("norm", len(weight)), pointwise.FusedNorm(reference.weight, eps), reference, trial)

    def activation(self, inner: int) -> Linear:
        return self._checked(("gate", inner), pointwise.gate, gate, lambda run: [run(self._noise(3, 2 * inner))])

    def snake(self, frequency: Tensor, gain: Tensor) -> Linear:
        fast: Linear = partial(pointwise.snake, self.place(frequency), self.place(gain))

        def trial(snake: Linear) -> list[Tensor]:  # on small phases, since 16 bits cannot hold large ones
            return [snake(self._noise(37, len(gain)) / self.place(frequency).clamp(min=1))]

        return self._checked(("snake", len(gain)), fast, super().snake(frequency, gain), trial)

    def rotation(self, heads: int, kv_heads: int, dim: int, norm: RmsNorm | None) -> Rotate:
        def trial(rotate: Rotate) -> list[Tensor]:
            layout = self._trial_layouts()[1]
            cache = self._noise(TRIAL_BLOCKS * BLOCK_TOKENS, 2 * kv_heads, dim)
            turns = self._noise(layout.offsets[-1], 1, dim)
            qkv = self._noise(len(turns), heads + 2 * kv_heads, dim)
            return [rotate(qkv, (turns.cos(), turns.sin()), cache, layout), cache]

        key = ("rotation", heads, kv_heads, dim, norm is not None)
        fast: Rotate = partial(attention.rotate, norm)
        return self._checked(key, fast, super().rotation(heads, kv_heads, dim, norm), trial)

    def attention(self, heads: int, kv_heads: int, dim: int, window: int | None) -> Attend:
        def trial(attend: Attend) -> list[Tensor]:
            cache = self._noise(TRIAL_BLOCKS * BLOCK_TOKENS, 2 * kv_heads, dim)
            layouts = self._trial_layouts()
            return [attend(self._noise(layout.offsets[-1], heads, dim), cache, layout) for layout in layouts]

        key = ("attention", heads, kv_heads, dim, window)
        fast: Attend = partial(attention.attend, window)
        return self._checked(key, fast, super().attention(heads, kv_heads, dim, window), trial)

    def mixture(self, mlps: Sequence[Any], top_k: int, normalize: bool) -> Mix:
        gate_up, down = (_stacked([getattr(mlp, name).weight for mlp in mlps]) for name in ("gate_up", "down"))
        for index, mlp in enumerate(mlps):  # so that the weights are held once
            mlp.gate_up.weight = gate_up[index]
            mlp.down.weight = down[index]

        def trial(mix: Mix) -> list[Tensor]:
            count = len(mlps)
            many = experts.FEW_PAIRS * count // top_k + 3
            order = np.random.default_rng(0).random((many, count)).argsort(1)  # a tie may go either way
            x = self._noise(many, down.shape[1])
            logits = self.place(torch.from_numpy(order - count // 2) / 8)
            return [mix(x[:3], logits[:3]), mix(x, logits)]

        fast: Mix = partial(experts.mix, gate_up, down, top_k, normalize)
        key = ("mixture", *down.shape, top_k, normalize, *(getattr(stack, "bits", 16) for stack in (gate_up, down)))
        return self._checked(key, fast, super().mixture(mlps, top_k, normalize), trial)

    def sampling(self, vocabulary: int) -> Sampling:
        def trial(sampler: Sampling) -> list[Tensor]:
            kinds = [(0, 0, 1), (1.3, 0, 1), (0.9, 5, 1), (0.7, 0, 0.6), (1, 50, 0.8)]
            settings = torch.from_numpy(sampling_settings([SamplingParams(*kind) for kind in kinds]))
            logits = self._noise(len(kinds), vocabulary).float()
            keys = torch.arange(len(kinds), device=self.device)
            below, above = (
                Sampler((settings * torch.tensor([factor, 1, factor])).to(self.device))(logits, keys)
                for factor in (1 - CLOSE_CALL, 1 + CLOSE_CALL)
            )
            return [sampler(settings.to(self.device))(logits, keys) * (below == above)]

        fast: Sampling = partial(partial, sampling.sample)
        return self._checked(("sampling", vocabulary), fast, super().sampling(vocabulary), trial)

    @cached_property
    def _graph_pool(self) -> Any:
        """Graphs share their memory, so a replay's output lasts only until the next replay."""
        return torch.cuda.graph_pool_handle()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        priority = torch.cuda.current_stream(self.device).priority  # a graph's kernels keep that of their capture
        if priority not in self._capture_streams:
            self._capture_streams[priority] = torch.cuda.Stream(self.device, priority)
        stream = self._capture_streams[priority]
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):  # a capture that fails does not restore the stream itself
            step()  # compiling, and whatever is set up on first use, cannot be captured
            with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
                out = step()
        torch.cuda.synchronize(self.device)

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
