"""wav2vec 2.0 as a speech recogniser. The launcher imports this file, so the network and torch are in network.py."""

from voxmesh.plugin import Model, StageSpec

MODEL = Model(
    "wav2vec 2.0",
    {"encoder": StageSpec("voxmesh_wav2vec2.network:load", takes=["audio"], gives=["transcript"])},
)
