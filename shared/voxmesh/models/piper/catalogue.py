"""Piper's published voices."""

import logging

from voxmesh.errors import StartupError
from voxmesh.weights.checkpoint import read_json
from voxmesh.weights.hub import hub_file

log = logging.getLogger(__name__)
REPOSITORY = "rhasspy/piper-voices"
FALLBACK_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")


def list_voices() -> dict[str, str]:
    try:
        names = list(read_json(hub_file(REPOSITORY, "voices.json")))
    except StartupError:
        log.warning("the list of all voices in %s cannot be downloaded, so only three are known", REPOSITORY)
        names = list(FALLBACK_VOICES)
    return {name: name.partition("-")[0].replace("_", "-").lower() for name in names}
