"""Model families. Each is a folder whose `load_worker` builds any of its stages."""

from typing import Any

from voxmesh.kernels import choose_kernels
from voxmesh.settings import Settings, Stage
from voxmesh.worker import Worker


def load_worker(stage: Stage, settings: Settings) -> tuple[Worker[Any, Any], str]:
    """The stage's worker, and the device that it runs on."""
    from voxmesh.models import cascade

    kernels = choose_kernels(settings.device, settings.dtype)
    if settings.model != "cascade":  # a chat model, which becomes the cascade's thinker
        settings = settings.model_copy(update={"thinker": settings.model})
    return cascade.load_worker(stage, settings, kernels), str(kernels.device)
