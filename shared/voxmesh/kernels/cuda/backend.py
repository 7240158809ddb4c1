"""The CUDA back end: cuBLAS for 16-bit dense products of more than a few rows, Triton for the rest, and graphs.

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
from voxmesh.kernels.check import agrees, stop_startup
from voxmesh.kernels.cuda import recurrence as cuda_recurrence
from voxmesh.kernels.cuda import streaming as cuda_streaming
from voxmesh.kernels.cuda.folded import AttendProjected, FoldedLayer, bits_of, can_fold, folded_stack, with_attention
from voxmesh.kernels.cuda.fused import (
    attention,
    expert_matvec,
    experts,
    frame_attention,
    matvec,
    pointwise,
    products,
    sampling,
)
from voxmesh.kernels.delta_rule import DeltaRecurrence, Recurrence
from voxmesh.kernels.frames import CodeSampling, frame_layout
from voxmesh.kernels.layout import Layout, bare_span
from voxmesh.kernels.quantized import Quantize, QuantizedDense, QuantizedMatrix, bits_for, quantize_matrix
from voxmesh.kernels.reference import (
    Angles,
    Attend,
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
from voxmesh.kernels.streaming import Snake, StreamingConvolution, StreamingDepthwise
from voxmesh.scheduling.blocks import BLOCK_TOKENS

Piece = TypeVar("Piece")
TRIAL_BLOCKS = 40
AVOID_KERNELS = "Start with --triton-kernels off to run on PyTorch's slower kernels"
CLOSE_CALL = 1e-3  # a trial draw is not compared if this relative change of temperature and top-p changes it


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
            agrees(
                name, self.dtype, lambda: trial(fast), lambda: trial(reference), partial(stop_startup, AVOID_KERNELS)
            )
            self._passed.add(key)
        return fast

    def _noise(self, *shape: int, seed: int = 0) -> Tensor:
        values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
        return self.place(torch.from_numpy(values))

    def _router_logits(self, tokens: int, num_experts: int) -> Tensor:
        """Exact in 16 bits and without ties, since a tie may go either way."""
        order = np.random.default_rng(0).random((tokens, num_experts)).argsort(1)
        return self.place(torch.from_numpy(order - num_experts // 2) / 8)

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

    def streaming_convolution(
        self, weight: Tensor, bias: Tensor, dilation: int, snake: Snake | None
    ) -> StreamingConvolution:
        return cuda_streaming.convolution(self, weight, bias, dilation, snake)

    def streaming_depthwise(self, taps: Tensor, bias: Tensor, norm: LayerNorm) -> StreamingDepthwise:
        return cuda_streaming.depthwise(self, taps, bias, norm)

    def recurrence(self, reference: DeltaRecurrence) -> Recurrence:
        return cuda_recurrence.recurrence(self, reference)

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
            sizes = experts.trial_tokens(len(mlps), top_k)
            x = self._noise(sizes[-1], down.shape[1])
            logits = self._router_logits(len(x), len(mlps))
            return [mix(x[:tokens], logits[:tokens]) for tokens in sizes]

        fast: Mix = partial(experts.mix, gate_up, down, top_k, normalize)
        key = ("mixture", *down.shape, top_k, normalize, bits_of(gate_up), bits_of(down))
        return self._checked(key, fast, super().mixture(mlps, top_k, normalize), trial)

    def _trial_draws(self, vocabulary: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Settings, logits and keys of each kind of row, and which rows are clear enough to compare."""
        kinds = [(0, 0, 1), (1.3, 0, 1), (0.9, 5, 1), (0.7, 0, 0.6), (1, 50, 0.8), (1, 1000, 0.9)]
        settings = torch.from_numpy(sampling_settings([SamplingParams(*kind) for kind in kinds]))
        logits = self._noise(len(kinds), vocabulary)
        keys = torch.arange(len(kinds), device=self.device)
        below, above = (
            Sampler((settings * torch.tensor([factor, 1, factor])).to(self.device))(logits.float(), keys)
            for factor in (1 - CLOSE_CALL, 1 + CLOSE_CALL)
        )
        return settings.to(self.device), logits, keys, below == above

    def sampling(self, vocabulary: int) -> Sampling:
        def trial(sampler: Sampling) -> list[Tensor]:
            settings, logits, keys, is_clear = self._trial_draws(vocabulary)
            return [sampler(settings)(logits.float(), keys) * is_clear]

        fast: Sampling = partial(partial, sampling.sample)
        return self._checked(("sampling", vocabulary), fast, super().sampling(vocabulary), trial)

    def _matvec(
        self, dense: Any, norm: RmsNorm | None = None, gated: bool = False, adds: bool = False
    ) -> Callable[..., Tensor]:
        """A function of x, and if it `adds` of a residual too."""
        outputs, inputs = dense.weight.shape

        def trial(project: Callable[..., Tensor]) -> list[Tensor]:
            return [project(self._noise(3, inputs), self._noise(3, outputs, seed=1) / 8 if adds else None)]

        key: tuple[Any, ...] = ("matrix-vector", outputs, inputs, bits_of(dense.weight), bool(norm), gated, adds)
        key += (dense.bias is not None,)
        fast, reference = (partial(run, dense, norm, gated) for run in (matvec.project, matvec.project_reference))
        return self._checked(key, fast, reference, trial)

    def _add_experts(self, mixture: Any, norm: RmsNorm) -> Linear:
        weights = expert_matvec.ExpertWeights(*mixture.mix.args)
        if shared := mixture.shared:
            weights.shared_gate_up = shared.gate_up.weight
            weights.shared_down = shared.down.weight
            weights.shared_gate = mixture.shared_gate.weight
        num_experts, hidden, _ = weights.down.shape

        def trial(add: Mix) -> list[Tensor]:  # on a small x, which cannot hide what the experts add to it
            return [add(self._noise(2, hidden) / 64, self._router_logits(2, num_experts))]

        shared_inner = shared.down.weight.shape[1] if shared else 0
        formats = map(bits_of, (weights.gate_up, weights.down, weights.shared_down))
        key = ("matrix-vector mixture", *weights.down.shape, weights.top_k, weights.normalize, shared_inner, *formats)
        fast: Mix = partial(expert_matvec.add_experts, weights, norm)
        add = self._checked(key, fast, lambda x, logits: x + mixture.routed_by(norm(x), logits), trial)
        route = self._matvec(mixture.router, norm)
        return lambda x: add(x, route(x))

    def _add_mlp(self, mlp: Any, norm: RmsNorm) -> Linear:
        if hasattr(mlp, "experts"):
            return self._add_experts(mlp, norm)
        gate_up = self._matvec(mlp.gate_up, norm, gated=True)
        down = self._matvec(mlp.down, adds=True)
        return lambda x: down(gate_up(x), x)

    def _fold(self, layer: Any, attend: AttendProjected | None = None) -> FoldedLayer:
        add_mlp = self._add_mlp(layer.mlp, layer.before_mlp)
        if layer.keeps_state:
            return FoldedLayer(lambda x, *rest: x + layer.attention(layer.before_attention(x), *rest), add_mlp)
        qkv = self._matvec(layer.attention.qkv, layer.before_attention)
        out = self._matvec(layer.attention.out, adds=True)
        between = attend or layer.attention.attend_projected
        return FoldedLayer(lambda x, *rest: out(between(qkv(x), *rest), x), add_mlp)

    def stack(self, layers: Sequence[Any], caches: Sequence[Tensor]) -> Stack:
        plain = super().stack(layers, caches)
        if not all(map(can_fold, layers)):
            return plain
        folded = folded_stack([self._fold(layer) for layer in layers], caches)
        return lambda x, *rest: (folded if len(x) <= matvec.MAX_ROWS else plain)(x, *rest)

    def _frame_attention(self, module: Any, cache: Tensor, row_blocks: int) -> AttendProjected:
        assert module.window is None and not module.has_output_gate
        _, kv_rows, dim = cache.shape
        slots = row_blocks * BLOCK_TOKENS

        def trial(attend: AttendProjected) -> list[Tensor]:
            outputs = []
            for start, count in ((0, 2), (slots - 1, 1)):
                trial_cache = self._noise(2 * slots, kv_rows, dim)
                turns = self._noise(2 * count, 1, dim)
                qkv = self._noise(2 * count, (module.heads + kv_rows) * dim)
                layout = frame_layout(2, row_blocks, start, count, self.device)
                # Trained norms can make scores so large that one rounding of q or k decides the softmax.
                damping = 1 if module.qk_norm is None else module.qk_norm.weight.abs().max().clamp(min=1)
                angles = (turns.cos() / damping, turns.sin() / damping)
                outputs += [attend(qkv, angles, trial_cache, layout), trial_cache]
            return outputs

        key = ("frame attention", module.heads, kv_rows // 2, dim, slots, module.qk_norm is not None)
        fast: AttendProjected = partial(frame_attention.attend, module.qk_norm)
        return self._checked(key, fast, module.attend_projected, trial)

    def frame_stack(self, layers: Sequence[Any], caches: Sequence[Tensor], row_blocks: int) -> Stack:
        pairs = [(self._frame_attention(layer.attention, caches[0], row_blocks), layer) for layer in layers]
        plain = super().stack([partial(with_attention, attend, layer) for attend, layer in pairs], caches)
        if not all(map(can_fold, layers)):
            return plain
        folded = folded_stack([self._fold(layer, attend) for attend, layer in pairs], caches)

        def run(x: Tensor, angles: Angles, layout: Layout, which: range) -> Tensor:
            return (folded if len(layout.spans) <= matvec.MAX_ROWS else plain)(x, angles, layout, which)

        return run

    def code_sampling(self, norm: RmsNorm, heads: Sequence[Linear], embeddings: Tensor) -> CodeSampling:
        _, vocabulary, width = embeddings.shape

        def draw_fast(settings: Tensor, logits: Tensor, keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
            embedded = logits.new_empty(len(logits), width)
            return sampling.sample(settings, logits, keys, table, embedded), embedded

        def draw_reference(settings: Tensor, logits: Tensor, keys: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
            codes = Sampler(settings)(logits.float(), keys)
            return codes, table[codes].to(logits.dtype)

        def trial(draw: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
            settings, logits, keys, is_clear = self._trial_draws(vocabulary)
            codes, embedded = draw(settings, logits, keys, embeddings[0])
            return [codes * is_clear, embedded * is_clear[:, None]]

        draw = self._checked(("code sampling", vocabulary, width, embeddings.dtype), draw_fast, draw_reference, trial)
        folded_heads = [self._matvec(head, norm) for head in heads]

        def next_code(settings: Tensor, book: int, x: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
            logits = folded_heads[book](x) if len(x) <= matvec.MAX_ROWS else heads[book](norm(x))
            return draw(settings, logits, keys, embeddings[book])

        return partial(partial, next_code)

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
