"""Audio Flamingo 3: a Whisper tower on a Qwen2 decoder."""

from voxmesh.stages.declaration import tower_model

MODEL = tower_model("Audio Flamingo 3", f"{__name__}.towers:AudioFlamingo3.load", kinds=["audio"])
