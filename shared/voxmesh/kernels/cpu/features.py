"""What a CPU can do, and the back end for one on which the native kernels were not built."""

import platform

import torch
from torch import Tensor

from voxmesh.kernels.reference import Kernels, Linear


def has_fbgemm() -> bool:
    return platform.machine() == "x86_64" and "fbgemm" in torch.backends.quantized.supported_engines


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulation is slower than float32."""
    return platform.machine() == "x86_64" and torch.cpu._is_avx512_bf16_supported()


class PackedFloat16(Kernels):
    """float16 weights and float32 arithmetic."""

    weight_bytes = 2

    def __init__(self, dense_dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), torch.float32, dense_dtype)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None if bias is None else self.place(bias))
        multiply = torch.ops.quantized.linear_dynamic_fp16
        return lambda x: multiply(x, packed)
