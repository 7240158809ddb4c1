"""Triton kernels. None reads a value back to the host, so all can be captured in a graph.

A model's sizes are compile-time constants and a step's are not, so nothing compiles while serving.
Arithmetic is float32 whatever the tensors hold.
"""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the thread's current device
        kernel[grid](*arguments, **options)
