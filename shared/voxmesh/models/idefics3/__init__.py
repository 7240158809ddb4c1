"""Idefics3, the architecture of SmolVLM: a SigLIP tower on a Llama decoder."""

from voxmesh.stages.declaration import tower_model

MODEL = tower_model("Idefics3", f"{__name__}.towers:Idefics3.load", kinds=["image"])
