"""wav2vec 2.0 as voxmesh's ears. The launcher imports this file, so the network and torch are in another."""

from voxmesh.plugin import Model, StageSpec

MODEL = Model(
    "wav2vec 2.0",
    {"encoder": StageSpec("voxmesh_wav2vec2.network:load", takes=["audio"], gives=["transcript"])},
)
