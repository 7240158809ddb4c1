"""MiniCPM-V 4.6: a SigLIP tower that merges its patches on the way, on a Qwen3.5 decoder."""

from voxmesh.stages.declaration import tower_model

MODEL = tower_model("MiniCPM-V", f"{__name__}.towers:MiniCpmV.load", kinds=["image"])
