"""Kokoro-82M (StyleTTS 2), split into talker and vocoder."""

import re

from voxmesh.models.kokoro.catalogue import list_voices
from voxmesh.stages.declaration import Model, StageSpec

CHUNK_KINDS = ["prosody", "pause"]


def _claims_voice(voice: str) -> bool:
    """Kokoro claims a name such as af_heart, a blend of such names, and a voice's .bin file."""
    return bool(re.fullmatch(r"[a-z][fm]_[a-z]+([(+][^/@]*)?(@.*(?<!\.onnx))?", voice)) or voice.endswith(".bin")


MODEL = Model(
    "Kokoro",
    {
        "talker": StageSpec(f"{__name__}.talker:load", takes=["text"], gives=CHUNK_KINDS, gpu_dtype="float32"),
        "vocoder": StageSpec(f"{__name__}.vocoder:load", takes=CHUNK_KINDS, gives=["audio"], gpu_dtype="float32"),
    },
    claims_voice=_claims_voice,
    list_voices=list_voices,
)
