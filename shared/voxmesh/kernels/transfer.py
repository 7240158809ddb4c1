"""Copies between the host and a GPU that do not make the host wait. Other devices just copy."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Download = Callable[[], np.ndarray]  # waits for a copy that has been started


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """PyTorch does not reuse the pinned memory until the copy is done."""
    if device.type != "cuda":
        return torch.as_tensor(array, device=device)
    return torch.from_numpy(np.ascontiguousarray(array)).pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Download:
    """Start a copy behind the kernels launched so far. Waiting for it waits for no later kernel, on any thread."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    pinned = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.Event(blocking=True)  # the waiting thread sleeps, where by default it would spin
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> np.ndarray:
        done.synchronize()
        return pinned.numpy().copy()

    return wait
