"""Audio Flamingo 3's projector."""

from transformers.models.audioflamingo3.modeling_audioflamingo3 import AudioFlamingo3MultiModalProjector

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.modules import load_module
from voxmesh.multimodal.whisper_towers import WhisperTowerModel
from voxmesh.weights.tensors import Take


class AudioFlamingo3(WhisperTowerModel):
    def load_projector(self, take: Take, kernels: Kernels) -> Linear:
        return load_module(lambda: AudioFlamingo3MultiModalProjector(self.config), take, kernels)
