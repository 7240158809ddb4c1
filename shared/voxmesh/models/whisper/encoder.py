"""Whisper's audio encoder."""

from typing import Any

from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.layers.layer_norm import layer_norm
from voxmesh.layers.tower_block import Block, WhisperStem
from voxmesh.models.whisper.padding import Frames
from voxmesh.runtime.resumable import Parts
from voxmesh.weights.tensors import Take, under


class WhisperEncoder:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        self._heads = config.encoder_attention_heads
        width = config.d_model
        self._stem = WhisperStem(take, kernels, config)
        kernels = kernels.eight_bit()
        self._blocks = [
            Block(under(take, f"layers.{index}."), kernels, width, config.encoder_ffn_dim)
            for index in range(config.encoder_layers)
        ]
        self._norm = layer_norm(take, kernels, "layer_norm", width)

    def __call__(self, features: Tensor, frames: Frames) -> Parts[Tensor]:
        """From [mels, 2 * the window's frames] to [those in `frames`, width]."""
        x = self._stem(features.T, frames.indices)
        for block in self._blocks:
            x = yield from block(x, self._heads, frames.log_counts)
        return self._norm(x)
