"""Compiles, without a GPU, the FP8 products at the sizes of Qwen3-Omni's thinker, and prints the kernels' names.

It is a process of its own, run with TRITON_INTERPRET=0. Its arguments are the architectures, as 89 and 90.
"""

import sys

import torch

from compile_target import SHARED_BYTES, use_card
from voxmesh.kernels.cuda import fused
from voxmesh.kernels.cuda.fused import experts, products
from voxmesh.kernels.quantized import QuantizedMatrix


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def matrix(*shape):
    scales = empty(*shape[:-1], shape[-1] // 128, dtype=torch.float32)
    return QuantizedMatrix(empty(*shape, dtype=torch.float8_e4m3fn), scales, shape[-1])


def compile_only(kernel, grid, *arguments, **options):
    if any(getattr(argument, "dtype", None) == torch.float8_e4m3fn for argument in arguments):
        binary = kernel.warmup(*arguments, grid=grid, **options)
        assert binary.asm["cubin"] and "e4m3" in binary.asm["ptx"]
        assert "cvt.bf16.f16" not in binary.asm["ptx"], "the weights are widened by the slow instruction"
        assert binary.metadata.shared <= SHARED_BYTES, (binary.name, binary.metadata.shared)
        print(binary.name, f"sm_{binary.metadata.target.arch}")


def main(arch):
    use_card(arch)
    for tokens in (1, 512, 2048):
        products.FusedDense(matrix(5120, 2048), None)(empty(tokens, 2048))
        experts.mix(matrix(128, 1536, 2048), matrix(128, 2048, 768), 8, True, empty(tokens, 2048), empty(tokens, 128))


if __name__ == "__main__":
    fused.launch = compile_only
    for argument in sys.argv[1:]:
        main(int(argument))
