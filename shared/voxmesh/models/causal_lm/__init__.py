"""Any causal language model with a chat template: on our decoder where it can, and otherwise in transformers."""

from voxmesh.stages.declaration import Model, StageSpec

MODEL = Model(
    "a language model",
    {
        "thinker": StageSpec(
            f"{__name__}.loading:load",
            takes=["transcript"],
            gives=["text"],
            supports_quantization=True,
            supports_tensor_parallel=True,
        ),
    },
    size_estimator=f"{__name__}.loading:stage_size",
)
