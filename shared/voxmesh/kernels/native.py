"""The native CPU back end: packed weights, float32 activations, and whole layers in one C call.

The C is in csrc/. It is built at install, once for each instruction set, and knows nothing of torch.
"""

import ctypes
import mmap
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import POINTER, byref, c_float, c_int, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmesh.kernels.cpu import has_bfloat16
from voxmesh.kernels.layout import Layout
from voxmesh.kernels.reference import Convolution, DecoderLayer, Kernels, Linear, Memory, RmsNorm, Stack

ARENA_BYTES = 256 * 2**20
FORMATS = (torch.float16, torch.bfloat16, torch.int8)
GROUP = 32  # inputs that share a scale in int8


def usable_builds() -> list[Path]:
    """The libraries that were built and that this CPU can run, best first."""
    if platform.machine() != "x86_64":
        return []
    runs = {
        "avx512bf16": has_bfloat16(),
        "avx512": torch.cpu._is_avx512_supported(),
        "avx2": torch.cpu._is_avx2_supported(),
    }
    paths = (Path(__file__).with_name(f"lib{name}.so") for name, supported in runs.items() if supported)
    return [path for path in paths if path.exists()]


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = _fields((c_void_p, "weights bias"), (c_int, "outputs inputs format taps dilation"))


class Mlp(ctypes.Structure):
    _fields_ = _fields((Matrix, "gate_up down"))


class Layer(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "attention_norm mlp_norm qk_norm cache"),
        (POINTER(Mlp), "experts"),
        (Matrix, "qkv out router dense_gate"),
        (Mlp, "dense"),
        (c_int, "heads kv_heads dim window top_k normalize"),
        (c_float, "eps"),
    )


class Step(ctypes.Structure):
    _fields_ = _fields((c_void_p, "x cos sin positions tables blocks"), (c_int, "rows first_key"))


