"""Piper as the vocoder stage."""

from collections.abc import Callable, Sequence

import torch

from voxmesh.kernels import Kernels
from voxmesh.models.piper.checkpoint import PiperCheckpoint, load_voices
from voxmesh.models.piper.hifigan import HifiGan
from voxmesh.models.piper.loudness import measure_gain
from voxmesh.models.piper.vits import Vits
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.vocoder.span_vocoder import SpanVocoder
from voxmesh.stages.vocoder.worker import VocoderWorker


class PiperVocoder(SpanVocoder):
    def __init__(self, sources: Sequence[str], kernels: Kernels, normalize_loudness: bool = False) -> None:
        def build(checkpoint: PiperCheckpoint, first_speaker: int) -> Callable[[int], HifiGan]:
            decoder = HifiGan(checkpoint, kernels)
            if normalize_loudness:
                # The reference kernels serve this one use, since packed weights would never be freed.
                talker = Vits(checkpoint, Kernels(kernels.device, torch.float32))
                decoder.gain = measure_gain(talker, decoder.for_speaker(first_speaker), first_speaker)
            return decoder.for_speaker

        decoders = load_voices(sources, build)
        super().__init__("piper", decoders, max_batch_frames=128 if kernels.device.type == "cpu" else 2048)


def load(context: LoadContext) -> VocoderWorker:
    return VocoderWorker(PiperVocoder(context.sources, context.kernels, normalize_loudness=True), context.settings)
