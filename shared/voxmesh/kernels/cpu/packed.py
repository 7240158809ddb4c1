"""Matrices in the native kernels' formats, and the products that they take part in."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from voxmesh.kernels.cpu.library import ACTIVATIONS, Format, MatrixStruct, MemoryStruct, NormStruct
from voxmesh.kernels.reference import Activation, LayerNorm

ARENA_BYTES = 256 * 2**20
ALIGNMENT_BYTES = 64
PACKING_WEIGHTS = 2**19  # this many weights are widened to float32 at a time


class Arena:
    """Matrices lie end to end on huge pages, so that a step reads memory as one stream."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        size += -size % ALIGNMENT_BYTES
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, ARENA_BYTES), mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):  # a system without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken = self._free[:size]
        self._free = self._free[size:]
        return taken


class PackedMatrix:
    """`weight` is [outputs, inputs], or for a convolution [outputs, taps, inputs]."""

    def __init__(
        self,
        library: ctypes.CDLL,
        arena: Arena,
        weight_format: Format,
        weight: Tensor,
        bias: Tensor | None,
        dilation: int = 1,
    ) -> None:
        self.library = library
        self._bias = None if bias is None else bias.to(torch.float32, copy=True).contiguous()
        self.outputs = len(weight)
        self._width = weight.shape[-1]
        taps = weight.shape[1] if weight.ndim == 3 else 1
        inputs = taps * self._width
        self.matrix = MatrixStruct(None, address(self._bias), self.outputs, inputs, weight_format, taps, dilation)
        self._packed = arena.allocate(library.matrix_bytes(self.matrix))
        self.matrix.weights = self._packed.data_ptr()
        panel = library.panel_outputs()
        outputs_per_call = max(1, PACKING_WEIGHTS // (panel * inputs)) * panel
        for first in range(0, self.outputs, outputs_per_call):
            rows_to_pack = weight[first : first + outputs_per_call].float().contiguous()
            library.pack(self.matrix, rows_to_pack.data_ptr(), first, len(rows_to_pack), torch.get_num_threads())

    def __call__(self, x: Tensor, starts: Tensor | None = None) -> Tensor:
        """The matrix is a `Linear`, and with `starts` a `Convolution`."""
        x = self.check_input(x)
        index = None if starts is None else starts.int()
        rows = (x if index is None else index).shape[0]
        y = x.new_empty(rows, self.outputs)
        self.library.linear(self.matrix, x.data_ptr(), address(index), rows, y.data_ptr(), torch.get_num_threads())
        return y

    def convolve(self, slope: float, x: Tensor, first: int, rows: int, addends: Sequence[Tensor] = ()) -> Tensor:
        """With `slope` bound, this is a `SignalConvolution`."""
        x = self.check_input(x)
        y = x.new_empty(rows, self.outputs)
        addends = [addend.contiguous() for addend in addends]
        assert len(addends) <= 2 and all(term.shape == y.shape and term.dtype == y.dtype for term in addends)
        addresses = [*map(address, addends), None, None][:2]
        threads = torch.get_num_threads()
        self.library.convolve(self.matrix, x.data_ptr(), len(x), first, rows, slope, *addresses, y.data_ptr(), threads)
        return y

    def rows(self, indices: Tensor) -> Tensor:
        """The weights of some outputs of a 16-bit matrix."""
        outputs = indices.numpy()
        if not all(0 <= output < self.outputs for output in outputs.tolist()):
            raise IndexError(f"a matrix of {self.outputs} rows was asked for one outside it")
        outputs = outputs.astype("int64")
        y = torch.empty(len(outputs), self._width)
        self.library.unpack(self.matrix, outputs.ctypes.data, len(outputs), y.data_ptr())
        return y

    def check_input(self, x: Tensor) -> Tensor:
        assert x.dtype == torch.float32 and x.shape[1:] == (self._width,)
        return x.contiguous()


class PackedProjection:
    """A `Projection` in one C call."""

    def __init__(self, packed: PackedMatrix, norm: LayerNorm | None, activation: Activation | None) -> None:
        self._packed = packed
        self._norm_weights = norm  # the struct below points to these
        self._activation = ACTIVATIONS[activation]
        self.matrix = packed.matrix
        self.norm = None if norm is None else NormStruct(norm.weight.data_ptr(), norm.bias.data_ptr(), norm.eps)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        packed = self._packed
        x = packed.check_input(x)
        y = x.new_empty(x.shape[0], packed.outputs)
        if residual is not None:
            assert residual.shape == y.shape and residual.dtype == y.dtype
            residual = residual.contiguous()
        arguments = (x.data_ptr(), x.shape[0], address(residual), y.data_ptr(), torch.get_num_threads())
        packed.library.fused_linear(self.matrix, self.norm, self._activation, *arguments)
        return y


class PackedAttention:
    """A `Memory`: attention over keys and values that are packed once."""

    def __init__(
        self, library: ctypes.CDLL, weight_format: Format, keys: Tensor, values: Tensor, score_bias: Tensor | None
    ) -> None:
        frames, heads, dim = keys.shape
        assert keys.dtype == torch.float32 and keys.stride() == values.stride() and keys.stride()[1:] == (dim, 1)
        if score_bias is not None:
            assert score_bias.dtype == torch.float32 and score_bias.shape == (frames,) and score_bias.is_contiguous()
        self._library = library
        self._score_bias = score_bias
        self.struct = MemoryStruct(None, address(score_bias), frames, heads, dim, weight_format)
        self._packed = torch.empty(library.memory_bytes(self.struct), dtype=torch.uint8)
        self.struct.packed = self._packed.data_ptr()
        threads = torch.get_num_threads()
        library.pack_memory(self.struct, keys.data_ptr(), values.data_ptr(), keys.stride(0), threads)

    def __call__(self, q: Tensor) -> Tensor:
        memory = self.struct
        assert q.dtype == torch.float32 and q.shape[1:] == (memory.heads, memory.dim) and q[0].is_contiguous()
        out = q.new_empty(len(q), memory.heads * memory.dim)
        self._library.attend_memory(memory, q.data_ptr(), q.stride(0), len(q), out.data_ptr(), torch.get_num_threads())
        return out


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
