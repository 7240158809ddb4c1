"""Defaults that follow the device. Those in `Settings` suit a CPU or a small GPU, and a larger GPU gets these."""

from collections.abc import Iterable, Mapping
from typing import Any

from voxmesh.core.settings import Settings

GIB = 2**30
GATEWAY_LIMITS = ("max_requests", "max_conversations", "expected_listeners")
# Qwen3-Omni's vocoder sets 3.5 MiB aside for each request, and twice that for each conversation. With these limits
# the model fits in int4 on a card of 32 GB, and in 16 bits with its whole context of 32,768 tokens on one of 80 GB.
MEDIUM_CARD: dict[str, Any] = {
    "max_batch_tokens": 2048,
    "max_batch_rows": 128,
    "expected_listeners": 64,
    "ears": "openai/whisper-large-v3-turbo",
}
LARGE_CARD = MEDIUM_CARD | {
    "max_batch_rows": 256,
    "max_requests": 256,
    "max_conversations": 96,
    "expected_listeners": 200,
}
EXTRA_LARGE_CARD = LARGE_CARD | {"max_requests": 512, "max_conversations": 256}


def with_card_defaults(settings: Settings, card_bytes: int) -> Settings:
    """The settings of a stage whose GPU has this much memory; 0 is a CPU. Values that the user has set are kept."""
    if card_bytes >= 70 * GIB:
        has_free_memory = card_bytes >= 90 * GIB or settings.quantize is not None
        return with_defaults(settings, EXTRA_LARGE_CARD if has_free_memory else LARGE_CARD)
    is_medium = card_bytes >= 21 * GIB  # a card that is sold as 24 GB has about 22 GiB
    return with_defaults(settings, MEDIUM_CARD if is_medium else {})


def gateway_limits(settings: Settings) -> dict[str, int]:
    """What a stage publishes for the gateway, which has no GPU from which to take its defaults."""
    return {name: getattr(settings, name) for name in GATEWAY_LIMITS}


def adopt_limits(settings: Settings, published: Iterable[Mapping[str, int]]) -> Settings:
    """The gateway's settings, with the lowest value that any stage has published for each unset limit.

    The result counts those limits as set. When the stages change, call this on the original settings again.
    """
    lowest: dict[str, int] = {}
    for limits in published:
        lowest |= {name: min(limits[name], lowest.get(name, limits[name])) for name in GATEWAY_LIMITS if name in limits}
    return with_defaults(settings, lowest)


def with_defaults(settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    """Apply those of `defaults` that no flag, variable or config file has set."""
    unset = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=unset)
