"""Checks of what a live client sends."""

from itertools import chain

from voxmesh.core.limits import (
    MAX_HISTORY_BYTES,
    MAX_MEDIA_ITEMS,
    MAX_PROMPT_CHARACTERS,
    MAX_RATE,
    MIN_RATE,
    check_message,
    check_size,
)
from voxmesh.errors import InvalidInput
from voxmesh.v1.live_pb2 import Item, LiveSettings
from voxmesh_services.gateway.live.endpointing import EAGERNESS
from voxmesh_services.gateway.live.history import Entry, new_id
from voxmesh_services.gateway.live.microphone import NOISE_REDUCTION_LEVELS
from voxmesh_services.gateway.routing.custom_voices import CustomVoices
from voxmesh_services.gateway.routing.validation import RequestValidator

MAX_ID_CHARACTERS = 128
MAX_METADATA_CHARACTERS = 2**16
MAX_ITEM_PARTS = 128
TURN_DETECTION_MAXIMUMS = {
    "threshold": 1,
    "prefix_padding_ms": 10_000,
    "silence_duration_ms": 30_000,
    "idle_timeout_ms": 600_000,
}


def check_settings(validator: RequestValidator, settings: LiveSettings) -> None:
    validator.check_options(settings.options, speaks=not settings.text_only)
    check_size("the instructions", len(settings.instructions), MAX_PROMPT_CHARACTERS, "characters")
    check_size("the metadata", sum(map(len, chain(*settings.metadata.items()))), MAX_METADATA_CHARACTERS, "characters")
    if settings.HasField("input_rate") and not MIN_RATE <= settings.input_rate <= MAX_RATE:
        raise InvalidInput(f"the input's rate must be from {MIN_RATE} to {MAX_RATE}")
    if settings.turn_detection.eagerness not in ("", *EAGERNESS):
        raise InvalidInput(f"turn_detection.eagerness must be one of {', '.join(EAGERNESS)}")
    if settings.noise_reduction not in ("", *NOISE_REDUCTION_LEVELS):
        raise InvalidInput(f"noise_reduction must be one of {', '.join(NOISE_REDUCTION_LEVELS)}")
    for name, maximum in TURN_DETECTION_MAXIMUMS.items():
        if not 0 <= getattr(settings.turn_detection, name) <= maximum:
            raise InvalidInput(f"turn_detection.{name} must be from 0 to {maximum}")


async def check_stored_voice(voices: CustomVoices, settings: LiveSettings) -> None:
    if not settings.text_only:
        await voices.check_exists(settings.options)


def checked_entry(validator: RequestValidator, item: Item) -> Entry:
    check_size("the item", len(item.message.parts) + len(item.message.tool_calls), MAX_ITEM_PARTS, "parts")
    check_message("the item", item.message)
    check_size("the item's id", len(item.id), MAX_ID_CHARACTERS, "characters")
    check_size("the item", item.message.ByteSize(), MAX_HISTORY_BYTES, "bytes")
    entry = Entry(item.message, item.id or new_id())
    check_size("the item", len(entry.text), MAX_PROMPT_CHARACTERS, "characters")
    check_size("the item", entry.num_media, MAX_MEDIA_ITEMS, "media items")
    validator.media_chunks([item.message])
    if entry.blank and item.message.role != "assistant":
        raise InvalidInput("the item is blank")
    if item.message.role == "tool" or item.message.tool_calls:
        validator.check_tools()
    return entry
