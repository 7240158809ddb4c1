"""Piper voices, split into talker and vocoder."""

from pathlib import Path

from voxmesh.models.piper.catalogue import list_voices
from voxmesh.stages.declaration import Model, StageSpec


def _claims_voice(voice: str) -> bool:
    """Piper claims every --voice value that is neither a checkpoint's folder nor a hub name."""
    voice = voice.partition("#")[0]
    path = Path(voice).expanduser()
    is_hub_name = voice.partition("@")[0].count("/") == 1
    return not path.is_dir() and (path.is_file() or voice.endswith(".onnx") or not is_hub_name)


MODEL = Model(
    "Piper",
    {
        # 16 bits are too coarse for the durations.
        "talker": StageSpec(f"{__name__}.talker:load", takes=["text"], gives=["latents"], gpu_dtype="float32"),
        "vocoder": StageSpec(f"{__name__}.vocoder:load", takes=["latents"], gives=["audio"], gpu_dtype="float32"),
    },
    claims_voice=_claims_voice,
    list_voices=list_voices,
)
