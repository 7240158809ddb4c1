"""transformers' VITS as a voice. The launcher imports this file, so the network and torch are in network.py."""

from voxmesh.plugin import Model, StageSpec

MODEL = Model(
    "VITS",
    {
        "talker": StageSpec("voxmesh_vits.network:load_talker", takes=["text"], gives=["latents"]),
        "vocoder": StageSpec("voxmesh_vits.network:load_vocoder", takes=["latents"], gives=["audio"]),
    },
)
