"""Model families. Each is a folder whose `load_worker` builds any of its stages."""

from collections.abc import Sequence
from typing import Any

from voxmesh.checkpoint import Checkpoint
from voxmesh.errors import StartupError
from voxmesh.settings import STAGES, Settings, Stage
from voxmesh.worker import Worker


def _omni_config(settings: Settings) -> dict[str, Any] | None:
    if (
        settings.model != "cascade"
        and (checkpoint := Checkpoint(settings.model)).model_type == "qwen3_omni_moe"
    ):
        return checkpoint.json("config.json")
    if settings.random_weights:
        raise StartupError(
            "--random-weights needs a Qwen3-Omni model: a hub name, or a folder with its config.json"
        )
    return None


def stages_of(settings: Settings) -> Sequence[Stage]:
    """The stages that the model has. This does not import torch."""
    return STAGES if (_omni_config(settings) or {}).get("enable_audio_output", True) else STAGES[:2]


def load_worker(
    stage: Stage, settings: Settings, together: Sequence[Stage] = ()
) -> tuple[Worker[Any, Any], str]:
    """The stage's worker, and its device. `together` lists the processes known to share that device."""
    from voxmesh.kernels import choose_kernels

    omni = _omni_config(settings) is not None
    int8 = settings.quantize is not None and (stage == "thinker" or (omni and stage == "talker"))
    kernels = choose_kernels(settings.devices.get(stage, settings.device), settings.dtype, int8)
    if omni:
        from voxmesh.models import qwen3_omni

        return qwen3_omni.load_worker(stage, settings, kernels, together), str(kernels.device)
    from voxmesh.models import cascade

    if settings.model != "cascade":  # a chat model, which becomes the cascade's thinker
        settings = settings.model_copy(update={"thinker": settings.model})
    return cascade.load_worker(stage, settings, kernels), str(kernels.device)
