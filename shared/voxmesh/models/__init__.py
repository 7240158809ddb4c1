"""Model families. Each is a folder whose `load_worker` builds any of its stages."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from voxmesh.core.settings import STAGES, Settings, Stage
from voxmesh.errors import StartupError
from voxmesh.runtime.worker import Worker
from voxmesh.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from voxmesh.engine.ranks import Ranks
    from voxmesh.kernels import Kernels

MAX_STATIC_TOKENS = 512  # a larger step gains little from a graph
# What --dtype auto means on a GPU for the cascade's speech models, which bfloat16 is too coarse for.
CASCADE_GPU_DTYPES = {"encoder": "float16", "talker": "float32", "vocoder": "float32"}
GPU_ADVICE = "Use a 16-bit --dtype, give stages other cards with --devices, or split the thinker with --tensor-parallel"


def _omni_config(settings: Settings) -> dict[str, Any] | None:
    if settings.model != "cascade" and (checkpoint := Checkpoint(settings.model)).model_type == "qwen3_omni_moe":
        return checkpoint.json("config.json")
    if settings.random_weights:
        raise StartupError("--random-weights needs a Qwen3-Omni model: a hub name, or a folder with its config.json")
    return None


def stages_of(settings: Settings) -> Sequence[Stage]:
    """The stages that the model has. This does not import torch."""
    return STAGES if (_omni_config(settings) or {}).get("enable_audio_output", True) else STAGES[:2]


def devices_of(stage: Stage, settings: Settings) -> list[str]:
    """The device of each of a stage's ranks."""
    import torch

    name = settings.devices.get(stage, settings.device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = settings.tensor_parallel if stage == "thinker" else 1
    if card := re.fullmatch(r"cuda(?::(\d+))?", name):
        return [f"cuda:{int(card[1] or 0) + rank}" for rank in range(ranks)]
    return [name] * ranks


def _kernels(stage: Stage, settings: Settings, device: str, omni: bool) -> "Kernels":
    from voxmesh.kernels import Kernels, choose_kernels

    on_gpu, dtype = device.startswith("cuda"), str(settings.dtype)
    if on_gpu and not omni and dtype == "auto":
        dtype = CASCADE_GPU_DTYPES.get(stage, dtype)
    int8 = settings.quantize is not None and (stage == "thinker" or (omni and stage == "talker"))
    kernels = choose_kernels(device, dtype, int8)
    if on_gpu and settings.cuda_graphs == "on" and type(kernels) is not Kernels:
        kernels.static_tokens = min(settings.max_batch_tokens, MAX_STATIC_TOKENS)
    return kernels


def load_worker(
    stage: Stage, settings: Settings, together: Sequence[Stage] = (), ranks: "Ranks | None" = None
) -> tuple[Worker[Any, Any], str]:
    """The stage's worker, and its device. `together` lists the processes that start with it on this machine.

    `ranks` is given in the further processes of a tensor-parallel thinker.
    """
    import torch

    from voxmesh.engine.ranks import Leader

    omni, devices = _omni_config(settings) is not None, devices_of(stage, settings)
    kernels = _kernels(stage, settings, device := devices[ranks.rank if ranks else 0], omni)
    if len(devices) > 1 and ranks is None:
        if kernels.device.type == "cuda" and kernels.device.index + len(devices) > torch.cuda.device_count():
            raise StartupError(
                f"--tensor-parallel {len(devices)} needs {', '.join(devices)}, "
                f"but there are {torch.cuda.device_count()} GPUs"
            )
        ranks = Leader(settings, together)
    try:
        if omni:
            from voxmesh.models import qwen3_omni

            sharing = [own for own in together for place in devices_of(own, settings) if place == device]
            return qwen3_omni.load_worker(stage, settings, kernels, sharing, ranks), str(kernels.device)
        from voxmesh.models import cascade

        if settings.model != "cascade":  # a chat model, which becomes the cascade's thinker
            settings = settings.model_copy(update={"thinker": settings.model})
        return cascade.load_worker(stage, settings, kernels, ranks), str(kernels.device)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{device} ran out of memory while the {stage} loaded. Lower --kv-cache-tokens. Or: {GPU_ADVICE}"
        ) from None
