"""Copies between the host and a GPU that do not make the host wait. Other devices just copy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Download = Callable[[], np.ndarray]  # waits for a copy that has been started


@dataclass(frozen=True)
class DeviceRows:
    """A float32 matrix that stays on its device, in place of an array in a chunk for a stage of the same process.

    The sender must have collected the step that wrote it, since the receiver reads it on another CUDA stream.
    """

    tensor: Tensor
    keys: np.ndarray  # One for each row. A prefix cache hashes these, since it cannot read the values.
    dtype = np.dtype(np.float32)
    ndim = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "DeviceRows":
        return DeviceRows(self.tensor[rows], self.keys[rows])


def concatenate_on(device: torch.device, parts: Iterable[np.ndarray | DeviceRows]) -> Tensor:
    """An array is copied first, since PyTorch wants a writable one, and one from a socket is read-only."""
    return torch.cat([part.tensor if isinstance(part, DeviceRows) else upload(part.copy(), device) for part in parts])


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
