"""Which stages each card would hold, and what they need of it."""

import pkgutil
from collections import defaultdict
from dataclasses import dataclass, field

from voxmesh.core.device_defaults import for_card
from voxmesh.core.processes import process_groups
from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.memory import PROCESS_BYTES, Share, share_of, with_shared_contexts
from voxmesh.registry import plan_mesh
from voxmesh.registry.loading import devices_of
from voxmesh.weights.checkpoint import Checkpoint


@dataclass
class Card:
    shares: list[Share] = field(default_factory=list)
    uncounted: list[str] = field(default_factory=list)  # the models that do not say what their weights need

    @property
    def least_bytes(self) -> int:
        return sum(share.least for share in self.shares)


def plan_cards(settings: Settings, card_bytes: int = 0) -> dict[str, Card]:
    """By device, with the defaults of cards of that size. --device auto counts as cuda."""
    if settings.device == "auto":
        settings = settings.model_copy(update={"device": "cuda"})
    if settings.device_of("encoder") == "cpu":  # then the card has no say in --ears
        settings = settings.model_copy(update={"ears": settings.ears})
    settings = for_card(settings, card_bytes)
    size = 4 if settings.dtype == "float32" else 2
    cards: dict[str, Card] = defaultdict(Card)
    choices = plan_mesh(settings)

    def is_on_gpu(stage: Stage) -> bool:
        return choices[stage].spec.uses_torch and devices_of(stage, settings)[0].startswith("cuda")

    process_groups(settings, list(choices), is_on_gpu)  # it refuses a --share-process that `serve` would refuse
    for stage in filter(is_on_gpu, choices):
        choice = choices[stage]
        share = None
        if choice.model.memory_need:
            checkpoint = Checkpoint(choice.sources[0])
            if need := pkgutil.resolve_name(choice.model.memory_need)(stage, checkpoint, settings):
                share = share_of(stage, need, checkpoint, settings, size, on_gpu=True)
        for device in devices_of(stage, settings):
            cards[device].shares += [share or Share(stage, 0, PROCESS_BYTES, 0, 0)] * settings.replicas.get(stage, 1)
            if share is None:
                cards[device].uncounted.append(str(choice))
    for card in cards.values():
        card.shares = with_shared_contexts(card.shares, settings)
    return dict(sorted(cards.items()))
