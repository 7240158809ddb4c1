"""The flagship: Qwen3-Omni's towers, thinker, talker and code2wav."""

from voxmesh.core.settings import Stage
from voxmesh.stages.declaration import Model, StageSpec
from voxmesh.weights.checkpoint import Checkpoint

LOADER = f"{__name__}.loading:load"
EMBEDDINGS = ["audio_embeddings", "image_embeddings", "video_embeddings", "video_with_audio_embeddings"]
REPLY = ["context", "tokens"]


def _missing_stages(checkpoint: Checkpoint) -> list[Stage]:
    has_talker = checkpoint.json("config.json").get("enable_audio_output", True)
    return [] if has_talker else ["talker", "vocoder"]


MODEL = Model(
    "Qwen3-Omni",
    {
        "encoder": StageSpec(LOADER, takes=["audio", "image", "video"], gives=EMBEDDINGS),
        "thinker": StageSpec(
            LOADER, takes=EMBEDDINGS, gives=REPLY, supports_quantization=True, supports_tensor_parallel=True
        ),
        "talker": StageSpec(LOADER, takes=["text", *REPLY], gives=["codes"], supports_quantization=True),
        "vocoder": StageSpec(LOADER, takes=["codes"], gives=["audio"]),
    },
    missing_stages=_missing_stages,
    supports_random_weights=True,
    size_estimator=f"{__name__}.memory:stage_size",
    enforces_memory_plan=True,
)
