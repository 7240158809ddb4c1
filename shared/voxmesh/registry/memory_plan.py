"""Which processes each card would hold, and what they need of it."""

import pkgutil
from collections import defaultdict
from dataclasses import dataclass, field

from voxmesh.core.settings import Settings
from voxmesh.registry import plan_mesh
from voxmesh.registry.loading import devices_of
from voxmesh.stages.memory import PROCESS_BYTES, Share, share_of
from voxmesh.weights.checkpoint import Checkpoint


@dataclass
class Card:
    shares: list[Share] = field(default_factory=list)
    uncounted: list[str] = field(default_factory=list)  # the models that do not say what their weights need

    @property
    def least_bytes(self) -> int:
        return sum(share.least for share in self.shares)


def plan_cards(settings: Settings) -> dict[str, Card]:
    """By device. --device auto counts as cuda."""
    if settings.device == "auto":
        settings = settings.model_copy(update={"device": "cuda"})
    size = 4 if settings.dtype == "float32" else 2
    cards: dict[str, Card] = defaultdict(Card)
    for stage, choice in plan_mesh(settings).items():
        devices = [device for device in devices_of(stage, settings) if device.startswith("cuda")]
        if not (devices and choice.spec.uses_torch):
            continue
        share = None
        if choice.model.memory_need:
            checkpoint = Checkpoint(choice.sources[0])
            if need := pkgutil.resolve_name(choice.model.memory_need)(stage, checkpoint, settings):
                share = share_of(stage, need, checkpoint, settings, size, on_gpu=True)
        for device in devices:
            cards[device].shares += [share or Share(stage, 0, PROCESS_BYTES, 0, 0)] * settings.replicas.get(stage, 1)
            if share is None:
                cards[device].uncounted.append(str(choice))
    return dict(sorted(cards.items()))
