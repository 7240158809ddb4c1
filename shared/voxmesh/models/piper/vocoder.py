"""Piper as the vocoder stage."""

from collections.abc import Sequence

from voxmesh.kernels import Kernels
from voxmesh.models.piper.hifigan import HifiGan
from voxmesh.models.piper.voice import load_voices
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.tiled_vocoder import TiledVocoder
from voxmesh.stages.vocoder import VocoderWorker


class PiperVocoder(TiledVocoder):
    def __init__(self, sources: Sequence[str], kernels: Kernels) -> None:
        decoders = load_voices(sources, lambda voice: HifiGan(voice, kernels))
        super().__init__("piper", decoders, max_batch_tiles=4 if kernels.device.type == "cpu" else 256)


def load(context: LoadContext) -> VocoderWorker:
    return VocoderWorker(PiperVocoder(context.sources, context.kernels), context.settings)
