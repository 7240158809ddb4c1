"""Qwen3-TTS at 12 Hz: a talker, its code predictor and a streaming codec."""

from voxmesh.stages.declaration import Model, StageSpec

LOADER = f"{__name__}.loading:load"
CHUNK_KINDS = ["codes", "reference"]

MODEL = Model(
    "Qwen3-TTS",
    {
        "talker": StageSpec(LOADER, takes=["text"], gives=CHUNK_KINDS, supports_quantization=True),
        "vocoder": StageSpec(LOADER, takes=CHUNK_KINDS, gives=["audio"]),
    },
    supports_random_weights=True,
    size_estimator=f"{__name__}.loading:stage_size",
    enforces_memory_plan=True,
)
