"""One loudness for all voices.

Piper's own runtime scales each sentence by its peak, which is known only at its end. So that speech can stream, each
voice here gets one gain, from the level of a phrase that it speaks at start-up, and the rare high peak is softened.
"""

import numpy as np
import torch

from voxmesh.core import draws
from voxmesh.models.piper.phonemes import ids_of
from voxmesh.models.piper.vits import Vits
from voxmesh.runtime.resumable import run_to_end
from voxmesh.stages.vocoder.span_vocoder import SpanDecoder

PHRASE = "lˈa mˈo sˈa tˈe nˈa."  # in phonemes that any language has
PHRASE_RMS = 0.1
MAX_GAIN = 10
KNEE = 0.8


def measure_gain(network: Vits, decoder: SpanDecoder, speaker: int) -> float:
    def noise(*shape: int) -> torch.Tensor:
        return torch.from_numpy(draws.normal(0, draws.Stream.LATENTS, 0, *shape))

    if not (ids := ids_of(PHRASE, network.config)):  # a voice that takes the letters of another script
        return 1
    latents, _ = run_to_end(network(ids, noise, noise, speaker=speaker))
    rms = decoder.decode(latents.cpu().numpy(), range(len(latents))).std()
    return round(PHRASE_RMS / max(float(rms), PHRASE_RMS / MAX_GAIN), 1)  # so that replicas on other CPUs agree


def amplify(samples: np.ndarray, gain: float) -> np.ndarray:
    samples = samples * gain
    straight = samples.clip(-KNEE, KNEE)
    return straight + (1 - KNEE) * np.tanh((samples - straight) / (1 - KNEE))