class PackedLinear:
    def __init__(self, library: ctypes.CDLL, packed: Tensor, bias: Tensor | None, outputs: int, inputs: int) -> None:
        self._library = library
        self._owned = (packed, bias)
        bias_address = None if bias is None else bias.data_ptr()
        self.matrix = Matrix(packed.data_ptr(), bias_address, outputs, inputs, FORMATS.index(packed.dtype), 1, 1)

    def __call__(self, x: Tensor, starts: Tensor | None = None) -> Tensor:
        matrix = self.matrix
        rows = len(x if starts is None else starts)
        assert x.dtype == torch.float32 and x.shape[1:] == (matrix.inputs // matrix.taps,)
        x, y, starts = (x.contiguous(), x.new_empty(rows, matrix.outputs), None if starts is None else starts.int())
        index = None if starts is None else starts.data_ptr()
        self._library.linear(byref(matrix), x.data_ptr(), index, rows, y.data_ptr(), torch.get_num_threads())
        return y

    def rows(self, indices: Tensor) -> Tensor:
        """Of a 16-bit matrix, which is packed as [panels, runs of inputs, outputs of a panel, run]."""
        packed = self._owned[0]
        panel_outputs = packed.shape[2]
        runs = packed[indices // panel_outputs, :, indices % panel_outputs]
        return runs.flatten(1)[:, : self.matrix.inputs].float()


@dataclass
class NativeNorm(RmsNorm):
    library: ctypes.CDLL

    def __call__(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.shape[-1:] == self.weight.shape
        x, y, width = x.contiguous(), x.new_empty(x.shape), x.shape[-1]
        self.library.normalize(_at(x), _at(self.weight), c_float(self.eps), x.numel() // width, width, _at(y))
        return y


class Native(Kernels):
    """`precision` of None keeps bfloat16 weights as they are, and packs any others as float16."""

    weight_bytes = 2

    def __init__(self, build: Path, precision: torch.dtype | None, dense_dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), torch.float32, dense_dtype)
        self._precision = precision if "bf16" in build.name or precision == torch.int8 else torch.float16
        self._library = ctypes.CDLL(str(build))  # it shares torch's OpenMP threads, and releases the GIL
        self._library.linear.argtypes = [c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int]
        self._library.snake.argtypes = [c_void_p, c_void_p, c_void_p, c_int, c_int, c_void_p, c_int]
        self._panel: int = self._library.panel_outputs()
        self._arena = torch.empty(0, dtype=torch.uint8)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> PackedLinear:
        dtype = self._precision or (torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float16)
        (outputs, inputs) = weight.shape
        run = {torch.float16: 1, torch.bfloat16: 2, torch.int8: GROUP}[dtype]
        if outputs % self._panel or inputs % run:
            weight = F.pad(weight, (0, -inputs % run, 0, -outputs % self._panel))
        panels = weight.reshape(-1, self._panel, weight.shape[1] // run, run).transpose(1, 2)
        if dtype == torch.int8:
            panels = torch.cat([_quantize(some) for some in panels.split(64)])
        packed = self._allocate(dtype.itemsize * panels.numel()).view(dtype).view(panels.shape).copy_(panels)
        return PackedLinear(self._library, packed, None if bias is None else self.place(bias), outputs, inputs)

    def embedding(self, table: Tensor, tied_head: Linear | None = None) -> Callable[[Tensor], Tensor]:
        if isinstance(tied_head, PackedLinear) and self._precision != torch.int8:
            return tied_head.rows
        return super().embedding(table)

    def convolution(self, weight: Tensor, bias: Tensor, dilation: int) -> Convolution:
        assert self._precision != torch.int8
        packed = self.linear(weight.flatten(1), bias)
        packed.matrix.taps = weight.shape[1]
        packed.matrix.dilation = dilation
        return packed

    def rms_norm(self, weight: Tensor, eps: float) -> RmsNorm:
        return NativeNorm(self.place(weight), eps, self._library) if weight.ndim == 1 else super().rms_norm(weight, eps)

    def snake(self, frequency: Tensor, gain: Tensor) -> Linear:
        frequency = self.place(frequency)
        gain = self.place(gain)

        def activate(x: Tensor) -> Tensor:
            assert x.dtype == torch.float32 and x.shape[1:] == gain.shape
            x, y = x.contiguous(), x.new_empty(x.shape)
            pointers = (tensor.data_ptr() for tensor in (x, frequency, gain))
            self._library.snake(*pointers, *x.shape, y.data_ptr(), torch.get_num_threads())
            return y

        return activate

    def memory(self, keys: Tensor, values: Tensor) -> Memory:
        (_, frames, heads, dim) = keys.shape
        library = self._library
        if dim % self._panel:
            return super().memory(keys, values)
        assert keys.dtype == torch.float32 and keys.stride() == values.stride() and keys.stride()[2:] == (dim, 1)
        packed = torch.zeros(len(keys), heads, 2, frames + -frames % self._panel, dim, dtype=torch.float16)
        for k, v, own in zip(keys, values, packed, strict=True):
            library.pack_memory(_at(k), _at(v), k.stride(0), frames, heads, dim, _at(own), torch.get_num_threads())

        def attend(q: Tensor, rows: Sequence[int]) -> Tensor:
            assert q.dtype == torch.float32 and q.shape[2:] == (heads, dim) and q.stride()[2:] == (dim, 1)
            out = q.new_empty(*q.shape[:2], heads * dim)
            for row, x, y in zip(rows, q, out, strict=True):
                queries = _at(x), x.stride(0), len(x), _at(y)
                if library.attend_memory(_at(packed[row]), frames, heads, dim, *queries, torch.get_num_threads()):
                    raise MemoryError("no memory for attention's scores")
            return out

        return attend

    def _allocate(self, size: int) -> Tensor:
        """Matrices lie end to end on huge pages, so that a step reads memory as one stream."""
        if size > len(self._arena):
            memory = mmap.mmap(-1, max(size, ARENA_BYTES), mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(memory, dtype=torch.uint8)
        taken = self._arena[:size]
        self._arena = self._arena[size:]
        return taken

    def cache_dtype(self, head_dim: int) -> torch.dtype:
        return self.dtype if head_dim % 16 else torch.float16  # the C attention takes whole vectors

    def stack(self, layers: Sequence[DecoderLayer], caches: Sequence[Tensor]) -> Stack:
        if caches[0].dtype != torch.float16:
            return super().stack(layers, caches)
        described = (Layer * len(layers))(*map(_describe, layers, caches))
        described.owned = layers, caches  # type: ignore[attr-defined]

        def run(x: Tensor, angles: tuple[Tensor, Tensor], layout: Layout, which: range) -> Tensor:
            x = x.clone(memory_format=torch.contiguous_format)
            cos, sin = (angle.contiguous() for angle in angles)
            assert x.dtype == cos.dtype == torch.float32 and len(x) == len(cos) == layout.offsets[-1]
            indices = layout.block_tables
            step = Step(
                x.data_ptr(),
                cos.data_ptr(),
                sin.data_ptr(),
                *(a.ctypes.data for a in indices),
                len(x),
                layout.first_key,
            )
            threads = torch.get_num_threads()
            if which and self._library.run_layers(byref(described[which.start]), len(which), byref(step), threads):
                raise MemoryError("no memory for a step's activations")
            return x

        return run


def _at(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _quantize(groups: Tensor) -> Tensor:
    """From [panels, groups, outputs, inputs] to each group's bytes: its scales, then [pairs, outputs, 2]."""
    groups = groups.float()
    scales = (groups.abs().amax(3) / 127).half().clamp_(min=2**-24).contiguous()
    values = (groups / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([scales.view(torch.int8), values.unflatten(3, (-1, 2)).transpose(2, 3).flatten(2)], 2)


def _describe(layer: Any, cache: Tensor) -> Layer:
    attention = layer.attention
    mlp = layer.mlp
    described = Layer(
        attention_norm=layer.before_attention.weight.data_ptr(),
        mlp_norm=layer.before_mlp.weight.data_ptr(),
        qk_norm=attention.qk_norm and attention.qk_norm.weight.data_ptr(),
        cache=cache.data_ptr(),
        qkv=attention.qkv.matrix,
        out=attention.out.matrix,
        heads=attention.heads,
        kv_heads=cache.shape[1] // 2,
        dim=cache.shape[2],
        window=attention.window or 0,
        eps=layer.before_mlp.eps,
    )
    if hasattr(mlp, "experts"):
        described.experts = (Mlp * len(mlp.experts))(*(Mlp(e.gate_up.matrix, e.down.matrix) for e in mlp.experts))
        described.router = mlp.router.matrix
        described.top_k = mlp.top_k
        described.normalize = mlp.normalize
        if mlp.shared is None:
            return described
        described.dense_gate = mlp.shared_gate.matrix
        mlp = mlp.shared
    described.dense = Mlp(mlp.gate_up.matrix, mlp.down.matrix)
    return described
