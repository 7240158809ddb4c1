"""Whisper, the encoder-decoder speech recogniser."""

from voxmesh.stages.declaration import Model, StageSpec

MODEL = Model(
    "Whisper",
    {
        # In bfloat16, Whisper makes more errors on noisy audio.
        "encoder": StageSpec(f"{__name__}.recognizer:load", takes=["audio"], gives=["transcript"], gpu_dtype="float16"),
    },
)
