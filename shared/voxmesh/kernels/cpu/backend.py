"""The native CPU back end: packed weights, float32 activations, and whole layers in one C call."""

import copy
import ctypes
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from voxmesh.kernels.cpu.cross_decoder import NativeCrossStack
from voxmesh.kernels.cpu.fft_convolution import FftConvolution, norm_vectors
from voxmesh.kernels.cpu.library import DeltaNetStruct, Format, LayerStruct, MlpStruct, StepStruct, load_library
from voxmesh.kernels.cpu.packed import Arena, PackedAttention, PackedMatrix, PackedProjection
from voxmesh.kernels.delta_rule import DeltaRecurrence
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.quantized import bits_for
from voxmesh.kernels.reference import (
    INSTANCE_NORM_EPS,
    Activation,
    Angles,
    Convolution,
    CrossStack,
    DecoderLayer,
    Kernels,
    LayerNorm,
    Linear,
    Memory,
    Projection,
    RmsNorm,
    Sampling,
    SignalConvolution,
    SnakeConvolution,
    Stack,
)

MAX_LSTM_WIDTH = 1024  # as in csrc/lstm.h


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulation is slower than float32."""
    return platform.machine() == "x86_64" and torch.cpu._is_avx512_bf16_supported()


@dataclass
class NativeNorm(RmsNorm):
    library: ctypes.CDLL

    def __call__(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.shape[-1:] == self.weight.shape
        x = x.contiguous()
        y = torch.empty_like(x)
        width = x.shape[-1]
        self.library.normalize(x.data_ptr(), self.weight.data_ptr(), self.eps, x.numel() // width, width, y.data_ptr())
        return y


class NativeKernels(Kernels):
    """Without a `weight_format`, weights take 16 bits: bfloat16 ones stay as they are if the CPU multiplies those.

    With `keeps_int4`, a matrix that 4 bits hold without loss is packed as INT4.
    """

    weight_bytes = 2

    def __init__(
        self, build: Path, weight_format: Format | None, dense_dtype: torch.dtype, keeps_int4: bool = False
    ) -> None:
        super().__init__(torch.device("cpu"), torch.float32, dense_dtype)
        self._library = load_library(build)
        self._arena = Arena()
        self._keeps_int4 = keeps_int4
        self._has_bfloat16 = "bf16" in build.name
        self._is_auto = weight_format is None
        self._format = None if weight_format == Format.BFLOAT16 and not self._has_bfloat16 else weight_format
        # This is the fastest format as precise as float16. NEON multiplies 16-bit integers no faster than floats.
        self._format16 = Format.FLOAT16 if weight_format == Format.FLOAT16 or "neon" in build.name else Format.INT16

    def _pack(
        self, weight_format: Format | None, weight: Tensor, bias: Tensor | None, dilation: int = 1
    ) -> PackedMatrix:
        if weight_format is None:
            weight_format = Format.BFLOAT16 if self._has_bfloat16 and weight.dtype == torch.bfloat16 else self._format16
        return PackedMatrix(self._library, self._arena, weight_format, weight, bias, dilation)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        is_int4 = self._keeps_int4 and bits_for("stored", weight) == 4
        return self._pack(Format.INT4 if is_int4 else self._format, weight, bias)

    def projection(
        self, linear: Linear, norm: LayerNorm | None = None, activation: Activation | None = None
    ) -> Projection:
        assert isinstance(linear, PackedMatrix)
        return PackedProjection(linear, norm, activation)

    def eight_bit(self) -> Kernels:
        kernels = copy.copy(self)
        if self._is_auto:
            kernels._format = Format.W8A8
        return kernels

    def head(self, weight: Tensor) -> Linear:
        return self._pack(Format.INT8 if self._format == Format.INT4 else self._format, weight, None)

    def embedding(self, table: Tensor, tied_head: Linear | None = None) -> Callable[[Tensor], Tensor]:
        is_quantized = self._format in (Format.INT8, Format.INT4, Format.W8A8)
        if isinstance(tied_head, PackedMatrix) and not is_quantized:
            return tied_head.rows
        if is_quantized and table.dtype == torch.float32:
            table = table.half()
        return super().embedding(table)

    def convolution(self, weight: Tensor, bias: Tensor, dilation: int) -> Convolution:
        return self._pack(self._format, weight, bias, dilation)

    def signal_convolution(self, weight: Tensor, bias: Tensor | None, dilation: int, slope: float) -> SignalConvolution:
        weight_format = Format.FLOAT16 if weight.shape[2] % 2 else self._format16
        return partial(self._pack(weight_format, weight, bias, dilation).convolve, slope)

    def rms_norm(self, weight: Tensor, eps: float) -> RmsNorm:
        return NativeNorm(self.place(weight), eps, self._library) if weight.ndim == 1 else super().rms_norm(weight, eps)

    def gated_tanh(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.shape[1] % 2 == 0
        x = x.contiguous()
        y = x.new_empty(x.shape[0], x.shape[1] // 2)
        self._library.gated_tanh(x.data_ptr(), *y.shape, y.data_ptr(), torch.get_num_threads())
        return y

    def snake(self, frequency: Tensor, gain: Tensor) -> Linear:
        frequency = self.place(frequency)
        gain = self.place(gain)

        def activate(x: Tensor) -> Tensor:
            assert x.dtype == torch.float32 and x.shape[1:] == gain.shape
            x = x.contiguous()
            y = torch.empty_like(x)
            pointers = (tensor.data_ptr() for tensor in (x, frequency, gain))
            self._library.snake(*pointers, *x.shape, y.data_ptr(), torch.get_num_threads())
            return y

        return activate

    def instance_norm(
        self, x: Tensor, gain: Tensor, shift: Tensor, alpha: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if weights is not None:
            return super().instance_norm(x, gain, shift, alpha, weights)
        x = x.contiguous()
        y = torch.empty_like(x)
        vectors = norm_vectors(x, [gain, shift] if alpha is None else [gain, shift, alpha])
        arguments = (vectors.data_ptr(), alpha is not None, INSTANCE_NORM_EPS, *x.shape, y.data_ptr())
        if self._library.instance_norm(x.data_ptr(), *arguments, torch.get_num_threads()):
            raise MemoryError("no memory for a norm's statistics")
        return y

    def snake_convolution(self, weight: Tensor, bias: Tensor, dilation: int, alpha: Tensor) -> SnakeConvolution:
        pack = partial(self._pack, self._format16, bias=None)
        return FftConvolution(
            pack, self._library.panel_outputs(), weight, self.place(bias), dilation, self.place(alpha)
        )

    def lstm(self, from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> Linear:
        assert from_hidden.shape[1] % 16 == 0 and from_hidden.shape[1] <= MAX_LSTM_WIDTH
        project = self._pack(self._format16, from_input, bias)
        recurrent = self._pack(self._format16, from_hidden, None)

        def run_signal(x: Tensor) -> Tensor:
            gates = project(x)
            y = x.new_empty(len(x), recurrent.matrix.inputs)
            self._library.lstm(recurrent.matrix, gates.data_ptr(), len(x), y.data_ptr())
            return y

        return lambda signals: torch.stack([run_signal(x) for x in signals])

    def memory(self, keys: Tensor, values: Tensor, score_bias: Tensor | None = None) -> Memory:
        weight_format = Format.W8A8 if self._format == Format.W8A8 else self._format16
        return PackedAttention(self._library, weight_format, keys, values, score_bias)

    def sampling(self, vocabulary: int) -> Sampling:
        def draw(settings: Tensor, logits: Tensor, keys: Tensor) -> Tensor:
            rows = logits.shape[0]
            assert (logits.dtype, settings.dtype, keys.dtype) == (torch.float32, torch.float32, torch.int64)
            assert (logits.shape, settings.shape, keys.shape) == ((rows, vocabulary), (rows, 3), (rows,))
            logits = logits.contiguous()
            settings = settings.contiguous()
            keys = keys.contiguous()
            tokens = torch.empty_like(keys)
            pointers = (tensor.data_ptr() for tensor in (settings, keys, tokens))
            self._library.sample(logits.data_ptr(), rows, vocabulary, *pointers, torch.get_num_threads())
            return tokens

        return lambda settings: partial(draw, settings)

    def cache_dtype(self, head_dim: int, state_dim: int = 0) -> torch.dtype:
        return self.dtype if head_dim % 16 or state_dim % 32 else torch.float16  # the C layers take whole vectors

    def stack(self, layers: Sequence[DecoderLayer], caches: Sequence[Tensor]) -> Stack:
        if all(cache.dtype != torch.float16 for cache in caches):
            return super().stack(layers, caches)
        structs = (LayerStruct * len(layers))(*map(_layer_struct, layers, caches))
        structs.keep_alive = layers, caches  # type: ignore[attr-defined]
        has_states = any(layer.delta_net.slots for layer in structs)

        def run(x: Tensor, angles: Angles, layout: Layout, layer_range: range) -> Tensor:
            x = x.clone(memory_format=torch.contiguous_format)
            cos, sin = (angle.contiguous() for angle in angles)
            rows = x.shape[0]
            assert x.dtype == cos.dtype == torch.float32 and rows == cos.shape[0] == layout.offsets[-1]
            indices = (array.ctypes.data for array in layout.block_tables)
            step = StepStruct(x.data_ptr(), cos.data_ptr(), sin.data_ptr(), *indices, rows, layout.first_key)
            if has_states:
                step.runs = layout.state_runs.ctypes.data
                step.num_runs = len(layout.state_runs)
            threads = torch.get_num_threads()
            if layer_range and self._library.run_layers(structs[layer_range.start], len(layer_range), step, threads):
                raise MemoryError("no memory for a step's activations")
            return x

        return run

    def cross_stack(self, layers: Sequence[Any], head_dim: int) -> CrossStack:
        if self.cache_dtype(head_dim) != torch.float16:
            return super().cross_stack(layers, head_dim)
        return NativeCrossStack(self._library, layers)


def _delta_net_struct(net: DeltaRecurrence, cache: Tensor) -> DeltaNetStruct:
    tensors = (net.taps, net.decay_speed, net.decay_bias, net.norm_weight, cache)
    sizes = (cache.stride(0), net.heads, net.key_heads, net.key_dim, net.value_dim, len(net.taps))
    return DeltaNetStruct(*(tensor.data_ptr() for tensor in tensors), *sizes)


def _mlp_struct(mlp: Any) -> MlpStruct:
    return MlpStruct(mlp.gate_up.matrix, mlp.down.matrix)


def _layer_struct(layer: Any, cache: Tensor) -> LayerStruct:
    attention = layer.attention
    mlp = layer.mlp
    struct = LayerStruct(
        attention_norm=layer.before_attention.weight.data_ptr(),
        mlp_norm=layer.before_mlp.weight.data_ptr(),
        qkv=attention.qkv.matrix,
        out=attention.out.matrix,
        eps=layer.before_mlp.eps,
    )
    if layer.is_recurrent:
        struct.delta_net = _delta_net_struct(attention.recurrence, cache)
    else:
        struct.qk_norm = attention.qk_norm and attention.qk_norm.weight.data_ptr()
        struct.cache = cache.data_ptr()
        struct.heads = attention.heads
        struct.kv_heads = cache.shape[1] // 2
        struct.dim = cache.shape[2]
        struct.window = attention.window or 0
        struct.has_output_gate = attention.has_output_gate
    if hasattr(mlp, "experts"):
        struct.experts = (MlpStruct * len(mlp.experts))(*map(_mlp_struct, mlp.experts))
        struct.router = mlp.router.matrix
        struct.top_k = mlp.top_k
        struct.normalize = mlp.normalize
        if mlp.shared is None:
            return struct
        struct.dense_gate = mlp.shared_gate.matrix
        mlp = mlp.shared
    struct.dense = _mlp_struct(mlp)
    return struct
