"""Parakeet: a FastConformer encoder with a CTC head or a token-and-duration transducer (TDT)."""

from voxmesh.stages.declaration import Model, StageSpec

MODEL = Model("Parakeet", {"encoder": StageSpec(f"{__name__}.recognizer:load", takes=["audio"], gives=["transcript"])})
