"""The CUDA back end: cuBLAS for 16-bit dense products of more than a few rows, Triton for the rest, and graphs.

Each Triton kernel is compared with the reference when a model first asks for it, at that model's sizes. That also
compiles all that serving needs. A failure stops start-up.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from voxmesh.errors import StartupError
from voxmesh.kernels.check import agrees, stop_startup
from voxmesh.kernels.cuda.folded import AttendProjected, FoldedLayer, bits_of, can_fold, folded_stack, with_attention
from voxmesh.kernels.cuda.fused import (
    attention,
    convolutions,
    expert_matvec,
    experts,
    frame_attention,
    matvec,
    pointwise,
    products,
    recurrence,
    sampling,
)
from voxmesh.kernels.cuda.trials import Trials
from voxmesh.kernels.delta_rule import DeltaRecurrence, Recurrence
from voxmesh.kernels.frames import CodeSampling
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.quantized import Quantize, QuantizedDense, QuantizedMatrix, bits_for, quantize_matrix
from voxmesh.kernels.reference import (
    Angles,
    Attend,
    Draw,
    Kernels,
    LayerNorm,
    Linear,
    Mix,
    RmsNorm,
    Rotate,
    Sampling,
    Stack,
    gate,
)
from voxmesh.kernels.sampler import Sampler
from voxmesh.kernels.streaming import Snake, StreamingConvolution, StreamingDepthwise, depthwise
from voxmesh.scheduling.blocks import BLOCK_TOKENS

Kernel = TypeVar("Kernel")
AVOID_KERNELS = "Start with --triton-kernels off to run on PyTorch's slower kernels"


def _stack_experts(weights: Sequence[Any]) -> Tensor | QuantizedMatrix:
    if isinstance(weights[0], Tensor):
        return torch.stack(list(weights))
    if len({weight.bits for weight in weights}) > 1:
        raise StartupError("the experts of one layer are quantized in different ways; use --quantize int8")
    values = torch.stack([weight.values for weight in weights])
    return QuantizedMatrix(values, torch.stack([weight.scales for weight in weights]), weights[0].inputs)


def _sample_and_embed(settings: Tensor, logits: Tensor, keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    embedded = logits.new_empty(len(logits), table.shape[1])
    return sampling.sample(settings, logits, keys, table, embedded), embedded


def _sample_and_embed_reference(settings: Tensor, logits: Tensor, keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    codes = Sampler(settings)(logits.float(), keys)
    return codes, table[codes].to(logits.dtype)


class CudaKernels(Kernels):
    has_graphs = True

    def __init__(self, device: torch.device, dtype: torch.dtype, quantize: Quantize | None = None) -> None:
        super().__init__(device, dtype)
        self._quantize = quantize
        self._trials = Trials(device, dtype)
        self._passed: set[tuple[Any, ...]] = set()  # the name and sizes of each kernel that has been checked
        self._graphs: list[torch.cuda.CUDAGraph] = []  # failed ones are kept too: the last graph frees the pool
        self._capture_streams: dict[int, torch.cuda.Stream] = {}  # by priority

    def _checked(
        self, key: tuple[Any, ...], fast: Kernel, reference: Kernel, trial: Callable[[Kernel], Sequence[Tensor]]
    ) -> Kernel:
        """Return `fast`, once `trial` has had the same results from it as from `reference`."""
        if key not in self._passed:
            name = f"the {key[0]} kernel for sizes {list(key[1:])}"
            stop = partial(stop_startup, AVOID_KERNELS)
            agrees(name, self.dtype, lambda: trial(fast), lambda: trial(reference), stop)
            self._passed.add(key)
        return fast

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if self._quantize is None:
            return super().linear(weight, bias)
        weight = weight.to(self.device)
        matrix = quantize_matrix(weight, bits_for(self._quantize, weight))
        bias = None if bias is None else self.place(bias)
        key = ("product", *matrix.shape, matrix.bits, bias is not None)
        trial = partial(self._trials.linear, matrix.inputs)
        return self._checked(key, products.FusedDense(matrix, bias), QuantizedDense(matrix, bias), trial)

    def head(self, weight: Tensor) -> Linear:
        return super().linear(weight)

    def rms_norm(self, weight: Tensor, eps: float) -> RmsNorm:
        reference = super().rms_norm(weight, eps)
        if weight.ndim > 1:  # a norm for each head is part of the rotation
            return reference
        fast: RmsNorm = pointwise.FusedNorm(reference.weight, eps)
        return self._checked(("norm", len(weight)), fast, reference, partial(self._trials.rms_norm, len(weight)))

    def activation(self, inner: int) -> Linear:
        return self._checked(("gate", inner), pointwise.gate, gate, partial(self._trials.activation, inner))

    def streaming_convolution(
        self, weight: Tensor, bias: Tensor, dilation: int, snake: Snake | None
    ) -> StreamingConvolution:
        """The weights stay in 16 bits under --quantize, since a convolution is bound by arithmetic and not memory."""
        outputs, taps, inputs = weight.shape
        tiles = convolutions.choose_tiles(outputs, inputs, self.dtype)
        reference: Callable[..., StreamingConvolution] = Kernels(self.device, self.dtype).streaming_convolution
        trial = self._trials.convolution_trial(outputs, taps, inputs, dilation)
        for tile in tiles:
            fast: Callable[..., StreamingConvolution] = partial(convolutions.FusedConvolution, tiles=(tile, tile))
            self._checked(("convolution", *weight.shape, dilation, tile), fast, reference, trial)
        return convolutions.FusedConvolution(self.place(weight), bias, dilation, snake, tiles)

    def streaming_depthwise(self, taps: Tensor, bias: Tensor, norm: LayerNorm) -> StreamingDepthwise:
        trial = partial(self._trials.depthwise, len(taps), len(bias), norm)
        fast = self._checked(("depthwise", *taps.shape), convolutions.depthwise, depthwise, trial)
        return partial(fast, self.place(taps).contiguous(), self.place(bias), norm)

    def recurrence(self, reference: DeltaRecurrence) -> Recurrence:
        sizes = (reference.heads, reference.key_heads, reference.key_dim, reference.value_dim, len(reference.taps))
        fast: Recurrence = partial(recurrence.recur, reference)
        self._checked(("delta rule", *sizes), fast, reference, partial(self._trials.recurrence, reference))
        return fast

    def rotation(self, heads: int, kv_heads: int, dim: int, norm: RmsNorm | None) -> Rotate:
        key = ("rotation", heads, kv_heads, dim, norm is not None)
        fast: Rotate = partial(attention.rotate, norm)
        trial = partial(self._trials.rotation, heads, kv_heads, dim)
        return self._checked(key, fast, super().rotation(heads, kv_heads, dim, norm), trial)

    def attention(self, heads: int, kv_heads: int, dim: int, window: int | None) -> Attend:
        key = ("attention", heads, kv_heads, dim, window)
        fast: Attend = partial(attention.attend, window)
        trial = partial(self._trials.attention, heads, kv_heads, dim)
        return self._checked(key, fast, super().attention(heads, kv_heads, dim, window), trial)

    def mixture(self, mlps: Sequence[Any], top_k: int, normalize: bool) -> Mix:
        gate_up = _stack_experts([mlp.gate_up.weight for mlp in mlps])
        down = _stack_experts([mlp.down.weight for mlp in mlps])
        for index, mlp in enumerate(mlps):  # each expert keeps only a view, so that its weights are held once
            mlp.gate_up.weight = gate_up[index]
            mlp.down.weight = down[index]
        key = ("mixture", *down.shape, top_k, normalize, bits_of(gate_up), bits_of(down))
        fast: Mix = partial(experts.mix, gate_up, down, top_k, normalize)
        trial = partial(self._trials.mixture, len(mlps), top_k, down.shape[1])
        return self._checked(key, fast, super().mixture(mlps, top_k, normalize), trial)

    def sampling(self, vocabulary: int) -> Sampling:
        def fast(settings: Tensor) -> Draw:
            return partial(sampling.sample, settings)

        trial = partial(self._trials.sampling, vocabulary)
        return self._checked(("sampling", vocabulary), fast, super().sampling(vocabulary), trial)

    def _matvec(
        self, dense: Any, norm: RmsNorm | None = None, gated: bool = False, adds_residual: bool = False
    ) -> Callable[..., Tensor]:
        """The result is a function of x, and with `adds_residual` of a residual too."""
        outputs, inputs = dense.weight.shape
        variant = (bits_of(dense.weight), bool(norm), gated, adds_residual, dense.bias is not None)
        fast = partial(matvec.project, dense, norm, gated)
        reference = partial(matvec.project_reference, dense, norm, gated)
        trial = partial(self._trials.matvec, outputs, inputs, adds_residual)
        return self._checked(("matrix-vector", outputs, inputs, *variant), fast, reference, trial)

    def _add_experts(self, mixture: Any, norm: RmsNorm) -> Linear:
        weights = expert_matvec.ExpertWeights(*mixture.mix.args)
        if shared := mixture.shared:
            weights.shared_gate_up = shared.gate_up.weight
            weights.shared_down = shared.down.weight
            weights.shared_gate = mixture.shared_gate.weight
        num_experts, hidden, _ = weights.down.shape
        shared_inner = shared.down.weight.shape[1] if shared else 0
        formats = map(bits_of, (weights.gate_up, weights.down, weights.shared_down))
        key = ("matrix-vector mixture", *weights.down.shape, weights.top_k, weights.normalize, shared_inner, *formats)
        fast: Mix = partial(expert_matvec.add_experts, weights, norm)
        trial = partial(self._trials.add_experts, num_experts, hidden)
        add = self._checked(key, fast, lambda x, logits: x + mixture.routed_by(norm(x), logits), trial)
        route = self._matvec(mixture.router, norm)
        return lambda x: add(x, route(x))

    def _add_mlp(self, mlp: Any, norm: RmsNorm) -> Linear:
        if hasattr(mlp, "experts"):
            return self._add_experts(mlp, norm)
        gate_up = self._matvec(mlp.gate_up, norm, gated=True)
        down = self._matvec(mlp.down, adds_residual=True)
        return lambda x: down(gate_up(x), x)

    def _fold(self, layer: Any, attend: AttendProjected | None = None) -> FoldedLayer:
        add_mlp = self._add_mlp(layer.mlp, layer.before_mlp)
        if layer.is_recurrent:
            return FoldedLayer(lambda x, *rest: x + layer.attention(layer.before_attention(x), *rest), add_mlp)
        qkv = self._matvec(layer.attention.qkv, layer.before_attention)
        out = self._matvec(layer.attention.out, adds_residual=True)
        attend = attend or layer.attention.attend_projected
        return FoldedLayer(lambda x, *rest: out(attend(qkv(x), *rest), x), add_mlp)

    def stack(self, layers: Sequence[Any], caches: Sequence[Tensor]) -> Stack:
        plain = super().stack(layers, caches)
        if not all(map(can_fold, layers)):
            return plain
        folded = folded_stack([self._fold(layer) for layer in layers], caches)
        return lambda x, *rest: (folded if len(x) <= matvec.MAX_ROWS else plain)(x, *rest)

    def _frame_attention(self, module: Any, cache: Tensor, row_blocks: int) -> AttendProjected:
        assert module.window is None and not module.has_output_gate
        kv_heads = cache.shape[1] // 2
        dim = cache.shape[2]
        key = ("frame attention", module.heads, kv_heads, dim, row_blocks * BLOCK_TOKENS, module.qk_norm is not None)
        trial = partial(self._trials.frame_attention, module.heads, kv_heads, dim, row_blocks, module.qk_norm)
        fast: AttendProjected = partial(frame_attention.attend, module.qk_norm)
        return self._checked(key, fast, module.attend_projected, trial)

    def frame_stack(self, layers: Sequence[Any], caches: Sequence[Tensor], row_blocks: int) -> Stack:
        pairs = [(self._frame_attention(layer.attention, caches[0], row_blocks), layer) for layer in layers]
        plain = super().stack([partial(with_attention, attend, layer) for attend, layer in pairs], caches)
        if not all(map(can_fold, layers)):
            return plain
        folded = folded_stack([self._fold(layer, attend) for attend, layer in pairs], caches)

        def run(x: Tensor, angles: Angles, layout: Layout, layer_range: range) -> Tensor:
            return (folded if len(layout.spans) <= matvec.MAX_ROWS else plain)(x, angles, layout, layer_range)

        return run

    def code_sampling(self, norm: RmsNorm, heads: Sequence[Linear], embeddings: Tensor) -> CodeSampling:
        _, vocabulary, width = embeddings.shape
        key = ("code sampling", vocabulary, width, embeddings.dtype)
        trial = partial(self._trials.code_sampling, embeddings[0])
        sample_and_embed = self._checked(key, _sample_and_embed, _sample_and_embed_reference, trial)
        folded_heads = [self._matvec(head, norm) for head in heads]

        def next_code(settings: Tensor, codebook: int, x: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
            logits = folded_heads[codebook](x) if len(x) <= matvec.MAX_ROWS else heads[codebook](norm(x))
            return sample_and_embed(settings, logits, keys, embeddings[codebook])

        return lambda settings: partial(next_code, settings)

    @cached_property
    def _graph_pool(self) -> Any:
        """Graphs share their memory, so a replay's output lasts only until the next replay."""
        return torch.cuda.graph_pool_handle()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        priority = torch.cuda.current_stream(self.device).priority  # a graph keeps its capture stream's priority
        if priority not in self._capture_streams:
            self._capture_streams[priority] = torch.cuda.Stream(self.device, priority)
        stream = self._capture_streams[priority]
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(stream):  # a capture that fails does not restore the stream itself
            step()  # a warm-up, since compilation and other set-up on first use cannot be captured
            with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
                out = step()
        torch.cuda.synchronize(self.device)

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
