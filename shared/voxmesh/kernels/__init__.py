"""The kernel interface that the layers are built on, and the choice of a back end."""

import logging

import torch

from voxmesh.errors import StartupError
from voxmesh.kernels.cpu import PackedBfloat16, PackedFloat16, has_bfloat16, has_fbgemm
from voxmesh.kernels.reference import Kernels

__all__ = ["Kernels", "choose_kernels"]
log = logging.getLogger(__name__)


def choose_kernels(device_name: str, dtype_name: str) -> Kernels:
    device = _device(device_name)
    if device.type != "cpu":
        if dtype_name == "auto":
            bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            dtype_name = "bfloat16" if bfloat16 else "float16"
        return Kernels(device, getattr(torch, dtype_name))
    if dtype_name == "float32":
        return Kernels(device, torch.float32)
    if dtype_name == "bfloat16":
        return PackedBfloat16() if has_bfloat16() else Kernels(device, torch.bfloat16)
    if has_fbgemm():
        return PackedFloat16(torch.bfloat16 if dtype_name == "auto" and has_bfloat16() else torch.float32)
    log.warning("this CPU has no packed 16-bit kernels: using plain PyTorch")
    return Kernels(device, torch.float32 if dtype_name == "auto" else torch.float16)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise StartupError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from None
