"""Defaults that follow the device. Those in `Settings` suit a CPU or a small GPU, and a larger GPU gets these."""

from collections.abc import Iterable, Mapping
from typing import Any

from voxmesh.core.settings import Settings

GIB = 2**30
GATEWAY_LIMITS = ("max_requests", "max_conversations", "expected_listeners")
# It holds no more requests than a CPU, because Qwen3-Omni in int4 leaves a 32 GB card no room for their state.
MEDIUM_CARD: dict[str, Any] = {
    "max_batch_tokens": 2048,
    "max_batch_rows": 128,
    "expected_listeners": 64,
    "ears": "openai/whisper-large-v3-turbo",
}
LARGE_CARD: dict[str, Any] = MEDIUM_CARD | {
    "max_batch_rows": 256,
    "max_requests": 512,
    "max_conversations": 256,
    "expected_listeners": 200,
}
# By the least usable memory, largest first. A card that is sold as 24 GB has about 22 GiB, and one of 80 GB about 79.
TIERS = ((70 * GIB, LARGE_CARD), (21 * GIB, MEDIUM_CARD))


def for_card(settings: Settings, card_bytes: int) -> Settings:
    """The settings of a stage whose GPU has this much memory; 0 is a CPU. What the user has set stays."""
    defaults = next((defaults for least_bytes, defaults in TIERS if card_bytes >= least_bytes), {})
    return _with_defaults(settings, defaults)


def gateway_limits(settings: Settings) -> dict[str, int]:
    """What a stage publishes for the gateway, which has no GPU from which to take its defaults."""
    return {name: getattr(settings, name) for name in GATEWAY_LIMITS}


def adopt_limits(settings: Settings, published: Iterable[Mapping[str, int]]) -> Settings:
    """The gateway's settings, with the least that any stage has published for each limit that the user has not set.

    The result counts those limits as set. When the stages change, call this on the original settings again.
    """
    least: dict[str, int] = {}
    for limits in published:
        least |= {name: min(limits[name], least.get(name, limits[name])) for name in GATEWAY_LIMITS if name in limits}
    return _with_defaults(settings, least)


def _with_defaults(settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    unset = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=unset)
