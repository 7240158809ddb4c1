"""Qwen2-Audio's projector."""

from voxmesh.kernels import Kernels
from voxmesh.kernels.reference import Linear
from voxmesh.layers.tower_block import projections
from voxmesh.multimodal.whisper_towers import WhisperTowerModel
from voxmesh.weights.tensors import Take


class Qwen2Audio(WhisperTowerModel):
    def load_projector(self, take: Take, kernels: Kernels) -> Linear:
        config = self.config
        return projections(take, kernels, config.text_config.hidden_size, config.audio_config.d_model, "linear")
