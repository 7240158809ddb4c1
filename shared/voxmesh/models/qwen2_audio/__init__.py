"""Qwen2-Audio: a Whisper tower on a Qwen2 decoder."""

from voxmesh.stages.declaration import tower_model

MODEL = tower_model("Qwen2-Audio", f"{__name__}.towers:Qwen2Audio.load", kinds=["audio"])
