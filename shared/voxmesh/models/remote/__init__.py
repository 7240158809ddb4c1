"""The thinker as a client of an OpenAI-compatible server. Nothing here imports torch."""

from voxmesh.stages.declaration import Model, StageSpec

MODEL = Model(
    "an OpenAI-compatible server",
    {"thinker": StageSpec(f"{__name__}.thinker:load", takes=["transcript"], gives=["text"], uses_torch=False)},
)
