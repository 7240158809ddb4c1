"""Copies between the host and a GPU that do not make the host wait. Other devices just copy."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """PyTorch does not reuse the pinned memory until the copy is done."""
    if device.type != "cuda":
        return torch.as_tensor(array, device=device)
    return torch.from_numpy(np.ascontiguousarray(array)).pin_memory().to(device, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start a copy that overlaps with the kernels launched after it. Call the result to wait for it."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    stream = _copy_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        pinned = tensor.to("cpu", non_blocking=True)
    done = stream.record_event()

    def wait(_source: Tensor = tensor) -> np.ndarray:  # held, or a later kernel could be given its memory
        done.synchronize()
        return pinned.numpy().copy()

    return wait
