"""The kernel interface that the layers are built on, and the choice of a back end."""

import logging
from importlib.util import find_spec

import torch

from voxmesh.errors import StartupError
from voxmesh.kernels.cpu.backend import NativeKernels, has_bfloat16
from voxmesh.kernels.cpu.library import Format, usable_builds
from voxmesh.kernels.quantized import Quantize
from voxmesh.kernels.reference import Kernels

__all__ = ["GPU_ADVICE", "Kernels", "can_quantize", "card_bytes", "choose_kernels", "has_fp8"]
log = logging.getLogger(__name__)
FP8_CAPABILITY = (8, 9)
GPU_ADVICE = "Use a 16-bit --dtype or --quantize, other cards with --devices, or --tensor-parallel for the thinker"


def can_quantize(device_name: str, dtype_name: str, cpu_isa: str | None = None) -> bool:
    kind = _device(device_name).type
    has_kernels = bool(usable_builds(cpu_isa)) if kind == "cpu" else kind == "cuda" and find_spec("triton") is not None
    return has_kernels and dtype_name != "float32"


def has_fp8(device_name: str) -> bool:
    device = _device(device_name)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY


def card_bytes(device_name: str) -> int:
    """The total memory of a GPU, and 0 for any other device."""
    device = _device(device_name)
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def choose_kernels(
    device_name: str,
    dtype_name: str,
    quantize: Quantize | None = None,
    cpu_isa: str | None = None,
    use_triton: bool = True,
) -> Kernels:
    device = _device(device_name)
    is_gpu_without_triton = device.type == "cuda" and not use_triton
    if device.type == "cuda" and use_triton and find_spec("triton") is None:
        raise _no_triton("it is not installed")
    if quantize == "fp8" and not has_fp8(device_name):
        raise StartupError(
            f"--quantize fp8 needs a GPU of compute capability 8.9 or later, such as an L4, an RTX 4090 or an H100, "
            f"and {device} is not one. --quantize int8 takes about as little memory"
        )
    if is_gpu_without_triton and quantize and quantize != "stored":
        raise StartupError(f"--quantize {quantize} needs the Triton kernels, so it cannot go with --triton-kernels off")
    if quantize and (is_gpu_without_triton or not can_quantize(device_name, dtype_name, cpu_isa)):
        if quantize != "stored":
            raise StartupError(
                f"--quantize {quantize} needs the native CPU kernels or CUDA, and a --dtype other than float32"
            )
        log.warning("the checkpoint's quantized weights are widened, since these kernels take none")
        quantize = None
    if quantize == "stored" and has_fp8(device_name):
        quantize = "stored_fp8"
    if device.type == "cpu":
        return _cpu(dtype_name, quantize, cpu_isa)
    if dtype_name == "auto":
        bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype_name = "bfloat16" if bfloat16 else "float16"
    dtype = getattr(torch, dtype_name)
    return _cuda(device, dtype, quantize, use_triton) if device.type == "cuda" else Kernels(device, dtype)


def _cpu(dtype_name: str, quantize: Quantize | None, cpu_isa: str | None) -> Kernels:
    if dtype_name == "float32":
        return Kernels(torch.device("cpu"), torch.float32)
    builds = usable_builds(cpu_isa)
    if not builds:
        dtype_name = "float32" if dtype_name == "auto" else dtype_name
        log.warning(
            "running on PyTorch's slower kernels, with %s weights: the native ones need AVX2 or NEON, "
            "and a C compiler at install",
            dtype_name,
        )
        return Kernels(torch.device("cpu"), getattr(torch, dtype_name))
    dense_dtype = torch.bfloat16 if has_bfloat16() and not cpu_isa and dtype_name != "float16" else torch.float32
    if quantize == "stored":
        return NativeKernels(builds[0], Format.INT8, dense_dtype, keeps_int4=True)
    format_name = quantize or dtype_name
    return NativeKernels(builds[0], None if format_name == "auto" else Format[format_name.upper()], dense_dtype)


def _cuda(device: torch.device, dtype: torch.dtype, quantize: Quantize | None, use_triton: bool) -> Kernels:
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new length, which stalls a reply
    if dtype == torch.float32:
        torch.backends.cudnn.allow_tf32 = False
    if not use_triton:
        return Kernels(device, dtype)
    try:
        from voxmesh.kernels.cuda.backend import CudaKernels
    except ImportError as error:
        raise _no_triton(str(error)) from None
    return CudaKernels(device, dtype, quantize)


def _no_triton(reason: str) -> StartupError:
    return StartupError(
        f"the GPU kernels need Triton, which failed to load: {reason}. Install the version that your torch asks for, "
        "or run many times slower on PyTorch's own kernels with --triton-kernels off"
    )


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # otherwise this process would take memory on the first card too
        return device
    except (RuntimeError, AssertionError) as error:
        raise StartupError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from None
