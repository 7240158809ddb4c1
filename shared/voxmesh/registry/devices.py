"""Which devices a stage runs on."""

import re

from voxmesh.core.settings import Settings, Stage


def devices_of(stage: Stage, settings: Settings) -> list[str]:
    """Return the device of each of a stage's ranks."""
    import torch

    name = settings.device_of(stage)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    num_ranks = settings.tensor_parallel if stage == "thinker" else 1
    if card := re.fullmatch(r"cuda(?::(\d+))?", name):
        return [f"cuda:{int(card[1] or 0) + rank}" for rank in range(num_ranks)]
    return [name] * num_ranks
