"""Whisper: a clip in, its transcript out."""

from voxmesh.stages.declaration import Model, StageSpec

MODEL = Model(
    "Whisper",
    {
        # bfloat16 mishears in noise.
        "encoder": StageSpec(f"{__name__}.recognizer:load", takes=["audio"], gives=["transcript"], gpu_dtype="float16"),
    },
)
