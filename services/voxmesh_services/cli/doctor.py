"""`voxmesh doctor`"""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from voxmesh.core.settings import Settings, load_settings
from voxmesh.errors import StartupError
from voxmesh.runtime.cores import available_cores
from voxmesh_services.cli.options import settings_options
from voxmesh_services.gateway.routing.voice_store import check_store

OPTIONS = ("device", "dtype", "cpu_isa", "threads", "cuda_graphs", "voices_dir")
ERROR_LIMITS = {None: 0.03, "int8": 0.04, "fp8": 0.1, "int4": 0.3}  # a few times what rounding alone gives
CHECKED_GRAPH_TOKENS = 4
GIB = 2**30
MPS_CONTROL = "nvidia-cuda-mps-control"
MPS_TIMEOUT_SECONDS = 5


def _show(name: str, value: object) -> None:
    click.echo(f"{name:<10}{value}")


def mps_status() -> str:
    """NVIDIA's control program exits with 0 only if it reached the daemon, through the pipes that CUDA would use."""
    try:
        reply = subprocess.run(
            [MPS_CONTROL], input=b"get_server_list\n", capture_output=True, timeout=MPS_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"unknown: {MPS_CONTROL} did not answer"
    except OSError:  # a container may have the pipes of the host's daemon without the program
        pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
        if os.path.exists(pipes):
            return f"unknown: {pipes} exists, but {MPS_CONTROL} cannot be run"
    else:
        if reply.returncode == 0:
            return "running, so processes on one card run side by side"
    return "not running, so processes on one card take turns"


def _show_machine(settings: Settings) -> None:
    import torch

    from voxmesh.engine.memory import machine_memory
    from voxmesh.kernels.cpu.library import usable_builds

    packages = ", ".join(f"{name} {version(name)}" for name in ("voxmesh", "torch", "transformers"))
    _show("software", f"{packages}, Python {platform.python_version()}")
    _show("cores", f"{settings.threads or available_cores()} ({platform.machine()}, {platform.system()})")
    free, total = machine_memory()
    _show("memory", f"{free / GIB:.1f} of {total / GIB:.1f} GiB free")
    builds = usable_builds(settings.cpu_isa)
    _show("CPU", f"native {builds[0].stem.removeprefix('lib')} kernels" if builds else "PyTorch's slower kernels")
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        _show(f"cuda:{index}", f"{torch.cuda.get_device_name(index)}, {free / GIB:.1f} of {total / GIB:.1f} GiB free")
    if torch.cuda.device_count():
        _show("MPS", mps_status())
    else:
        _show("GPU", "none that PyTorch can see" if torch.version.cuda else "none: this PyTorch has no CUDA")


def _show_cached_models() -> None:
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    _show("models", f"in {constants.HF_HUB_CACHE}")
    with suppress(CacheNotFound):
        for repository in sorted(scan_cache_dir().repos, key=lambda cached: cached.repo_id):
            _show("", f"{repository.repo_id}, {repository.size_on_disk_str}")


def _check_voices(root: Path) -> bool:
    if not root.exists():
        _show("voices", f"none: {root} does not exist yet")
        return True
    try:
        os.listdir(root)
        num_voices, problems = check_store(root)
    except OSError as error:
        num_voices, problems = 0, [f"{error.filename} cannot be read: {error.strerror}"]
    _show("voices", f"{num_voices} in {root}{'' if os.access(root, os.W_OK) else ', which is read-only'}")
    for problem in problems:
        _show("check", f"FAILED: {problem}")
    return not problems


def _check_kernels(settings: Settings) -> bool:
    """A GPU's kernels and graphs also check themselves as they load, and raise if they fail."""
    from voxmesh.engine.self_check import relative_error
    from voxmesh.kernels import can_quantize, choose_kernels, has_fp8

    all_passed = True
    for quantize, limit in ERROR_LIMITS.items():
        if quantize and not can_quantize(settings.device, settings.dtype, settings.cpu_isa):
            continue
        if quantize == "fp8" and not has_fp8(settings.device):
            continue
        kernels = choose_kernels(settings.device, settings.dtype, quantize, settings.cpu_isa)  # type: ignore[arg-type]
        if kernels.has_graphs and settings.cuda_graphs == "on":
            kernels.max_graph_tokens = CHECKED_GRAPH_TOKENS
        weights = quantize or f"--dtype {settings.dtype}"
        try:
            error = relative_error(kernels)
        except StartupError as failure:
            _show("check", f"FAILED: {kernels.device}, {weights}: {failure}")
            all_passed = False
            continue
        passes = error < limit
        _show("check", f"{'ok' if passes else 'FAILED'}: {kernels.device}, {weights}, {error:.2%} from float32")
        all_passed = all_passed and passes
    return all_passed


@click.command()
@settings_options(*(Settings.model_fields.keys() - OPTIONS))
def doctor(**flags: Any) -> None:
    """Show what this machine will use, and check its kernels and any --voices-dir. Exits with 1 if a check fails."""
    settings = load_settings(**flags)
    _show_machine(settings)
    _show_cached_models()
    voices_passed = not settings.voices_dir or _check_voices(Path(settings.voices_dir).expanduser())
    sys.exit(0 if _check_kernels(settings) and voices_passed else 1)
