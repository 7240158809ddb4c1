"""Compiles the delta rule's kernels at Qwen3.5's sizes, without a GPU, and prints each variant's name.

It is a process of its own, run with TRITON_INTERPRET=0, because Triton either interprets or compiles.
"""

from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from voxmesh.kernels.cuda import fused
from voxmesh.kernels.cuda.fused.recurrence import recur
from voxmesh.kernels.delta_rule import DeltaRecurrence

empty = partial(torch.empty, device="meta")
compiled = set()


def launch(kernel, grid, *arguments, **options):
    binary = kernel.warmup(*arguments, grid=grid, **options)
    if binary.hash not in compiled:
        compiled.add(binary.hash)
        assert binary.asm["cubin"]
        print(binary.name, f"sm_{binary.metadata.target.arch}")


def main(arch):
    card = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(card)
    net = DeltaRecurrence(32, 16, 128, 128, empty(4, 8192), empty(32), empty(32), empty(128), 1e-6)
    cache = empty(4, net.state_floats + 11 * net.input_width)
    for tokens in (1, 7, 16):
        layout = SimpleNamespace(state_waves=[empty(tokens, 6, dtype=torch.int32)])
        recur(net, empty(tokens, net.input_width + 4096, dtype=torch.bfloat16), cache, layout)


if __name__ == "__main__":
    fused.launch = launch
    for arch in (80, 90):
        main(arch)
