"""One loudness for all voices.

Piper's own runtime scales each sentence by its peak, which is known only at its end. So that speech can stream, each
voice here gets one gain, from the loudness of a phrase that it speaks at start-up, and the rare high peak is softened.
"""

import numpy as np
import torch

from voxmesh.core import draws
from voxmesh.models.piper.phonemes import ids_of_phonemes
from voxmesh.models.piper.vits import Vits
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.stages.vocoder.span_vocoder import SpanDecoder

PHRASE = "lˈa mˈo sˈa tˈe nˈa."  # Every language has these phonemes.
PHRASE_RMS = 0.1
MAX_GAIN = 10
KNEE = 0.8  # Samples above this amplitude are soft-clipped.


def measure_gain(network: Vits, decoder: SpanDecoder, speaker: int) -> float:
    def noise(*shape: int) -> torch.Tensor:
        return torch.from_numpy(draws.normal(0, draws.Stream.LATENTS, 0, *shape))

    if not (ids := ids_of_phonemes(PHRASE, network.config)):  # The voice takes the letters of another script.
        return 1
    latents, _ = run_to_end(network(ids, noise, noise, speaker=speaker))
    rms = decoder.decode(latents.cpu().numpy(), range(len(latents))).std()
    gain = PHRASE_RMS / max(float(rms), PHRASE_RMS / MAX_GAIN)
    return round(gain, 1)  # Rounding makes replicas on different CPUs agree.


def amplify(samples: np.ndarray, gain: float) -> np.ndarray:
    samples = samples * gain
    clipped = samples.clip(-KNEE, KNEE)
    return clipped + (1 - KNEE) * np.tanh((samples - clipped) / (1 - KNEE))
