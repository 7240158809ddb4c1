"""Gemma 3n: a conformer and MobileNet-V5, on a decoder that runs in transformers."""

from voxmesh.stages.declaration import tower_model

MODEL = tower_model("Gemma 3n", f"{__name__}.towers:Gemma3n.load", kinds=["audio", "image"], is_in_engine=False)
