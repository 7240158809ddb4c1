"""Piper as the vocoder stage."""

from collections.abc import Sequence

from voxmesh.kernels import Kernels
from voxmesh.models.piper.hifigan import HifiGan
from voxmesh.models.piper.voice import load_voices
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.span_vocoder import SpanVocoder
from voxmesh.stages.vocoder import VocoderWorker


class PiperVocoder(SpanVocoder):
    def __init__(self, sources: Sequence[str], kernels: Kernels) -> None:
        decoders = load_voices(sources, lambda voice: HifiGan(voice, kernels))
        super().__init__("piper", decoders, max_batch_frames=128 if kernels.device.type == "cpu" else 2048)


def load(context: LoadContext) -> VocoderWorker:
    return VocoderWorker(PiperVocoder(context.sources, context.kernels), context.settings)
